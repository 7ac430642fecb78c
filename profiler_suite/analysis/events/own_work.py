"""Put an optimizer's work outside `step`, in its hooks and other methods, into its steps."""

from dataclasses import replace

import numpy as np

from profiler_suite.trace.columns import Array
from profiler_suite.trace.event_arrays import is_marked, lookup, outermost
from profiler_suite.trace.intervals import IntervalSet, enclosing
from profiler_suite.trace.scopes import OWN_WORK, optimizer_steps, step_scope_of, under
from profiler_suite.trace.tree import Trace

MAX_NESTING = 2  # a method may run a backward pass, and that a hook


def with_own_work_in_steps(trace: Trace) -> Trace:
    """Move each piece of work to the end of the step around it, or of the next. A method that steps becomes a step."""
    if not any(name.startswith(OWN_WORK) for name in trace.names):
        return trace
    numbers = {name: number for number, name in enumerate(trace.names)}
    step_name = np.array(
        [numbers.get(step_scope_of(name), -1) if name.startswith(OWN_WORK) else -1 for name in numbers]
    )
    name = trace.host.name.copy()
    stepping = trace.parent[lookup(step_name[name], trace.parent) == name]
    name[stepping] = step_name[name[stepping]]
    trace = replace(trace, host=replace(trace.host, name=name))
    for _ in range(MAX_NESTING):
        call_of = _calls_of_pieces(trace, step_name[trace.host.name])
        if len(pieces := outermost(trace.parent, (call_of >= 0) & (call_of != trace.parent))):
            pieces = pieces[np.argsort(trace.host.start[pieces], kind="stable")]
            trace = _moved(trace, pieces, call_of[pieces])
    return trace


def _calls_of_pieces(trace: Trace, step_name: Array) -> Array:
    """Return, for each piece of work, the first call of its optimizer that ends after it. Other events have -1."""
    call_of = np.full(len(step_name), -1)
    for scope, calls in optimizer_steps(trace).items():
        pieces = np.flatnonzero(step_name == trace.names.index(scope))
        call_of[pieces] = np.append(calls, -1)[np.searchsorted(trace.host.end[calls], trace.host.end[pieces])]
    return call_of


def _moved(trace: Trace, pieces: Array, calls: Array) -> Trace:
    """Cut the pieces out of the recording, and insert each at its call's end, on that thread."""
    host, memory = trace.host, trace.memory
    cut = IntervalSet.of(host.start[pieces], host.end[pieces])
    order = np.argsort(host.end[calls], kind="stable")
    inserted_at = host.end[calls][order]
    inserted_ns = np.append(0, host.duration[pieces][order].cumsum())
    shift = np.empty(len(pieces), np.int64)
    shift[order] = inserted_at - cut.before(inserted_at) + inserted_ns[:-1] - host.start[pieces][order]

    def moved(times: Array, piece: Array, is_inside_call: Array | bool) -> Array:
        # What ends just as its call does must still end before the pieces.
        earlier = np.searchsorted(inserted_at, times - is_inside_call, side="right")
        return np.asarray(times + np.where(piece >= 0, lookup(shift, piece), inserted_ns[earlier] - cut.before(times)))

    def tracks(track: Array, piece: Array) -> Array:
        return np.where(piece >= 0, lookup(host.track[calls], piece), track)

    piece_of = under(trace, pieces)
    is_inside = is_marked(under(trace, np.unique(calls)) >= 0, trace.parent)
    start, end = moved(host.start, piece_of, is_inside), moved(host.end, piece_of, is_inside)
    events = replace(host, start=start, end=end, track=tracks(host.track, piece_of))
    piece_of = enclosing(memory.start, host.start[pieces], host.end[pieces])
    memory = replace(memory, start=moved(memory.start, piece_of, False), track=tracks(memory.track, piece_of))
    no_frames = trace.auxiliary.take(pieces[:0])  # left where they are, they would name the wrong callers
    in_order = np.argsort(memory.start, kind="stable")
    return replace(trace, host=events.in_nesting_order(), auxiliary=no_frames, memory=memory.take(in_order))
