"""Remove an instrument's cost from the times that it shows for the rows of a step: its ops, or its lines.

A profiler or a tracer costs so much an event, whatever the event lasts, so that cost is taken from each row by its
events. Only what is left, the machine's changing speed, is spread over all rows alike.
"""

import math
from collections import defaultdict
from collections.abc import Collection, Hashable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Generic, NamedTuple, TypeVar

import numpy as np
from numpy.typing import NDArray

from profiler_suite.analysis.timing.confidence import MAD_TO_DEVIATION, next_run_interval
from profiler_suite.analysis.timing.step_times import KindTime, StepKind
from profiler_suite.preconditioners.blocking import SHARED_REFRESH
from profiler_suite.results.analysis import Schedule
from profiler_suite.results.common import OUTSIDE_OPS
from profiler_suite.trace.categories import Kind
from profiler_suite.trace.event_arrays import lookup
from profiler_suite.trace.scopes import with_compiled_graphs_as_ops
from profiler_suite.trace.tree import NS_PER_MS, Trace

# How far each may be off. A gap between an observed step and a timed one is divided in the ratio of their squares.
MIN_SPEED_ERROR = 0.03
COST_ERROR = 0.5
# Within a real step, an event may cost much more than in a loop, whose code stays in the cache.
COST_FACTORS = np.linspace(0.25, 4, 76)
MIN_KEPT_SHARE = 0.02  # of what a row showed
# The ranges of the observed and the timed rounds may be this far apart. Few rounds show little of the noise.
MIN_GAP = 0.1
ONE_MOMENT_GAP = 0.45
MAX_SCALE = 2  # however noisy the rounds are
UNPAIRED = -1  # rounds from this one down number steps that were seen at one time, with no timed turn beside them

Times = NDArray[np.float64]
Row = TypeVar("Row", bound=Hashable)

MARK = "profsuite line "  # a scope recorded as a traced line ends; its number in the tracer's list follows


@dataclass(frozen=True)
class Reading(Generic[Row]):
    """One step's measured time for each op or line, and the instrument's calibrated cost within it."""

    round: int
    kind: StepKind
    shown_ms: Mapping[Row, float]
    cost_ms: Mapping[Row, float]
    is_disturbed: bool = field(default=False, kw_only=True)  # the step waited for a core

    @property
    def ops(self) -> Collection[str] | None:
        """The names of the ops that the step called, if they are known."""
        return None


@dataclass(frozen=True)
class CorrectedTimes(Generic[Row]):
    """The rows of one kind of step, without the instrument's cost."""

    ms: dict[Row, float]
    interval_ms: dict[Row, tuple[float, float]]  # empty after a single round
    cost_factor: float

    def scaled(self, factor: float) -> "CorrectedTimes[Row]":
        intervals = {row: (factor * low, factor * high) for row, (low, high) in self.interval_ms.items()}
        return CorrectedTimes({row: factor * ms for row, ms in self.ms.items()}, intervals, self.cost_factor)


def without_cost(shown: Times, cost: Times, factor: float) -> Times:
    return np.maximum(shown - factor * cost, MIN_KEPT_SHARE * shown)


def correct_times(readings: Sequence[Reading[Row]], timed: KindTime | None) -> CorrectedTimes[Row]:
    """Correct readings of one kind to match the timed step. With none timed, only remove the calibrated cost."""
    rows = list(dict.fromkeys(row for reading in readings for row in reading.shown_ms))
    rounds = sorted({reading.round for reading in readings})
    round_of = np.array([reading.round for reading in readings])

    def by_round(values: Iterable[Mapping[Row, float]]) -> Times:
        table = np.array([[by_row.get(row, 0.0) for row in rows] for by_row in values])
        return np.array([_typical(table[round_of == n]) for n in rounds])

    shown = by_round(reading.shown_ms for reading in readings)
    cost = _typical(by_round(reading.cost_ms for reading in readings))
    factor = _cost_factor(_typical(shown), cost, timed, rounds) if timed else 1.0
    samples = without_cost(shown, cost, factor)
    typical = _typical(samples)
    scale = 1.0  # unless the rows can be reconciled with the timed step, and so are made to add up to it
    if timed and _is_near(typical.sum(), samples.sum(axis=1), timed, rounds):
        scale = timed.ms / typical.sum()
    ms = dict(zip(rows, (scale * typical).tolist(), strict=True))
    intervals = map(next_run_interval, ms.values(), samples.T.tolist()) if len(rounds) > 1 else ()
    return CorrectedTimes(ms, dict(zip(rows, intervals, strict=False)), factor)


