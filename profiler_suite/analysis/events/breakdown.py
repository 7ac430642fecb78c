"""Where a step's time goes: ops, phases and waits. Every table of ops, scopes or runtime calls is added up here."""

import copy
from collections import defaultdict
from dataclasses import dataclass
from typing import Any

import numpy as np

from profiler_suite.analysis.events.runtime import syncs_in
from profiler_suite.analysis.events.step_windows import Steps, calls_on_device
from profiler_suite.analysis.events.transfers import host_transfers
from profiler_suite.preconditioners.blocking import STACK_SCOPE_PREFIX
from profiler_suite.results.common import Breakdown, Op, OpInputs, Phase, Wait
from profiler_suite.trace.categories import Kind
from profiler_suite.trace.columns import Array, Mask
from profiler_suite.trace.event_arrays import lookup, nearest, sum_by
from profiler_suite.trace.intervals import length_by_group
from profiler_suite.trace.scopes import OTHER, PHASE_NAMES, REFRESH, event_phases, under, with_compiled_graphs_as_ops
from profiler_suite.trace.tree import NS_PER_MS, Trace, row_name

_ROUND_OFF = 1e-9


@dataclass(frozen=True)
class GroupTimes:
    """Weighted nanoseconds on one clock, the host's or the device's, for each group."""

    self_ns: Array
    total_ns: Array
    fastest_ns: Array  # of one call, with what ran inside it


class CallGroups:
    """The events of one kind, grouped by name and input shapes. An event counts `weight` times."""

    def __init__(self, trace: Trace, kind: Kind, weight: Array | None = None) -> None:
        self._trace = trace
        self.events = np.flatnonzero((trace.host.kind == kind) & (True if weight is None else weight > 0))
        self._group, self._names, self._inputs = _group_events(trace, self.events)
        self._add_up(weight)

    def only(self, kept: Mask) -> "CallGroups":
        """Return the unweighted groups of some host events, without grouping them again."""
        if (kept := kept[self.events]).all():
            return self
        part = copy.copy(self)
        part.events, part._group = self.events[kept], self._group[kept]
        part._add_up(None)
        return part

    def _add_up(self, weight: Array | None) -> None:
        trace, host = self._trace, self._trace.host
        self._weight = 1.0 if weight is None else weight[self.events]
        self._counted = trace.counted[self.events]
        self.by_name: dict[str, list[int]] = defaultdict(list)
        for group in np.flatnonzero(np.bincount(self._group)).tolist():
            self.by_name[self._names[group]].append(group)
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
    keys = np.ravel_multi_index((trace.host.name[events], trace.host.shape[events]), grid)
    cells = np.unique(keys)
    cell_of = np.searchsorted(cells, keys)  # faster than `return_inverse`, which sorts the positions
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


def break_down_steps(trace: Trace, steps: Array, weights: Array, refresh: Mask) -> Breakdown:
    """Break down an optimizer's amortized step. `weights`, which add up to 1, and `refresh` go by step."""
    trace = with_compiled_graphs_as_ops(trace)
    step_of = under(trace, steps)
    device_step = lookup(step_of, trace.launch)
    events = _WeightedEvents(trace, lookup(weights, step_of, 0), lookup(weights, device_step, 0))
    # With no scope to go by, the refresh is what a refresh step does beyond the others.
    unmarked = refresh & (sum_by(step_of, events.phase == REFRESH, len(steps)) == 0)
    if unmarked.any() and weights[~unmarked].sum() > 0:
        per_other_step = weights[unmarked].sum() / weights[~unmarked].sum()
        events.excess = lookup(np.where(unmarked, 1, -per_other_step), step_of, 0)
    result = events.result(CallGroups(trace, Kind.OP, events.weight), waits_outside_ops=True)
    result.steps_seen = len(steps)

    if events.on_device:
        busy, idle = _device_time(trace, steps, device_step)
        result.device_busy_ms = float(weights @ busy) / NS_PER_MS
        result.profiled_ms = float(weights @ (busy + idle)) / NS_PER_MS
    else:
        result.profiled_ms = float(weights @ trace.host.duration[steps]) / NS_PER_MS
    return result


