"""Running the searches' trials side by side, each in a new process so that a crash loses only it, and storing them."""

import contextlib
import time
from collections import Counter, defaultdict, deque
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import TYPE_CHECKING, Literal, TypeVar

import msgspec

from profiler_suite import text
from profiler_suite.commands.provenance import save_provenance
from profiler_suite.commands.race.schedule import RaceSetup, TrialRequest, TrialResult
from profiler_suite.commands.race.searches import Search
from profiler_suite.config.schema import Config
from profiler_suite.errors import InputError
from profiler_suite.measure.capacity import copies_that_fit
from profiler_suite.measure.jobs import job_for
from profiler_suite.measure.protocol import Hung, Job, NonFinite, WorkerFailure, WorkloadInfo
from profiler_suite.measure.worker_process import Remote, Worker, wait_for
from profiler_suite.progress import Progress
from profiler_suite.results import store
from profiler_suite.results.race import Race, RaceTrial

TRAINER = "profiler_suite.commands.race.trainer"  # it imports torch, so only workers load it
if TYPE_CHECKING:
    from profiler_suite.commands.race import trainer
else:
    trainer = Remote(f"{TRAINER}:")

MAX_HANGS_IN_A_ROW = 3  # each takes the whole time limit, so the optimizer gets no more trials

T = TypeVar("T")

# What an optimizer's trials usually add up to, in multiples of `race.steps`. They only serve the time left.
USUAL_TUNING = 6.5
USUAL_SEED = 1.4
SHOW_EVERY_S = 1.0


@dataclass(frozen=True)
class PreparedJob:
    """An optimizer that was built once without error, and what that showed."""

    job: Job
    setup: RaceSetup

    @property
    def name(self) -> str:
        return self.job.optimizer.name


def with_trial_threads(config: Config) -> Config:
    """Default to one thread a trial: it uses the cores best, and the losses do not depend on their number."""
    measure = msgspec.structs.replace(config.measure, threads=config.measure.threads or 1)
    return msgspec.structs.replace(config, measure=measure)


def prepare_job(job: Job) -> PreparedJob:
    """Build the job in a worker, to find its rates and its initial loss."""
    job = replace(job, config=with_trial_threads(job.config))
    with Worker() as worker:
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
    """A queue of trials, which runs one on each of their devices at a time."""

    def __init__(self, jobs: Mapping[str, PreparedJob]) -> None:
        self._jobs = jobs
        self._free_devices = trial_devices(list(jobs.values()))
        self.waiting = deque[tuple[str, TrialRequest]]()  # with the optimizer's name
        self._running: dict[Worker, _RunningTrial] = {}
        self._hangs: dict[str, list[WorkerFailure]] = defaultdict(list)  # of each optimizer, since its last reply

    def next_finished(self, while_waiting: Callable[[], None]) -> TrialResult:
        """Start trials as devices come free, and return the first that ends."""
        while True:
            while self._free_devices and self.waiting:
                name, request = self.waiting.popleft()
                if len(hangs := self._hangs[name]) >= MAX_HANGS_IN_A_ROW:
                    return _failed_trial(name, request, hangs[-1])
                self._start(self._jobs[name], request, self._free_devices.pop())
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
        worker.ask(trainer.run_trial, scaled, rates, request)

    def _outcome(self, worker: Worker, running: _RunningTrial, waited_s: float) -> TrialResult | None:
        try:
            reply = worker.reply(waited_s)
        except WorkerFailure as failure:
            if isinstance(failure, Hung):
                self._hangs[running.name].append(failure)
            return _failed_trial(running.name, running.request, failure)
        if not isinstance(reply, TrialResult):  # it is still at work
            return None
        self._hangs[running.name].clear()
        return reply

    def __exit__(self, *_: object) -> None:
        for worker in self._running:
            worker.close()


