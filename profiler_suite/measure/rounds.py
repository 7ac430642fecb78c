"""Running jobs: one process each, one at a time, in turns."""

import contextlib
import time
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from pathlib import Path

import msgspec

from profiler_suite.config.schema import Config
from profiler_suite.errors import ConfigError
from profiler_suite.measure import pacing
from profiler_suite.measure.capacity import accepted, fit_together
from profiler_suite.measure.measurement import Measurement, RunningJob
from profiler_suite.measure.protocol import BadInput, Job, SourceTree, WorkerCalls, WorkerFailure, WorkloadInfo
from profiler_suite.measure.worker_process import Worker
from profiler_suite.progress import SILENT, Progress
from profiler_suite.text import unique_slugs

# Where timing and profiling begin on the progress bar.
TIMING_FROM, PROFILING_FROM = 0.15, 0.85
_DEVICE_IS_TAKEN = "busy or unavailable"  # as CUDA says it


class _DeviceIsExclusive(Exception):
    """It takes one process at a time, as is usual on clusters."""


@dataclass
class Measurements:
    measurements: list[Measurement]
    took_turns: bool
    interrupted: bool = False


def describe_workload(
    config: Config,
    tree: SourceTree | None = None,
    with_ceilings: bool = True,
    with_passes: bool = True,
    probe_batches: int = 0,
) -> WorkloadInfo:
    try:
        with Worker() as worker:
            worker.call(WorkerCalls.enter, tree)
            return worker.call(
                WorkerCalls.describe_workload,
                msgspec.structs.replace(config, optimizers=[]),
                with_ceilings,
                with_passes,
                probe_batches,
            )
    except BadInput as failure:
        raise ConfigError(str(failure)) from None
    except WorkerFailure as failure:
        raise ConfigError(f"workload: building it failed: {failure}; fix that first") from None


def measure(
    jobs: list[Job],
    progress: Progress = SILENT,
    *,
    traces: Path | None = None,
    with_windows: bool = True,
    limit_bytes: int | None = None,
    refuse_bad_input: bool = True,
    keep_if_interrupted: bool = False,
    on_accepted: Callable[[], None] = lambda: None,
) -> Measurements:
    """In turns if the jobs can share the device, else one after another. With `traces`, each is profiled too.

    Without windows between the turns, ops are timed by the trace alone, and there are no lines.
    `on_accepted` is called once every optimizer has accepted its options, before anything is timed.
    """
    jobs, slugs = accepted(jobs), unique_slugs(job.optimizer.name for job in jobs)
    measurements = [
        Measurement(job, traces and traces / f"{slug}.trace.json", with_windows and traces is not None)
        for job, slug in zip(jobs, slugs, strict=True)
    ]
    batch = Measurements(measurements, fit_together(jobs, limit_bytes))
    try:
        try:
            if batch.took_turns:
                with _built(measurements, progress, refuse_bad_input) as running:
                    on_accepted()
                    _take_turns(running, progress)
        except _DeviceIsExclusive:
            batch.took_turns = False
            for measurement in measurements:
                measurement.failure = None
        if not batch.took_turns:
            _check_targets(measurements if refuse_bad_input else [], progress)
            on_accepted()
            for index, measurement in enumerate(measurements):
                own_progress = progress.part(index, len(measurements))
                with _built([measurement], own_progress, False) as running:
                    _take_turns(running, own_progress)
    except KeyboardInterrupt:
        if not (keep_if_interrupted and any(measurement.turns for measurement in measurements)):
            raise
        batch.interrupted = True
    return batch


@contextlib.contextmanager
def _built(measurements: list[Measurement], progress: Progress, refuse_bad_input: bool) -> Iterator[list[RunningJob]]:
    with contextlib.ExitStack() as workers:
        running = []
        for measurement in measurements:
            progress("building", measurement.job.optimizer.name)
            running.append(one := RunningJob(measurement, workers.enter_context(Worker())))
            one.call(WorkerCalls.enter, measurement.job.tree)
            one.call(WorkerCalls.build, measurement.job)
            if len(running) > 1 and _DEVICE_IS_TAKEN in str(measurement.failure):
                raise _DeviceIsExclusive
            if refuse_bad_input and isinstance(measurement.failure, BadInput):
                raise ConfigError(f"optimizer {one.name}: {measurement.failure}")
        yield running


def _check_targets(measurements: list[Measurement], progress: Progress) -> None:
    """Only building a target shows whether it takes its options."""
    for measurement in measurements:
        if any(share.spec.target for share in measurement.job.assignments):
            with _built([measurement], progress, True):
                pass


def _take_turns(running: list[RunningJob], progress: Progress) -> None:
    for index, one in enumerate(running):
        progress("warming up", one.name, TIMING_FROM * index / len(running))
        one.measurement.warm_up = one.call(WorkerCalls.warm_up)
        one.measurement.final_state = one.call(WorkerCalls.final_state)

    settings = running[0].measurement.job.config.measure
    began = time.monotonic()
    for completed in range(settings.rounds):
        budget_s = settings.seconds * len(running)
        free_s = min(sum(one.seconds_in_windows for one in running), pacing.FREE_WINDOW_BUDGETS * settings.seconds)
        if pacing.rounds_are_enough(completed, (time.monotonic() - began) / budget_s, free_s / budget_s):
            break
        done = TIMING_FROM + (PROFILING_FROM - TIMING_FROM) * completed / settings.rounds
        for one in running[:: -1 if completed % 2 else 1]:
            if one.is_healthy:
                progress("timing", f"{one.name}, round {completed + 1}", done)
                one.take_turn()
                one.take_windows(len(running))

    for index, one in enumerate(running):
        one.measurement.final_state = one.call(WorkerCalls.final_state)
        if one.measurement.trace_path and one.is_healthy:
            progress("profiling", one.name, PROFILING_FROM + (1 - PROFILING_FROM) * index / len(running))
            one.profile()
        one.close()  # the next worker may need this one's memory for its trace
