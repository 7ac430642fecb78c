"""Array arithmetic on nested events, whose tree is an array of parents. An index of -1 stands for none."""

import numpy as np

from profiler_suite.trace.columns import Array, Mask


def nest(thread: Array, start: Array, end: Array) -> Array:
    """Parents of events sorted by thread, start and longest first; -1 for none.

    The parent is the nearest earlier event that ends after this one starts and no sooner than it ends. A candidate
    that fails is replaced by its own candidate, since everything between the two ends even sooner.
    """
    parent = np.arange(-1, len(start) - 1, dtype=np.int32)
    parent[np.flatnonzero(np.diff(thread)) + 1] = -1
    must_reach = np.maximum(end, start + 1)
    open_ = np.flatnonzero(parent >= 0)
    while len(open_):
        open_ = open_[end[parent[open_]] < must_reach[open_]]
        parent[open_] = parent[parent[open_]]
        open_ = open_[parent[open_] >= 0]
    return parent


def nearest(parent: Array, marked: Mask) -> Array:
    """Each event itself if it is marked, else its nearest marked ancestor, else -1."""
    if not marked.any():
        return np.full(len(parent), -1, np.int32)
    # A last entry that points at itself stands for -1, so that each pass halves what is left of every path.
    found = np.append(np.where(marked, np.arange(len(parent), dtype=np.int32), parent), np.int32(-1))
    while not np.array_equal(further := found.take(found), found):
        found = further
    return found[:-1]


def outermost(parent: Array, marked: Mask) -> Array:
    """The marked events that have no marked ancestor."""
    indices = np.flatnonzero(marked)
    return indices[lookup(nearest(parent, marked), parent[indices]) < 0] if len(indices) else indices


def lookup(values: Array, indices: Array, missing: int = -1) -> Array:
    """`values[indices]`, where index -1 gives `missing`."""
    if len(values) == 0:
        return np.full(len(indices), missing)
    return np.where(indices >= 0, values[indices], missing)


def is_marked(marked: Mask, indices: Array) -> Mask:
    """Return `marked[indices]`, where index -1 gives False."""
    return lookup(marked, indices, False).astype(np.bool_)


def sum_by(groups: Array, values: Array, length: int) -> Array:
    """Sums for groups 0 to length - 1. Group -1 is left out."""
    return np.bincount(groups + 1, values, length + 1)[1:]


def with_descendants(parent: Array, values: Array) -> Array:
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
    while len(open_ := np.flatnonzero(above >= 0)):
        depth[open_] += depth[above[open_]]
        above[open_] = above[above[open_]]
    return depth


def innermost(lanes: Array, times: Array, lane: Array, start: Array, end: Array, parent: Array) -> Array:
    """For each moment on a lane, the innermost of the nested events around it, or -1."""
    event = np.full(len(times), -1)
    for own in np.flatnonzero(np.bincount(lanes)):
        first, last = np.searchsorted(lane, [own, own + 1])
        slot = np.searchsorted(start[first:last], times[lanes == own], side="right") - 1
        event[lanes == own] = np.where(slot >= 0, slot + first, -1)
    open_ = np.flatnonzero(event >= 0)
    while len(open_ := open_[end[event[open_]] < times[open_]]):
        event[open_] = parent[event[open_]]
        open_ = open_[event[open_] >= 0]
    return event
