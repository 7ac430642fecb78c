"""What a window of a training loop shows of the time that no hook can name."""

from collections import Counter
from dataclasses import dataclass

import numpy as np

from profiler_suite.analysis.events.calls import NS_PER_MS
from profiler_suite.analysis.op_kinds import WAITING, is_communication
from profiler_suite.analysis.timing.iterations import Activity
from profiler_suite.text import code
from profiler_suite.trace.categories import Kind
from profiler_suite.trace.columns import Array, Mask
from profiler_suite.trace.event_arrays import lookup, nearest, sum_by
from profiler_suite.trace.intervals import enclosing
from profiler_suite.trace.scopes import OPTIMIZER_STEP, activity_scope, under
from profiler_suite.trace.tree import Trace

READING_VALUES = "reading values with `.item()`, as logging does"
OTHER_OPS = "ops outside the model"
_ACTIVITIES = {activity_scope(activity): activity for activity in Activity}


@dataclass(frozen=True)
class OtherTime:
    loss_share: float  # of the time from the model's return to the backward pass, what ops take
    parts_ms: dict[str, float]  # an iteration, under the profiler
    backward_wait_share: float


def other_time_in(trace: Trace) -> OtherTime:
    host, markers = trace.host, trace.step_markers
    is_timed = trace.named(lambda name: name in _ACTIVITIES or name.startswith(OPTIMIZER_STEP))
    is_closure = trace.named(activity_scope(Activity.CLOSURE).__eq__)
    holder = nearest(trace.parent, is_timed)
    is_rest = (under(trace, markers) >= 0) & lookup(is_closure, holder, True).astype(np.bool_)
    cost_ns = np.maximum(trace.self_ns, sum_by(trace.launch, trace.device.duration, len(host)))

    edges = np.flatnonzero(is_timed & ~is_closure & ~trace.named(activity_scope(Activity.ZERO_GRAD).__eq__))
    is_loss = is_rest & (enclosing(host.start, *_between(trace, edges, Activity.FORWARD, Activity.BACKWARD)) >= 0)
    is_loss_op = is_loss & (trace.op_of >= 0) & ~trace.named(is_communication)
    gap_ns = max(_rest_length(trace, edges), float(cost_ns[is_loss_op].sum()), 1)
    is_evaluation = enclosing(host.start, *_between(trace, edges, Activity.EVALUATION, Activity.EVALUATION)) >= 0

    parts_ns = _named_parts(trace, is_rest & ~is_loss_op & ~is_evaluation, is_timed, cost_ns)
    is_backward = trace.named(activity_scope(Activity.BACKWARD).__eq__)
    waits = trace.named(WAITING.__eq__) & lookup(is_backward, holder, False).astype(np.bool_)
    return OtherTime(
        loss_share=float(cost_ns[is_loss_op].sum() / gap_ns),
        parts_ms={name: float(ns) / max(1, len(markers)) / NS_PER_MS for name, ns in parts_ns.items()},
        backward_wait_share=float(host.duration[waits].sum() / max(1, host.duration[is_backward].sum())),
    )


def _between(trace: Trace, edges: Array, earlier: Activity, later: Activity) -> tuple[Array, Array]:
    """From the end of each scope of one activity to the next, if that is of the other."""
    edges = edges[~trace.named(activity_scope(Activity.DATA).__eq__)[edges]]
    is_earlier, is_later = (trace.named(activity_scope(one).__eq__)[edges] for one in (earlier, later))
    pairs = np.flatnonzero(is_earlier[:-1] & is_later[1:] & (trace.host.end[edges[:-1]] <= trace.host.start[edges[1:]]))
    return trace.host.end[edges[pairs]], trace.host.start[edges[pairs + 1]]


def _rest_length(trace: Trace, edges: Array) -> float:
    """From the model's returns to the backward passes, without zero_grad."""
    start, end = _between(trace, edges, Activity.FORWARD, Activity.BACKWARD)
    zeroings = trace.named(activity_scope(Activity.ZERO_GRAD).__eq__) & (enclosing(trace.host.start, start, end) >= 0)
    return float((end - start).sum() - trace.host.duration[zeroings].sum())


def _named_parts(trace: Trace, events: Mask, is_timed: Mask, cost_ns: Array) -> Counter[str]:
    """A scope of the script's own names all that is in it, unless it wraps the passes or the step too."""
    wraps_timed = np.zeros(len(events), np.bool_)
    above = np.flatnonzero(is_timed)
    while len(above := np.unique(trace.parent[above[trace.parent[above] >= 0]])):
        wraps_timed[above] = True
    is_own_scope = events & (trace.host.kind == Kind.SCOPE) & ~wraps_timed & ~is_timed
    is_own_scope[trace.step_markers] = False
    scope = nearest(trace.parent, is_own_scope)
    parts = Counter[str]()
    by_scope = sum_by(lookup(trace.host.name, scope), cost_ns * events, len(trace.names))
    parts.update({f"the scope {code(trace.names[n])}": by_scope[n] for n in np.flatnonzero(by_scope)})
    unnamed = events & (scope < 0) & (trace.op_of >= 0)
    for name, is_meant in ((WAITING, is_communication), (READING_VALUES, "aten::item".__eq__)):
        meant = unnamed & (nearest(trace.parent, trace.named(is_meant)) >= 0)
        parts[name] = cost_ns[meant].sum()
        unnamed = unnamed & ~meant
    parts[OTHER_OPS] = cost_ns[unnamed].sum()
    return +parts
