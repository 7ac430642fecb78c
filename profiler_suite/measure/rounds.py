"""Running jobs: one process for each rank, one job at a time, in turns."""

import contextlib
import time
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from pathlib import Path

import msgspec

from profiler_suite.config.schema import Config
from profiler_suite.errors import ConfigError
from profiler_suite.measure import pacing
from profiler_suite.measure.capacity import check_capacity, fit_together
from profiler_suite.measure.launch import launcher_for
from profiler_suite.measure.measurement import Measurement, RunningJob
from profiler_suite.measure.protocol import BadInput, Job, SourceTree, WorkerFailure, WorkloadInfo
from profiler_suite.measure.sharding_choice import with_sharding
from profiler_suite.measure.worker_group import WorkerGroup
from profiler_suite.measure.worker_process import Worker, WorkerSession
from profiler_suite.progress import SILENT, Progress
from profiler_suite.results.store import TRACE_SUFFIX
from profiler_suite.text import unique_slugs

# Where timing and profiling begin on the progress bar.
TIMING_FROM = 0.15
PROFILING_FROM = 0.85
_DEVICE_IS_TAKEN = "busy or unavailable"  # as CUDA says it


class _DeviceIsExclusive(Exception):
    """The device takes one process at a time, as is usual on clusters."""


@dataclass
class Measurements:
    """The measurements of jobs that were run together, in the jobs' order."""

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
    """Build the workload in a worker, and describe it and the machine. See `WorkerSession.describe_workload`."""
    bare = msgspec.structs.replace(config, optimizers=[])
    place = launcher_for(config.ranks).place(0)
    try:
        with Worker(tree) as worker:
            return worker.call(WorkerSession.describe_workload, bare, with_ceilings, with_passes, probe_batches, place)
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
    """Time the jobs: in turns if they can share the device, and else one after another.

    With `traces`, each is also profiled into that folder.
    `with_windows` takes profiled steps between the turns. Without them, no source line is timed.
    `on_accepted` is called once every optimizer has accepted its options, before anything is timed.
    """
    measurements = prepare(jobs, traces, with_windows)
    result = Measurements(measurements, fit_together([measurement.job for measurement in measurements], limit_bytes))
    try:
        measure_prepared(result, progress, refuse_bad_input, on_accepted)
    except KeyboardInterrupt:
        if not (keep_if_interrupted and any(measurement.turns for measurement in measurements)):
            raise
        result.interrupted = True
    return result


def prepare(jobs: list[Job], traces: Path | None, with_windows: bool = True) -> list[Measurement]:
    """Return an empty measurement for each job. Refuse one that does not fit in memory."""
    jobs = check_capacity([with_sharding(job, launcher_for(job.config.ranks).place(0)) for job in jobs])
    slugs = unique_slugs(job.optimizer.name for job in jobs)
    return [
        Measurement(job, traces and traces / f"{slug}{TRACE_SUFFIX}", with_windows and traces is not None)
        for job, slug in zip(jobs, slugs, strict=True)
    ]


def measure_prepared(
    result: Measurements, progress: Progress, refuse_bad_input: bool, on_accepted: Callable[[], None]
) -> None:
    """Fill the measurements in: in turns if `result` says so and the device allows it, and else one after another."""
    measurements = result.measurements
    progress = progress.logged_as("measuring", (measurement.job.optimizer.name for measurement in measurements))
    try:
        if result.took_turns:
            with _built(measurements, progress, refuse_bad_input) as running:
                on_accepted()
                _take_turns(running, progress)
    except _DeviceIsExclusive:
        result.took_turns = False
        for measurement in measurements:
            measurement.failure = None
    if not result.took_turns:
        if refuse_bad_input:
            _check_targets(measurements, progress)
        on_accepted()
        for index, measurement in enumerate(measurements):
            job_progress = progress.part(index, len(measurements))
            with _built([measurement], job_progress, refuse_bad_input=False) as running:
                _take_turns(running, job_progress)


@contextlib.contextmanager
def _built(measurements: list[Measurement], progress: Progress, refuse_bad_input: bool) -> Iterator[list[RunningJob]]:
    with contextlib.ExitStack() as workers:
        running = []
        for measurement in measurements:
            progress("building", measurement.job.optimizer.name)
            job = RunningJob(measurement, workers.enter_context(WorkerGroup(measurement.job)))
            running.append(job)
            job.build()
            if len(running) > 1 and _DEVICE_IS_TAKEN in str(measurement.failure):
                raise _DeviceIsExclusive
            if refuse_bad_input and isinstance(measurement.failure, BadInput):
                raise ConfigError(f"optimizer {job.name}: {measurement.failure}")
        yield running


def _check_targets(measurements: list[Measurement], progress: Progress) -> None:
    """Build each job that has a target, since only that shows whether it takes its options."""
    for measurement in measurements:
        if any(assignment.spec.target for assignment in measurement.job.assignments):
            with _built([measurement], progress, refuse_bad_input=True):
                pass


def _take_turns(running: list[RunningJob], progress: Progress) -> None:
    """Warm the jobs up, time them in rounds of alternating order, and then profile each."""
    for index, job in enumerate(running):
        progress("warming up", job.name, TIMING_FROM * index / len(running))
        job.warm_up()

    settings = running[0].measurement.job.config.measure
    began = time.monotonic()
    budget_s = settings.seconds_each * len(running)
    for completed in range(settings.rounds):
        free_s = min(sum(job.seconds_in_windows for job in running), pacing.FREE_WINDOW_BUDGETS * settings.seconds_each)
        if pacing.rounds_are_enough(completed, (time.monotonic() - began) / budget_s, free_s / budget_s):
            break
        done = TIMING_FROM + (PROFILING_FROM - TIMING_FROM) * completed / settings.rounds
        for job in reversed(running) if completed % 2 else running:
            if job.is_healthy:
                progress("timing", f"{job.name}, round {completed + 1}", done)
                job.take_turn()
                job.take_windows(len(running))

    deadline = time.monotonic() + pacing.RETAKE_BUDGETS * budget_s
    for _ in range(pacing.MAX_RETAKES):
        for job in running:
            if time.monotonic() < deadline and job.needs_retake:
                progress("timing again, since the machine is busy:", job.name, PROFILING_FROM)
                job.take_turn()
                job.take_windows(len(running))

    for index, job in enumerate(running):
        job.read_final_state()
        if job.measurement.trace_path and job.is_healthy:
            progress("profiling", job.name, PROFILING_FROM + (1 - PROFILING_FROM) * index / len(running))
            job.profile()
        if not job.awaits_export:
            job.workers.close()  # the next worker may need this one's memory for its trace
    for job in running:
        if job.awaits_export:
            progress("writing the trace of", job.name, 1)
            job.export()
            job.workers.close()
