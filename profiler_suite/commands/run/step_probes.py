"""One optimizer's steps in a training loop: which are traced line by line, and what the timed ones come to.

A turn is an iteration in which it steps. Optimizers of one class share a scope, so a turn may have several calls.
Its hooks and other methods are part of its turn. A refresh period tells the kind of each later turn beforehand.
A few of each kind are traced, each after one of its kind has been timed.
"""

import contextlib
import functools
import math
import statistics
import sys
from collections import Counter
from dataclasses import replace
from enum import Enum, auto
from pathlib import Path
from typing import Any

import msgspec
import numpy as np
from torch.profiler import profile

from profiler_suite.analysis.events.closures import with_passes_first
from profiler_suite.analysis.events.communication import with_waits_as_ops
from profiler_suite.analysis.events.line_times import COMPILED_STEP
from profiler_suite.analysis.events.step_kinds import StepKinds, turns_of
from profiler_suite.analysis.events.unprofiled import (
    AnyReading,
    EventCost,
    Observations,
    OpReading,
    mean_call,
    read_steps,
)
from profiler_suite.analysis.findings.settings import CurrentSettings
from profiler_suite.analysis.timing.readings import UNPAIRED, LineReading, true_kind
from profiler_suite.analysis.timing.run_refreshes import RunTimes
from profiler_suite.analysis.timing.step_times import KindTime, StepKind
from profiler_suite.commands.run.first_step import NativeCalls
from profiler_suite.commands.run.refreshes import Refreshes
from profiler_suite.commands.run.stopwatch import MAX_TURNS, IterationTotals, TimedIterations, optimizer_ms
from profiler_suite.config.schema import REMEDY_OPTIONS
from profiler_suite.errors import InputError
from profiler_suite.trace.columns import Array
from profiler_suite.trace.metadata import METADATA_KEY, Recorded
from profiler_suite.trace.scopes import optimizer_steps, scope_of, step_scope_of
from profiler_suite.trace.tree import Trace
from profiler_suite.worker.instruments.event_cost import measure_event_cost
from profiler_suite.worker.instruments.line_probe import LineProbe
from profiler_suite.worker.instruments.optimizer_code import OptimizerCode
from profiler_suite.worker.instruments.profiler import start_light_profile, stop_and_read
from profiler_suite.worker.keywords import keywords_of

UNUSUAL_RATIO = 2  # a step this much slower than the median holds something that the window did not
NOISE_RATIO = 1.25  # up to this, the mean step's distance from the usual one is spread over its ops
NEARBY_TURNS = 300  # of a kind; later ones may no longer be like those in the window
MIN_EARLY_TURNS = 3  # of a kind; the first may set a library up, and their median must not show that
MAX_TRIES = 40  # to trace a refresh that cannot be foreseen
TOO_SHORT = "no step was left after the window to trace its lines; train for longer"


class ProbeMode(Enum):
    """What is measured in a turn after the window."""

    TIME = auto()
    LINES = auto()  # with their ops, where a profile can be taken
    OPS = auto()  # under a light profile


# For the first turns of each kind after the window. Later ones are only timed.
_PLAIN_PLAN = (ProbeMode.TIME, ProbeMode.LINES) * 2 + (ProbeMode.TIME, ProbeMode.OPS) * 3
_REFRESH_PLAN = (ProbeMode.TIME, ProbeMode.LINES) * 2 + (ProbeMode.TIME, ProbeMode.OPS)


