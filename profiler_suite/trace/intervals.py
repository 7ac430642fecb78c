"""Sets of moments, with the arithmetic of sets."""

from dataclasses import dataclass

import numpy as np

from profiler_suite.trace.columns import Array
from profiler_suite.trace.event_arrays import covered_before, merged


@dataclass(frozen=True)
class IntervalSet:
    """In order, and apart."""

    start: Array
    end: Array

    @classmethod
    def of(cls, start: Array | list[int], end: Array | list[int]) -> "IntervalSet":
        start, end = np.asarray(start, np.int64), np.asarray(end, np.int64)
        return cls(*merged(start[end > start], end[end > start]))

    @property
    def length(self) -> int:
        return int((self.end - self.start).sum())

    def inside(self, start: Array, end: Array) -> Array:
        """How much of it lies in each interval."""
        inside: Array = covered_before(end, self.start, self.end) - covered_before(start, self.start, self.end)
        return inside.clip(0)

    def holds(self, times: Array) -> Array:
        return np.asarray(
            times < np.append(self.end, np.iinfo(np.int64).min)[self.start.searchsorted(times, "right") - 1]
        )

    def __or__(self, other: "IntervalSet") -> "IntervalSet":
        return IntervalSet.of(np.concatenate([self.start, other.start]), np.concatenate([self.end, other.end]))

    def __and__(self, other: "IntervalSet") -> "IntervalSet":
        return self._where(other, is_held=True)

    def __sub__(self, other: "IntervalSet") -> "IntervalSet":
        return self._where(other, is_held=False)

    def _where(self, other: "IntervalSet", is_held: bool) -> "IntervalSet":
        if not len(self.start) or not len(other.start):
            return EMPTY if is_held else self
        edges = np.sort(np.concatenate([self.start, self.end, other.start, other.end]), kind="stable")
        kept = self.holds(edges[:-1]) & (other.holds(edges[:-1]) == is_held)
        return IntervalSet.of(edges[:-1][kept], edges[1:][kept])


EMPTY = IntervalSet.of([], [])
