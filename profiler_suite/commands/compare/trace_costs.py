"""A trace's costs in a form that can be compared with another's, whatever their windows and their numbering."""

import math
import re
from collections import Counter
from dataclasses import dataclass, field, replace

import numpy as np

from profiler_suite.analysis.events.breakdown import break_down_weighted
from profiler_suite.analysis.events.communication import Collectives, collectives_in
from profiler_suite.analysis.events.fused_updates import fused_updates
from profiler_suite.analysis.events.quality import without_kernels
from profiler_suite.analysis.events.step_windows import Steps, compilations, steps_in
from profiler_suite.analysis.ops.kinds import is_host_collective
from profiler_suite.analysis.ops.shapes import NOT_RECORDED
from profiler_suite.analysis.optimizer_profile import OptimizerProfile
from profiler_suite.commands.compare.changes import Costs, op_costs, summed
from profiler_suite.trace.columns import Array
from profiler_suite.trace.event_arrays import lookup
from profiler_suite.trace.scopes import optimizer_steps, under
from profiler_suite.trace.tree import NS_PER_MS, Trace

_NUMBERING = (
    (re.compile(r"^(?:graph_\d+_)?((?:triton|cpp_fused)\w*?|\w+_kernel)(_\d+|_?(\d+[a-z]{1,2}){2,})+(\.kd)?$"), r"\1"),
    (re.compile(r"^(Torch-Compiled Region|## Call CompiledFxGraph).*"), r"\1"),
)


@dataclass
class OptimizerCosts:
    """One optimizer's costs. Its times are for one of its calls, and the rest is for one step of the loop."""

    ms: float
    host_ms: float
    communication_ms: float
    exposed_ms: float
    calls: float
    inside: Costs  # the work in its calls
    outside: Costs  # all other work


@dataclass
class TraceCosts:
    """The costs of one step of the loop, or of a whole recording."""

    ms: float
    busy_ms: float
    communication_ms: float
    exposed_ms: float
    ops: Costs
    kernels: Costs
    fused_ms: float  # the updates inside the backward pass
    optimizers: dict[str, OptimizerCosts] = field(default_factory=dict)


@dataclass
class ComparableCosts:
    """A trace's costs both ways, since they are compared per step only if every trace has steps."""

    steps: int
    per_step: TraceCosts | None
    whole: TraceCosts
    has_shapes: bool


def without_numbering(name: str) -> str:
    """Strip the numbers from a generated name. With them, one more kernel would rename all the later ones."""
    for pattern, plain in _NUMBERING:
        name = pattern.sub(plain, name)
    return name


def comparable_costs(trace: Trace, optimizers: list[OptimizerProfile]) -> ComparableCosts:
    """Return the costs of a trace and of its optimizers, per step and for the whole recording."""
    steps = steps_in(trace)
    collectives = collectives_in(trace)
    unnumbered = replace(trace, names=list(map(without_numbering, trace.names)))
    # gloo's threads only wait beside the loop's, whose own waits are ops already.
    is_counted = ~trace.named(is_host_collective)
    per_step = None
    if len(steps):
        by_step = _step_weights(trace, steps, optimizers)
        on_host = lookup(by_step, steps.of_host_events(trace), 0)
        on_device = lookup(by_step, steps.of_device_events(trace), 0)
        windows = steps.start, steps.end, by_step
        per_step = _costs(unnumbered, on_host * is_counted, on_device, windows, optimizers, collectives)
    extent = np.array(trace.extent[:1]), np.array(trace.extent[1:]), np.ones(1)
    whole = _costs(unnumbered, is_counted.astype(float), np.ones(len(trace.device)), extent, optimizers, collectives)
    has_shapes = any(shapes not in (None, NOT_RECORDED) for _, shapes in whole.ops)
    return ComparableCosts(len(steps), per_step, whole, has_shapes)


