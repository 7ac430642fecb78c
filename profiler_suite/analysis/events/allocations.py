"""Peaks and allocations, from memory events. `Total Allocated` is stale on the CPU, so `Bytes` is summed."""

from dataclasses import replace

import numpy as np

from profiler_suite.results.common import OUTSIDE_OPS
from profiler_suite.results.inspection import Allocations, MemoryUse
from profiler_suite.trace.columns import Array
from profiler_suite.trace.event_arrays import innermost, is_marked, lookup, sum_by
from profiler_suite.trace.intervals import IntervalSet, enclosing
from profiler_suite.trace.tree import MemoryEvents, Trace

CPU, CUDA = 0, 1  # torch's device types
# These allocate on behalf of the op that called them.
_ALLOCATORS = {"aten::empty", "aten::empty_strided", "aten::empty_like", "aten::new_empty", "aten::resize_"}


def memory_use(trace: Trace) -> list[MemoryUse]:
    """Return each device's peak and its allocations by op, the largest peak first."""
    memory = trace.memory
    uses = list[MemoryUse]()
    if len(memory.start) == 0:
        return uses
    op_name = lookup(trace.host.name, allocating_ops(trace)) + 1
    names = [OUTSIDE_OPS, *trace.names]
    for device_type in np.unique(memory.device_type).tolist():
        for device_id in np.unique(memory.device_id[memory.device_type == device_type]).tolist():
            rows = (memory.device_type == device_type) & (memory.device_id == device_id)
            allocated = rows & (memory.bytes > 0)
            calls = np.bincount(op_name[allocated], minlength=len(names))
            sizes = sum_by(op_name[allocated], memory.bytes[allocated], len(names))
            by_op = [Allocations(op=names[n], calls=int(calls[n]), bytes=int(sizes[n])) for n in np.flatnonzero(calls)]
            total = int(memory.total[rows].max())
            uses.append(
                MemoryUse(
                    device={CPU: "cpu", CUDA: f"cuda:{device_id}"}.get(device_type, f"type {device_type}:{device_id}"),
                    peak_bytes=int(memory.bytes[rows].cumsum().max(initial=0)),
                    peak_total_bytes=total if device_type != CPU and total >= 0 else None,
                    by_op=sorted(by_op, key=lambda row: (-row.bytes, row.op)),
                )
            )
    return sorted(uses, key=lambda use: -use.peak_bytes)


def allocating_ops(trace: Trace) -> Array:
    """Return the innermost op of each memory event, or -1."""
    host, memory = trace.host, trace.memory
    event = innermost(memory.track, memory.start, host.track, host.start, host.end, trace.parent)
    op = lookup(trace.op_of, event)
    is_allocator = trace.named(_ALLOCATORS.__contains__)
    while True:
        caller = lookup(trace.op_of, lookup(trace.parent, op))
        if not (climbs := (caller >= 0) & is_marked(is_allocator, op)).any():
            return op
        op = np.where(climbs, caller, op)


def largest_allocation(trace: Trace, mark: str) -> tuple[str, int]:
    """Return the first name after the largest allocation that starts with `mark`, and that allocation's bytes."""
    host, memory = trace.host, trace.memory
    if not len(memory.bytes):
        return "", 0
    row = memory.bytes.argmax()
    later = np.flatnonzero(trace.starting_with(mark) & (host.start >= memory.start[row]))
    return (trace.host_name(later[host.start[later].argmin()]), int(memory.bytes[row])) if len(later) else ("", 0)


def without_passes(memory: MemoryEvents, passes: IntervalSet, step_start: Array, step_end: Array) -> MemoryEvents:
    """Drop the events of the passes inside these steps, and move the others to where their ops are without them."""
    memory = memory.take(~passes.holds(memory.start))
    step = enclosing(memory.start, np.sort(step_start), np.sort(step_end))
    later_passes = lookup(passes.before(np.sort(step_end)), step) - passes.before(memory.start)
    return replace(memory, start=memory.start + np.where(step >= 0, later_passes, 0))


def step_temporaries(trace: Trace, steps: Array, on_cuda: bool) -> tuple[Array, Array]:
    """Return, for each step, how far memory rose above its level at the start, and how many allocations it made."""
    memory = trace.memory.take(trace.memory.device_type == (CUDA if on_cuda else CPU))
    step_of = enclosing(memory.start, trace.host.start[steps], trace.host.end[steps])
    changes = [memory.bytes[step_of == step] for step in range(len(steps))]
    rises = np.array([sizes.cumsum().max(initial=0) for sizes in changes])
    return rises, np.array([(sizes > 0).sum() for sizes in changes])
