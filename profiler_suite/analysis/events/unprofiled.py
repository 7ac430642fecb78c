"""Estimate an optimizer's ops in the step as it runs with no instrument on it, for both `analyze` and `run`."""

import itertools
from collections import defaultdict
from collections.abc import Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any, TypeVar

import numpy as np

from profiler_suite import text
from profiler_suite.analysis.events.breakdown import break_down_steps
from profiler_suite.analysis.events.step_kinds import StepKinds
from profiler_suite.analysis.timing.readings import (
    UNPAIRED,
    CorrectedTimes,
    LineReading,
    Reading,
    amortize,
    correct_times,
    true_kind,
    without_cost,
)
from profiler_suite.analysis.timing.step_times import KindTime, StepKind, kind_weights
from profiler_suite.preconditioners.blocking import SHARED_REFRESH
from profiler_suite.results.common import MAX_REMAINDER, Breakdown
from profiler_suite.trace.categories import Kind
from profiler_suite.trace.columns import Array
from profiler_suite.trace.event_arrays import sum_by, with_descendants
from profiler_suite.trace.scopes import OPTIMIZER_STEP, PHASE_NAMES, REFRESH, under, with_waits_in_shared_ops
from profiler_suite.trace.tree import NS_PER_MS, Trace

AnyReading = TypeVar("AnyReading", bound=Reading[Any])


@dataclass(frozen=True)
class EventCost:
    """What recording one event adds, in nanoseconds."""

    inside_ns: float  # to the event's own time
    op_ns: float  # in all; the rest falls to its parent
    scope_ns: float


# With shapes and memory, where nothing was calibrated. The timed step then tells how far off it is.
TYPICAL_COST = EventCost(inside_ns=300, op_ns=1000, scope_ns=3000)


@dataclass(frozen=True)
class OpReading(Reading[str]):
    """One profiled step, whose rows are the names of its ops and scopes."""

    calls_ns: Mapping[str, Array]  # two rows, shown and cost, with a column a call

    @property
    def ops(self) -> Collection[str]:
        return self.shown_ms.keys()

    @property
    def events(self) -> int:
        return sum(calls.shape[1] for calls in self.calls_ns.values())


