"""What changed between two traces, or two sets of ranks."""

import statistics
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, fields
from typing import Any, TypeVar

from profiler_suite.commands.compare.changes import MIN_TIME_CHANGE, Costs, changes, summed
from profiler_suite.results.comparison import Change, Comparison, StepChange

MIN_KERNEL_CHANGE = 0.05  # a kernel's time repeats far better than a CPU op's
MIN_SHOWN_SHARE = 0.0005
MIN_MOVED_SHARE = 0.05

T = TypeVar("T")


@dataclass
class OptimizerCosts:
    ms: float  # a call
    host_ms: float
    communication_ms: float
    exposed_ms: float
    calls: float  # in a step
    inside: Costs  # in a step
    outside: Costs


@dataclass
class TraceCosts:
    """Of one step, or of a whole recording."""

    ms: float
    busy_ms: float
    communication_ms: float
    exposed_ms: float
    ops: Costs
    kernels: Costs
    optimizers: dict[str, OptimizerCosts] = field(default_factory=dict)


def mean_costs(ranks: Sequence[TraceCosts]) -> TraceCosts:
    result = _mean(ranks)
    for name in dict.fromkeys(name for rank in ranks for name in rank.optimizers):
        result.optimizers[name] = _mean([rank.optimizers[name] for rank in ranks if name in rank.optimizers])
    return result


def _mean(each: Sequence[T]) -> T:
    means: dict[str, Any] = {}
    for name in (one.name for one in fields(each[0]) if one.name != "optimizers"):  # type: ignore[arg-type]
        values = [getattr(one, name) for one in each]
        if isinstance(values[0], dict):
            means[name] = summed((item for costs in values for item in costs.items()), 1 / len(each))
        else:
            means[name] = statistics.fmean(values)
    return type(each[0])(**means)


def add_trace_changes(result: Comparison, base: TraceCosts, new: TraceCosts, by_shape: bool) -> None:
    def alike(costs: Costs) -> Costs:
        return costs if by_shape else summed(((name, None), cost) for (name, _), cost in costs.items())

    on_device = bool(base.kernels or new.kernels)
    least = MIN_KERNEL_CHANGE if on_device else MIN_TIME_CHANGE
    result.step = StepChange(
        name="step",
        base_ms=base.ms,
        new_ms=new.ms,
        busy_ms=(base.busy_ms, new.busy_ms) if on_device else None,
        communication_ms=(base.communication_ms, new.communication_ms),
        exposed_communication_ms=(base.exposed_ms, new.exposed_ms),
    )
    result.ops = _sizeable(changes(alike(base.ops), alike(new.ops), least), base.ops, new.ops)
    result.kernels = _sizeable(changes(base.kernels, new.kernels, least), base.kernels, new.kernels)
    for before, after in _pairs(base.optimizers, new.optimizers):
        old, now = base.optimizers.get(before), new.optimizers.get(after)
        change = StepChange(name=after or before, base_ms=old.ms if old else None, new_ms=now.ms if now else None)
        if old and now:
            change.base_name = None if before == after else before
            change.calls = (old.calls, now.calls)
            change.host_ms = (old.host_ms, now.host_ms) if on_device else None
            change.communication_ms = old.communication_ms, now.communication_ms
            change.exposed_communication_ms = old.exposed_ms, now.exposed_ms
            _add_moved(change, old, now, [alike(one) for one in (old.inside, now.inside, old.outside, now.outside)])
        result.optimizer_steps.append(change)


def _sizeable(found: list[Change], base: Costs, new: Costs) -> list[Change]:
    floor = MIN_SHOWN_SHARE * max(sum(ms for ms, _ in side.values()) for side in (base, new))
    for change in found:
        if change.change in ("grew", "shrank"):  # in time, whatever its calls did
            change.change = "grew" if change.new_ms > change.base_ms else "shrank"
    return [change for change in found if abs(change.new_ms - change.base_ms) > floor]


def _pairs(base: Mapping[str, object], new: Mapping[str, object]) -> list[tuple[str, str]]:
    """One optimizer that went and one that came are taken to do the same job."""
    gone, come = [name for name in base if name not in new], [name for name in new if name not in base]
    kept = [(name, name) for name in new if name in base]
    if len(gone) == len(come) == 1:
        return [*kept, (gone[0], come[0])]
    return kept + [(name, "") for name in gone] + [("", name) for name in come]


def _add_moved(change: StepChange, old: OptimizerCosts, now: OptimizerCosts, costs: list[Costs]) -> None:
    """Work has moved as far as the step lost calls of it and the rest gained them, or the other way round."""
    if abs(old.calls - now.calls) > 1e-6 or not old.calls:
        return
    was_inside, is_inside, was_outside, is_outside = costs
    moved: dict[str, float] = {}
    for key in sorted(was_inside.keys() | is_inside.keys(), key=repr):
        lost = _calls(was_inside, key) - _calls(is_inside, key)
        gained = _calls(is_outside, key) - _calls(was_outside, key)
        if lost * gained > 1e-9:
            calls = min(lost, gained, key=abs)
            (source, sign) = (was_inside, 1) if lost > 0 else (is_inside, -1)
            ms = abs(calls) * source[key][0] / _calls(source, key)
            # Unrelated work may share a kernel's name, so it must also take about as long where it arrived.
            arrived_ms = sign * (is_outside.get(key, (0.0,))[0] - was_outside.get(key, (0.0,))[0])
            moved[key[0]] = moved.get(key[0], 0) + sign * (ms if arrived_ms > ms / 2 else max(0.0, arrived_ms))
    if abs(ms := sum(moved.values()) / old.calls) > MIN_MOVED_SHARE * max(old.ms, now.ms):
        change.moved_out_ms = ms
        change.moved = sorted((name for name in moved if moved[name] * ms > 0), key=lambda name: -abs(moved[name]))


def _calls(costs: Costs, key: tuple[str, str | None]) -> float:
    return costs.get(key, (0.0, 0.0))[1] or 0.0