def _device_time(trace: Trace, steps: Array, device_step: Array) -> tuple[Array, Array]:
    """Return, for each step, how long its work kept the device busy, and how long the device had nothing to do.

    A step's kernels often queue behind the backward pass's, and that wait is not the step's cost.
    """
    device = trace.device
    timed = device.timed
    busy_ns = length_by_group(device_step[timed], device.start[timed], device.end[timed], len(steps))
    everything = trace.all_device_work
    begin, finish = calls_on_device(trace, steps, device_step, everything.timed)
    working_ns = everything.when(everything.timed).inside(begin, finish)
    return busy_ns, finish - begin - working_ns


def break_down_all(trace: Trace, steps: int, ops: CallGroups | None = None) -> Breakdown:
    """Break down the whole recording, spread over its steps. `ops` are its unweighted ops, if they are at hand."""
    events = _WeightedEvents(trace, np.full(len(trace.host), 1 / steps), np.full(len(trace.device), 1 / steps))
    result = events.result(ops or CallGroups(trace, Kind.OP), waits_outside_ops=False, steps=steps)
    result.profiled_ms = trace.span_ns / steps / NS_PER_MS
    result.steps_seen = steps
    if len(trace.device):
        result.device_busy_ms = trace.device.when(trace.device.timed).length / steps / NS_PER_MS
    return result


def break_down_loop(trace: Trace, steps: Steps, ops: CallGroups | None = None) -> Breakdown:
    """Break down the mean of a loop's steps. `ops` are the trace's unweighted ops, if they are at hand."""
    events = _WeightedEvents(trace, *steps.weights(trace))
    on_host = events.weight > 0
    groups = ops.only(on_host) if ops else CallGroups(trace, Kind.OP, on_host)
    result = events.result(groups, waits_outside_ops=False, steps=len(steps))
    times = steps.times(trace)
    result.profiled_ms = times.length / len(steps) / NS_PER_MS
    result.steps_seen = len(steps)
    if events.on_device:
        busy_ns = trace.device.when(trace.device.timed).inside(times.start, times.end).sum()
        result.device_busy_ms = float(busy_ns) / len(steps) / NS_PER_MS
    return result


def break_down_weighted(trace: Trace, weight: Array, device_weight: Array) -> Breakdown:
    """Break down a trace in which each host and device event counts as many times as its weight says."""
    return _WeightedEvents(trace, weight, device_weight).result(
        CallGroups(trace, Kind.OP, weight), waits_outside_ops=False
    )


