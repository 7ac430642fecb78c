"""Add up host events by name and input shapes. Every table of ops, scopes or runtime calls comes from here."""

from collections import defaultdict
from dataclasses import dataclass
from typing import Any

import numpy as np

from profiler_suite.results.common import Op, OpInputs
from profiler_suite.trace.categories import Kind
from profiler_suite.trace.columns import Array
from profiler_suite.trace.event_arrays import sum_by
from profiler_suite.trace.tree import NS_PER_MS as NS_PER_MS
from profiler_suite.trace.tree import Trace, row_name


@dataclass(frozen=True)
class GroupTimes:
    """Weighted nanoseconds on one clock, the host's or the device's, for each group."""

    self_ns: Array
    total_ns: Array
    fastest_ns: Array  # of one call, with what ran inside it


class CallGroups:
    """The events of one kind, grouped by name and input shapes. An event counts `weight` times."""

    def __init__(self, trace: Trace, kind: Kind, weight: Array | None = None) -> None:
        host = trace.host
        self._trace = trace
        self.events = np.flatnonzero((host.kind == kind) & (True if weight is None else weight > 0))
        self._weight = 1.0 if weight is None else weight[self.events]
        self._counted = trace.counted[self.events]
        self._group, self._names, self._inputs = _group_events(trace, self.events)
        self.by_name: dict[str, list[int]] = defaultdict(list)
        for group, name in enumerate(self._names):
            self.by_name[name].append(group)
        self.calls = self.sum(self._counted)
        self._unweighted_calls = sum_by(self._group, self._counted, len(self._names))
        self.host = self._times(trace.self_ns[self.events], host.end[self.events] - host.start[self.events])
        nothing = np.zeros(len(self._names))
        self.device = GroupTimes(nothing, nothing, nothing)
        if len(trace.device):
            launched_ns = sum_by(trace.launching_op, trace.device.duration, len(host))
            self.device = self._times(launched_ns[self.events], trace.total_device_ns[self.events])

    def sum(self, values: Array) -> Array:
        """Return each group's weighted sum of `values`, which has an entry for each of `events`."""
        return sum_by(self._group, values * self._weight, len(self._names))

    def sum_inclusive(self, values: Array) -> Array:
        """Sum values that include an event's children, so that one merged into its parent adds nothing."""
        return self.sum(values * self._counted)

    def _times(self, self_ns: Array, total_ns: Array) -> GroupTimes:
        fastest_ns = np.full(len(self._names), np.inf)
        np.minimum.at(fastest_ns, self._group, total_ns.astype(np.float64))
        return GroupTimes(self.sum(self_ns), self.sum_inclusive(total_ns), fastest_ns)

    def op(self, name: str, on_device: bool, steps: int = 1) -> Op:
        """Return one name's groups on one clock, spread over `steps`. Its share and phase are left to the caller."""
        clock = self.device if on_device else self.host
        inputs = [
            OpInputs(
                dims=self._inputs[group][0],
                types=self._inputs[group][1],
                calls=float(self.calls[group]) / steps,
                self_ms=float(clock.self_ns[group]) / steps / NS_PER_MS,
                total_ms=float(clock.total_ns[group]) / steps / NS_PER_MS,
                fastest_ms=float(clock.fastest_ns[group]) / NS_PER_MS,
                seen=int(self._unweighted_calls[group]),
            )
            for group in self.by_name[name]
        ]
        inputs.sort(key=lambda entry: (-entry.self_ms, entry.signature))
        calls = round(sum(entry.calls for entry in inputs), 9)
        self_ms = sum(entry.self_ms for entry in inputs)
        return Op(name=name, calls=calls, self_ms=self_ms, share=0.0, inputs=inputs)


def _group_events(trace: Trace, events: Array) -> tuple[Array, list[str], list[tuple[list[Any] | None, list[str]]]]:
    """Return each event's group, and each group's name and inputs."""
    grid = len(trace.names), max(1, len(trace.raw_shapes))
    cells, cell_of = np.unique(
        np.ravel_multi_index((trace.host.name[events], trace.host.shape[events]), grid), return_inverse=True
    )
    # Cells merge where texts differ in white space alone, or step markers in their number.
    groups: dict[tuple[str, str], int] = {}
    group_of_cell = []
    inputs = {}
    for name, shape in zip(*np.unravel_index(cells, grid), strict=True):
        decoded = trace.inputs(int(shape))
        group = groups.setdefault((row_name(trace.names[name]), repr(decoded)), len(groups))
        group_of_cell.append(group)
        inputs[group] = decoded
    return np.array(group_of_cell, np.int64)[cell_of], [name for name, _ in groups], list(inputs.values())
