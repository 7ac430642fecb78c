"""One job in its workers, and what has been measured of it."""

import contextlib
import statistics
import time
from collections import defaultdict
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from pathlib import Path
from typing import Concatenate, ParamSpec, TypeVar

from profiler_suite.analysis.events.unprofiled import OpReading
from profiler_suite.analysis.timing.annealing import STRETCH_STARTS, Annealing, has_changed
from profiler_suite.analysis.timing.readings import LineReading
from profiler_suite.analysis.timing.step_times import StepTimes
from profiler_suite.errors import InputError
from profiler_suite.files import write_file
from profiler_suite.measure import pacing
from profiler_suite.measure.protocol import FinalState, Job, ProfiledSteps, WarmUp, WorkerFailure
from profiler_suite.measure.sharding import job_on_rank
from profiler_suite.measure.worker_group import WorkerGroup
from profiler_suite.measure.worker_process import Worker, WorkerSession
from profiler_suite.results.analysis import Schedule, Turn
from profiler_suite.results.common import MISLEADING_SLOWDOWN
from profiler_suite.results.store import TRACE_SUFFIX

P = ParamSpec("P")
R = TypeVar("R")


@dataclass
class Measurement:
    """What has been measured of a job. It is filled in as the job proceeds, so that an interruption keeps it.

    On several ranks, `ranks` has each one's own. The job's has the slowest rank's turns, and else the first rank's.
    """

    job: Job
    trace_path: Path | None = None
    with_windows: bool = False
    warm_up: WarmUp | None = None
    annealing: Annealing | None = None
    schedules: list[Schedule] = field(default_factory=list)
    turns: list[Turn] = field(default_factory=list)
    turns_behind_passes: list[Turn] = field(default_factory=list)  # on CUDA, of what a step adds to an iteration
    counted_calls: tuple[int, float] = 0, 0.0  # on CUDA, where there are no readings: a step's op calls and its time
    op_readings: list[OpReading] = field(default_factory=list)
    line_readings: list[LineReading] = field(default_factory=list)
    final_state: FinalState | None = None
    profile: ProfiledSteps | None = None
    failure: WorkerFailure | None = None
    rank: int | None = None
    ranks: list["Measurement"] = field(default_factory=list)

    def __post_init__(self) -> None:
        if self.job.config.ranks > 1 and self.rank is None:
            path = self.trace_path
            for rank in range(self.job.config.ranks):
                own_path = path and path.with_name(f"{path.name.removesuffix(TRACE_SUFFIX)}-rank{rank}{TRACE_SUFFIX}")
                self.ranks.append(Measurement(job_on_rank(self.job, rank), own_path, rank=rank))

    @property
    def by_rank(self) -> list["Measurement"]:
        return self.ranks or [self]

    def follow_ranks(self) -> None:
        """Bring the job's fields up to date with those of its ranks."""
        if not self.ranks:
            return
        first = self.ranks[0]
        self.warm_up, self.schedules, self.final_state = first.warm_up, first.schedules, first.final_state
        self.op_readings, self.line_readings, self.profile = first.op_readings, first.line_readings, first.profile
        self.annealing = first.annealing
        if first.turns:
            self.turns = max(
                self.ranks, key=lambda own: StepTimes(own.turns, own.schedules).timing().amortized_ms
            ).turns

    @property
    def profiled(self) -> bool:
        return self.profile is not None and self.profile.problem is None

    @property
    def profile_waited_share(self) -> float:
        """The wait for a core in the stored trace's worst kind of step, of those that no undisturbed window holds."""
        if self.profile is None or self.is_on_cuda:
            return 0.0  # kernels take no longer for it
        calm = {reading.kind for reading in self.op_readings if not reading.is_disturbed}
        shares = defaultdict(list)
        for sample in self.profile.samples:
            if sample.due not in calm:
                shares[sample.due].append(sample.waited_ms / sample.ms if sample.is_disturbed else 0.0)
        return max(map(statistics.median, shares.values()), default=0.0)

    @property
    def call_counts(self) -> list[tuple[int, float]]:
        """The events and the time of each step that was counted, on any rank."""
        readings = (reading for own in self.by_rank for reading in own.op_readings)
        return [own.counted_calls for own in self.by_rank] + [(it.events, sum(it.shown_ms.values())) for it in readings]

    @property
    def has_many_tiny_ops(self) -> bool:
        return any(pacing.has_many_tiny_ops(*counted) for counted in self.call_counts)

    @property
    def is_on_cuda(self) -> bool:
        return self.job.workload_info.environment.device != "cpu"


