"""A trace's costs in a form that can be held against another's, whatever their windows and their numbering."""

import math
import re
from collections import Counter
from dataclasses import dataclass, replace

import numpy as np

from profiler_suite.analysis.events.breakdown import break_down_weighted
from profiler_suite.analysis.events.calls import NS_PER_MS
from profiler_suite.analysis.events.communication import Collectives, collectives_in
from profiler_suite.analysis.events.compiling import compilations
from profiler_suite.analysis.events.quality import without_kernels
from profiler_suite.analysis.events.shapes import NOT_RECORDED
from profiler_suite.analysis.events.step_windows import Steps, steps_in
from profiler_suite.analysis.op_kinds import is_host_collective
from profiler_suite.analysis.optimizer_profile import OptimizerProfile
from profiler_suite.commands.compare.changes import Costs, op_costs, summed
from profiler_suite.commands.compare.trace_changes import OptimizerCosts, TraceCosts
from profiler_suite.trace.columns import Array
from profiler_suite.trace.event_arrays import lookup
from profiler_suite.trace.intervals import enclosing
from profiler_suite.trace.scopes import optimizer_steps, under
from profiler_suite.trace.tree import Trace

_NUMBERING = (
    (re.compile(r"^(?:graph_\d+_)?((?:triton|cpp_fused)\w*?|\w+_kernel)(_\d+|_?(\d+[a-z]{1,2}){2,})+(\.kd)?$"), r"\1"),
    (re.compile(r"^(Torch-Compiled Region|## Call CompiledFxGraph).*"), r"\1"),
)

Optimizers = list[OptimizerProfile]


@dataclass
class ComparableCosts:
    steps: int
    per_step: TraceCosts | None
    whole: TraceCosts
    has_shapes: bool


def without_numbering(name: str) -> str:
    """A compiler numbers what it generates in order, so one more kernel renames all the later ones."""
    for pattern, plain in _NUMBERING:
        name = pattern.sub(plain, name)
    return name


def comparable_costs(trace: Trace, optimizers: Optimizers) -> ComparableCosts:
    steps = steps_in(trace)
    collectives = collectives_in(trace)
    per_step = None
    plain = replace(trace, names=list(map(without_numbering, trace.names)))
    # gloo's threads only wait beside the loop's, whose own waits are ops already.
    is_counted = ~trace.named(is_host_collective)
    everything = is_counted.astype(np.float64), np.ones(len(trace.device))
    extent = np.array(trace.extent[:1]), np.array(trace.extent[1:]), np.ones(1)
    if len(steps):
        weights = _step_weights(trace, steps, optimizers)
        weight = lookup(weights, steps.of_host_events(trace), 0)
        # A kernel with no launch belongs to the step that it ran in.
        running = lookup(weights, enclosing(trace.device.start, steps.start, steps.end), 0)
        in_steps = weight * is_counted, np.where(trace.launch >= 0, lookup(weight, trace.launch, 0), running)
        per_step = _costs(plain, in_steps, (steps.start, steps.end, weights), optimizers, collectives)
    whole = _costs(plain, everything, extent, optimizers, collectives)
    has_shapes = any(shapes not in (None, NOT_RECORDED) for _, shapes in whole.ops)
    return ComparableCosts(len(steps), per_step, whole, has_shapes)


def _step_weights(trace: Trace, steps: Steps, optimizers: Optimizers) -> Array:
    """Each place in the loop's cycle weighs alike, however often the window holds it."""
    step_of = steps.of_host_events(trace)
    cycles = [1]
    calls = optimizer_steps(trace)
    unsteady = [without_kernels(trace), compilations(trace)]
    for profile in optimizers:
        step, kinds = profile.step, profile.kinds
        apart = np.diff(np.unique(own := step_of[calls[step.name]])[int((own < 0).any()) :])
        cadence = int(apart[0]) if len(apart) and (apart == apart[0]).all() else 1
        cycles += [cadence * (one.period if one.known else 1) for one in kinds.schedules]
        unsteady.append(np.setdiff1d(calls[step.name], kinds.steps))
    cycle = math.lcm(*cycles) if math.lcm(*cycles) <= len(steps) else min(max(cycles), len(steps))
    place = np.arange(len(steps)) % cycle
    is_used = ~np.isin(np.arange(len(steps)), step_of[np.concatenate(unsteady)])
    is_used |= np.bincount(place, is_used)[place] == 0
    weights: Array = is_used / np.bincount(place, is_used)[place] / cycle
    return weights


def _costs(
    trace: Trace,
    event_weights: tuple[Array, Array],
    windows: tuple[Array, Array, Array],
    optimizers: Optimizers,
    collectives: Collectives,
) -> TraceCosts:
    (weight, device_weight) = event_weights
    (start, end, weights) = windows
    busy_ms, communication_ms, exposed_ms = (
        float(weights @ one.inside(start, end)) / NS_PER_MS
        for one in (trace.device.when(trace.device.timed), collectives.running, collectives.exposed)
    )
    ops = op_costs(break_down_weighted(trace, weight, device_weight))
    ms = float(weights @ (end - start)) / NS_PER_MS
    costs = TraceCosts(ms, busy_ms, communication_ms, exposed_ms, ops, _kernel_costs(trace, device_weight))
    all_calls = optimizer_steps(trace)
    for profile in optimizers:
        step, kinds = profile.step, profile.kinds
        is_inside = under(trace, calls := all_calls[step.name]) >= 0
        if len(trace.device):
            launched = lookup(is_inside, trace.launch, False).astype(np.bool_)
            inside, outside = (
                _work_on_device(trace, device_weight * side, collectives) for side in (launched, ~launched)
            )
        else:
            inside, outside = (
                op_costs(break_down_weighted(trace, weight * side, device_weight)) for side in (is_inside, ~is_inside)
            )
        host_ms = float(kinds.weights @ trace.host.duration[kinds.steps]) / NS_PER_MS
        own_ms = step.communication_ms or 0.0
        costs.optimizers[step.name] = OptimizerCosts(
            ms=step.ranked_ms if step.ranked_by == "device" or not len(trace.device) else 0.0,
            host_ms=host_ms,
            communication_ms=own_ms,
            exposed_ms=step.split.exposed_ms if step.split and len(trace.device) else own_ms,
            calls=round(float(weight[calls].sum()), 9),
            inside=inside,
            outside=outside,
        )
    return costs


def _kernel_costs(trace: Trace, weight: Array) -> Costs:
    calls, ns = (np.bincount(trace.device.name, values) for values in (weight, weight * trace.device.duration))
    return summed(((trace.names[n], None), (float(ns[n]) / NS_PER_MS, float(calls[n]))) for n in np.flatnonzero(calls))


def _work_on_device(trace: Trace, weight: Array, collectives: Collectives) -> Costs:
    """Collectives go by their kind, since the library picks another kernel as their size changes."""
    kinds = Counter[tuple[str, str]]()
    if collectives.on_device:
        kinds.update(
            zip((trace.names[n] for n in collectives.events.name), (m.kind for m in collectives.messages), strict=True)
        )
    kind_of = {kernel: kind for (kernel, kind), _ in reversed(kinds.most_common())}
    return summed(((kind_of.get(name, name), None), cost) for (name, _), cost in _kernel_costs(trace, weight).items())
