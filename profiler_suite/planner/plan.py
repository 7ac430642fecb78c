"""Running jobs: one process each, one at a time, in turns."""

import contextlib
import time
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from pathlib import Path
from typing import Concatenate, ParamSpec, TypeVar

import msgspec

from profiler_suite.config.schema import Config
from profiler_suite.errors import ConfigError
from profiler_suite.planner.capacity import fit_together
from profiler_suite.planner.worker_process import Worker
from profiler_suite.progress import SILENT, Progress
from profiler_suite.protocol import BadInput, Footprint, Job, Survey, Tree, WarmUp, WorkerCalls, WorkerFailure
from profiler_suite.results.analysis import Schedule, Turn
from profiler_suite.text import unique_slugs
from profiler_suite.timing.pacing import Clock, rounds_are_enough
from profiler_suite.timing.summary import StepTimes

P = ParamSpec("P")
R = TypeVar("R")

# Where timing and profiling begin on the progress bar.
TIMING_FROM, PROFILING_FROM = 0.15, 0.85


@dataclass
class Measurement:
    """Filled in as the job proceeds, so that an interruption keeps what there is."""

    job: Job
    trace_path: Path | None = None
    warm_up: WarmUp | None = None
    schedules: list[Schedule] = field(default_factory=list)
    turns: list[Turn] = field(default_factory=list)
    footprint: Footprint | None = None
    profiled: bool = False
    trace_problem: str | None = None
    failure: WorkerFailure | None = None


@dataclass
class Batch:
    measurements: list[Measurement]
    took_turns: bool
    interrupted: bool = False


def survey(config: Config, tree: Tree | None = None, with_ceilings: bool = True) -> Survey:
    try:
        with Worker() as worker:
            worker.call(WorkerCalls.enter, tree)
            return worker.call(WorkerCalls.survey, msgspec.structs.replace(config, optimizers=[]), with_ceilings)
    except BadInput as failure:
        raise ConfigError(str(failure)) from None
    except WorkerFailure as failure:
        raise ConfigError(f"workload: building it failed: {failure}; fix that first") from None


def measure(
    jobs: list[Job],
    progress: Progress = SILENT,
    *,
    traces: Path | None = None,
    limit_bytes: int | None = None,
    refuse_bad_input: bool = True,
    keep_if_interrupted: bool = False,
    on_accepted: Callable[[], None] = lambda: None,
    clock: Clock = time.monotonic,
) -> Batch:
    """In turns if the jobs fit in memory together, else one after another. With `traces`, each is profiled too.

    `on_accepted` is called once every optimizer has accepted its options, before anything is timed.
    """
    slugs = unique_slugs(job.optimizer.name for job in jobs)
    measurements = [
        Measurement(job, traces and traces / f"{slug}.trace.json") for job, slug in zip(jobs, slugs, strict=True)
    ]
    batch = Batch(measurements, fit_together(jobs, limit_bytes))
    try:
        if batch.took_turns:
            with _built(measurements, progress, refuse_bad_input) as running:
                on_accepted()
                _take_turns(running, progress, clock)
        else:
            _check_targets(measurements if refuse_bad_input else [], progress)
            on_accepted()
            for index, measurement in enumerate(measurements):
                own_progress = progress.part(index, len(measurements))
                with _built([measurement], own_progress, False) as running:
                    _take_turns(running, own_progress, clock)
    except KeyboardInterrupt:
        if not (keep_if_interrupted and any(measurement.turns for measurement in measurements)):
            raise
        batch.interrupted = True
    return batch


class _Running:
    def __init__(self, measurement: Measurement, worker: Worker) -> None:
        self.measurement, self._worker, self.name = measurement, worker, measurement.job.optimizer.name

    def call(self, method: Callable[Concatenate[WorkerCalls, P], R], *args: P.args, **kwargs: P.kwargs) -> R | None:
        """The reply, or None once the job has failed."""
        if self.measurement.failure is None:
            try:
                return self._worker.call(method, *args, **kwargs)
            except WorkerFailure as failure:
                self.measurement.failure = failure
        return None


@contextlib.contextmanager
def _built(measurements: list[Measurement], progress: Progress, refuse_bad_input: bool) -> Iterator[list[_Running]]:
    with contextlib.ExitStack() as workers:
        running = []
        for measurement in measurements:
            progress("building", measurement.job.optimizer.name)
            running.append(one := _Running(measurement, workers.enter_context(Worker())))
            one.call(WorkerCalls.enter, measurement.job.tree)
            one.call(WorkerCalls.build, measurement.job)
            if refuse_bad_input and isinstance(measurement.failure, BadInput):
                raise ConfigError(f"optimizer {one.name}: {measurement.failure}")
        yield running


def _check_targets(measurements: list[Measurement], progress: Progress) -> None:
    """Only building a target shows whether it takes its options."""
    for measurement in measurements:
        if any(share.spec.target for share in measurement.job.shares):
            with _built([measurement], progress, True):
                pass


def _take_turns(running: list[_Running], progress: Progress, clock: Clock) -> None:
    for index, one in enumerate(running):
        progress("warming up", one.name, TIMING_FROM * index / len(running))
        one.measurement.warm_up = one.call(WorkerCalls.warm_up)
        one.measurement.footprint = one.call(WorkerCalls.footprint)

    settings, began = running[0].measurement.job.config.measure, clock()
    for completed in range(settings.rounds):
        if rounds_are_enough(completed, (clock() - began) / (settings.seconds * len(running))):
            break
        done = TIMING_FROM + (PROFILING_FROM - TIMING_FROM) * completed / settings.rounds
        for one in running[:: -1 if completed % 2 else 1]:
            measurement = one.measurement
            if measurement.turns and not measurement.turns[-1].finite:
                continue
            progress("timing", f"{one.name}, round {completed + 1}", done)
            if taken := one.call(WorkerCalls.turn):
                measurement.schedules = taken.schedules
                measurement.turns.append(taken.turn)

    for index, one in enumerate(running):
        measurement = one.measurement
        if measurement.trace_path and not measurement.failure and all(turn.finite for turn in measurement.turns):
            progress("profiling", one.name, PROFILING_FROM + (1 - PROFILING_FROM) * index / len(running))
            unprofiled_ms = StepTimes(measurement.turns, measurement.schedules).timing().amortized_ms
            measurement.trace_problem = one.call(WorkerCalls.profile, measurement.trace_path.resolve(), unprofiled_ms)
            measurement.profiled = measurement.failure is None and measurement.trace_problem is None
        measurement.footprint = one.call(WorkerCalls.footprint)