def typical_rows(tables: Sequence[Mapping[Row, float]]) -> dict[Row, float]:
    """Return each row's typical value over several readings. One that lacks a row has 0 there."""
    rows = list(dict.fromkeys(row for table in tables for row in table))
    typical = _typical(np.array([[table.get(row, 0.0) for row in rows] for table in tables]))
    return dict(zip(rows, typical.tolist(), strict=True))


def fitted_to(total_ms: float, shown_ms: Mapping[Row, float], cost_ms: Mapping[Row, float]) -> dict[Row, float]:
    """Return the rows without the instrument's cost, scaled to add up to a known time."""
    shown, cost = (np.array([table.get(row, 0.0) for row in shown_ms]) for table in (shown_ms, cost_ms))
    if not total_ms or not shown.any():
        return {}
    kept = without_cost(shown, cost, _cost_factor(shown, cost, KindTime(total_ms, {0: total_ms}), [0]))
    return dict(zip(shown_ms, (kept * total_ms / kept.sum()).tolist(), strict=True))


def _typical(table: Times) -> Times:
    """Return each column's median; of two values the lower, since an interruption only adds."""
    return np.asarray(table.min(axis=0) if len(table) == 2 else np.median(table, axis=0))


def _cost_factor(shown: Times, cost: Times, timed: KindTime, rounds: list[int]) -> float:
    """Estimate how many times their calibrated cost the events took, from the gap to the timed step."""
    if not cost.any():
        return 1.0
    every_ms = np.array(list(timed.by_round.values()))
    beside_ms = float(_typical(np.array([timed.by_round[n] for n in rounds if n in timed.by_round] or every_ms)))
    spread = MAD_TO_DEVIATION * np.median(np.abs(every_ms / np.median(every_ms) - 1))
    speed_variance = (max(MIN_SPEED_ERROR, spread / math.sqrt(len(rounds))) * beside_ms) ** 2
    cost_variance = (COST_ERROR * cost.sum()) ** 2
    gap_ms = without_cost(shown, cost, 1).sum() - beside_ms
    wanted_ms = beside_ms + gap_ms * speed_variance / (cost_variance + speed_variance)
    totals_ms = np.array([without_cost(shown, cost, factor).sum() for factor in COST_FACTORS])
    return float(np.interp(-wanted_ms, -totals_ms, COST_FACTORS))


def _is_near(typical_ms: float, rounds_ms: Times, timed: KindTime, rounds: list[int]) -> bool:
    """Whether the observed and the timed rounds are near enough for noise to explain the gap."""
    moments = len({max(n, UNPAIRED) for n in rounds})
    limit = 1 + max(MIN_GAP, ONE_MOMENT_GAP / moments)
    timed_ms = [timed.ms, *timed.by_round.values()]
    ranges_meet = rounds_ms.min() <= limit * max(timed_ms) and min(timed_ms) <= limit * rounds_ms.max()
    return bool(ranges_meet) and timed.ms / MAX_SCALE < typical_ms < timed.ms * MAX_SCALE


def amortize(by_kind: Mapping[StepKind, Mapping[Row, float]], weights: Mapping[StepKind, float]) -> dict[Row, float]:
    """Return each row's weighted sum over the kinds of step."""
    totals: dict[Row, float] = defaultdict(float)
    for kind, rows in by_kind.items():
        for row, ms in rows.items():
            totals[row] += weights[kind] * ms
    return dict(totals)


