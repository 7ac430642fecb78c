"""One job in its worker, and what has been measured of it."""

import contextlib
import time
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from pathlib import Path
from typing import Concatenate, ParamSpec, TypeVar

from profiler_suite.analysis.events.unprofiled import OpReading
from profiler_suite.analysis.timing.readings import LineReading
from profiler_suite.analysis.timing.step_times import StepTimes
from profiler_suite.measure import pacing
from profiler_suite.measure.protocol import FinalState, Job, WarmUp, WorkerFailure
from profiler_suite.measure.worker_process import Worker, WorkerSession
from profiler_suite.results.analysis import Schedule, Turn

P = ParamSpec("P")
R = TypeVar("R")


@dataclass
class Measurement:
    """What has been measured of a job. It is filled in as the job proceeds, so that an interruption keeps it."""

    job: Job
    trace_path: Path | None = None
    with_windows: bool = False
    warm_up: WarmUp | None = None
    schedules: list[Schedule] = field(default_factory=list)
    turns: list[Turn] = field(default_factory=list)
    op_readings: list[OpReading] = field(default_factory=list)
    line_readings: list[LineReading] = field(default_factory=list)
    final_state: FinalState | None = None
    profiled: bool = False
    trace_problem: str | None = None
    failure: WorkerFailure | None = None

    @property
    def has_many_tiny_ops(self) -> bool:
        return any(
            pacing.has_many_tiny_ops(reading.events, sum(reading.shown_ms.values())) for reading in self.op_readings
        )


@dataclass
class RunningJob:
    """A job in its worker. A failure is recorded in its measurement, and later calls then do nothing."""

    measurement: Measurement
    worker: Worker
    _turn_seconds: list[float] = field(default_factory=list)
    _light_seconds: list[float] = field(default_factory=list)
    _line_seconds: list[float] = field(default_factory=list)

    @property
    def name(self) -> str:
        return self.measurement.job.optimizer.name

    def call(self, function: Callable[Concatenate[WorkerSession, P], R], *args: P.args, **kwargs: P.kwargs) -> R | None:
        """Return the worker's reply, or None once the job has failed."""
        if self.measurement.failure is None:
            try:
                return self.worker.call(function, *args, **kwargs)
            except WorkerFailure as failure:
                self.measurement.failure = failure
        return None

    @property
    def is_healthy(self) -> bool:
        return self.measurement.failure is None and all(turn.finite for turn in self.measurement.turns[-1:])

    @property
    def seconds_in_windows(self) -> float:
        return sum(self._light_seconds + self._line_seconds)

    def _step_ms(self) -> float:
        recent = self.measurement.turns[-pacing.USUAL_MIN_ROUNDS :]
        return StepTimes(recent, self.measurement.schedules).timing().amortized_ms

    def take_turn(self) -> None:
        with _timed(self._turn_seconds):
            taken = self.call(WorkerSession.turn)
        if taken:
            self.measurement.schedules = taken.schedules
            self.measurement.turns.append(taken.turn)

    def take_windows(self, optimizers: int) -> None:
        """Record the windows that are due. Not on CUDA, where a profile slows later launches, but not kernels."""
        measurement = self.measurement
        job = measurement.job
        if not (measurement.with_windows and self.is_healthy and job.workload_info.environment.device == "cpu"):
            return
        round_ = len(measurement.turns) - 1
        step_ms = self._step_ms()
        limits = sum(self._turn_seconds), job.config.measure.seconds, optimizers
        if round_ == 0 and step_ms > pacing.MIN_TINY_OPS_STEP_MS:
            measurement.op_readings += self.call(WorkerSession.light_window, round_, None) or []
        if pacing.LIGHT_WINDOWS.wants_another(self._light_seconds, *limits) and not measurement.has_many_tiny_ops:
            with _timed(self._light_seconds):
                measurement.op_readings += self.call(WorkerSession.light_window, round_, step_ms) or []
        if pacing.LINE_WINDOWS.wants_another(self._line_seconds, *limits):
            with _timed(self._line_seconds):
                measurement.line_readings += self.call(WorkerSession.line_window, round_, step_ms, with_ops=False) or []

    def profile(self) -> None:
        """Record the stored trace, and then which ops each source line calls."""
        measurement = self.measurement
        step_ms = self._step_ms()
        assert measurement.trace_path is not None
        path = measurement.trace_path.resolve()
        measurement.trace_problem = self.call(WorkerSession.profile, path, step_ms, not measurement.has_many_tiny_ops)
        measurement.profiled = measurement.failure is None and measurement.trace_problem is None
        events = max((reading.events for reading in measurement.op_readings), default=0)
        if measurement.profiled and measurement.with_windows and events <= pacing.MAX_MARKED_EVENTS:
            round_ = len(measurement.turns)
            measurement.line_readings += self.call(WorkerSession.line_window, round_, step_ms, with_ops=True) or []


@contextlib.contextmanager
def _timed(seconds: list[float]) -> Iterator[None]:
    began = time.monotonic()
    yield
    seconds.append(time.monotonic() - began)
