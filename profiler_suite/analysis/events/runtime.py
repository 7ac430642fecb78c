"""What the calls of a device's runtime do (launch, block or allocate), and where the host waits in them."""

import re
from dataclasses import dataclass

import numpy as np

from profiler_suite.trace.categories import FRAME, Kind, is_telling_frame
from profiler_suite.trace.columns import Array, Mask
from profiler_suite.trace.event_arrays import innermost, lookup, nearest, nest, outermost
from profiler_suite.trace.scopes import under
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


def calls_that(trace: Trace, does: re.Pattern[str]) -> Mask:
    """Return which host events are runtime calls whose name matches."""
    is_call: Mask = trace.host.kind == Kind.RUNTIME
    return is_call & trace.named(does.search) if is_call.any() else is_call


def runs_tf32(trace: Trace, calls: Array) -> bool:
    """Whether any kernel that these calls launch is named as a TF32 one."""
    is_tf32 = trace.named(_TF32_KERNEL.search, trace.device)
    return bool(is_tf32.any() and (lookup(under(trace, calls), trace.launch[is_tf32]) >= 0).any())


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
    """Find the waits for the device, each with its op and its caller."""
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
    return Syncs(calls, op, host.start[np.where(follows_copy, copy, calls)], host.end[calls], _callers(trace, op))


def _callers(trace: Trace, events: Array) -> list[str | None]:
    """Return the Python frame around each of these host events. Old traces give each op a stack of its own."""
    frames = trace.asides.take(trace.asides.kind == Kind.FRAME)
    host = trace.host
    parent = nest(frames.lane, frames.start, frames.end)
    around = innermost(host.lane[events], host.start[events], frames.lane, frames.start, frames.end, parent)
    shapes = host.shape[events].tolist()
    stacks = {shape: trace.details(shape).stack.split(";") for shape in set(shapes)}
    from_stack = {shape: next(filter(is_telling_frame, stack), None) for shape, stack in stacks.items()}
    return [
        from_stack[shape] or (trace.names[frames.name[frame]] if frame >= 0 else None)
        for shape, frame in zip(shapes, around.tolist(), strict=True)
    ]
