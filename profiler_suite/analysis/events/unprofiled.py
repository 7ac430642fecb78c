"""An optimizer's ops and lines in the step as it runs with no instrument on it. `analyze` and `run` both come here."""

import itertools
from collections import defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, TypeVar

from profiler_suite import text
from profiler_suite.analysis.events.breakdown import break_down_steps
from profiler_suite.analysis.events.optimizer_steps import StepKinds
from profiler_suite.analysis.events.retiming import (
    EventCost,
    OpReading,
    device_readings,
    mean_call,
    read_steps,
    retimed,
)
from profiler_suite.analysis.timing.line_readings import LineReading
from profiler_suite.analysis.timing.readings import (
    UNPAIRED,
    CorrectedTimes,
    Reading,
    amortize,
    correct_times,
    true_kind,
)
from profiler_suite.analysis.timing.step_times import KindTime
from profiler_suite.analysis.timing.weights import StepKind, kind_weights
from profiler_suite.results.common import Breakdown
from profiler_suite.trace.tree import Trace

AnyReading = TypeVar("AnyReading", bound=Reading[Any])


@dataclass
class Observations:
    """What is known of an optimizer's steps beside its trace."""

    step_ms: float | None  # None: its steps could not be timed as the trace holds them
    timed: dict[StepKind, KindTime]
    trace_cost: EventCost  # of the events in that trace
    ops: list[OpReading] = field(default_factory=list)
    lines: list[LineReading] = field(default_factory=list)
    why_no_lines: str | None = None
    line_doubts: list[str] = field(default_factory=list)
    folder: Path = field(default_factory=Path)  # source files under it are named from there


def by_kind(readings: Iterable[AnyReading], seen: Observations, kinds: StepKinds) -> dict[StepKind, list[AnyReading]]:
    grouped = defaultdict(list)
    for reading in readings:
        grouped[true_kind(reading, seen.timed, kinds.schedules) if reading.cost_ms else reading.kind].append(reading)
    return dict(grouped)


def without_profiler(trace: Trace, kinds: StepKinds, seen: Observations) -> tuple[Breakdown, Trace]:
    """The step's breakdown, and the trace with the times that it was made from."""
    raw = break_down_steps(trace, kinds.steps, kinds.weights, kinds.refresh)
    if seen.step_ms is None:
        return raw, trace
    if raw.ranked_by == "device":
        step = raw
        grouped = by_kind(device_readings(trace, kinds.steps, kinds.kinds), seen, kinds)
        settled = {kind: correct_times(readings, None) for kind, readings in grouped.items()}
        step.remainder_ms = seen.step_ms - step.ranked_ms
    else:
        readings = _op_readings(trace, kinds, seen)
        settled = {kind: correct_times(own, seen.timed.get(kind)) for kind, own in readings.items()}
        trace = retimed(trace, kinds.steps, kinds.kinds, readings, settled)
        step = break_down_steps(trace, kinds.steps, kinds.weights, kinds.refresh)
        step.profiled_ms = raw.profiled_ms
        step.remainder_ms = seen.step_ms - step.ranked_ms
        _count_sightings(step, raw, seen.ops)
    _add_intervals(step, settled, kinds)
    return step, trace


def _op_readings(trace: Trace, kinds: StepKinds, seen: Observations) -> dict[StepKind, list[OpReading]]:
    """The light windows' where they hold a kind, and otherwise the trace's own steps."""
    light = by_kind(seen.ops, seen, kinds)
    lacking = [n for n, kind in enumerate(kinds.kinds) if kind not in light]
    own = defaultdict(list)
    rounds = [UNPAIRED - int(n if kinds.turns is None else kinds.turns[n]) for n in lacking]
    readings = read_steps(trace, kinds.steps[lacking], [kinds.kinds[n] for n in lacking], rounds, seen.trace_cost)
    if kinds.turns is not None:
        readings = [mean_call(list(turn)) for _, turn in itertools.groupby(readings, lambda one: one.round)]
    for reading in readings:
        own[reading.kind].append(reading)
    return {kind: light.get(kind) or own[kind] for kind in kinds.kinds}


def _count_sightings(step: Breakdown, raw: Breakdown, readings: Sequence[OpReading]) -> None:
    """A call was seen in each light window, and was at least as fast as the full one shows it."""
    repeats = max(1, len({max(reading.round, UNPAIRED) for reading in readings}))
    fastest_ms = {(op.name, one.signature): one.fastest_ms for op in raw.ops for one in op.inputs}
    step.steps_seen *= repeats
    for op in step.ops:
        for one in op.inputs:
            one.seen *= repeats
            one.fastest_ms = min(one.fastest_ms, fastest_ms[op.name, one.signature])


def _add_intervals(step: Breakdown, settled: dict[StepKind, CorrectedTimes[str]], kinds: StepKinds) -> None:
    if not all(one.interval_ms for one in settled.values()):
        return
    weights = kind_weights(settled, kinds.schedules)
    low, high = (
        amortize(
            {kind: {name: ends[n] for name, ends in one.interval_ms.items()} for kind, one in settled.items()}, weights
        )
        for n in (0, 1)
    )
    for op in step.ops:
        op.self_ci_ms = min(low.get(op.name, 0), op.self_ms), max(high.get(op.name, 0), op.self_ms)


def remainder_warning(step: Breakdown, remedy: str = "measure again on a quiet machine") -> list[str]:
    if step.remainder_ms is None or not step.is_unreconciled:
        return []
    return [
        f"its ops cannot be reconciled with the timed step: without the profiler's cost they take "
        f"{text.duration(step.ranked_ms)}, against {text.duration(step.ranked_ms + step.remainder_ms)}, which leaves "
        f"a remainder of {text.duration(step.remainder_ms)}; trust the timed step, and {remedy}"
    ]
