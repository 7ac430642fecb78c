"""Which settings, phases, lines and ops changed."""

import json
from collections.abc import Iterable

from msgspec.structs import asdict, replace

from profiler_suite import text
from profiler_suite.analysis.ops.shapes import describe_inputs
from profiler_suite.config.schema import OptimizerSpec
from profiler_suite.live_objects import stored_json
from profiler_suite.results.common import OUTSIDE_OPS, Breakdown
from profiler_suite.results.comparison import Change

MIN_SHARE_OF_STEP = 0.01
MIN_LINE_SHARE = 0.05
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


def line_changes(base: Breakdown, new: Breakdown, new_scale: float) -> list[Change]:
    """List the lines that changed. They are matched by function and code, since an edit moves the lines below it."""
    if not (base.lines and new.lines and are_timed_alike(base, new)):
        return []
    before, after = (
        summed((((line.function, line.code or line.location), (line.ms, None)) for line in side.lines), scale)
        for side, scale in ((base, 1.0), (new, new_scale))
    )
    lines = {(line.function, line.code or line.location): line for line in reversed(new.lines + base.lines)}
    floor_ms = MIN_LINE_SHARE * larger_total_ms(before, after)
    return [
        replace(change, name=line.location, shapes=None, code=line.code)
        for change in changes(before, after)
        if abs(change.new_ms - change.base_ms) > floor_ms and (line := lines[change.name, change.shapes or ""])
    ]


def setting_changes(base: OptimizerSpec | None, new: OptimizerSpec | None, prefix: str = "") -> list[str]:
    """Word each setting that differs as "key: base → new"."""
    if base == new:
        return []
    before, after = ({**asdict(spec), **spec.options} if spec else {} for spec in (base, new))
    changed = [
        f"{prefix}{key}: {_setting(before.get(key))} → {_setting(after.get(key))}"
        for key in before | after
        if key not in ("name", "options", "rest") and _setting(before.get(key)) != _setting(after.get(key))
    ]
    return changed + setting_changes(before.get("rest"), after.get("rest"), f"{prefix}rest.")


def _setting(value: object) -> str:
    return "unset" if value is None else text.label(json.loads(stored_json(value)))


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