def _events_by_name(trace: Trace, steps: Array) -> list[dict[str, Array]]:
    step_of = under(trace, steps)
    events = np.flatnonzero(step_of >= 0)
    # A step may or may not be wrapped in a scope of ours, and a refresh may or may not be shared among threads.
    names = [OPTIMIZER_STEP if name.startswith(OPTIMIZER_STEP) else name for name in trace.names]
    names = [PHASE_NAMES[REFRESH] if name == SHARED_REFRESH else name for name in names]
    first: dict[str, int] = {}
    row = np.array([first.setdefault(name, n) for n, name in enumerate(names)])
    cells = step_of[events].astype(np.int64) * len(names) + row[trace.host.name[events]]
    order = np.argsort(cells, kind="stable")
    distinct, starts = np.unique(cells[order], return_index=True)
    by_step: list[dict[str, Array]] = [{} for _ in steps]
    for cell, calls in zip(distinct.tolist(), np.split(events[order], starts)[1:], strict=True):
        by_step[cell // len(names)][names[cell % len(names)]] = calls
    return by_step


def read_steps(
    trace: Trace, steps: Array, kinds: Sequence[StepKind], rounds: Sequence[int], cost: EventCost
) -> list[OpReading]:
    """Return a reading of each step: its ops' self times, and the profiler's cost in them."""
    trace = with_waits_in_shared_ops(trace)
    whole_ns = np.where(trace.host.kind == Kind.SCOPE, cost.scope_ns, cost.op_ns)
    cost_ns = cost.inside_ns + sum_by(trace.parent, np.maximum(whole_ns - cost.inside_ns, 0), len(whole_ns))
    readings = []
    for events, kind, round_ in zip(_events_by_name(trace, steps), kinds, rounds, strict=True):
        calls = {name: np.array([trace.self_ns[n], cost_ns[n]]) for name, n in events.items()}
        shown_ms, cost_ms = ({name: float(ns[n].sum()) / NS_PER_MS for name, ns in calls.items()} for n in (0, 1))
        readings.append(OpReading(round_, kind, shown_ms, cost_ms, calls))
    return readings


def mean_call(readings: Sequence[OpReading]) -> OpReading:
    """Average the calls of one iteration, which may be those of optimizers of very different sizes."""
    weights: dict[StepKind, float] = {(number,): 1 / len(readings) for number in range(len(readings))}
    shown_ms = amortize(dict(zip(weights, (reading.shown_ms for reading in readings), strict=True)), weights)
    cost_ms = amortize(dict(zip(weights, (reading.cost_ms for reading in readings), strict=True)), weights)
    return OpReading(readings[0].round, readings[0].kind, shown_ms, cost_ms, {})


def device_readings(trace: Trace, steps: Array, kinds: Sequence[StepKind]) -> list[Reading[str]]:
    """Return a reading of each step's kernels. The profiler does not slow them, so there is no cost to remove."""
    launched_ms = sum_by(trace.launching_op, trace.device.duration, len(trace.host)) / NS_PER_MS
    return [
        Reading(number, kind, {name: launched_ms[n].sum() for name, n in events.items()}, {})
        for number, (events, kind) in enumerate(zip(_events_by_name(trace, steps), kinds, strict=True))
    ]


def retimed(
    trace: Trace,
    steps: Array,
    kinds: Sequence[StepKind],
    readings: Mapping[StepKind, Sequence[OpReading]],
    corrected: Mapping[StepKind, CorrectedTimes[str]],
) -> Trace:
    """Return the same tree and shapes, with the corrected time of each name divided among its calls."""
    self_ns = trace.self_ns.astype(np.float64)
    for kind, times in corrected.items():
        by_step = _events_by_name(trace, steps[[other == kind for other in kinds]])
        for name in {name for events in by_step for name in events}:
            calls = [events.get(name, np.array([], np.int64)) for events in by_step]
            events = np.concatenate(calls)
            parts = _typical_call_ns(trace, name, calls, readings[kind], times.cost_factor) + 1
            self_ns[events] = parts / parts.sum() * len(by_step) * times.ms.get(name, 0) * NS_PER_MS
    return _laid_out(trace, np.rint(self_ns).clip(min=1).astype(np.int64))


def _typical_call_ns(
    trace: Trace, name: str, calls: list[Array], readings: Sequence[OpReading], factor: float
) -> Array:
    """Return the time of each of the `calls` of each step. Readings have no shapes, so serve only if steps match."""
    tables = [reading.calls_ns[name] for reading in readings if name in reading.calls_ns]
    matching = [table for table in tables if table.shape[1] == len(calls[0])]
    shape = trace.host.shape
    if not matching or any(not np.array_equal(shape[events], shape[calls[0]]) for events in calls):
        return np.asarray(trace.self_ns[np.concatenate(calls)], np.float64)
    shown, cost = np.median(matching, axis=0)
    return np.tile(without_cost(shown, cost, factor), len(calls))


def _laid_out(trace: Trace, self_ns: Array) -> Trace:
    """Give the events these self times. Parents come first, so each starts after the self time of all earlier ones."""
    start = self_ns.cumsum() - self_ns + 1
    end = start + with_descendants(trace.parent, self_ns).astype(np.int64)
    return replace(trace, host=replace(trace.host, start=start, end=end))


@dataclass
class Observations:
    """What is known of an optimizer's steps beside its trace."""

    step_ms: float | None  # None: its steps could not be timed as the trace holds them
    timed: dict[StepKind, KindTime]
    trace_cost: EventCost  # of the events in that trace
    ops: list[OpReading] = field(default_factory=list)
    lines: list[LineReading] = field(default_factory=list)
    why_no_lines: str | None = None
    folder: Path = field(default_factory=Path)  # source files under it are named from there
    is_sharded: bool = False  # by collectives of ours around the step, which no line holds


def by_kind(
    readings: Iterable[AnyReading], observed: Observations, kinds: StepKinds
) -> dict[StepKind, list[AnyReading]]:
    grouped = defaultdict(list)
    for reading in readings:
        kind = true_kind(reading, observed.timed, kinds.schedules) if reading.cost_ms else reading.kind
        grouped[kind].append(reading)
    return dict(grouped)


def without_profiler(trace: Trace, kinds: StepKinds, observed: Observations) -> tuple[Breakdown, Trace]:
    """Return the step's breakdown, and the trace with the times that it was made from."""
    trace = with_waits_in_shared_ops(trace)
    raw = break_down_steps(trace, kinds.steps, kinds.weights, kinds.refresh)
    if observed.step_ms is None:
        return raw, trace
    if raw.ranked_by == "device":
        step = raw
        grouped = by_kind(device_readings(trace, kinds.steps, kinds.kinds), observed, kinds)
        corrected = {kind: correct_times(readings, None) for kind, readings in grouped.items()}
    else:
        grouped_ops = _op_readings(trace, kinds, observed)
        corrected = {kind: correct_times(readings, observed.timed.get(kind)) for kind, readings in grouped_ops.items()}
        corrected_ms = float(kinds.weights @ [sum(corrected[kind].ms.values()) for kind in kinds.kinds])
        slowdown = 1.0
        if corrected_ms / observed.step_ms > 1 + MAX_REMAINDER:  # no part of a step may take longer than the step
            slowdown = corrected_ms / observed.step_ms
            corrected = {kind: times.scaled(1 / slowdown) for kind, times in corrected.items()}
        trace = retimed(trace, kinds.steps, kinds.kinds, grouped_ops, corrected)
        step = break_down_steps(trace, kinds.steps, kinds.weights, kinds.refresh)
        step.slowdown = slowdown
        step.profiled_ms = raw.profiled_ms
        _count_light_windows(step, raw, observed.ops)
    step.remainder_ms = observed.step_ms - step.ranked_ms
    _add_intervals(step, corrected, kinds)
    return step, trace


def _op_readings(trace: Trace, kinds: StepKinds, observed: Observations) -> dict[StepKind, list[OpReading]]:
    """Return each kind's readings: from the light windows where they hold it, and otherwise from the trace."""
    light = by_kind(observed.ops, observed, kinds)
    lacking = [n for n, kind in enumerate(kinds.kinds) if kind not in light]
    rounds = [UNPAIRED - int(n if kinds.turns is None else kinds.turns[n]) for n in lacking]
    readings = read_steps(trace, kinds.steps[lacking], [kinds.kinds[n] for n in lacking], rounds, observed.trace_cost)
    if kinds.turns is not None:
        readings = [mean_call(list(turn)) for _, turn in itertools.groupby(readings, lambda reading: reading.round)]
    return {
        kind: light.get(kind) or [read for read in readings if read.kind == kind] for kind in dict.fromkeys(kinds.kinds)
    }


def _count_light_windows(step: Breakdown, raw: Breakdown, readings: Sequence[OpReading]) -> None:
    """Count each call once for each light window, and keep the fastest time that the full one shows for it."""
    repeats = max(1, len({max(reading.round, UNPAIRED) for reading in readings}))
    fastest_ms = {(op.name, inputs.signature): inputs.fastest_ms for op in raw.ops for inputs in op.inputs}
    step.steps_seen *= repeats
    for op in step.ops:
        for inputs in op.inputs:
            inputs.seen *= repeats
            inputs.fastest_ms = min(inputs.fastest_ms, fastest_ms[op.name, inputs.signature])


def _add_intervals(step: Breakdown, corrected: dict[StepKind, CorrectedTimes[str]], kinds: StepKinds) -> None:
    """Give each op an interval, if every kind of step was read in several rounds."""
    if not all(times.interval_ms for times in corrected.values()):
        return
    weights = kind_weights(corrected, kinds.schedules)
    intervals = {kind: times.interval_ms.items() for kind, times in corrected.items()}
    low, high = (
        amortize({kind: {name: ends[side] for name, ends in rows} for kind, rows in intervals.items()}, weights)
        for side in (0, 1)
    )
    for op in step.ops:
        op.self_ci_ms = min(low.get(op.name, 0), op.self_ms), max(high.get(op.name, 0), op.self_ms)


def remainder_warning(step: Breakdown, remedy: str = "measure again on a quiet machine") -> list[str]:
    if step.remainder_ms is None or not step.is_unreconciled:
        return []
    ops_ms, timed_ms = step.ranked_ms * step.slowdown, step.ranked_ms + step.remainder_ms
    return [
        f"its ops take {text.duration(ops_ms)} and cannot be reconciled with the timed step of "
        f"{text.duration(timed_ms)}{', so they were scaled down' if step.slowdown > 1 else ''}; {remedy}"
    ]
