"""Running a race's trials side by side, each in a new process, so that one can lose only itself."""

import contextlib
import time
from collections import defaultdict, deque
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Literal

import msgspec

from profiler_suite.config.schema import Config
from profiler_suite.planner.capacity import copies_that_fit
from profiler_suite.planner.shares import job_for
from profiler_suite.planner.worker_process import Worker, wait_for
from profiler_suite.protocol import Enrolment, Hung, Job, NonFinite, Trained, WorkerCalls, WorkerFailure
from profiler_suite.racing.course import Heat
from profiler_suite.results.race import RaceTrial

MAX_HANGS_IN_A_ROW = 3  # each takes the whole time limit, so the optimizer gets no more trials


@dataclass(frozen=True)
class Entrant:
    job: Job
    enrolment: Enrolment

    @property
    def name(self) -> str:
        return self.job.optimizer.name


def on_own_threads(config: Config) -> Config:
    """One thread a trial makes the best use of the cores, and its losses do not depend on their number."""
    measure = msgspec.structs.replace(config.measure, threads=config.measure.threads or 1)
    return msgspec.structs.replace(config, measure=measure)


def enrol(job: Job) -> Entrant:
    job = replace(job, config=on_own_threads(job.config))
    with Worker() as worker:
        worker.call(WorkerCalls.enter, None)
        return Entrant(job, worker.call(WorkerCalls.enrol, job))


def lanes_for(entrants: Sequence[Entrant]) -> list[str]:
    """The device of each trial that may run at one time."""
    config, survey = entrants[0].job.config, entrants[0].job.survey
    if survey.gpus:
        return [config.device] if ":" in config.device else [f"cuda:{index}" for index in range(survey.gpus)]
    by_memory = min(copies_that_fit(one.job, one.enrolment.resident_bytes) for one in entrants)
    return ["cpu"] * max(1, min(survey.environment.cores // (config.measure.threads or 1), by_memory))


@dataclass(frozen=True)
class _Running:
    name: str
    heat: Heat
    lane: str
    began: float


class Pool(contextlib.AbstractContextManager["Pool"]):
    def __init__(self, lanes: Sequence[str]) -> None:
        self._free, self._waiting = list(lanes), deque[tuple[Entrant, Heat]]()
        self._running: dict[Worker, _Running] = {}
        self._hangs: dict[str, list[WorkerFailure]] = defaultdict(list)  # of each optimizer, since its last reply

    def submit(self, entrant: Entrant, heat: Heat) -> None:
        self._waiting.append((entrant, heat))

    def next_finished(self, meanwhile: Callable[[], None]) -> Trained:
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

    def _start(self, entrant: Entrant, heat: Heat, lane: str) -> None:
        job, rates = entrant.job, entrant.enrolment.rates
        config = msgspec.structs.replace(job.config, seed=heat.plan.seed, device=lane)
        scaled = job_for(config, rates.scaled(job.optimizer, heat.plan.scale), job.survey)
        self._running[worker := Worker()] = _Running(entrant.name, heat, lane, time.monotonic())
        worker.ask(WorkerCalls.enter, None)
        worker.ask(WorkerCalls.train, scaled, rates, heat)

    def _outcome(self, worker: Worker, running: _Running, waited_s: float) -> Trained | None:
        try:
            reply = worker.reply(waited_s)
        except WorkerFailure as failure:
            self._hangs[running.name] += [failure] * isinstance(failure, Hung)
            return _lost(running.name, running.heat, failure)
        if not isinstance(reply, Trained):  # it is still at work, or has only entered
            return None
        self._hangs[running.name].clear()
        return reply

    def __exit__(self, *_: object) -> None:
        for worker in self._running:
            worker.close()


def _lost(name: str, heat: Heat, failure: WorkerFailure) -> Trained:
    outcome: Literal["diverged", "crashed"] = "diverged" if isinstance(failure, NonFinite) else "crashed"
    return Trained(RaceTrial(optimizer=name, plan=heat.plan, outcome=outcome, error=str(failure)))
