"""What each collective of a trace sends: its kind, its group of ranks and its bytes."""

import functools
import math
import re
from typing import NamedTuple

import numpy as np

from profiler_suite.analysis.ops.kinds import COLLECTIVE_SCOPES
from profiler_suite.analysis.ops.shapes import dtype_and_bytes, tensor_shapes
from profiler_suite.results.inspection import Collective
from profiler_suite.trace.categories import COLLECTIVE_RECORD
from profiler_suite.trace.columns import Array
from profiler_suite.trace.event_arrays import lookup, nearest
from profiler_suite.trace.tree import Events, Trace

# The first that a name holds is its kind, so the compound ones come first.
_KINDS = (
    *("reduce_scatter", "all_reduce", "all_gather", "all_to_all", "broadcast", "barrier", "send_recv"),
    *("reduce", "gather", "scatter", "send", "recv"),
)
_KEEPS_ITS_SIZE = ("all_reduce", "broadcast")
_OUTPUT_FIRST = {"c10d::_allgather_base_", "c10d::_reduce_scatter_base_", "c10d::alltoall_base_"}


class Message(NamedTuple):
    """What is known of one collective event."""

    kind: str
    group: str  # its ranks, where they were recorded
    input_bytes: int | None
    output_bytes: int | None
    begins_call: bool = True  # one call may run several kernels
    call_id: str = ""  # the same on every rank of a collective, where its sequence number was recorded

    def add_to(self, total: Collective, weight: float) -> None:
        """Count the call and its bytes `weight` times, unless an earlier kernel has counted them."""
        if not self.begins_call:
            return
        total.calls += weight
        if self.input_bytes is not None:
            total.sized_calls += weight
            total.input_bytes = round((total.input_bytes or 0) + weight * self.input_bytes, 3)
            if self.output_bytes is not None:
                total.output_bytes = round((total.output_bytes or 0) + weight * self.output_bytes, 3)


def messages_of(trace: Trace, events: Events, launch: Array) -> list[Message]:
    """Describe each of these collective events. `launch` is the host event that began each, or -1."""
    if len(events) == 0:
        return []
    host = trace.host
    record, scope, op = (
        lookup(nearest(trace.parent, trace.named(test)), launch)
        for test in (
            COLLECTIVE_RECORD.__eq__,
            lambda name: name.startswith(COLLECTIVE_SCOPES),
            _OUTPUT_FIRST.__contains__,
        )
    )
    call = np.where(record >= 0, record, scope)
    begins_call = call < 0
    begins_call[np.unique(call, return_index=True)[1]] = True
    shapes = (lookup(host.shape, around) for around in (record, scope, op))
    columns = events.name, lookup(host.name, scope), events.shape, *shapes
    describe = functools.cache(lambda is_first, *key: _message(trace, *key)._replace(begins_call=is_first))
    return list(map(describe, begins_call.tolist(), *(column.tolist() for column in columns)))


def _message(
    trace: Trace, name: int, scope_name: int, shape: int, record_shape: int, scope_shape: int, op_shape: int
) -> Message:
    """Read a message from its kernel or the op around its launch; or, as old versions of torch need, from its scope."""
    details = trace.details(shape)
    if not details.collective and record_shape >= 0:
        details = trace.details(record_shape)
    names = details.collective, trace.names[scope_name] if scope_name >= 0 else "", trace.names[name]
    kind = next(filter(None, map(collective_kind, names)), "other")
    call_id = "" if details.sequence is None else f"{details.group_name}/{details.sequence}"
    _, item_bytes = dtype_and_bytes([details.dtype])
    if item_bytes and details.input_elements is not None:
        output_bytes = None if details.output_elements is None else item_bytes * details.output_elements
        return Message(kind, details.group, item_bytes * details.input_elements, output_bytes, call_id=call_id)
    dims, types = trace.inputs(scope_shape) if scope_shape >= 0 else (None, [])
    _, item_bytes = dtype_and_bytes(types)
    output = tensor_shapes(trace.inputs(op_shape)[0])[:1] if op_shape >= 0 else []
    input_bytes, output_bytes = (
        item_bytes * sum(map(math.prod, side)) or None for side in (tensor_shapes(dims), output)
    )
    output_bytes = input_bytes if kind in _KEEPS_ITS_SIZE else output_bytes
    return Message(kind, details.group, input_bytes, output_bytes, call_id=call_id)


def collective_kind(name: str) -> str | None:
    letters = re.sub(r"[^a-z]", "", name.lower().replace("cross_device_reduce", "all_reduce"))
    return next((kind for kind in _KINDS if kind.replace("_", "") in letters), None)