@dataclass
class RunningJob:
    """A job in its workers. A failure is recorded in its measurement, and later calls then do nothing."""

    measurement: Measurement
    workers: WorkerGroup
    awaits_export: bool = False
    _turn_seconds: list[float] = field(default_factory=list)
    _light_seconds: list[float] = field(default_factory=list)
    _line_seconds: list[float] = field(default_factory=list)

    @property
    def name(self) -> str:
        return self.measurement.job.optimizer.name

    def call(
        self, function: Callable[Concatenate[WorkerSession, P], R], *args: P.args, **kwargs: P.kwargs
    ) -> Iterator[tuple[Measurement, R]]:
        """Yield each rank's measurement with its worker's reply, to be entered there; none once the job has failed."""
        measurement = self.measurement
        if measurement.failure is not None:
            return
        try:
            replies = self.workers.call(function, *args, **kwargs)
        except WorkerFailure as failure:
            measurement.failure = failure
            return
        yield from zip(measurement.by_rank, replies, strict=True)
        measurement.follow_ranks()

    def build(self) -> None:
        list(self.call(WorkerSession.build, self.measurement.job))

    def read_final_state(self) -> None:
        for own, final_state in self.call(WorkerSession.final_state):
            own.final_state = final_state

    @property
    def is_healthy(self) -> bool:
        return self.measurement.failure is None and all(turn.finite for turn in self.measurement.turns[-1:])

    @property
    def seconds_in_windows(self) -> float:
        return sum(self._light_seconds + self._line_seconds)

    @property
    def needs_retake(self) -> bool:
        """Whether other work has disturbed too many of its timed steps, or all profiled ones of some kind."""
        measurement = self.measurement
        if not self.is_healthy or not measurement.turns:
            return False
        return StepTimes(measurement.turns, measurement.schedules).timing().is_busy or self._calm_windows() is None

    def _calm_windows(self) -> int | None:
        """Count the light windows in which the worst kind of step was undisturbed. Return None if it never was."""
        readings = self.measurement.op_readings
        rounds = {(reading.kind, reading.round) for reading in readings if not reading.is_disturbed}
        counts = [sum(kind == other for other, _ in rounds) for kind in {reading.kind for reading in readings}]
        return None if 0 in counts else min(counts, default=0)

    def _step_ms(self) -> float:
        recent = self.measurement.turns[-pacing.USUAL_MIN_ROUNDS :]
        return StepTimes(recent, self.measurement.schedules).timing().amortized_ms

    def warm_up(self) -> None:
        """Bring the optimizer to its steady state: past any annealing of its refreshes, if that is near enough."""
        measurement = self.measurement
        job = measurement.job
        for own, warmed in self.call(WorkerSession.warm_up):
            own.warm_up = warmed
        first = measurement.warm_up
        stretches = []
        if first and first.may_anneal and job.looks_ahead:
            with contextlib.suppress(WorkerFailure), Worker(job.tree) as worker:  # it may not take a tiny tensor
                stretches = worker.call(WorkerSession.look_ahead, job, pacing.LOOK_AHEAD_S)
        if first and len(stretches) > 1 and has_changed(stretches[0], stretches[-1]):
            is_falling = sum(map(sum, stretches[-1])) < sum(map(sum, stretches[0]))
            for own, settled in self.call(WorkerSession.settle, first, pacing.MAX_SETTLING_S):
                own.warm_up, by_step, early_ms = settled or (own.warm_up, STRETCH_STARTS[len(stretches) - 1], None)
                own.annealing = Annealing(is_falling, by_step, early_ms)
        self.read_final_state()

    def take_turn(self) -> None:
        with _timed(self._turn_seconds):
            for own, taken in self.call(WorkerSession.turn):
                own.schedules = taken.schedules
                own.turns.append(taken.turn)
        if self._has_queued_passes():
            for own, taken in self.call(WorkerSession.turn, True):
                own.turns_behind_passes.append(taken.turn)

    def _has_queued_passes(self) -> bool:
        """Whether a device may still be in the backward pass when the step begins. Ranks wait for gradients there."""
        measurement = self.measurement
        if not (self.is_healthy and measurement.is_on_cuda) or measurement.ranks:
            return False
        return measurement.turns[-1].samples[-1].forward_backward_ms is not None

    def _take_light_window(self, round_: int, step_ms: float | None) -> None:
        for own, readings in self.call(WorkerSession.light_window, round_, step_ms):
            own.op_readings += readings

    def take_windows(self, optimizers: int) -> None:
        """Record the windows that are due. Not on CUDA, where a profile slows later launches, but not kernels."""
        measurement = self.measurement
        job = measurement.job
        if not (measurement.with_windows and self.is_healthy) or measurement.is_on_cuda:
            return
        round_ = len(measurement.turns) - 1
        step_ms = self._step_ms()
        limits = sum(self._turn_seconds), job.config.measure.seconds_each, optimizers
        if round_ == 0 and step_ms > pacing.MIN_TINY_OPS_STEP_MS:
            self._take_light_window(round_, None)
        if StepTimes(measurement.turns[-1:], measurement.schedules).timing().is_busy:
            return  # so would the windows be
        is_wanted = pacing.LIGHT_WINDOWS.wants_another(self._calm_windows() or 0, sum(self._light_seconds), *limits)
        if is_wanted and not measurement.has_many_tiny_ops:
            with _timed(self._light_seconds):
                self._take_light_window(round_, step_ms)
        if pacing.LINE_WINDOWS.wants_another(len(self._line_seconds), sum(self._line_seconds), *limits):
            self._take_line_window(round_, step_ms)

    def _take_line_window(self, round_: int, step_ms: float, with_ops: bool = True) -> None:
        measurement = self.measurement
        with_ops &= all(events <= pacing.MAX_MARKED_EVENTS for events, _ in measurement.call_counts)
        if measurement.is_on_cuda and not with_ops:
            return  # a line's time there is that of its ops' kernels
        with _timed(self._line_seconds):
            for own, readings in self.call(WorkerSession.line_window, round_, step_ms, with_ops):
                own.line_readings += readings

    def profile(self) -> None:
        """Record the stored trace, and the source lines that no window between the turns has given."""
        measurement = self.measurement
        step_ms = self._step_ms()
        if measurement.is_on_cuda and step_ms > pacing.MIN_TINY_OPS_STEP_MS:
            for own, counted in self.call(WorkerSession.count_calls):
                own.counted_calls = counted
        # An irregular refresh may need a second window, which only the written trace shows.
        is_regular = all(schedule.regular for schedule in measurement.schedules)
        if measurement.has_many_tiny_ops and is_regular and not measurement.is_on_cuda:
            self._take_late_line_windows(step_ms)
            list(self.call(WorkerSession.record_and_retire, step_ms))
            self.awaits_export = True
            return
        _store_traces(self.call(WorkerSession.profile, self._first_trace(), step_ms, not measurement.has_many_tiny_ops))
        if measurement.profiled:
            self._take_late_line_windows(step_ms)

    def export(self) -> None:
        """Write a very large trace. That takes torch ten times the memory of recording it, so it is left until last."""
        _store_traces(self.call(WorkerSession.export, self._first_trace()))

    def _first_trace(self) -> Path:
        path = self.measurement.by_rank[0].trace_path
        assert path is not None
        return path.resolve()

    def _take_late_line_windows(self, step_ms: float) -> None:
        measurement = self.measurement
        for _ in range(pacing.MAX_LATE_LINE_WINDOWS if measurement.with_windows else 0):
            if self.is_healthy and (not self._line_seconds or self._lines_lack_a_refresh()):
                self._take_line_window(len(measurement.turns), step_ms)
        if self.is_healthy and self._profiler_misleads():
            self._take_line_window(len(measurement.turns), step_ms, with_ops=False)

    def _profiler_misleads(self) -> bool:
        """Whether steps take far longer under the profiler than its cost explains, so that lines are best without."""
        timed = StepTimes(self.measurement.turns, self.measurement.schedules).by_kind()
        slowdowns = [
            (sum(reading.shown_ms.values()) - sum(reading.cost_ms.values())) / timed[reading.kind].ms
            for reading in self.measurement.op_readings
            if reading.kind in timed and not reading.is_disturbed
        ]
        return statistics.median(slowdowns or [1]) > MISLEADING_SLOWDOWN

    def _lines_lack_a_refresh(self) -> bool:
        """Whether an irregular refresh has missed all traced steps, as their ops show."""
        called = {op for reading in self.measurement.line_readings for op in reading.ops or ()}
        return bool(called) and any(its.ops and not its.is_shown_by(called) for its in self.measurement.schedules)


def _store_traces(replies: Iterator[tuple[Measurement, ProfiledSteps]]) -> None:
    for own, profiled in replies:
        own.profile = profiled
        if profiled.trace and own.trace_path:
            try:
                write_file(own.trace_path, profiled.trace)
            except InputError as error:
                profiled.problem = str(error)
            profiled.trace = b""


@contextlib.contextmanager
def _timed(seconds: list[float]) -> Iterator[None]:
    began = time.monotonic()
    yield
    seconds.append(time.monotonic() - began)