def true_kind(reading: Reading[Row], timed: Mapping[StepKind, KindTime], schedules: Sequence[Schedule]) -> StepKind:
    """Return a reading's kind. An irregular refresh is told by its ops, or else by its time without the cost."""

    def regular_part(kind: StepKind) -> StepKind:
        return tuple(index for index in kind if schedules[index].regular)

    irregular = {index: schedule for index, schedule in enumerate(schedules) if not schedule.regular}
    if not irregular:
        return reading.kind
    if (called := reading.ops) and all(schedule.ops for schedule in irregular.values()):
        return regular_part(reading.kind) or tuple(n for n, other in irregular.items() if other.is_shown_by(called))
    ms = sum(reading.shown_ms.values()) - sum(reading.cost_ms.values())
    alike = [kind for kind in timed if regular_part(kind) == regular_part(reading.kind)]
    return min(alike, key=lambda kind: abs(timed[kind].ms - ms), default=reading.kind)


class SourceLine(NamedTuple):
    """A line of source, with the function that holds it."""

    file: str
    line: int
    function: str
    first: int  # of the function
    last: int


NO_LINE = SourceLine(
    "", 0, "", 0, 0
)  # for time with none of the optimizer's code around it, as when a whole step is compiled


class ListCall(NamedTuple):
    """A call of a foreach or fused op, with the shapes in each of its lists."""

    op: str
    lists: tuple[tuple[tuple[int, ...], ...], ...]
    dtype: str | None  # None: they differ, or the tensors are of a subclass


@dataclass(frozen=True)
class LineReading(Reading[SourceLine]):
    """One traced step. Where the profiler ran too there are `ops_ms`, which are part of the lines' times."""

    compiled: frozenset[SourceLine] = frozenset()  # those that call compiled code
    ops_ms: Mapping[SourceLine, Mapping[str, float]] = field(default_factory=dict)
    largest: tuple[int, SourceLine] = (0, NO_LINE)  # allocation: its bytes and its line
    list_calls: tuple[ListCall, ...] = ()  # in order; noted only on a device

    @property
    def ops(self) -> Collection[str] | None:
        return {op for ops in self.ops_ms.values() for op in ops} or None


def ops_by_mark(trace: Trace, on_device: bool) -> dict[int, dict[str, float]]:
    """Return, for each line, the milliseconds of each op that it called; on a device, of that op's kernels."""
    trace = with_compiled_graphs_as_ops(trace)
    host = trace.host
    marks = np.flatnonzero(trace.starting_with(MARK))
    marks = marks[np.argsort(host.start[marks], kind="stable")]
    if on_device:
        launched = trace.launch >= 0
        callers = trace.launch[launched]
        ops = trace.launching_op[launched]
        ns = trace.device.duration[launched]
    else:
        # Here marks follow the wait for other threads, so no op has taken it. It is still not the line's own time.
        callers = ops = np.flatnonzero((host.kind == Kind.OP) | trace.named(SHARED_REFRESH.__eq__))
        ns = trace.self_ns[ops]
    following = np.searchsorted(host.start[marks], host.start[callers])
    inside = following < len(marks)
    pairs = np.stack([host.name[marks][following[inside]], lookup(host.name, ops[inside])])
    distinct, pair_of = np.unique(pairs, axis=1, return_inverse=True)
    total_ms = np.bincount(pair_of.ravel(), ns[inside]) / NS_PER_MS
    by_mark: dict[int, dict[str, float]] = defaultdict(dict)
    for (mark, op), ms in zip(distinct.T.tolist(), total_ms.tolist(), strict=True):
        by_mark[int(trace.names[mark].removeprefix(MARK))][trace.names[op] if op >= 0 else OUTSIDE_OPS] = ms
    return dict(by_mark)
