"""Collectives, and the time that a thread spends waiting for them."""

from dataclasses import replace

import numpy as np

from profiler_suite.trace.categories import COLLECTIVE_RECORD, COMMUNICATION_KERNEL, Kind
from profiler_suite.trace.columns import Array
from profiler_suite.trace.event_arrays import covered_before, lookup, merged_by, sum_by
from profiler_suite.trace.scopes import under
from profiler_suite.trace.tree import Events, Trace

WAITING = "waiting for other ranks"  # stands for an op's name
HOST_COLLECTIVES = ("gloo:", "mpi:")  # they run on threads of their own
COLLECTIVE_SCOPES = (*HOST_COLLECTIVES, "nccl:", "xccl:", "hccl:")
_OPS = (WAITING, "c10d::", "_c10d_functional::", "c10d_functional::", COLLECTIVE_RECORD)
MIN_WAIT_NS = 200_000  # a shorter gap may be the Python between two ops, since a collective ends a little late


def is_communication(op: str) -> bool:
    return op.startswith(_OPS)


def is_host_collective(name: str) -> bool:
    return name.startswith(HOST_COLLECTIVES)


def with_waits_as_ops(trace: Trace) -> Trace:
    """A wait has no event, and would pass for Python. It is a gap between ops while a collective is under way."""
    host = trace.host
    is_collective = trace.named(is_host_collective)
    if not is_collective.any():
        return trace
    callers = np.setdiff1d(host.lane[trace.named(is_communication)], host.lane[is_collective])
    names = [*trace.names, WAITING]
    waits = [host]
    for lane in callers.tolist():
        start, end = _gaps(host.take(host.lane == lane))
        before, after = (covered_before(t, host.start[is_collective], host.end[is_collective]) for t in (start, end))
        is_wait = after - before >= MIN_WAIT_NS
        same = np.ones(is_wait.sum(), np.int32)
        waits.append(
            Events(
                name=same * names.index(WAITING),
                kind=(same * Kind.OP).astype(np.int8),
                lane=same * lane,
                start=start[is_wait],
                end=(start + after - before)[is_wait],
                shape=same * len(trace.raw_shapes),
                link=-same,
            )
        )
    shapes = [*trace.raw_shapes, b"[]\0[]"]
    return replace(trace, names=names, raw_shapes=shapes, host=Events.joined(waits).in_nesting_order())


def _gaps(thread: Events) -> tuple[Array, Array]:
    """No gap crosses the edge of a scope, so each lies in one."""
    is_scope = thread.kind == Kind.SCOPE
    start = np.concatenate([thread.start, thread.end[is_scope]])
    end = np.concatenate([np.where(is_scope, thread.start, thread.end), thread.end[is_scope]])
    order = np.argsort(start, kind="stable")
    return np.maximum.accumulate(end[order])[:-1], start[order][1:]


def communication_ns(trace: Trace, steps: Array) -> Array:
    """For each step: how long the collectives' kernels that it launched run; with none, its calls and waits."""
    step_of = under(trace, steps)
    is_collective = trace.named(COMMUNICATION_KERNEL.search, trace.device)
    kernels = trace.device.take(is_collective)
    step, start, end = merged_by(lookup(step_of, trace.launch[is_collective]), kernels.start, kernels.end)
    if len(step):
        return sum_by(step, end - start, len(steps))
    return sum_by(step_of, trace.self_ns * trace.named(is_communication), len(steps))
