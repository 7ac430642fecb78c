"""Running a race's trials side by side, each in a new process, so that one can lose only itself."""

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
    job: Job
    setup: RaceSetup

    @property
    def name(self) -> str:
        return self.job.optimizer.name


def on_own_threads(config: Config) -> Config:
    """One thread a trial makes the best use of the cores, and its losses do not depend on their number."""
    measure = msgspec.structs.replace(config.measure, threads=config.measure.threads or 1)
    return msgspec.structs.replace(config, measure=measure)


def prepare_job(job: Job) -> PreparedJob:
    job = replace(job, config=on_own_threads(job.config))
    with Worker() as worker:
        worker.call(WorkerCalls.enter, None)
        return PreparedJob(job, worker.call(trainer.prepare, job))


def trial_devices(entrants: Sequence[PreparedJob]) -> list[str]:
    """The device of each trial that may run at one time."""
    config, workload_info = entrants[0].job.config, entrants[0].job.workload_info
    if workload_info.gpus:
        return [config.device] if ":" in config.device else [f"cuda:{index}" for index in range(workload_info.gpus)]
    by_memory = min(copies_that_fit(one.job, one.setup.resident_bytes) for one in entrants)
    return ["cpu"] * max(1, min(workload_info.environment.cores // (config.measure.threads or 1), by_memory))


@dataclass(frozen=True)
class _Running:
    name: str
    heat: TrialRequest
    lane: str
    began: float


class TrialPool(contextlib.AbstractContextManager["TrialPool"]):
    def __init__(self, lanes: Sequence[str]) -> None:
        self._free = list(lanes)
        self._waiting = deque[tuple[PreparedJob, TrialRequest]]()
        self._running: dict[Worker, _Running] = {}
        self._hangs: dict[str, list[WorkerFailure]] = defaultdict(list)  # of each optimizer, since its last reply

    def submit(self, entrant: PreparedJob, heat: TrialRequest) -> None:
        self._waiting.append((entrant, heat))

    def next_finished(self, meanwhile: Callable[[], None]) -> TrialResult:
        while True:
            while self._free and self._waiting:
                entrant, heat = self._waiting.popleft()
                if len(hangs := self._hangs[entrant.name]) >= MAX_HANGS_IN_A_ROW:
                    return _lost(entrant.name, heat, hangs[-1])
                self._start(entrant, heat, self._free.pop())
            waited_s = wait_for(self._running)
            for worker, running in self._running.items():
                if trained := self._outcome(worker, running, waited_s):
                    worker.close()
                    self._free.append(self._running.pop(worker).lane)
                    trained.trial.seconds = round(time.monotonic() - running.began, 3)
                    return trained
            meanwhile()

    def _start(self, entrant: PreparedJob, heat: TrialRequest, lane: str) -> None:
        job = entrant.job
        rates = entrant.setup.rates
        config = msgspec.structs.replace(job.config, seed=heat.plan.seed, device=lane)
        scaled = job_for(config, rates.scaled(job.optimizer, heat.plan.scale), job.workload_info)
        self._running[worker := Worker()] = _Running(entrant.name, heat, lane, time.monotonic())
        worker.ask(WorkerCalls.enter, None)
        worker.ask(trainer.run_trial, scaled, rates, heat)

    def _outcome(self, worker: Worker, running: _Running, waited_s: float) -> TrialResult | None:
        try:
            reply = worker.reply(waited_s)
        except WorkerFailure as failure:
            self._hangs[running.name] += [failure] * isinstance(failure, Hung)
            return _lost(running.name, running.heat, failure)
        if not isinstance(reply, TrialResult):  # it is still at work, or has only entered
            return None
        self._hangs[running.name].clear()
        return reply

    def __exit__(self, *_: object) -> None:
        for worker in self._running:
            worker.close()


def _lost(name: str, heat: TrialRequest, failure: WorkerFailure) -> TrialResult:
    outcome: Literal["diverged", "crashed"] = "diverged" if isinstance(failure, NonFinite) else "crashed"
    return TrialResult(RaceTrial(optimizer=name, plan=heat.plan, outcome=outcome, error=str(failure)))
