"""What a window of a training loop shows of the time that no hook can name."""

from collections import Counter
from dataclasses import dataclass

import numpy as np

from profiler_suite.analysis.ops.kinds import WAITING, is_communication
from profiler_suite.analysis.timing.iterations import Activity
from profiler_suite.text import code
from profiler_suite.trace.categories import Kind
from profiler_suite.trace.columns import Array, Mask
from profiler_suite.trace.event_arrays import lookup, nearest, sum_by
from profiler_suite.trace.intervals import enclosing
from profiler_suite.trace.scopes import OPTIMIZER_STEP, OWN_WORK, activity_scope, under
from profiler_suite.trace.tree import NS_PER_MS, Trace

READING_VALUES = "reading values with `.item()`, as logging does"
OTHER_OPS = "ops outside the model"
_ACTIVITIES = {activity_scope(activity): activity for activity in Activity}


@dataclass(frozen=True)
class OtherTime:
    """What lies in the time outside the passes and the optimizer's step."""

    loss_share: float  # of the time from the model's return to the backward pass, what ops take
    parts_ms: dict[str, float]  # an iteration, under the profiler
    backward_wait_share: float


def other_time_in(trace: Trace) -> OtherTime:
    host, markers = trace.host, trace.step_markers
    is_timed = trace.named(lambda name: name in _ACTIVITIES or name.startswith((OPTIMIZER_STEP, OWN_WORK)))
    is_closure = _is_scope_of(trace, Activity.CLOSURE)
    holder = nearest(trace.parent, is_timed)
    is_rest = (under(trace, markers) >= 0) & lookup(is_closure, holder, True).astype(np.bool_)
    cost_ns = np.maximum(trace.self_ns, sum_by(trace.launch, trace.device.duration, len(host)))

    is_zero_grad = _is_scope_of(trace, Activity.ZERO_GRAD)
    is_top = lookup(is_closure, lookup(holder, trace.parent), True).astype(np.bool_)
    edges = np.flatnonzero(is_timed & ~is_closure & ~is_zero_grad & ~(trace.starting_with(OWN_WORK) & ~is_top))
    # The loss is computed in the gap from the model's return to the backward pass.
    gap_start, gap_end = _between(trace, edges, Activity.FORWARD, Activity.BACKWARD)
    is_in_gap = enclosing(host.start, gap_start, gap_end) >= 0
    is_loss_op = is_rest & is_in_gap & (trace.op_of >= 0) & ~trace.named(is_communication)
    loss_ns = float(cost_ns[is_loss_op].sum())
    gap_ns = float((gap_end - gap_start).sum() - host.duration[is_zero_grad & is_in_gap].sum())
    is_evaluation = enclosing(host.start, *_between(trace, edges, Activity.EVALUATION, Activity.EVALUATION)) >= 0

    parts_ns = _named_parts(trace, is_rest & ~is_loss_op & ~is_evaluation, is_timed, cost_ns)
    is_backward = _is_scope_of(trace, Activity.BACKWARD)
    waits = trace.named(WAITING.__eq__) & lookup(is_backward, holder, False).astype(np.bool_)
    return OtherTime(
        loss_share=loss_ns / max(gap_ns, loss_ns, 1),
        parts_ms={name: float(ns) / max(1, len(markers)) / NS_PER_MS for name, ns in parts_ns.items()},
        backward_wait_share=float(host.duration[waits].sum() / max(1, host.duration[is_backward].sum())),
    )


def _is_scope_of(trace: Trace, activity: Activity) -> Mask:
    return trace.named(activity_scope(activity).__eq__)


def _between(trace: Trace, edges: Array, earlier: Activity, later: Activity) -> tuple[Array, Array]:
    """Return the starts and ends of the gaps from a scope of one activity to a next scope of the other."""
    edges = edges[~_is_scope_of(trace, Activity.DATA)[edges]]
    is_earlier, is_later = (_is_scope_of(trace, activity)[edges] for activity in (earlier, later))
    pairs = np.flatnonzero(is_earlier[:-1] & is_later[1:] & (trace.host.end[edges[:-1]] <= trace.host.start[edges[1:]]))
    return trace.host.end[edges[pairs]], trace.host.start[edges[pairs + 1]]


def _named_parts(trace: Trace, events: Mask, is_timed: Mask, cost_ns: Array) -> Counter[str]:
    """Sum the events' time by name. A script's scope names all in it, unless it wraps the passes or the step too."""
    wraps_timed = np.zeros(len(events), np.bool_)
    above = np.flatnonzero(is_timed)
    while len(above := np.unique(trace.parent[above[trace.parent[above] >= 0]])):
        wraps_timed[above] = True
    is_users_scope = events & (trace.host.kind == Kind.SCOPE) & ~wraps_timed & ~is_timed
    is_users_scope[trace.step_markers] = False
    scope = nearest(trace.parent, is_users_scope)
    parts = Counter[str]()
    ns_by_scope = sum_by(lookup(trace.host.name, scope), cost_ns * events, len(trace.names))
    parts.update({f"the scope {code(trace.names[n])}": ns_by_scope[n] for n in np.flatnonzero(ns_by_scope)})
    unnamed = events & (scope < 0) & (trace.op_of >= 0)
    for name, is_meant in ((WAITING, is_communication), (READING_VALUES, "aten::item".__eq__)):
        meant = unnamed & (nearest(trace.parent, trace.named(is_meant)) >= 0)
        parts[name] = cost_ns[meant].sum()
        unnamed = unnamed & ~meant
    parts[OTHER_OPS] = cost_ns[unnamed].sum()
    return +parts
