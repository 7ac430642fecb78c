"""Find a temporary of an optimizer's step that is far larger than its parameters and state."""

import math
from collections import Counter
from dataclasses import dataclass

import numpy as np

from profiler_suite.analysis.events.allocations import CPU, allocating_ops
from profiler_suite.analysis.events.runtime import callers
from profiler_suite.analysis.ops.kinds import OpKind, op_kind
from profiler_suite.analysis.ops.shapes import dtype_and_bytes, list_shapes, tensor_shapes
from profiler_suite.results.common import OUTSIDE_OPS
from profiler_suite.trace.categories import FRAME
from profiler_suite.trace.columns import Array
from profiler_suite.trace.event_arrays import lookup, outermost
from profiler_suite.trace.intervals import enclosing
from profiler_suite.trace.scopes import under
from profiler_suite.trace.tree import MemoryEvents, Trace

LARGE_RATIO = 8  # a float64 copy of half-precision weights, or LAPACK's workspace, stays below this
MIN_BYTES = 2_000_000
LIST_ITEM_BYTES = 4  # a trace does not record the dtype of a list


@dataclass(frozen=True)
class Temporary:
    """The largest tensor that a step makes and frees again."""

    op: str  # the one that the author wrote
    n_bytes: int
    held_bytes: int | None  # of parameters and state; a trace alone only bounds them
    location: str | None = None
    calls: frozenset[tuple[str, str]] = frozenset()  # the name and inputs of each op that makes or reads such tensors


def is_large(n_bytes: int, held_bytes: int) -> bool:
    """Tell whether a temporary dwarfs the parameters and state, which take `held_bytes`."""
    return n_bytes > _large_above(held_bytes)


def _large_above(held_bytes: int) -> int:
    return max(MIN_BYTES, LARGE_RATIO * held_bytes)


def large_temporary_in(trace: Trace, steps: Array, held_bytes: int | None) -> Temporary | None:
    """Return the largest temporary of these steps, if it is large. Without `held_bytes`, the trace must show them."""
    host, memory = trace.host, trace.memory
    rows = np.flatnonzero(np.abs(memory.bytes) > _large_above(held_bytes or 0))
    step_of = enclosing(memory.start[rows], host.start[steps], host.end[steps])
    if (row := _largest_freed(memory, rows[step_of >= 0], step_of[step_of >= 0])) is None:
        return None
    n_bytes = int(memory.bytes[row])
    on_its_device = (memory.device_type == memory.device_type[row]) & (memory.device_id == memory.device_id[row])
    step = steps[step_of[rows == row][0]]
    held = held_bytes or _held_in(trace, step, memory.take(on_its_device), n_bytes)
    if not held or not is_large(n_bytes, held):
        return None

    written = outermost(trace.parent, trace.starting_with("aten::") & (under(trace, steps) >= 0))
    written_of = lookup(written, under(trace, written))
    inner = allocating_ops(trace)
    makers = np.where(lookup(written_of, inner) >= 0, lookup(written_of, inner), inner)
    op = int(makers[row])
    frame = FRAME.fullmatch(callers(trace, np.array([op]))[0] or "") if op >= 0 else None
    shapes = np.unique(host.shape[written]).tolist()
    large_shapes = [shape for shape in shapes if is_large(max(_input_bytes(trace, shape) or [0]), held)]
    involved = [*makers[memory.bytes > _large_above(held)], *written[np.isin(host.shape[written], large_shapes)]]
    events = np.flatnonzero((written_of >= 0) & np.isin(written_of, involved))
    calls = set(zip(host.name[events].tolist(), host.shape[events].tolist(), strict=True))
    return Temporary(
        op=trace.host_name(op) if op >= 0 else OUTSIDE_OPS,
        n_bytes=n_bytes,
        held_bytes=held_bytes,
        location=f"{frame[1]}:{frame[2]}" if frame else None,
        calls=frozenset((trace.names[name], repr(trace.inputs(shape))) for name, shape in calls),
    )


def _largest_freed(memory: MemoryEvents, rows: Array, step_of: Array) -> int | None:
    """Return the first of the largest allocations among `rows` whose step later frees as much."""
    made: dict[tuple[int, int], int] = {}
    freed = []
    for row, step, n_bytes in zip(rows.tolist(), step_of.tolist(), memory.bytes[rows].tolist(), strict=True):
        if n_bytes > 0:
            made.setdefault((step, n_bytes), row)
        elif (step, -n_bytes) in made:
            freed.append((n_bytes, made[step, -n_bytes]))
    return min(freed)[1] if freed else None


def _held_in(trace: Trace, step: int, memory: MemoryEvents, n_bytes: int) -> int | None:
    """Estimate the parameters and state from one step. Counting stops once they are too large for `n_bytes`.

    A GPU's allocator tells all that it holds. The CPU's knows only what was made during the recording, so the inputs
    of the ops are added up too: for each name by itself, since the next op reads the same tensors again.
    """
    host = trace.host
    first, last = np.searchsorted(memory.start, [host.start[step], host.end[step] + 1])
    if memory.device_type[0] != CPU and memory.total[last - 1] > 0:
        return int(memory.total[last - 1])
    held = int(memory.bytes[:last].sum())
    if not is_large(n_bytes, held):
        return held
    ops = outermost(trace.parent, trace.starting_with("aten::") & (under(trace, np.array([step])) >= 0))
    live, by_op = Counter[int](), Counter[str]()
    for op, events_before in zip(ops.tolist(), np.searchsorted(memory.start, host.start[ops]).tolist(), strict=True):
        for change in memory.bytes[first:events_before].tolist():
            live[abs(change)] = max(0, live[abs(change)] + (1 if change > 0 else -1))
        first = max(first, events_before)
        if op_kind(name := trace.host_name(op)) is OpKind.BOOKKEEPING:
            continue
        if (sizes := _input_bytes(trace, int(host.shape[op]))) is None:
            return None
        # An op may read one temporary twice, as in `x * x`; one that works in place is taken to have distinct inputs.
        is_in_place = name.endswith("_")
        for size, count in Counter(sizes).items():
            by_op[name] += size * (max(0, count - live[size]) if is_in_place or not live[size] else 0)
        if not is_large(n_bytes, held := max(held, by_op[name])):
            break
    return held


def _input_bytes(trace: Trace, shape: int) -> list[int] | None:
    """Return the size of each input of an op, or None if any was not recorded."""
    dims, types = trace.inputs(shape)
    if dims is None or len(dims) != len(types):
        return None
    sizes = []
    for entry, kind in zip(dims, types, strict=True):
        if kind == "TensorList" and not entry:
            return None
        sizes += [math.prod(tensor) * dtype_and_bytes([kind])[1] for tensor in tensor_shapes([entry])]
        sizes += [math.prod(tensor) * LIST_ITEM_BYTES for tensors in list_shapes([entry]) for tensor in tensors]
    return sizes