class _WeightedEvents:
    """A trace's events with their weights, ranked by device time if any kernel counts, and otherwise by the host's."""

    def __init__(self, trace: Trace, weight: Array, device_weight: Array) -> None:
        self.trace = trace
        self.weight = weight
        self.device_weight = device_weight
        self.phase = event_phases(trace)
        self.excess: Array | None = None  # summed with it, a quantity gives what unmarked refreshes add
        self.on_device = bool(device_weight.any())
        if self.on_device:
            op = trace.launching_op
            holder = np.where(lookup(weight, op, 0) > 0, op, trace.launch)
            self.self_ns = sum_by(holder, trace.device.duration, len(trace.host))
            self.ranked_ms = float(trace.device.duration @ device_weight) / NS_PER_MS
        else:
            self.self_ns = trace.self_ns
            self.ranked_ms = float(self.self_ns @ weight) / NS_PER_MS
        self.self_ms = self.self_ns * weight / NS_PER_MS

    def result(self, groups: CallGroups, waits_outside_ops: bool, steps: int = 1) -> Breakdown:
        ops = self._ops(groups, steps)
        if not self.on_device and (self.trace.host.kind == Kind.RUNTIME).any():  # or they would pass for Python
            ops += self._ops(CallGroups(self.trace, Kind.RUNTIME, self.weight), 1)
        ops.sort(key=lambda op: (-op.self_ms, op.name))
        return Breakdown(
            ranked_by="device" if self.on_device else "cpu",
            ranked_ms=self.ranked_ms,
            outside_ops_ms=max(0.0, round(self.ranked_ms - sum(op.self_ms for op in ops), 9)),
            launches=float(self.device_weight.sum()),
            phases=self._phases(),
            ops=ops,
            host_waits=self._waits(waits_outside_ops),
            host_transfers=host_transfers(self.trace, self.device_weight),
            block_ms=self._blocks(),
        )

    def _share(self, ms: float) -> float:
        return ms / self.ranked_ms if self.ranked_ms else 0.0

    def _phases(self) -> list[Phase]:
        by_phase = sum_by(self.phase, self.self_ms, len(PHASE_NAMES))
        if self.excess is not None:
            by_phase[REFRESH] += max(0.0, float((self.self_ms * self.excess)[self.phase == OTHER].sum()))
        by_phase[OTHER] = max(0.0, round(self.ranked_ms - by_phase[:OTHER].sum(), 9))
        named = zip(PHASE_NAMES, by_phase.tolist(), strict=True)
        phases = [Phase(name=name, ms=ms, share=self._share(ms)) for name, ms in named if ms > 0]
        return sorted(phases, key=lambda phase: -phase.ms)

    def _ops(self, groups: CallGroups, steps: int) -> list[Op]:
        by_phase = self._groups_by_phase(groups)
        ops = []
        for name, members in groups.by_name.items():
            op = groups.op(name, self.on_device, steps)
            phase_ns = by_phase[:, members].sum(axis=1)
            op.share = self._share(op.self_ms)
            if op.self_ms > 0:
                op.phase = PHASE_NAMES[int(phase_ns.argmax())]
                op.phase_share = float(phase_ns.max() / phase_ns.sum())
            ops.append(op)
        return ops

    def _groups_by_phase(self, groups: CallGroups) -> Array:
        """Return self time, with a row for each phase and a column for each group."""
        self_ns, phase = self.self_ns[groups.events], self.phase[groups.events]
        by_phase = np.zeros((len(PHASE_NAMES), len(groups.calls)))
        for index in np.flatnonzero(np.bincount(phase)):
            by_phase[index] = groups.sum(self_ns * (phase == index))
        if self.excess is not None:
            excess = self.excess[groups.events] * (phase == OTHER)
            has_more_calls = groups.sum_inclusive(excess) > _ROUND_OFF
            extra_ns = groups.sum(self_ns * excess).clip(0, by_phase[OTHER]) * has_more_calls
            by_phase[REFRESH] += extra_ns
            by_phase[OTHER] -= extra_ns
        return by_phase

    def _waits(self, outside_ops: bool) -> list[Wait]:
        trace = self.trace
        syncs = syncs_in(trace)
        waits = dict[str, Wait]()
        # Outside any op or optimizer step, a wait is the script's own, or the profiler's as it stops.
        counted = np.flatnonzero((self.weight[syncs.call] > 0) & (outside_ops | (syncs.op != syncs.call)))
        wait_ns = syncs.end - syncs.start
        for sync in counted[np.argsort(-wait_ns[counted], kind="stable")].tolist():  # the longest gives the location
            call = syncs.call[sync]
            name = trace.host_name(trace.op_of[call] if trace.op_of[call] >= 0 else call)
            wait = waits.setdefault(name, Wait(op=name, calls=0, ms=0, location=syncs.location(sync)))
            wait.inside = wait.inside or trace.host_name(syncs.op[sync])
            wait.calls += float(self.weight[call])
            wait.ms += float(self.weight[call] * wait_ns[sync]) / NS_PER_MS
        return sorted(waits.values(), key=lambda wait: (-wait.ms, wait.op))

    def _blocks(self) -> dict[str, float]:
        trace = self.trace
        stacks = trace.starting_with(STACK_SCOPE_PREFIX)
        if not stacks.any():
            return {}
        by_name = sum_by(lookup(trace.host.name, nearest(trace.parent, stacks)), self.self_ms, len(trace.names))
        return {trace.names[number]: float(by_name[number]) for number in np.flatnonzero(by_name)}
