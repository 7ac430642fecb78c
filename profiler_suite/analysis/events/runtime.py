"""What the calls of a device's runtime do (launch, block or allocate), and where and why the host waits in them."""

import re
from dataclasses import dataclass

import numpy as np

from profiler_suite.analysis.ops.kinds import is_convolution
from profiler_suite.trace.categories import FRAME, Kind, is_telling_frame
from profiler_suite.trace.columns import Array, Mask
from profiler_suite.trace.event_arrays import innermost, is_marked, lookup, nearest, nest, outermost
from profiler_suite.trace.intervals import any_inside
from profiler_suite.trace.scopes import OPTIMIZER_STEP, backward_nodes, under
from profiler_suite.trace.tree import Trace, once_per_trace

BLOCKS = re.compile(r"[Ss]ynchronize|^(cuda|cu|hip)Memcpy(DtoH|WithStream)?(_v\d)?$|^(ur|pi)(Events?Wait|QueueFinish)$")
COPIES = re.compile(r"[Mm]emcpy")
LAUNCHES = re.compile(r"Launch(Cooperative)?Kernel|KernelLaunch|GraphLaunch")
REPLAYS = re.compile(r"GraphLaunch")
ALLOCATES = re.compile(r"Malloc|Alloc|Free|Mem(Create|Map|Unmap|SetAccess|Release)|HostRegister")
ORDERS_STREAMS = re.compile(r"StreamWaitEvent|waitOnEvent|WaitOnEvents|EventsWaitWithBarrier")
_TF32_KERNEL = re.compile(r"tf32|tensorop_s1688gemm_\d", re.I)
BEGINS_CAPTURE = re.compile(r"BeginCapture")
ENDS_CAPTURE = re.compile(r"EndCapture")

LOSS_SCALING = "loss scaling"
CLIPPING = "clipping"
EITHER = "loss scaling or clipping"
_UNSCALE = "aten::_amp_foreach_non_finite_check_and_unscale_"
_UPDATE_SCALE = "aten::_amp_update_scale_"
_NORMS = {"aten::_foreach_norm", "aten::linalg_vector_norm", "aten::norm", "aten::linalg_norm"}
_NAMED = {
    LOSS_SCALING: re.compile(r"grad_?scaler|loss_?scal", re.I),
    CLIPPING: re.compile(r"clip_grad|grad(ient)?[ _](clip|norm)|clipping|(^|: )clip$"),
}


def calls_that(trace: Trace, does: re.Pattern[str]) -> Mask:
    is_call: Mask = trace.host.kind == Kind.RUNTIME
    return is_call & trace.named(does.search) if is_call.any() else is_call


def runs_tf32(trace: Trace, calls: Array) -> bool:
    """Whether any kernel that these calls launch is named as a TF32 one, apart from those of convolutions."""
    if not (is_tf32 := trace.named(_TF32_KERNEL.search, trace.device)).any():
        return False
    is_tf32 &= ~is_marked(trace.named(is_convolution), trace.launching_op)
    return bool((lookup(under(trace, calls), trace.launch[is_tf32]) >= 0).any())


@dataclass(frozen=True)
class Syncs:
    """Each time that the host waited for the device."""

    call: Array
    op: Array  # the aten op that its caller wrote; else the op around it, or the call itself
    start: Array
    end: Array
    frames: list[str | None]  # of the caller, as in "train.py(12): log", where stacks were recorded

    def location(self, sync: int) -> str | None:
        """Return the file and line of a sync's caller, if they were recorded."""
        parts = FRAME.fullmatch(self.frames[sync] or "")
        return f"{parts[1]}:{parts[2]}" if parts else None


@once_per_trace
def syncs_in(trace: Trace) -> Syncs:
    host = trace.host
    calls = outermost(trace.parent, calls_that(trace, BLOCKS))
    if len(calls) == 0:
        return Syncs(calls, calls, calls, calls, [])
    # A copy to pageable memory blocks too, so the synchronize that follows it has little left to wait for.
    copies = np.flatnonzero(calls_that(trace, COPIES))
    copy = lookup(copies, np.searchsorted(copies, calls) - 1)
    op = trace.op_of[calls]
    follows_copy = (op >= 0) & (lookup(trace.op_of, copy) == op) & (copy > np.concatenate([[-1], calls[:-1]]))
    is_written = np.zeros(len(host), np.bool_)
    is_written[outermost(trace.parent, trace.starting_with("aten::"))] = True
    written = nearest(trace.parent, is_written)[calls]
    op = np.where(written >= 0, written, np.where(op >= 0, op, calls))
    return Syncs(calls, op, host.start[np.where(follows_copy, copy, calls)], host.end[calls], callers(trace, op))


def callers(trace: Trace, events: Array) -> list[str | None]:
    """Return the Python frame around each of these host events. Old traces give each op a stack of its own."""
    frames = trace.auxiliary.take(trace.auxiliary.kind == Kind.FRAME)
    host = trace.host
    parent = nest(frames.track, frames.start, frames.end)
    around = innermost(host.track[events], host.start[events], frames.track, frames.start, frames.end, parent)
    shapes = host.shape[events].tolist()
    stacks = {shape: trace.details(shape).stack.split(";") for shape in set(shapes)}
    from_stack = {shape: next(filter(is_telling_frame, stack), None) for shape, stack in stacks.items()}
    return [
        from_stack[shape] or (trace.names[frames.name[frame]] if frame >= 0 else None)
        for shape, frame in zip(shapes, around.tolist(), strict=True)
    ]


def nearby_waits(trace: Trace, syncs: Syncs) -> tuple[Array, Array]:
    """Return each sync's reason, or "", and the call of an optimizer that it belongs to though outside it, or -1."""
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
    is_outside = (step_of[syncs.call] < 0) & (host.track[syncs.call] == host.track[step])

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
