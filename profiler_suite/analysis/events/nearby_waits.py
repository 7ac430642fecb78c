"""Waits for the device that belong to an optimizer, though they lie outside its step."""

import re

import numpy as np

from profiler_suite.analysis.events.runtime import Syncs
from profiler_suite.trace.columns import Array, Mask
from profiler_suite.trace.event_arrays import is_marked, lookup, outermost
from profiler_suite.trace.intervals import any_inside
from profiler_suite.trace.scopes import OPTIMIZER_STEP, backward_nodes, under
from profiler_suite.trace.tree import Trace

LOSS_SCALING = "loss scaling"
CLIPPING = "clipping"
EITHER = "loss scaling or clipping"
_UNSCALE, _UPDATE_SCALE = "aten::_amp_foreach_non_finite_check_and_unscale_", "aten::_amp_update_scale_"
_NORMS = {"aten::_foreach_norm", "aten::linalg_vector_norm", "aten::norm", "aten::linalg_norm"}
_NAMED = {
    LOSS_SCALING: re.compile(r"grad_?scaler|loss_?scal", re.I),
    CLIPPING: re.compile(r"clip_grad|grad(ient)?[ _](clip|norm)|clipping|(^|: )clip$"),
}


def nearby_waits(trace: Trace, syncs: Syncs) -> tuple[Array, Array]:
    """Return each sync's reason, or "", and the call of an optimizer that it belongs to, or -1."""
    host = trace.host
    steps = outermost(trace.parent, trace.starting_with(OPTIMIZER_STEP))
    steps = steps[np.argsort(host.start[steps], kind="stable")]
    reasons = np.full(len(syncs.call), "", object)
    if len(steps) == 0 or len(syncs.call) == 0:
        return reasons, np.full(len(reasons), -1)
    following = np.searchsorted(host.start[steps], syncs.start)
    step = steps[following.clip(max=len(steps) - 1)]
    step_of = under(trace, steps)
    nodes = backward_nodes(trace)
    is_outside = (step_of[syncs.call] < 0) & (host.lane[syncs.call] == host.lane[step])

    # Between the gradients and the step, the ops just before a wait tell what it is for.
    edges = np.sort(np.concatenate([host.end[nodes], host.end[steps], host.start[trace.step_markers]]))
    since = lookup(edges, np.searchsorted(edges, host.start[step], side="right") - 1, np.iinfo(np.int64).min)
    is_between = is_outside & (following < len(steps)) & (syncs.start >= since)

    def comes_after(ops: Mask) -> Mask:
        return np.asarray(is_between & any_inside(host.start[ops], since, syncs.start))

    unscaled = comes_after(trace.named(_UNSCALE.__eq__))
    reasons[unscaled] = LOSS_SCALING
    clipped = comes_after(trace.named(_NORMS.__contains__))
    reasons[clipped] = CLIPPING
    # The scaler reads its flag last of all, unless a fused optimizer takes it on the device.
    is_fused = np.isin(following, step_of[trace.starting_with("aten::_fused_")])
    is_last = np.append((np.diff(following) != 0) | ~is_between[1:], True)
    reasons[unscaled & is_last] = LOSS_SCALING
    reasons[unscaled & is_last & clipped & is_fused] = EITHER
    reasons[is_outside & _follows_scale_update(trace, syncs)] = LOSS_SCALING

    frames = syncs.frames
    reasons[np.array([frame is not None for frame in frames])] = ""  # a frame is better evidence than the order
    for reason, name in _NAMED.items():
        in_scope = under(trace, np.flatnonzero(trace.named(name.search)))[syncs.call] >= 0
        reasons[is_outside & (in_scope | np.array([bool(name.search(frame or "")) for frame in frames]))] = reason
    owner = np.where(is_between, step, steps[(following - 1).clip(0)])
    return reasons, np.where(reasons != "", owner, -1)


def _follows_scale_update(trace: Trace, syncs: Syncs) -> Mask:
    """Return which syncs come just after the loss scale's update, as that of `get_scale()` does."""
    ops = outermost(trace.parent, trace.starting_with("aten::"))
    before = lookup(ops, np.searchsorted(ops, syncs.op) - 1)
    return is_marked(trace.named(_UPDATE_SCALE.__eq__), before)
