"""What a trace lacks or gets wrong, though its file is whole."""

import numpy as np

from profiler_suite import text
from profiler_suite.analysis.events import runtime
from profiler_suite.analysis.events.runtime import calls_that
from profiler_suite.trace.categories import Kind
from profiler_suite.trace.columns import Array
from profiler_suite.trace.event_arrays import nearest, outermost, sum_by
from profiler_suite.trace.tree import NS_PER_MS, Trace, once_per_trace

MIN_OVERLAP_SHARE = 0.005  # a dependent launch starts a kernel a moment before the last one ends
MAX_MISSING_SHARE = 0.01  # of the kernels, for a figure to stand as it is
MIN_CUT_OFF_OPS = 5
MIN_EARLIER_CALLS = 3

NO_OPS = (
    "The trace has no CPU ops, so nothing ties its kernels to an op or an optimizer. "
    "Record it with `activities=[ProfilerActivity.CPU, ProfilerActivity.CUDA]`."
)
COUNTERS = (
    "The device was recorded with hardware counters (`cuda_profiler_range`), so its kernels have no times, and their "
    "launches may wait while they are measured. For times, record it without `profiler_metrics`."
)
NO_SHAPES = "The trace has no shapes, so its ops' rates and sizes are unknown. Record it with `record_shapes=True`."
NO_OPTIMIZER = (
    "No optimizer step was recorded. Profile a window that holds one; if it is compiled, replayed from a graph or no "
    '`torch.optim.Optimizer`, wrap it in `record_function("Optimizer.step#Mine.step")`.'
)


@once_per_trace
def _launches(trace: Trace) -> tuple[Array, Array]:
    """Return the calls that launch kernels, and those of them whose kernels the trace lacks."""
    host = trace.host
    calls = outermost(trace.parent, calls_that(trace, runtime.LAUNCHES))
    if len(calls) == 0:
        return calls, calls
    # While a graph is captured, a launch is only noted.
    begun, ended = (
        np.searchsorted(np.sort(host.start[calls_that(trace, edge)]), host.start[calls])
        for edge in (runtime.BEGINS_CAPTURE, runtime.ENDS_CAPTURE)
    )
    calls = calls[(begun <= ended) & (host.link[calls] >= 0)]
    is_launch = np.zeros(len(host), np.bool_)
    is_launch[calls] = True
    linked = np.append(np.sort(trace.device.link[trace.device.timed]), np.iinfo(np.int64).max)
    has_kernel = host.kind == Kind.RUNTIME
    has_kernel[has_kernel] = linked[np.searchsorted(linked, host.link[has_kernel])] == host.link[has_kernel]
    return calls, calls[sum_by(nearest(trace.parent, is_launch), has_kernel, len(host))[calls] == 0]


@once_per_trace
def _ops_after_recording_stopped(trace: Trace) -> Array:
    """Return the ops that always launched, once all runtime calls stop, as they do when the buffers are full."""
    host = trace.host
    is_call = trace.host.kind == Kind.RUNTIME
    if not (trace.launch >= 0).any():
        return trace.launch[:0]
    stopped = host.end[is_call].max()
    is_op = host.kind == Kind.OP
    is_later = host.start > stopped
    has_launched = np.zeros(len(host), np.bool_)
    has_launched[trace.op_of[is_call & (trace.op_of >= 0)]] = True
    calls, launching = (
        np.bincount(host.name[is_op & ~is_later & among], minlength=len(trace.names)) for among in (True, has_launched)
    )
    cut_off = np.flatnonzero(is_op & is_later & ((calls >= MIN_EARLIER_CALLS) & (launching == calls))[host.name])
    return cut_off if len(cut_off) >= MIN_CUT_OFF_OPS else cut_off[:0]


def without_kernels(trace: Trace) -> Array:
    """Return the host events whose device work is missing from a trace that has some."""
    return (
        np.concatenate([_launches(trace)[1], _ops_after_recording_stopped(trace)])
        if len(trace.device)
        else trace.launch
    )


def lacks_many_kernels(trace: Trace) -> bool:
    return len(without_kernels(trace)) > MAX_MISSING_SHARE * len(trace.device)


def has_counters(trace: Trace) -> bool:
    """Whether the device's side was recorded as hardware counters, in place of kernels."""
    return not len(trace.device) and bool((trace.auxiliary.kind == Kind.COUNTERS).any())


def device_warnings(trace: Trace) -> list[str]:
    """Warn of kernels that are missing, or that overlap on one stream."""
    calls, lost = _launches(trace)
    cut_off = _ops_after_recording_stopped(trace)
    warnings = []
    if len(lost) and not has_counters(trace):
        outcome = "device times are too low and idle time too high; an optimizer's figures use its whole calls, if any"
        if not len(trace.device):
            outcome = "only the host's time is known; record the device's activity too"
        warnings.append(f"{len(lost):,} of {len(calls):,} launches have no kernel in the trace, so {outcome}")
    if len(cut_off):
        warnings.append(
            f"the device's recording stops early, as when the profiler's 128 MB of buffers are full: the last "
            f"{len(cut_off):,} ops that launch kernels have none, so device times are too low; record fewer steps"
        )
    kernels = trace.device.take(trace.device.kind == Kind.KERNEL)
    streams = np.split(np.arange(len(kernels)), np.flatnonzero(np.diff(kernels.track)) + 1)
    total = int(kernels.duration.sum())
    overlap = total - sum(kernels.when(stream).length for stream in streams)
    if overlap > MIN_OVERLAP_SHARE * total:
        warnings.append(
            f"kernels of one stream overlap by {text.duration(overlap / NS_PER_MS)}, {text.percent(overlap / total)} "
            "of their time, so the times of kernels, ops and optimizers are upper bounds; busy time counts it once"
        )
    return warnings


def recording_notes(trace: Trace, has_optimizer: bool) -> list[str]:
    """Say what was not recorded, and how to record it."""
    ops = trace.host.kind == Kind.OP
    if not ops.any():
        could_have_one = not len(trace.device) or bool((trace.host.kind == Kind.SCOPE).any())
        applies = {NO_OPS: bool(len(trace.device)), NO_OPTIMIZER: could_have_one and not has_optimizer}
    else:
        shapes = np.flatnonzero(np.bincount(trace.host.shape[ops])).tolist()
        applies = {NO_OPTIMIZER: not has_optimizer, NO_SHAPES: all(trace.inputs(shape)[0] is None for shape in shapes)}
    return [COUNTERS] * has_counters(trace) + [note for note in applies if applies[note]]
