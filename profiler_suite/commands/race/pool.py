"""Running a race's trials side by side, each in a new process, so that a crash loses only that trial."""

import contextlib
import time
from collections import defaultdict, deque
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, Literal

import msgspec

from profiler_suite.commands.race.messages import RaceSetup, TrialRequest, TrialResult
from profiler_suite.config.schema import Config
from profiler_suite.measure.capacity import copies_that_fit
from profiler_suite.measure.jobs import job_for
from profiler_suite.measure.protocol import Hung, Job, NonFinite, Remote, WorkerCalls, WorkerFailure
from profiler_suite.measure.worker_process import Worker, wait_for
from profiler_suite.results.race import RaceTrial

TRAINER = "profiler_suite.commands.race.trainer"  # it imports torch, so only workers load it
if TYPE_CHECKING:
    from profiler_suite.commands.race import trainer
else:
    trainer = Remote(f"{TRAINER}:")

MAX_HANGS_IN_A_ROW = 3  # each takes the whole time limit, so the optimizer gets no more trials


@dataclass(frozen=True)
class PreparedJob:
    """An optimizer that was built once without error, and what that showed."""

    job: Job
    setup: RaceSetup

    @property
    def name(self) -> str:
        return self.job.optimizer.name


def with_trial_threads(config: Config) -> Config:
    """Return the config with one thread, unless it sets a number.

    One thread a trial makes the best use of the cores, and its losses do not depend on their number.
    """
    measure = msgspec.structs.replace(config.measure, threads=config.measure.threads or 1)
    return msgspec.structs.replace(config, measure=measure)


def prepare_job(job: Job) -> PreparedJob:
    """Build the job in a worker, to find its rates and its initial loss."""
    job = replace(job, config=with_trial_threads(job.config))
    with Worker() as worker:
        worker.call(WorkerCalls.enter, None)
        return PreparedJob(job, worker.call(trainer.prepare, job))


def trial_devices(prepared_jobs: Sequence[PreparedJob]) -> list[str]:
    """Return a device for each trial that may run at one time."""
    config = prepared_jobs[0].job.config
    workload_info = prepared_jobs[0].job.workload_info
    if workload_info.gpus:
        return [config.device] if ":" in config.device else [f"cuda:{index}" for index in range(workload_info.gpus)]
    by_memory = min(copies_that_fit(prepared.job, prepared.setup.resident_bytes) for prepared in prepared_jobs)
    return ["cpu"] * max(1, min(workload_info.environment.cores // (config.measure.threads or 1), by_memory))


@dataclass(frozen=True)
class _RunningTrial:
    """A trial that a worker is running."""

    name: str
    request: TrialRequest
    device: str
    began: float


class TrialPool(contextlib.AbstractContextManager["TrialPool"]):
    """A queue of trials, which runs one on each of the devices at a time."""

    def __init__(self, devices: Sequence[str]) -> None:
        self._free_devices = list(devices)
        self._waiting = deque[tuple[PreparedJob, TrialRequest]]()
        self._running: dict[Worker, _RunningTrial] = {}
        self._hangs: dict[str, list[WorkerFailure]] = defaultdict(list)  # of each optimizer, since its last reply

    def submit(self, prepared: PreparedJob, request: TrialRequest) -> None:
        self._waiting.append((prepared, request))

    def next_finished(self, while_waiting: Callable[[], None]) -> TrialResult:
        """Start trials as devices come free, and return the first that ends."""
        while True:
            while self._free_devices and self._waiting:
                prepared, request = self._waiting.popleft()
                if len(hangs := self._hangs[prepared.name]) >= MAX_HANGS_IN_A_ROW:
                    return _failed_trial(prepared.name, request, hangs[-1])
                self._start(prepared, request, self._free_devices.pop())
            waited_s = wait_for(self._running)
            for worker, running in self._running.items():
                if finished := self._outcome(worker, running, waited_s):
                    worker.close()
                    self._free_devices.append(self._running.pop(worker).device)
                    finished.trial.seconds = round(time.monotonic() - running.began, 3)
                    return finished
            while_waiting()

    def _start(self, prepared: PreparedJob, request: TrialRequest, device: str) -> None:
        job = prepared.job
        rates = prepared.setup.rates
        config = msgspec.structs.replace(job.config, seed=request.plan.seed, device=device)
        scaled = job_for(config, rates.scaled(job.optimizer, request.plan.scale), job.workload_info)
        self._running[worker := Worker()] = _RunningTrial(prepared.name, request, device, time.monotonic())
        worker.ask(WorkerCalls.enter, None)
        worker.ask(trainer.run_trial, scaled, rates, request)

    def _outcome(self, worker: Worker, running: _RunningTrial, waited_s: float) -> TrialResult | None:
        """Return the worker's trial if it has ended."""
        try:
            reply = worker.reply(waited_s)
        except WorkerFailure as failure:
            if isinstance(failure, Hung):
                self._hangs[running.name].append(failure)
            return _failed_trial(running.name, running.request, failure)
        if not isinstance(reply, TrialResult):  # it is still at work, or has only entered
            return None
        self._hangs[running.name].clear()
        return reply

    def __exit__(self, *_: object) -> None:
        for worker in self._running:
            worker.close()


def _failed_trial(name: str, request: TrialRequest, failure: WorkerFailure) -> TrialResult:
    outcome: Literal["diverged", "crashed"] = "diverged" if isinstance(failure, NonFinite) else "crashed"
    return TrialResult(RaceTrial(optimizer=name, plan=request.plan, outcome=outcome, error=str(failure)))
