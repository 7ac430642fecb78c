"""Estimate an optimizer's ops in the step as it runs with no instrument on it, for both `analyze` and `run`."""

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
    folder: Path = field(default_factory=Path)  # source files under it are named from there


def by_kind(
    readings: Iterable[AnyReading], observed: Observations, kinds: StepKinds
) -> dict[StepKind, list[AnyReading]]:
    """Group readings by the kind of step that they turn out to be."""
    grouped = defaultdict(list)
    for reading in readings:
        kind = true_kind(reading, observed.timed, kinds.schedules) if reading.cost_ms else reading.kind
        grouped[kind].append(reading)
    return dict(grouped)


def without_profiler(trace: Trace, kinds: StepKinds, observed: Observations) -> tuple[Breakdown, Trace]:
    """Return the step's breakdown, and the trace with the times that it was made from."""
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
        trace = retimed(trace, kinds.steps, kinds.kinds, grouped_ops, corrected)
        step = break_down_steps(trace, kinds.steps, kinds.weights, kinds.refresh)
        step.profiled_ms = raw.profiled_ms
        _count_light_windows(step, raw, observed.ops)
    step.remainder_ms = observed.step_ms - step.ranked_ms
    _add_intervals(step, corrected, kinds)
    return step, trace


def _op_readings(trace: Trace, kinds: StepKinds, observed: Observations) -> dict[StepKind, list[OpReading]]:
    """Return each kind's readings: from the light windows where they hold it, and otherwise from the trace."""
    light = by_kind(observed.ops, observed, kinds)
    lacking = [n for n, kind in enumerate(kinds.kinds) if kind not in light]
    from_trace = defaultdict(list)
    rounds = [UNPAIRED - int(n if kinds.turns is None else kinds.turns[n]) for n in lacking]
    readings = read_steps(trace, kinds.steps[lacking], [kinds.kinds[n] for n in lacking], rounds, observed.trace_cost)
    if kinds.turns is not None:
        readings = [mean_call(list(turn)) for _, turn in itertools.groupby(readings, lambda reading: reading.round)]
    for reading in readings:
        from_trace[reading.kind].append(reading)
    return {kind: light.get(kind) or from_trace[kind] for kind in kinds.kinds}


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
    """Return a warning if the ops do not add up to the timed step."""
    if step.remainder_ms is None or not step.is_unreconciled:
        return []
    return [
        f"its ops cannot be reconciled with the timed step: without the profiler's cost they take "
        f"{text.duration(step.ranked_ms)}, against {text.duration(step.ranked_ms + step.remainder_ms)}, which leaves "
        f"a remainder of {text.duration(step.remainder_ms)}; trust the timed step, and {remedy}"
    ]
