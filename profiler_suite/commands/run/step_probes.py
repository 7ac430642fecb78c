"""One optimizer's steps in a training loop: which are traced line by line, and what the timed ones come to.

A turn is an iteration in which it steps. Optimizers of one class share a scope, so a turn may have several calls.
The profiled window tells the refresh period, so the kind of each later turn is known beforehand. A few of each kind
are traced, each after one of its kind has been timed.
"""

import contextlib
import functools
import math
import statistics
import sys
from collections import Counter, defaultdict
from collections.abc import Sequence
from dataclasses import replace
from enum import Enum, auto
from inspect import ismethod
from pathlib import Path
from typing import Any

import msgspec
from torch.profiler import profile

from profiler_suite.analysis.events.closures import with_passes_first
from profiler_suite.analysis.events.communication import with_waits_as_ops
from profiler_suite.analysis.events.line_times import COMPILED_STEP
from profiler_suite.analysis.events.step_kinds import StepKinds
from profiler_suite.analysis.events.unprofiled import EventCost, Observations, OpReading, mean_call, read_steps
from profiler_suite.analysis.findings.settings import CurrentSettings
from profiler_suite.analysis.timing.readings import UNPAIRED, LineReading
from profiler_suite.analysis.timing.step_times import KindTime, StepKind, covers, kind_weights
from profiler_suite.config.schema import REMEDY_OPTIONS
from profiler_suite.errors import InputError
from profiler_suite.results.analysis import Schedule
from profiler_suite.trace.metadata import METADATA_KEY, Recorded
from profiler_suite.trace.scopes import optimizer_steps
from profiler_suite.worker.instruments.event_cost import measure_event_cost
from profiler_suite.worker.instruments.line_probe import LineProbe
from profiler_suite.worker.instruments.optimizer_code import OptimizerCode
from profiler_suite.worker.instruments.profiler import start_light_profile, stop_and_read

UNUSUAL_RATIO = 2  # a step this much slower than the median holds something that the window did not
NEARBY_TURNS = 300  # of a kind; later ones may no longer be like those in the window
TOO_SHORT = "no step was left after the window to trace its lines; lower --skip or --steps, or train for longer"


class ProbeMode(Enum):
    """What is measured in a turn after the window."""

    TIME = auto()
    LINES = auto()
    LINES_WITH_OPS = auto()
    OPS = auto()  # under a light profile


# For the first turns of each kind after the window. Later ones are only timed.
_PLAIN_PLAN = (
    *(ProbeMode.TIME, ProbeMode.LINES) * 2,
    *(ProbeMode.TIME, ProbeMode.LINES_WITH_OPS),
    *(ProbeMode.TIME, ProbeMode.OPS) * 3,
    ProbeMode.LINES,
)
_REFRESH_PLAN = (
    *(ProbeMode.TIME, ProbeMode.LINES),
    *(ProbeMode.TIME, ProbeMode.LINES_WITH_OPS),
    *(ProbeMode.TIME, ProbeMode.OPS),
    *(ProbeMode.TIME, ProbeMode.LINES),
)


class OpProbe:
    """Times the ops of one step under a light profile, on the CPU.

    Recording shapes keeps the allocator from reusing temporaries, so in the window an op that makes one can take ten
    times as long. Here it does not.
    """

    profiles = True

    def __init__(self) -> None:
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
            if profiler and (trace := with_passes_first(with_waits_as_ops(stop_and_read(profiler)))) and keep:
                for steps in optimizer_steps(trace).values():
                    self._calls += read_steps(trace, steps[:1], [()], [0], self._cost)

    def close_profile(self) -> None:
        self.close(keep=False)

    def reading(self, round_: int, kind: StepKind) -> OpReading | None:
        calls = self._calls
        self._calls = []
        return replace(calls[0] if len(calls) == 1 else mean_call(calls), round=round_, kind=kind) if calls else None


Probe = LineProbe | OpProbe


def _settings_of(optimizer: Any) -> CurrentSettings:
    groups = getattr(optimizer, "param_groups", None) or [{}]
    values = {name: groups[0][name] for name in (*REMEDY_OPTIONS, "batch_blocks", "keep_matrices") if name in groups[0]}
    shapes = Counter(tuple(param.shape) for group in groups for param in group.get("params", ()))
    return CurrentSettings(
        {name: value for name, value in values.items() if isinstance(value, int | None)}, shapes=dict(shapes)
    )


def _subclass_of(optimizer: Any) -> str | None:
    """Return the type of the optimizer's parameters, if it is one that dispatches their ops in Python."""
    groups = getattr(optimizer, "param_groups", None) or ()
    types = Counter(type(param) for group in groups for param in group.get("params", ()))
    return next(
        (kind.__name__ for kind, _ in types.most_common() if ismethod(getattr(kind, "__torch_dispatch__", None))), None
    )


