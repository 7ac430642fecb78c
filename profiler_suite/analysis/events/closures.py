"""Take the model's passes out of the optimizer steps that run them, as a closure does."""

from dataclasses import replace

import numpy as np

from profiler_suite.analysis.events.allocations import without_passes
from profiler_suite.analysis.events.own_work import with_own_work_in_steps
from profiler_suite.analysis.timing.iterations import Activity
from profiler_suite.trace.columns import Array, Mask
from profiler_suite.trace.event_arrays import lookup, outermost
from profiler_suite.trace.intervals import EMPTY, IntervalSet, enclosing
from profiler_suite.trace.metadata import recorded_in
from profiler_suite.trace.scopes import OPTIMIZER_STEP, ZERO_GRAD, activity_scope, backward_nodes, under
from profiler_suite.trace.tree import Trace

_PASS_SCOPES = frozenset(map(activity_scope, (Activity.CLOSURE, Activity.FORWARD, Activity.BACKWARD)))
GUESSED_PASSES = (
    "the model's passes run inside the optimizer's step; they are left out of its figures, from the step's start or a "
    "zero_grad to the end of each backward pass, which 'profsuite run' would tell exactly"
)


def with_passes_first(trace: Trace) -> Trace:
    """Move each step's passes to its front, and begin its scope after them. Nothing else changes its length.

    The step then holds the optimizer's work and no other, since that of its hooks and other methods is moved in.
    """
    trace = with_own_work_in_steps(trace)
    host = trace.host
    is_step = trace.starting_with(OPTIMIZER_STEP)
    if not is_step.any():
        return trace
    steps = outermost(trace.parent, is_step)
    is_ours = recorded_in(trace).marks_iterations
    if is_ours:
        passes = host.when(trace.named(_PASS_SCOPES.__contains__) & (under(trace, steps) >= 0))
    else:
        passes = _guessed_passes(trace, steps)
    if not passes.length:
        return trace
    step_of = under(trace, steps)
    events = np.flatnonzero(step_of >= 0)
    step = steps[step_of[events]]
    is_pass = host.end[events] <= lookup(passes.end, enclosing(host.start[events], passes.start, passes.end), -1)
    is_pass &= ~is_step[events]
    at_start, at_end = (passes.before(edge[step]) for edge in (host.start, host.end))

    def moved(times: Array) -> Array:
        so_far = passes.before(times[events])
        result = times.copy()
        result[events] = np.where(is_pass, host.start[step] + so_far - at_start, times[events] + at_end - so_far)
        return result

    warnings = trace.warnings if is_ours else [*trace.warnings, GUESSED_PASSES]
    memory = without_passes(trace.memory, passes, host.start[steps], host.end[steps])
    host = replace(host, start=moved(host.start), end=moved(host.end))
    no_frames = trace.auxiliary.take(steps[:0])  # left where they are, they would name the wrong callers
    return replace(trace, host=host.in_nesting_order(), auxiliary=no_frames, memory=memory, warnings=warnings)


def _guessed_passes(trace: Trace, steps: Array) -> IntervalSet:
    """Return the time from each step's start, or a zero_grad in it, to the end of the next backward pass."""
    host = trace.host
    step_start, step_end = host.start[steps], host.end[steps]

    def inside_steps(marked: Mask) -> Array:
        events = np.flatnonzero(marked)
        return events[enclosing(host.start[events], step_start, step_end) >= 0]

    if not len(inside_steps(trace.named(lambda name: name.endswith("::AccumulateGrad")))):
        return EMPTY  # an optimizer that differentiates for itself, as for a Hessian, accumulates no gradient
    nodes = inside_steps(backward_nodes(trace))
    zeroings = inside_steps(trace.starting_with(ZERO_GRAD))
    starts = np.sort(np.concatenate([step_start, host.start[zeroings]]))
    ends = starts.copy()
    np.maximum.at(ends, np.searchsorted(starts, host.start[nodes], side="right") - 1, host.end[nodes])
    starts, ends = starts[ends > starts], ends[ends > starts]
    # The first forward pass may come before its zero_grad, as it does under Lightning.
    step = enclosing(starts, step_start, step_end)
    is_first = np.diff(step, prepend=-1) != 0
    return IntervalSet.of(np.where(is_first, step_start[step], starts), np.minimum(ends, step_end[step]))
