"""Read a trace's steps as times by op, and give a trace the times that it would have without the profiler."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace

import numpy as np

from profiler_suite.analysis.timing.readings import CorrectedTimes, Reading, amortize, without_cost
from profiler_suite.analysis.timing.weights import StepKind
from profiler_suite.trace.categories import Kind
from profiler_suite.trace.columns import Array
from profiler_suite.trace.event_arrays import sum_by, with_descendants
from profiler_suite.trace.scopes import OPTIMIZER_STEP, under
from profiler_suite.trace.tree import NS_PER_MS, Trace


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
    def events(self) -> int:
        return sum(calls.shape[1] for calls in self.calls_ns.values())


def _events_by_name(trace: Trace, steps: Array) -> list[dict[str, Array]]:
    """Return each step's events, by name."""
    step_of = under(trace, steps)
    events = np.flatnonzero(step_of >= 0)
    # A step may or may not be wrapped in a scope of ours, so all such scopes are one row.
    names = [OPTIMIZER_STEP if name.startswith(OPTIMIZER_STEP) else name for name in trace.names]
    row = np.array([names.index(name) if name == OPTIMIZER_STEP else n for n, name in enumerate(names)])
    cells = step_of[events].astype(np.int64) * len(names) + row[trace.host.name[events]]
    order = np.argsort(cells, kind="stable")
    distinct, first = np.unique(cells[order], return_index=True)
    by_step: list[dict[str, Array]] = [{} for _ in steps]
    for cell, calls in zip(distinct.tolist(), np.split(events[order], first)[1:], strict=True):
        by_step[cell // len(names)][names[cell % len(names)]] = calls
    return by_step


def read_steps(
    trace: Trace, steps: Array, kinds: Sequence[StepKind], rounds: Sequence[int], cost: EventCost
) -> list[OpReading]:
    """Return a reading of each step: its ops' self times, and the profiler's cost in them."""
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