class OptimizerSteps:
    """The turns of the optimizers that share one scope, and the readings of the probes on them."""

    def __init__(self, optimizer: Any, started_in: Path) -> None:
        self.optimizer_class = type(optimizer)
        self.own_code = OptimizerCode(optimizer, started_in)
        self.current_settings = _settings_of(optimizer)
        self.subclass = _subclass_of(optimizer)
        self.turns = self.calls_in_turn = self.profiled = self.turns_before_window = 0
        self.schedules: Sequence[Schedule] | None = None  # None until the window has been read
        self._probe: Probe | None = None  # of the turn that is under way
        self._probes: dict[ProbeMode, Probe] = {}
        self._taken: Counter[StepKind] = Counter()
        self.light_readings: list[OpReading] = []
        self._readings: list[LineReading] = []
        self._why_no_lines = TOO_SHORT
        self._last_probed_turn = 0

    @property
    def has_probes_left(self) -> bool:
        return self.turns < self._last_probed_turn

    def learn(self, schedules: Sequence[Schedule]) -> None:
        """Take the refresh periods that the window shows, and start to probe."""
        self.schedules = schedules
        self._last_probed_turn = self.turns + len(_PLAIN_PLAN) * math.lcm(
            2, *(schedule.period for schedule in schedules)
        )

    def kind_of(self, turn: int) -> StepKind:
        """Return the schedules that refresh in a turn. A refresh that cannot be foreseen passes for a plain step."""
        return tuple(
            index
            for index, schedule in enumerate(self.schedules or ())
            if schedule.refresh_share
            and schedule.regular
            and schedule.known
            and (turn - self.turns_before_window) % schedule.period == schedule.offset
        )

    def probe_for_call(self, on_cuda: bool, is_compiled: bool, may_profile: bool) -> Probe | None:
        if self.calls_in_turn == 0 and self.has_probes_left:
            self._probe = self._planned_probe(on_cuda, is_compiled, may_profile)
        return self._probe if self._probe and (may_profile or not self._probe.profiles) else None

    def _planned_probe(self, on_cuda: bool, is_compiled: bool, may_profile: bool) -> Probe | None:
        kind = self.kind_of(self.turns + 1)
        taken = self._taken[kind]
        plan = _REFRESH_PLAN if kind else _PLAIN_PLAN
        measure = plan[taken] if taken < len(plan) else ProbeMode.TIME
        with_ops = measure is ProbeMode.LINES_WITH_OPS
        if measure is ProbeMode.TIME:
            return None
        if measure is ProbeMode.OPS:
            return self._probes.setdefault(measure, OpProbe()) if may_profile and not on_cuda else None
        if is_compiled:
            self._why_no_lines = COMPILED_STEP
        elif sys.gettrace() is not None:
            self._why_no_lines = "a debugger or a coverage tool is tracing the script, so its lines were not traced"
        elif (on_cuda or with_ops) and not may_profile:
            self._why_no_lines = "its steps run inside a pass or a profile, so kernels were not joined to lines"
        else:
            return self._probes.setdefault(measure, LineProbe(with_ops, on_cuda))
        return None

    def end_turn(self, is_profiled: bool) -> tuple[int, int]:
        """Take the probe's reading, and return the turn's number and its count of calls."""
        self.turns += 1
        calls = self.calls_in_turn
        self.calls_in_turn = 0
        if is_profiled:
            self.turns_before_window = self.turns - 1 - self.profiled
            self.profiled += 1
        elif self.has_probes_left:
            self._taken[kind := self.kind_of(self.turns)] += 1
            if isinstance(self._probe, LineProbe):
                self._readings.append(self._probe.reading(UNPAIRED - self.turns, kind, calls))
            elif self._probe and (reading := self._probe.reading(UNPAIRED - self.turns, kind)):
                self.light_readings.append(reading)
        self._probe = None
        return self.turns, calls

    def by_kind(self, call_ms: Sequence[float]) -> dict[StepKind, dict[int, float]]:
        timed: dict[StepKind, dict[int, float]] = defaultdict(dict)
        for turn, ms in enumerate(call_ms, 1):
            if not math.isnan(ms):
                timed[self.kind_of(turn)][turn] = ms
        # Turns before the window may still be starting up, so they count only where there are no others.
        return {
            kind: {turn: ms for turn, ms in by_turn.items() if turn > self.turns_before_window}
            or {0: statistics.median(by_turn.values())}
            for kind, by_turn in timed.items()
        }

    def amortized_ms(self, call_ms: Sequence[float]) -> float | None:
        """Return the mean call, with each refresh weighted by its period; None unless all were foreseen and timed."""
        timed = self.by_kind(call_ms)
        if not timed or self.schedules is None or not covers(timed, self.schedules):
            return None
        weights = kind_weights(timed, self.schedules)
        return sum(weight * statistics.fmean(timed[kind].values()) for kind, weight in weights.items())

    def observations(self, call_ms: Sequence[float], kinds: StepKinds, cost: EventCost) -> Observations:
        """Return what was measured outside the window. It has a step time only if each kind there was timed."""
        timed = {kind: _typical_time(by_turn) for kind, by_turn in self.by_kind(call_ms).items()}
        step_ms = self.amortized_ms(call_ms) if timed.keys() >= set(kinds.kinds) else None
        return Observations(step_ms, timed, cost, lines=self._readings, why_no_lines=self._why_no_lines)


def _typical_time(by_turn: dict[int, float]) -> KindTime:
    nearby = dict(list(by_turn.items())[:NEARBY_TURNS])
    limit_ms = UNUSUAL_RATIO * statistics.median(nearby.values())
    usual = {turn: ms for turn, ms in nearby.items() if ms <= limit_ms}
    return KindTime(statistics.fmean(usual.values()), usual)
