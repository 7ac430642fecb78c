"""All arithmetic on time intervals. An interval holds its start and not its end."""

import functools
import operator
from collections.abc import Iterable
from dataclasses import dataclass

import numpy as np

from profiler_suite.trace.columns import Array, Mask
from profiler_suite.trace.event_arrays import lookup, sum_by


@dataclass(frozen=True)
class IntervalSet:
    """A set of moments, held as sorted intervals that do not touch. It supports `|`, `&` and `-`."""

    start: Array
    end: Array

    @classmethod
    def of(cls, start: Array | list[int], end: Array | list[int]) -> "IntervalSet":
        """Return the union of intervals that may be in any order, empty or overlapping."""
        start, end = np.asarray(start, np.int64), np.asarray(end, np.int64)
        order = np.flatnonzero(end > start)
        order = order[np.argsort(start[order], kind="stable")]
        start = start[order]
        reach = np.maximum.accumulate(end[order])
        after_gap = np.flatnonzero(start[1:] > reach[:-1]) + 1
        return cls(np.concatenate([start[:1], start[after_gap]]), np.concatenate([reach[after_gap - 1], reach[-1:]]))

    @property
    def length(self) -> int:
        return int((self.end - self.start).sum())

    def before(self, times: Array) -> Array:
        """Return how much of the set lies before each time."""
        last = np.searchsorted(self.start, times, side="right") - 1
        still_to_come = np.where(last >= 0, lookup(self.end, last) - times, 0).clip(0)
        return np.asarray(lookup((self.end - self.start).cumsum(), last, 0) - still_to_come)

    def inside(self, start: Array, end: Array) -> Array:
        """Return how much of the set lies in each interval."""
        return np.asarray(self.before(end) - self.before(start)).clip(0)

    def holds(self, times: Array) -> Mask:
        ends = np.append(self.end, np.iinfo(np.int64).min)  # the last is for times before the first interval
        return np.asarray(times < ends[self.start.searchsorted(times, "right") - 1])

    def bridged(self, gap: int) -> "IntervalSet":
        """Return the set with its gaps up to this length filled."""
        longer = IntervalSet.of(self.start, self.end + gap)
        return IntervalSet(longer.start, longer.end - gap)

    def __or__(self, other: "IntervalSet") -> "IntervalSet":
        return IntervalSet.of(np.concatenate([self.start, other.start]), np.concatenate([self.end, other.end]))

    def __and__(self, other: "IntervalSet") -> "IntervalSet":
        if len(self.start) > len(other.start):
            return other & self
        first = other.end.searchsorted(self.start, "right")
        overlaps = other.start.searchsorted(self.end, "left") - first
        ours = np.repeat(np.arange(len(first)), overlaps)
        theirs = np.arange(len(ours)) + (first + overlaps - overlaps.cumsum())[ours]
        return IntervalSet(
            np.maximum(self.start[ours], other.start[theirs]), np.minimum(self.end[ours], other.end[theirs])
        )

    def __sub__(self, other: "IntervalSet") -> "IntervalSet":
        if not len(other.start):
            return self
        limits = np.iinfo(np.int64)
        return self & IntervalSet(np.append(limits.min, other.end), np.append(other.start, limits.max))


EMPTY = IntervalSet.of([], [])


def union(sets: Iterable[IntervalSet]) -> IntervalSet:
    return functools.reduce(operator.or_, sets, EMPTY)


def union_by_group(group: Array, start: Array, end: Array) -> tuple[Array, Array, Array]:
    """Merge the intervals of each group, and return each merged one's group, start and end. Group -1 is left out."""
    order = np.flatnonzero(group >= 0)
    order = order[np.argsort(group[order], kind="stable")]
    members = np.split(order, np.flatnonzero(np.diff(group[order])) + 1)
    sets = [IntervalSet.of(start[rows], end[rows]) for rows in members]
    return (
        np.repeat(np.unique(group[order]), [len(merged.start) for merged in sets]),
        np.concatenate([merged.start for merged in sets]),
        np.concatenate([merged.end for merged in sets]),
    )


def length_by_group(group: Array, start: Array, end: Array, groups: int) -> Array:
    """Return how much time each group's intervals cover, with overlaps counted once."""
    group, start, end = union_by_group(group, start, end)
    return sum_by(group, end - start, groups)


def gaps_between(start: Array, end: Array, extent: tuple[int, int]) -> tuple[Array, Array, Array, Array]:
    """Return the start and end of each gap within `extent`, and the intervals just before and after it, or -1."""
    order = np.argsort(start, kind="stable")
    end = end[order]
    reach = np.maximum.accumulate(end)
    latest = order[np.maximum.accumulate(np.where(end == reach, np.arange(len(order)), 0))]
    gap_start, gap_end = np.append(extent[0], reach), np.append(start[order], extent[1])
    is_gap = gap_end > gap_start
    return gap_start[is_gap], gap_end[is_gap], np.append(-1, latest)[is_gap], np.append(order, -1)[is_gap]


def any_inside(times: Array, start: Array, end: Array) -> Mask:
    """Return whether each interval holds any of the times."""
    times = np.sort(times)
    return np.asarray(np.searchsorted(times, end) > np.searchsorted(times, start))


def starts_without_overlap(start: Array, end: Array) -> Array:
    """Return later starts, so that a moment in several intervals stays only in the one that began first."""
    order = np.argsort(start, kind="stable")
    taken_until = np.empty_like(start)
    taken_until[order] = np.append(start[order][:1], np.maximum.accumulate(end[order])[:-1])
    return np.asarray(np.minimum(np.maximum(start, taken_until), end))


def enclosing(times: Array, start: Array, end: Array) -> Array:
    """Return the interval that holds each time, or -1. Of overlapping intervals, only the latest to start is tried."""
    if len(start) == 0:
        return np.full(len(times), -1)
    order = np.argsort(start, kind="stable")
    slot = np.searchsorted(start[order], times, side="right") - 1
    return np.where((slot >= 0) & (times < end[order][slot]), order[slot], -1)