def _step_weights(trace: Trace, steps: Steps, optimizers: list[OptimizerProfile]) -> Array:
    """Weight the steps so that each place in the loop's cycle counts alike, however often the window holds it."""
    step_of = steps.of_host_events(trace)
    cycles = [1]
    calls = optimizer_steps(trace)
    unsteady = [without_kernels(trace), compilations(trace)]
    for profile in optimizers:
        step, kinds = profile.step, profile.kinds
        called_in = step_of[calls[step.name]]
        apart = np.diff(np.unique(called_in[called_in >= 0]))
        spacing = int(apart[0]) if len(apart) and (apart == apart[0]).all() else 1
        cycles += [spacing * (schedule.period if schedule.known else 1) for schedule in kinds.schedules]
        unsteady.append(np.setdiff1d(calls[step.name], kinds.steps))
    cycle = math.lcm(*cycles) if math.lcm(*cycles) <= len(steps) else min(max(cycles), len(steps))
    place = np.arange(len(steps)) % cycle
    is_used = ~np.isin(np.arange(len(steps)), step_of[np.concatenate(unsteady)])
    is_used |= np.bincount(place, is_used)[place] == 0
    weights: Array = is_used / np.bincount(place, is_used)[place] / cycle
    return weights


def _costs(
    trace: Trace,
    host_weight: Array,
    device_weight: Array,
    windows: tuple[Array, Array, Array],
    optimizers: list[OptimizerProfile],
    collectives: Collectives,
) -> TraceCosts:
    """Sum the costs, given a weight for each event and `windows` as their starts, ends and weights."""
    start, end, window_weight = windows
    busy_ms, communication_ms, exposed_ms = (
        float(window_weight @ intervals.inside(start, end)) / NS_PER_MS
        for intervals in (trace.device.when(trace.device.timed), collectives.running, collectives.exposed)
    )
    ops = op_costs(break_down_weighted(trace, host_weight, device_weight))
    ms = float(window_weight @ (end - start)) / NS_PER_MS
    fused_ms = sum(update.ms for update in fused_updates(trace, host_weight, device_weight))
    costs = TraceCosts(ms, busy_ms, communication_ms, exposed_ms, ops, _kernel_costs(trace, device_weight), fused_ms)
    all_calls = optimizer_steps(trace)
    for profile in optimizers:
        step = profile.step
        is_inside = under(trace, calls := all_calls[step.name]) >= 0
        if len(trace.device):
            launched = lookup(is_inside, trace.launch, False).astype(np.bool_)
            inside, outside = (
                _work_on_device(trace, device_weight * side, collectives) for side in (launched, ~launched)
            )
        else:
            inside, outside = (
                op_costs(break_down_weighted(trace, host_weight * side, device_weight))
                for side in (is_inside, ~is_inside)
            )
        collective_ms = step.communication_ms or 0.0
        costs.optimizers[step.name] = OptimizerCosts(
            ms=step.ranked_ms if step.ranked_by == "device" or not len(trace.device) else 0.0,
            host_ms=step.host_ms or 0.0,
            communication_ms=collective_ms,
            exposed_ms=step.split.exposed_ms if step.split and len(trace.device) else collective_ms,
            calls=round(float(host_weight[calls].sum()), 9),
            inside=inside,
            outside=outside,
        )
    return costs


def _kernel_costs(trace: Trace, weight: Array) -> Costs:
    calls, ns = (np.bincount(trace.device.name, values) for values in (weight, weight * trace.device.duration))
    return summed(((trace.names[n], None), (float(ns[n]) / NS_PER_MS, float(calls[n]))) for n in np.flatnonzero(calls))


def _work_on_device(trace: Trace, weight: Array, collectives: Collectives) -> Costs:
    """Return the kernels' costs. Collectives go by their kind, since their kernel changes with their size."""
    kinds = Counter[tuple[str, str]]()
    if collectives.on_device:
        kernels = (trace.names[name] for name in collectives.events.name)
        kinds.update(zip(kernels, (message.kind for message in collectives.messages), strict=True))
    kind_of = {kernel: kind for (kernel, kind), _ in reversed(kinds.most_common())}
    return summed(((kind_of.get(name, name), None), cost) for (name, _), cost in _kernel_costs(trace, weight).items())
