"""Which phases and ops changed, matched by name, shape and dtype."""

from collections.abc import Iterable

from profiler_suite.analysis.ops.shapes import describe_inputs
from profiler_suite.results.common import OUTSIDE_OPS, Breakdown
from profiler_suite.results.comparison import Change

MIN_SHARE_OF_STEP = 0.01
MIN_TIME_CHANGE = 0.25  # a profile holds a few steps, so smaller changes in time alone are noise

CostKey = tuple[str, str | None]  # a name and shapes
Cost = tuple[float, float | None]  # ms and calls
Costs = dict[CostKey, Cost]


def op_changes(base: Breakdown, new: Breakdown, new_scale: float) -> list[Change]:
    """List the ops that changed. `new_scale` corrects the new side's times for the machine's speed."""
    by_shape = base.has_shapes and new.has_shapes
    changed = changes(op_costs(base, 1, by_shape), op_costs(new, new_scale, by_shape))
    return changed if are_timed_alike(base, new) else [op for op in changed if _calls_differ(op)]


def _calls_differ(change: Change) -> bool:
    return abs((change.new_calls or 0) - (change.base_calls or 0)) > 1e-6


def are_timed_alike(base: Breakdown, new: Breakdown) -> bool:
    """Tell whether the profiler's cost was taken out of both sides' ops, or of neither's."""
    return base.ranked_by == "device" or (base.remainder_ms is None) == (new.remainder_ms is None)


def phase_changes(base: Breakdown, new: Breakdown, new_scale: float) -> list[Change]:
    if not are_timed_alike(base, new):
        return []
    return changes(
        {(phase.name, None): (phase.ms, None) for phase in base.phases},
        {(phase.name, None): (phase.ms * new_scale, None) for phase in new.phases},
    )


def summed(items: Iterable[tuple[CostKey, Cost]], scale: float = 1.0) -> Costs:
    """Add up the costs that have the same key, with times and calls multiplied by `scale`."""
    sums: Costs = {}
    for key, (ms, calls) in items:
        so_far_ms, so_far_calls = sums.get(key, (0.0, 0.0))
        sums[key] = so_far_ms + ms * scale, None if calls is None else (so_far_calls or 0) + calls * scale
    return sums


def op_costs(step: Breakdown, scale: float = 1.0, by_shape: bool = True) -> Costs:
    """Return a step's ops and its time outside them, with times multiplied by `scale`."""
    ms_and_calls = summed(
        (
            (op.name, describe_inputs(inputs.dims, inputs.types) if by_shape else None),
            (inputs.self_ms * scale, inputs.calls),
        )
        for op in step.ops
        for inputs in op.inputs
    )
    return ms_and_calls | {(OUTSIDE_OPS, None): (step.outside_ops_ms * scale, None)}


def larger_total_ms(base: Costs, new: Costs) -> float:
    return max(sum(ms for ms, _ in side.values()) for side in (base, new))


def changes(base: Costs, new: Costs, min_time_change: float = MIN_TIME_CHANGE) -> list[Change]:
    """List what appeared, vanished, or changed in its calls or clearly in its time. The largest change comes first."""
    floor_ms = MIN_SHARE_OF_STEP * min_time_change / MIN_TIME_CHANGE * larger_total_ms(base, new)
    changed = []
    for key in base.keys() | new.keys():
        (base_ms, base_calls), (new_ms, new_calls) = base.get(key, (0.0, None)), new.get(key, (0.0, None))
        change = Change(
            name=key[0],
            shapes=key[1],
            change="grew" if new_ms > base_ms else "shrank",
            base_ms=base_ms,
            new_ms=new_ms,
            base_calls=base_calls,
            new_calls=new_calls,
        )
        if key not in base or key not in new:
            change.change = "appeared" if key in new else "vanished"
        elif _calls_differ(change):
            change.change = "grew" if (new_calls or 0) > (base_calls or 0) else "shrank"
        elif abs(new_ms - base_ms) <= max(floor_ms, min_time_change * min(base_ms, new_ms)):
            continue
        changed.append(change)
    return sorted(changed, key=lambda change: (-abs(change.new_ms - change.base_ms), change.name, change.shapes or ""))