class OpProbe:
    """Times the ops of one step under a light profile, on the CPU.

    Recording shapes keeps the allocator from reusing temporaries, so in the window an op that makes one can take ten
    times as long. Here it does not.
    """

    profiles = True

    def __init__(self, scope: str) -> None:
        self._scope = scope
        self._profiler: profile | None = None
        self._calls: list[OpReading] = []

    @functools.cached_property
    def _cost(self) -> EventCost:
        return measure_event_cost(full=False)

    def open(self) -> None:
        with contextlib.suppress(InputError, RuntimeError):
            self._profiler = start_light_profile()
            metadata = msgspec.json.encode(Recorded(marks_iterations=True)).decode()
            self._profiler.add_metadata_json(METADATA_KEY, metadata)

    def close(self, keep: bool = True) -> None:
        profiler = self._profiler
        self._profiler = None
        with contextlib.suppress(InputError, RuntimeError):  # a full disk; the window's ops then serve
            trace = profiler and with_passes_first(with_waits_as_ops(stop_and_read(profiler)))
            if trace and keep and (calls := optimizer_steps(trace).get(self._scope)) is not None:
                self._calls += read_steps(trace, calls, [()] * len(calls), [0] * len(calls), self._cost)

    def close_profile(self) -> None:
        self.close(keep=False)

    def reading(self, round_: int, kind: StepKind) -> OpReading | None:
        calls = self._calls
        self._calls = []
        return replace(calls[0] if len(calls) == 1 else mean_call(calls), round=round_, kind=kind) if calls else None


Probe = LineProbe | OpProbe


def _settings_of(optimizer: Any) -> CurrentSettings:
    groups = getattr(optimizer, "param_groups", None) or [{}]
    settable = keywords_of(optimizer).keys() & groups[0].keys()
    values = {name: groups[0][name] for name in (*REMEDY_OPTIONS, "batch_blocks", "keep_matrices") if name in settable}
    shapes = Counter(tuple(param.shape) for group in groups for param in group.get("params", ()))
    return CurrentSettings(
        {name: value for name, value in values.items() if isinstance(value, int | None)}, shapes=dict(shapes)
    )


