"""From a trace to one optimizer's figures. `analyze`, `inspect` and `run` all come here."""

from collections.abc import Callable
from dataclasses import dataclass

import msgspec
import numpy as np

from profiler_suite.analysis.events.communication import communication_ms, split_step
from profiler_suite.analysis.events.line_times import add_lines
from profiler_suite.analysis.events.list_calls import with_noted_lists
from profiler_suite.analysis.events.quality import MAX_MISSING_SHARE, lacks_many_kernels, without_kernels
from profiler_suite.analysis.events.runtime import runs_tf32
from profiler_suite.analysis.events.step_kinds import StepKinds, step_kinds, with_whole_calls
from profiler_suite.analysis.events.subclasses import dispatch_name, rename_dispatch
from profiler_suite.analysis.events.unprofiled import TYPICAL_COST, Observations, without_profiler
from profiler_suite.analysis.ops.work import add_rates
from profiler_suite.results.common import Breakdown, Ceilings, SubclassDispatch
from profiler_suite.results.inspection import OptimizerStep
from profiler_suite.trace.columns import Array
from profiler_suite.trace.event_arrays import lookup
from profiler_suite.trace.intervals import enclosing
from profiler_suite.trace.scopes import SUBCLASS_DISPATCH, optimizer_steps, under
from profiler_suite.trace.tree import NS_PER_MS, Trace

# Given an optimizer's scope and the kinds of step that the trace shows, it returns what else is known of those steps.
Observe = Callable[[Trace, str, StepKinds], tuple[StepKinds, Observations]]


@dataclass(frozen=True)
class OptimizerProfile:
    """An optimizer's figures, with what they were computed from."""

    step: OptimizerStep
    kinds: StepKinds
    timed_trace: Trace  # without the profiler's cost, where unprofiled steps were timed
    ceilings: Ceilings  # that its rates are held against


def trace_only(trace: Trace, name: str, kinds: StepKinds) -> tuple[StepKinds, Observations]:
    """Observe nothing beyond the trace, so that all times stay as the profiler saw them."""
    return kinds, Observations(None, {}, TYPICAL_COST)


def profile_optimizer(
    trace: Trace,
    name: str,
    observe: Observe,
    ceilings: Ceilings,
    list_dtype: str | None = None,
) -> OptimizerProfile:
    """Compute the figures of the optimizer whose step has the scope `name`."""
    calls = optimizer_steps(trace)[name]
    kinds, observations = observe(trace, name, step_kinds(trace, name, calls))
    kinds = with_whole_calls(trace, kinds)
    trace = with_noted_lists(trace, kinds.steps, observations.lines)
    breakdown, timed_trace = without_profiler(trace, kinds, observations)
    add_lines(breakdown, kinds, observations)
    if row := dispatch_name(trace, kinds.steps):
        _add_subclass_dispatch(breakdown, row, timed_trace, kinds)
    tf32 = runs_tf32(trace, kinds.steps)
    ceilings = ceilings.with_tf32() if tf32 else ceilings
    add_rates(breakdown, ceilings, list_dtype)

    cpu_ns = trace.host.duration[calls]
    device_ns = float(trace.total_device_ns[calls].sum()) if len(trace.device) else 0.0
    # Kernels launched before the recording began belong to a step that it does not hold.
    launched_ns = int(trace.device.duration[trace.launch >= 0].sum())
    cost_ns = trace.total_device_ns if breakdown.ranked_by == "device" else timed_trace.host.duration
    step_ms = lookup(cost_ns, kinds.steps) / NS_PER_MS
    split = split_step(trace, kinds.steps, kinds.weights)
    incomplete_calls, missing_per_step = _missing_kernels(trace, calls, kinds)
    step = OptimizerStep(
        **msgspec.structs.asdict(breakdown),
        name=name,
        calls=len(calls),
        total_cpu_us=float(cpu_ns.sum()) / 1000,
        device_us=device_ns / 1000,
        host_ms=float(kinds.weights @ trace.host.duration[kinds.steps]) / NS_PER_MS,
        step_share=_share_of_training_steps(trace, calls),
        device_share=device_ns / launched_ns if launched_ns and not lacks_many_kernels(trace) else None,
        period=kinds.period,
        period_note=kinds.note,
        plain_ms=None if kinds.refresh.all() else float(step_ms[~kinds.refresh].mean()),
        refresh_ms=kinds.unprofiled_refresh_ms or _refresh_ms(kinds, step_ms),
        communication_ms=communication_ms(timed_trace, kinds.steps, kinds.weights, split),
        split=split,
        tf32=tf32,
        calls_missing_kernels=incomplete_calls,
        is_lower_bound=missing_per_step > MAX_MISSING_SHARE * breakdown.launches,
    )
    return OptimizerProfile(step, kinds, timed_trace, ceilings)


def _add_subclass_dispatch(breakdown: Breakdown, name: str, trace: Trace, kinds: StepKinds) -> None:
    rename_dispatch(breakdown, name)
    weight = lookup(kinds.weights, under(trace, kinds.steps), 0)
    dispatches = weight * trace.named(SUBCLASS_DISPATCH.__eq__)
    share = float(dispatches @ trace.self_ns / max(1, weight @ trace.self_ns))
    calls = round(float(dispatches @ trace.counted), 2)
    breakdown.subclass_dispatch = SubclassDispatch(name=name, calls=calls, host_share=share)


def _missing_kernels(trace: Trace, calls: Array, kinds: StepKinds) -> tuple[int, float]:
    """Count the calls that lack kernels, and the launches that lack them in an amortized step."""
    if len(lost := without_kernels(trace)) == 0:  # as is usual, and `under` passes over all events
        return 0, 0.0
    per_step = lookup(kinds.weights, under(trace, kinds.steps)[lost], 0).sum()
    return len(np.setdiff1d(under(trace, calls)[lost], [-1])), float(per_step)


def _share_of_training_steps(trace: Trace, calls: Array) -> float | None:
    """Return the calls' share of the marked steps; or of the whole recording, if none lies in one."""
    host, markers = trace.host, trace.step_markers
    is_marked = enclosing(host.start[calls], host.start[markers], host.end[markers]) >= 0
    if is_marked.any():
        return min(1.0, float(host.duration[calls[is_marked]].sum() / max(1, host.duration[markers].sum())))
    return min(1.0, float(host.duration[calls].sum() / trace.span_ns)) if trace.span_ns else None


def _refresh_ms(kinds: StepKinds, step_ms: Array) -> float | None:
    """Return the mean time of the steps that hold the costliest refresh and as few others as any does."""
    refreshes = np.array([len(kind) if kinds.costliest in kind else np.inf for kind in kinds.kinds])
    return float(step_ms[refreshes == refreshes.min()].mean()) if np.isfinite(refreshes).any() else None
