"""Each collective of a trace, with its kind, its group and its size."""

import functools
import math
import re
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from profiler_suite.analysis.events.calls import NS_PER_MS
from profiler_suite.analysis.events.communication import COLLECTIVE_SCOPES, is_host_collective
from profiler_suite.analysis.events.shapes import dtype_and_bytes, tensor_shapes
from profiler_suite.results.inspection import Collective
from profiler_suite.trace.categories import COLLECTIVE_RECORD, COMMUNICATION_KERNEL, Kind
from profiler_suite.trace.columns import Array
from profiler_suite.trace.event_arrays import lookup, nearest
from profiler_suite.trace.intervals import IntervalSet
from profiler_suite.trace.tree import Events, Trace

_KINDS = ("reduce_scatter", "all_reduce", "all_gather", "all_to_all", "broadcast", "barrier", "send_recv")
_SIMPLE_KINDS = ("reduce", "gather", "scatter", "send", "recv")
_KEEPS_ITS_SIZE = ("all_reduce", "broadcast")
_OUTPUT_FIRST = {"c10d::_allgather_base_", "c10d::_reduce_scatter_base_", "c10d::alltoall_base_"}
_ITEM_BYTES = {
    **dict.fromkeys(("byte", "char", "bool"), 1),
    **dict.fromkeys(("half", "bfloat16", "short"), 2),
    **dict.fromkeys(("float", "int"), 4),
    **dict.fromkeys(("double", "long", "complexfloat"), 8),
}


class Message(NamedTuple):
    name: str
    group: str  # its ranks, where they were recorded
    input_bytes: int | None
    output_bytes: int | None


@dataclass(frozen=True)
class Collectives:
    """A device's communication kernels; with none, the collectives that the host's own threads run."""

    events: Events
    messages: list[Message]
    devices: list[str]
    launch: Array  # the host event that began each, or -1
    is_first: Array  # of the kernels of one call
    compute: IntervalSet  # what could hide them
    on_device: bool

    @property
    def when(self) -> IntervalSet:
        return IntervalSet.of(self.events.start, self.events.end)

    def rows(self, weight: Array) -> list[Collective]:
        """By kind, costliest first. Each event counts `weight` times, and those that overlap count once."""
        events = self.events
        rows = dict[str, Collective]()
        start = events.start.copy()
        reach = dict[tuple[str, str], int]()
        order = np.flatnonzero(weight)
        for index in order[np.argsort(start[order], kind="stable")].tolist():
            key = self.messages[index].name, self.devices[index]
            start[index] = min(max(start[index], reach.get(key, start[index])), events.end[index])
            reach[key] = max(reach.get(key, events.end[index]), events.end[index])
        hidden_ns = self.compute.inside(start, events.end)
        for index in order.tolist():
            message = self.messages[index]
            times = float(weight[index])
            row = rows.setdefault(message.name, Collective(name=message.name))
            row.ms += times * int(events.end[index] - start[index]) / NS_PER_MS
            row.hidden_ms += times * int(hidden_ns[index]) / NS_PER_MS
            if self.is_first[index]:
                row.calls += times
            if self.is_first[index] and message.input_bytes is not None:
                row.sized_calls += times
                row.input_bytes = _plus(row.input_bytes, message.input_bytes, times)
                row.output_bytes = _plus(row.output_bytes, message.output_bytes, times)
        return sorted(rows.values(), key=lambda row: (-row.ms, row.name))


def _plus(total: float | None, more: int | None, times: float) -> float | None:
    return total if more is None else round((total or 0) + more * times, 3)


def collectives_in(trace: Trace) -> Collectives | None:
    host, work = trace.host, trace.all_device_work
    is_kernel = work.kind == Kind.KERNEL
    talks = is_kernel & trace.named(COMMUNICATION_KERNEL.search, work)
    if on_device := bool(talks.any()):
        own = talks[: len(trace.device)]
        events = trace.device.take(own)
        launch = trace.launch[own]
        compute = work.when(is_kernel & ~talks)
    else:
        launch = np.flatnonzero(trace.named(is_host_collective))
        if len(launch) == 0:
            return None
        events = host.take(launch)
        compute = host.when(trace.named(lambda name: name.startswith("aten::")))
    record, scope, op = (
        lookup(nearest(trace.parent, trace.named(test)), launch)
        for test in (
            COLLECTIVE_RECORD.__eq__,
            lambda name: name.startswith(COLLECTIVE_SCOPES),
            _OUTPUT_FIRST.__contains__,
        )
    )
    columns = events.name, lookup(host.name, scope), events.shape, *(lookup(host.shape, e) for e in (record, scope, op))
    describe = functools.cache(functools.partial(_message, trace))
    messages = [describe(*key) for key in zip(*(column.tolist() for column in columns), strict=True)]
    call = np.where(record >= 0, record, scope)
    is_first = call < 0
    is_first[np.unique(call, return_index=True)[1]] = True
    return Collectives(
        events, messages, [trace.lanes[lane][0] for lane in events.lane], launch, is_first, compute, on_device
    )


def _message(
    trace: Trace, name: int, scope_name: int, shape: int, record_shape: int, scope_shape: int, op_shape: int
) -> Message:
    """New versions describe it on the kernel or the op around its launch. Old ones only have a scope."""
    noted = trace.details(shape)
    noted = noted if noted.collective or record_shape < 0 else trace.details(record_shape)
    kind = _kind(noted.collective) or _kind(trace.names[scope_name] if scope_name >= 0 else "")
    kind = kind or _kind(trace.names[name]) or "other"
    item = 1 if noted.dtype.lower().startswith("float8") else _ITEM_BYTES.get(noted.dtype.lower())
    if item and noted.input_elements is not None:
        output_bytes = None if noted.output_elements is None else item * noted.output_elements
        return Message(kind, noted.group, item * noted.input_elements, output_bytes)
    dims, types = trace.inputs(scope_shape) if scope_shape >= 0 else (None, [])
    input_bytes = dtype_and_bytes(types)[1] * sum(map(math.prod, tensor_shapes(dims))) or None
    output = tensor_shapes(trace.inputs(op_shape)[0])[:1] if op_shape >= 0 else []
    output_bytes = dtype_and_bytes(types)[1] * sum(map(math.prod, output)) or None
    return Message(kind, noted.group, input_bytes, input_bytes if kind in _KEEPS_ITS_SIZE else output_bytes)


def _kind(name: str) -> str | None:
    letters = re.sub(r"[^a-z]", "", name.lower().replace("cross_device_reduce", "all_reduce"))
    return next((kind for kind in (*_KINDS, *_SIMPLE_KINDS) if kind.replace("_", "") in letters), None)