def _failed_trial(name: str, request: TrialRequest, failure: WorkerFailure) -> TrialResult:
    outcome: Literal["diverged", "crashed"] = "diverged" if isinstance(failure, NonFinite) else "crashed"
    return TrialResult(RaceTrial(optimizer=name, plan=request.plan, outcome=outcome, error=str(failure)))


@dataclass
class TrialLog:
    """Stores the race after every trial, with the code that it ran. If the disk is full, the race still goes on."""

    race: Race
    config: Config
    workload_info: WorkloadInfo
    folder: Path
    began_s: float
    _files: set[str] = field(default_factory=set)

    def begin(self, files: Iterable[str]) -> None:
        self._save()  # first, or trials that no longer hold would lie beside the new code's digests
        self._add_files(files)

    def keep(self, finished: TrialResult) -> None:
        self.race.trials.append(finished.trial)
        self._add_files(finished.module_files)
        self._save()

    def _add_files(self, files: Iterable[str]) -> None:
        if new := set(files) - self._files:
            self._files |= new
            with contextlib.suppress(InputError):
                save_provenance(self.config, self.workload_info, self._files, self.began_s, self.folder)

    def _save(self) -> None:
        with contextlib.suppress(InputError):
            store.save(self.race, self.folder)


class RaceProgress:
    """How much of a race is done, and the time left at the speed so far. `after_s` follow the last trial."""

    def __init__(self, race: Race, names: Iterable[str], progress: Progress, after_s: float) -> None:
        self._race = race
        self.unfinished = set(names)
        self._progress = progress
        self._after_s = after_s
        self._began = self.last_finished = self._shown = time.monotonic()
        self._done = 0.0

    def show(self) -> None:
        now = time.monotonic()
        if now - self._shown < SHOW_EVERY_S:
            return
        self._shown = now
        trials = self._race.trials
        rules = self._race.config.race
        steps = Counter[str]()
        for trial in trials:
            steps[trial.optimizer] += trial.plan.steps
        usual = rules.steps * (USUAL_TUNING + USUAL_SEED * rules.seeds)
        left = sum(max(usual - steps[name], rules.steps) for name in self.unfinished)
        self._done = max(self._done, steps.total() / (steps.total() + left + 1))
        new_trials = trials[self._race.reused_trials :]
        detail = f"({text.plural(len(new_trials), 'trial')} run"
        if taken := sum(trial.plan.steps for trial in new_trials):
            left_s = left * (self.last_finished - self._began) / taken - (now - self.last_finished)
            detail += f", about {text.rough_duration(max(0.0, left_s) + self._after_s)} left"
        self._progress(f"racing, {25 * int(4 * self._done)}% done", f"{detail})", self._done)


def run_searches(
    searches: Mapping[str, Search[T]], pool: TrialPool, log: TrialLog, progress: RaceProgress, are_last: bool = False
) -> dict[str, T]:
    """Give each optimizer's search the trials that it asks for, from the stored ones or else from the pool.

    Return what each found. The order in which trials finish changes nothing.
    """
    known = {(trial.optimizer, trial.plan): trial for trial in log.race.trials}
    results: dict[str, T] = {}
    asked: dict[str, list[TrialRequest]] = {}

    def missing(name: str) -> list[TrialRequest]:
        return [request for request in asked[name] if (name, request.plan) not in known]

    def advance(name: str) -> None:
        try:
            if name not in asked:
                asked[name] = next(searches[name])
            while not missing(name):
                asked[name] = searches[name].send([known[name, request.plan] for request in asked[name]])
        except StopIteration as stop:
            results[name] = stop.value
            if are_last:
                progress.unfinished.remove(name)
        else:
            pool.waiting.extend((name, request) for request in missing(name))

    for name in searches:
        advance(name)
    while len(results) < len(searches):
        finished = pool.next_finished(progress.show)
        trial = finished.trial
        known[trial.optimizer, trial.plan] = trial
        log.keep(finished)
        progress.last_finished = time.monotonic()
        progress.show()
        if not missing(trial.optimizer):
            advance(trial.optimizer)
    return results