class OptimizerSteps:
    """The turns of the optimizers that share one scope, and the readings of the probes on them."""

    def __init__(self, optimizer: Any, started_in: Path) -> None:
        self.optimizer_class = type(optimizer)
        self.own_code = OptimizerCode(optimizer, started_in)
        self.current_settings = _settings_of(optimizer)
        self.scope = scope_of(optimizer)
        self.refreshes = Refreshes(self.scope, optimizer)
        self.turns = self.calls_in_turn = 0
        self.other_work: dict[str, str | None] = {}  # by its scope: the pass that it runs in, if any
        self.probe: Probe | None = None  # of the turn that is under way
        self.fits_in_a_profile = True  # a whole iteration of it does
        self.is_compiled = False
        self.first_calls = NativeCalls()
        self._is_planned = False
        self._window = range(0)  # its turns
        self._probes: dict[tuple[ProbeMode, bool], Probe] = {}
        self._taken: Counter[StepKind] = Counter()
        self._light_readings: list[OpReading] = []
        self._readings: list[LineReading] = []
        self._why_no_lines = TOO_SHORT
        self._tries = 0
        self._calls_in_turns: set[int] = set()

    @property
    def has_probes_left(self) -> bool:
        if not (schedules := self.refreshes.schedules):
            return False
        is_foreseen = any(schedule.regular and schedule.known and schedule.period > 1 for schedule in schedules)
        taken_of_refreshes = min((taken for kind, taken in self._taken.items() if kind), default=0)
        every_step = self.refreshes.kind_of(0) if not is_foreseen else ()
        is_unfinished = is_foreseen and taken_of_refreshes < len(_REFRESH_PLAN)
        return is_unfinished or self._taken[every_step] < len(self._plan_for(every_step)) or self._lacks_lines()

    def _plan_for(self, kind: StepKind) -> tuple[ProbeMode, ...]:
        return _REFRESH_PLAN if kind else _PLAIN_PLAN

    def _lacks_lines(self) -> bool:
        """Return whether to trace more turns, in the hope of an irregular refresh or of a plain step among them."""
        limit_ms = self.refreshes.limit_ms
        if limit_ms == math.inf or self._tries >= MAX_TRIES or self.refreshes.schedules[0].period > MAX_TRIES:
            return False
        return len({self._holds_refresh(reading) for reading in self._readings}) < 2

    def _holds_refresh(self, reading: LineReading) -> bool:
        if (schedule := self.refreshes.schedules[0]).ops and (called := reading.ops):
            return schedule.is_shown_by(called)
        return sum(reading.shown_ms.values()) - sum(reading.cost_ms.values()) > self.refreshes.limit_ms

    def read_window(self, trace: Trace, calls: Array, totals: IterationTotals) -> None:
        """Take the refresh periods that the window shows, and start to probe."""
        if len(self._window) == turns_of(trace, calls)[-1] + 1:
            self.refreshes.read_window(trace, calls, self._window, totals.observed_ms[self.scope])

    def revise(self, timing: TimedIterations, totals: IterationTotals) -> None:
        had_refresh = self.refreshes.has_refresh
        call_ms = np.array(timing.call_ms.get(self.scope, ()))
        times = RunTimes(call_ms, totals.observed_ms[self.scope], totals.first_ms.get(self.scope, 0.0))
        self.refreshes.revise(times, self.turns)
        if self.refreshes.has_refresh and not had_refresh:
            self._taken[0,] = 1  # it is rare, and its time is known

    def probe_for_turn(self, on_cuda: bool, may_profile: bool) -> Probe | None:
        """Choose the turn's probe, once."""
        if not self._is_planned and self.has_probes_left:
            self._is_planned = True
            self.probe = self._probe_for(self._next_mode(), on_cuda, may_profile and self.fits_in_a_profile)
        return self.probe if self.probe and (may_profile or not self.probe.profiles) else None

    def _next_mode(self) -> ProbeMode:
        kind = self.refreshes.kind_of(self.turns + 1)
        taken, plan = self._taken[kind], self._plan_for(kind)
        self._taken[kind] += 1
        if taken < len(plan):
            return plan[taken]
        if taken % 2 and self._lacks_lines():
            self._tries += 1
            return ProbeMode.LINES
        return ProbeMode.TIME

    def _probe_for(self, mode: ProbeMode, on_cuda: bool, may_profile: bool) -> Probe | None:
        if mode is ProbeMode.TIME:
            return None
        if mode is ProbeMode.OPS:
            return self._probes.setdefault((mode, True), OpProbe(self.scope)) if may_profile and not on_cuda else None
        if self.is_compiled:
            self._why_no_lines = COMPILED_STEP
        elif sys.gettrace() is not None:
            self._why_no_lines = "a debugger or a coverage tool is tracing the script, so its lines were not traced"
        elif on_cuda and not may_profile:
            self._why_no_lines = "its steps run inside a pass or a profile, so kernels were not joined to lines"
        else:
            return self._probes.setdefault((mode, may_profile), LineProbe(may_profile, on_cuda))
        return None

    def end_turn(self, is_in_window: bool, is_disturbed: bool) -> tuple[int, int]:
        """Take the probe's reading, and return the turn's number and its count of calls."""
        self.turns += 1
        calls = self.calls_in_turn
        self.calls_in_turn = 0
        self._calls_in_turns.add(calls)
        if is_in_window:
            self._window = range(self.turns - len(self._window), self.turns + 1)
        if isinstance(self.probe, LineProbe):
            lines = self.probe.reading(UNPAIRED - self.turns, (), calls)
            self._readings += [replace(lines, is_disturbed=is_disturbed)] if lines.shown_ms else []
        elif self.probe and (reading := self.probe.reading(UNPAIRED - self.turns, ())) and not is_disturbed:
            self._light_readings.append(reading)
        self.probe = None
        self._is_planned = False
        return self.turns, calls

    @property
    def _has_comparable_turns(self) -> bool:
        return self.turns <= MAX_TURNS and len(self._calls_in_turns) == 1

    def add_rare_turns(self, early: TimedIterations, whole: TimedIterations) -> None:
        """Give the early times the whole run's later turns of each kind that they hold too seldom."""

        def kinds_in(timing: TimedIterations) -> dict[int, StepKind]:
            turns = enumerate(timing.call_ms.get(self.scope, ()), 1)
            return {turn: self.refreshes.kind_of(turn, ms) for turn, ms in turns if not math.isnan(ms)}

        seen = Counter(kinds_in(early).values())
        rare = {turn for turn, kind in kinds_in(whole).items() if seen[kind] < MIN_EARLY_TURNS}
        for label, call_ms in whole.call_ms.items():
            if step_scope_of(label) == self.scope:
                later = list(enumerate(call_ms, 1))[len(early.call_ms[label]) :]
                early.call_ms[label].extend(ms if turn in rare else math.nan for turn, ms in later)

    def is_whole_in(self, timing: TimedIterations) -> bool:
        """Return whether the times of a part of the run give its mean call, with every refresh."""
        if not (timing.calls[self.scope] and self.refreshes.has_refresh):
            return bool(timing.calls[self.scope])
        timed = self.refreshes.with_untimed_kind(self.refreshes.by_kind(timing.call_ms[self.scope]))
        return self._has_comparable_turns and self.refreshes.amortized_ms(timed) is not None

    def mean_call_ms(self, timing: TimedIterations, work: str | None = None) -> float | None:
        """Return the time of a call, which every figure of this optimizer divides up; or None if none was timed.

        With the scope of some `work` outside the step, return that part of it.
        """
        if not timing.calls[self.scope]:
            return None
        mean_ms = timing.steady()[1]
        total_ms = mean_ms.get(work, 0.0) if work else optimizer_ms(mean_ms, self.scope)
        as_timed_ms = total_ms * timing.count / timing.calls[self.scope]
        if not (self.refreshes.has_refresh and self._has_comparable_turns):
            return as_timed_ms
        # Timed turns lack the refreshes that were profiled or traced.
        timed = self.refreshes.with_untimed_kind(self.refreshes.by_kind(timing.call_ms[self.scope]))
        if work:
            work_ms = dict(enumerate(timing.call_ms.get(work, ()), 1)) | {0: as_timed_ms}
            timed = {kind: {turn: work_ms.get(turn, 0.0) for turn in turns} for kind, turns in timed.items()}
        return self.refreshes.amortized_ms(timed) or as_timed_ms

    def observations(self, timing: TimedIterations, kinds: StepKinds, cost: EventCost) -> Observations:
        """Return what was measured outside the window."""
        by_kind = self.refreshes.with_untimed_kind(self.refreshes.by_kind(timing.call_ms.get(self.scope, ())))
        timed = {kind: _typical_time(by_turn) for kind, by_turn in by_kind.items()}
        step_ms = self.mean_call_ms(timing)
        typical_ms = self.refreshes.amortized_ms({kind: {0: time.ms} for kind, time in timed.items()})
        typical_ms = typical_ms or sum(time.ms for time in timed.values())
        if step_ms and typical_ms and 1 / NOISE_RATIO < (scale := step_ms / typical_ms) < NOISE_RATIO:
            timed = {kind: replace(time, ms=time.ms * scale) for kind, time in timed.items()}

        def with_kinds(readings: list[AnyReading]) -> list[AnyReading]:
            due = (replace(reading, kind=self.refreshes.kind_of(UNPAIRED - reading.round)) for reading in readings)
            told = (replace(reading, kind=true_kind(reading, timed, kinds.schedules)) for reading in due)
            return [reading for reading in told if reading.kind in kinds.kinds or len(kinds.schedules) > 1]

        ops, lines = with_kinds(self._light_readings), with_kinds(self._readings)
        return Observations(step_ms, timed, cost, ops, lines, self._why_no_lines)


def _typical_time(by_turn: dict[int, float]) -> KindTime:
    nearby = dict(list(by_turn.items())[:NEARBY_TURNS])
    limit_ms = UNUSUAL_RATIO * statistics.median(nearby.values())
    usual = {turn: ms for turn, ms in nearby.items() if ms <= limit_ms}
    return KindTime(statistics.fmean(usual.values()), usual)
