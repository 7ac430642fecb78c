"""Which phases and ops changed, matched by name, shape and dtype."""

from collections.abc import Iterable

from profiler_suite.analysis.events.shapes import describe_inputs
from profiler_suite.results.common import OUTSIDE_OPS, Breakdown
from profiler_suite.results.comparison import Change

MIN_SHARE_OF_STEP = 0.01
MIN_TIME_CHANGE = 0.25  # a profile holds a few steps, so smaller changes in time alone are noise

Costs = dict[tuple[str, str | None], tuple[float, float | None]]  # (name, shapes) to (ms, calls)


def op_changes(base: Breakdown, new: Breakdown, new_scale: float = 1.0) -> list[Change]:
    """`new_scale` corrects the new side's times for the machine's speed."""
    by_shape = base.has_shapes and new.has_shapes
    found = changes(op_costs(base, 1, by_shape), op_costs(new, new_scale, by_shape))
    return (
        found
        if are_timed_alike(base, new)
        else [one for one in found if abs((one.base_calls or 0) - (one.new_calls or 0)) > 1e-6]
    )


def are_timed_alike(base: Breakdown, new: Breakdown) -> bool:
    """Whether the profiler's cost was taken out of both sides' ops, or of neither's."""
    return base.ranked_by == "device" or (base.remainder_ms is None) == (new.remainder_ms is None)


def phase_changes(base: Breakdown, new: Breakdown, new_scale: float = 1.0) -> list[Change]:
    if not are_timed_alike(base, new):
        return []
    return changes(
        {(phase.name, None): (phase.ms, None) for phase in base.phases},
        {(phase.name, None): (phase.ms * new_scale, None) for phase in new.phases},
    )


def summed(items: Iterable[tuple[tuple[str, str | None], tuple[float, float | None]]], scale: float = 1.0) -> Costs:
    sums: Costs = {}
    for key, (ms, calls) in items:
        so_far_ms, so_far_calls = sums.get(key, (0.0, 0.0))
        sums[key] = so_far_ms + ms * scale, None if calls is None else (so_far_calls or 0) + calls * scale
    return sums


def op_costs(step: Breakdown, scale: float = 1.0, by_shape: bool = True) -> Costs:
    ms_and_calls = summed(
        ((op.name, describe_inputs(one.dims, one.types) if by_shape else None), (one.self_ms * scale, one.calls))
        for op in step.ops
        for one in op.inputs
    )
    return ms_and_calls | {(OUTSIDE_OPS, None): (step.outside_ops_ms * scale, None)}


def changes(base: Costs, new: Costs, min_time_change: float = MIN_TIME_CHANGE) -> list[Change]:
    floor = (
        MIN_SHARE_OF_STEP
        * min_time_change
        / MIN_TIME_CHANGE
        * max(sum(ms for ms, _ in side.values()) for side in (base, new))
    )
    found = []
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
        elif abs((new_calls or 0) - (base_calls or 0)) > 1e-6:
            change.change = "grew" if (new_calls or 0) > (base_calls or 0) else "shrank"
        elif abs(new_ms - base_ms) <= max(floor, min_time_change * min(base_ms, new_ms)):
            continue
        found.append(change)
    return sorted(found, key=lambda change: (-abs(change.new_ms - change.base_ms), change.name, change.shapes or ""))
