"""Giving foreach and fused ops the shapes and dtypes of their lists, as a traced step has noted them."""

from collections import defaultdict
from dataclasses import replace

import msgspec
import numpy as np

from profiler_suite.analysis.ops.kinds import takes_lists
from profiler_suite.analysis.ops.shapes import TENSOR_LIST, type_name
from profiler_suite.analysis.timing.readings import LineReading, ListCall
from profiler_suite.trace.columns import Array
from profiler_suite.trace.event_arrays import is_marked
from profiler_suite.trace.scopes import under
from profiler_suite.trace.tree import Trace


def with_noted_lists(trace: Trace, steps: Array, readings: list[LineReading]) -> Trace:
    """Fill in each step that calls the same such ops as traced steps do, if those all had the same lists."""
    noted = defaultdict[tuple[str, ...], set[tuple[ListCall, ...]]](set)
    for calls in (reading.list_calls for reading in readings if reading.list_calls):
        noted[tuple(call.op for call in calls)].add(calls)
    if not noted:
        return trace
    shape = trace.host.shape.copy()
    numbers: dict[bytes, int] = {}
    for events in _calls_by_step(trace, steps):
        if len(alike := noted[tuple(map(trace.host_name, events))]) == 1:
            for event, call in zip(events, *alike, strict=True):
                if raw := _raw_shapes(trace, int(shape[event]), call):
                    shape[event] = numbers.setdefault(raw, len(trace.raw_shapes) + len(numbers))
    return replace(trace, raw_shapes=[*trace.raw_shapes, *numbers], host=replace(trace.host, shape=shape), _shapes={})


def _calls_by_step(trace: Trace, steps: Array) -> list[list[int]]:
    """Return each step's outermost calls of such ops, in order."""
    on_lists, step_of = trace.named(takes_lists), under(trace, steps)
    by_step = defaultdict(list)
    for event in np.flatnonzero(on_lists & ~is_marked(on_lists, trace.parent) & (step_of >= 0)).tolist():
        by_step[step_of[event]].append(event)
    return list(by_step.values())


def _raw_shapes(trace: Trace, shape: int, call: ListCall) -> bytes | None:
    dims, types = trace.inputs(shape)
    positions = [position for position, kind in enumerate(types) if kind == TENSOR_LIST]
    if dims is None or not (name := type_name(call.dtype)) or len(positions) != len(call.lists):
        return None
    dims, types = list(dims), list(types)
    for position, shapes in zip(positions, call.lists, strict=True):
        dims[position], types[position] = dims[position] or shapes, name
    return b"\0".join(map(msgspec.json.encode, (dims, types)))
