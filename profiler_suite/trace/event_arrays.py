"""Array arithmetic on nested events, whose tree is an array of parents. An index of -1 stands for none."""

import numpy as np

from profiler_suite.trace.columns import Array, Mask


def nest(thread: Array, start: Array, end: Array) -> Array:
    """Return each event's parent. The events are sorted by thread, then start, then longest first.

    The parent is the nearest earlier event that ends after this one starts and no sooner than it ends. A candidate
    that fails is replaced by its own candidate, since everything between the two ends even sooner.
    """
    parent = np.arange(-1, len(start) - 1, dtype=np.int32)
    parent[np.flatnonzero(np.diff(thread)) + 1] = -1
    must_reach = np.maximum(end, start + 1)
    pending = np.flatnonzero(parent >= 0)
    while len(pending):
        pending = pending[end[parent[pending]] < must_reach[pending]]
        parent[pending] = parent[parent[pending]]
        pending = pending[parent[pending] >= 0]
    return parent


def nearest(parent: Array, marked: Mask) -> Array:
    """Return each event itself if it is marked, or else its nearest marked ancestor, or -1."""
    if not marked.any():
        return np.full(len(parent), -1, np.int32)
    # A last entry that points at itself stands for -1, so that each pass halves what is left of every path.
    target = np.append(np.where(marked, np.arange(len(parent), dtype=np.int32), parent), np.int32(-1))
    while not np.array_equal(further := target.take(target), target):
        target = further
    return target[:-1]


def outermost(parent: Array, marked: Mask) -> Array:
    """Return the marked events that have no marked ancestor."""
    indices = np.flatnonzero(marked)
    return indices[lookup(nearest(parent, marked), parent[indices]) < 0] if len(indices) else indices


def lookup(values: Array, indices: Array, missing: int = -1) -> Array:
    """Return `values[indices]`, where index -1 gives `missing`."""
    if len(values) == 0:
        return np.full(len(indices), missing)
    return np.where(indices >= 0, values.take(indices), missing)


def is_marked(marked: Mask, indices: Array) -> Mask:
    """Return `marked[indices]`, where index -1 gives False."""
    return lookup(marked, indices, False).astype(np.bool_)


def sum_by(groups: Array, values: Array, length: int) -> Array:
    """Add up the values of each group from 0 to length - 1. Group -1 is left out."""
    return np.bincount(groups + 1, values, length + 1)[1:]


def with_descendants(parent: Array, values: Array) -> Array:
    """Return each event's value plus those of all its descendants."""
    totals = values.astype(np.float64)
    holders = np.flatnonzero(values)
    amounts: Array = totals[holders]
    while len(holders):
        holders, slot = np.unique(parent[holders], return_inverse=True)
        amounts = np.bincount(slot, amounts)[holders >= 0]
        holders = holders[holders >= 0]
        totals[holders] += amounts
    return totals


def depths(parent: Array) -> Array:
    depth = (parent >= 0).astype(np.int32)
    above = parent.copy()
    while len(pending := np.flatnonzero(above >= 0)):
        depth[pending] += depth[above[pending]]
        above[pending] = above[above[pending]]
    return depth


def innermost(tracks: Array, times: Array, track: Array, start: Array, end: Array, parent: Array) -> Array:
    """Return the innermost of the nested events around each moment, on its own thread; or -1."""
    event = np.full(len(times), -1)
    for number in np.flatnonzero(np.bincount(tracks)):
        first, last = np.searchsorted(track, [number, number + 1])
        slot = np.searchsorted(start[first:last], times[tracks == number], side="right") - 1
        event[tracks == number] = np.where(slot >= 0, slot + first, -1)
    pending = np.flatnonzero(event >= 0)
    while len(pending := pending[end[event[pending]] < times[pending]]):
        event[pending] = parent[event[pending]]
        pending = pending[event[pending] >= 0]
    return event
