"""What the calls of a device's runtime do: launch, block, or allocate."""

import re
from dataclasses import dataclass

import numpy as np

from profiler_suite.trace.categories import Kind
from profiler_suite.trace.columns import Array, Mask
from profiler_suite.trace.event_arrays import lookup, nearest, outermost
from profiler_suite.trace.scopes import under
from profiler_suite.trace.tree import Trace, once_per_trace

BLOCKS = re.compile(r"[Ss]ynchronize|^(cuda|cu|hip)Memcpy(DtoH|WithStream)?(_v\d)?$|^(ur|pi)(Events?Wait|QueueFinish)$")
COPIES = re.compile(r"[Mm]emcpy")
LAUNCHES = re.compile(r"Launch(Cooperative)?Kernel|KernelLaunch|GraphLaunch")
REPLAYS = re.compile(r"GraphLaunch")
ALLOCATES = re.compile(r"Malloc|Alloc|Free|Mem(Create|Map|Unmap|SetAccess|Release)|HostRegister")
ORDERS_STREAMS = re.compile(r"StreamWaitEvent|waitOnEvent|WaitOnEvents|EventsWaitWithBarrier")
_TF32_KERNEL = re.compile(r"tf32|tensorop_s1688gemm_\d", re.I)
BEGINS_CAPTURE, ENDS_CAPTURE = re.compile(r"BeginCapture"), re.compile(r"EndCapture")


def calls_that(trace: Trace, does: re.Pattern[str]) -> Mask:
    is_call: Mask = trace.host.kind == Kind.RUNTIME
    return is_call & trace.named(does.search) if is_call.any() else is_call


def runs_tf32(trace: Trace, calls: Array) -> bool:
    is_tf32 = trace.named(_TF32_KERNEL.search, trace.device)
    return bool(is_tf32.any() and (lookup(under(trace, calls), trace.launch[is_tf32]) >= 0).any())


@dataclass(frozen=True)
class Syncs:
    """Each time that the host waited for the device."""

    call: Array
    op: Array  # the aten op that its caller wrote; else the op around it, or the call itself
    start: Array
    end: Array


@once_per_trace
def syncs_in(trace: Trace) -> Syncs:
    host = trace.host
    calls = outermost(trace.parent, calls_that(trace, BLOCKS))
    if len(calls) == 0:
        return Syncs(calls, calls, calls, calls)
    # A copy to pageable memory blocks too, so the synchronize that follows it has little left to wait for.
    copies = np.flatnonzero(calls_that(trace, COPIES))
    copy = lookup(copies, np.searchsorted(copies, calls) - 1)
    op = trace.op_of[calls]
    follows_copy = (op >= 0) & (lookup(trace.op_of, copy) == op) & (copy > np.concatenate([[-1], calls[:-1]]))
    is_written = np.zeros(len(host), np.bool_)
    is_written[outermost(trace.parent, trace.named(lambda name: name.startswith("aten::")))] = True
    written = nearest(trace.parent, is_written)[calls]
    op = np.where(written >= 0, written, np.where(op >= 0, op, calls))
    return Syncs(calls, op, host.start[np.where(follows_copy, copy, calls)], host.end[calls])
