"""Running jobs: one process each, one at a time, in turns."""

import contextlib
import time
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from profiler_suite.config.schema import Config
from profiler_suite.errors import ConfigError
from profiler_suite.planner.worker_process import Worker
from profiler_suite.protocol import Footprint, Job, Machine, Tree, WarmUp, WorkerFailure
from profiler_suite.results.analysis import Analysis, Schedule, Turn
from profiler_suite.results.estimate import Estimate
from profiler_suite.timing.summary import summarize

# What is happening now, and the share of the work that is done.
Progress = Callable[[str, float], None]

USUAL_MIN_ROUNDS = 5
MIN_ROUNDS = 3
SLOW_RUN_FACTOR = 8  # past this many time budgets, MIN_ROUNDS will do


def no_progress(activity: str, done: float) -> None:
    """For callers that show none."""


@dataclass
class Measurement:
    """Filled in as the job proceeds, so that an interruption keeps what there is."""

    job: Job
    trace_path: Path | None = None
    warm_up: WarmUp | None = None
    schedule: Schedule = field(default_factory=Schedule)
    turns: list[Turn] = field(default_factory=list)
    footprint: Footprint | None = None
    profiled: bool = False
    trace_problem: str | None = None
    failure: WorkerFailure | None = None


def survey(config: Config, tree: Tree | None = None, with_ceilings: bool = True) -> Machine:
    """The device, the environment and the workload's parameters, found in a worker so that torch stays out of here."""
    try:
        with Worker() as worker:
            machine: Machine = worker.call("survey", config, tree, with_ceilings)
    except WorkerFailure as failure:
        raise ConfigError(
            failure.message if failure.bad_input else f"workload: building it failed: {failure.message}; fix that first"
        ) from None
    return machine


class _Running:
    def __init__(self, measurement: Measurement, worker: Worker) -> None:
        self.measurement, self._worker, self.name = measurement, worker, measurement.job.optimizer.name

    def call(self, method: str, *args: Any) -> Any:
        """The reply, or None once the job has failed."""
        if self.measurement.failure is None:
            try:
                return self._worker.call(method, *args)
            except WorkerFailure as failure:
                self.measurement.failure = failure
        return None


@contextlib.contextmanager
def _built(measurements: list[Measurement], progress: Progress, refuse_bad_input: bool) -> Iterator[list[_Running]]:
    with contextlib.ExitStack() as workers:
        running = []
        for measurement in measurements:
            progress(f"building {measurement.job.optimizer.name}", 0)
            running.append(job := _Running(measurement, workers.enter_context(Worker())))
            job.call("build", measurement.job)
            if refuse_bad_input and measurement.failure and measurement.failure.bad_input:
                raise ConfigError(f"optimizer {job.name}: {measurement.failure.message}")
        yield running


def measure(
    measurements: list[Measurement],
    progress: Progress = no_progress,
    together: bool = True,
    refuse_bad_input: bool = True,
    on_accepted: Callable[[], None] = lambda: None,
) -> None:
    """`on_accepted` is called once every optimizer has accepted its options, before anything is timed."""
    if together:
        with _built(measurements, progress, refuse_bad_input) as running:
            on_accepted()
            _take_turns(running, progress)
        return
    for measurement in measurements:
        if refuse_bad_input and measurement.job.optimizer.target:
            with _built([measurement], progress, True):
                pass
    on_accepted()
    for index, measurement in enumerate(measurements):
        own_part = part_of(progress, index, len(measurements))
        with _built([measurement], own_part, False) as running:
            _take_turns(running, own_part)


@contextlib.contextmanager
def interruptible(measurements: list[Measurement], document: Analysis | Estimate) -> Iterator[None]:
    """Ctrl-C marks the document as interrupted, once there is something to keep."""
    try:
        yield
    except KeyboardInterrupt:
        if not any(measurement.turns for measurement in measurements):
            raise
        document.interrupted = True


def part_of(progress: Progress, index: int, parts: int, prefix: str = "") -> Progress:
    return lambda activity, done: progress(prefix + activity, (index + done) / parts)


def _take_turns(running: list[_Running], progress: Progress) -> None:
    settings = running[0].measurement.job.config.measure
    for index, job in enumerate(running):
        progress(f"warming up {job.name}", 0.15 * index / len(running))
        job.measurement.warm_up = job.call("warm_up")
        job.measurement.footprint = job.call("footprint")

    began = time.monotonic()
    for completed in range(settings.rounds):
        budgets = (time.monotonic() - began) / (settings.seconds * len(running))
        if (completed >= USUAL_MIN_ROUNDS and budgets > 1) or (completed >= MIN_ROUNDS and budgets > SLOW_RUN_FACTOR):
            break
        for job in running[:: -1 if completed % 2 else 1]:
            turns = job.measurement.turns
            if turns and not turns[-1].finite:
                continue
            progress(f"timing {job.name}, round {completed + 1}", 0.15 + 0.7 * completed / settings.rounds)
            if reply := job.call("turn"):
                turns.append(reply[0])
                job.measurement.schedule = reply[1]

    for index, job in enumerate(running):
        measurement = job.measurement
        if measurement.trace_path and not measurement.failure and all(turn.finite for turn in measurement.turns):
            progress(f"profiling {job.name}", 0.85 + 0.15 * index / len(running))
            unprofiled_ms = summarize(measurement.turns, measurement.schedule).amortized_ms
            measurement.trace_problem = job.call("profile", measurement.trace_path.resolve(), unprofiled_ms)
            measurement.profiled = measurement.failure is None and measurement.trace_problem is None
        measurement.footprint = job.call("footprint")
