"""Where the time of a step goes: ops, phases and waits, each weighted to one amortized step."""

import math
import re
from collections import defaultdict

import numpy as np

from profiler_suite.preconditioners.blocking import STACK_SCOPE_PREFIX
from profiler_suite.results.common import Breakdown, Op, OpInputs, Phase, Wait
from profiler_suite.trace.columns import Array, Kind, Mask
from profiler_suite.trace.intervals import lookup, nearest, sum_by, union_length
from profiler_suite.trace.scopes import OTHER, PHASE_NAMES, REFRESH, event_phases, under
from profiler_suite.trace.tree import Trace

NS_PER_MS = 1e6
_BLOCKING_CALL = re.compile(r"(cuda|cu|hip)((Device|Stream|Event|Ctx)Synchronize|Memcpy(DtoH|WithStream)?)(_v\d)?")


def step_weights(refresh: Mask, refresh_share: float) -> Array:
    """Plain steps share a weight of 1 - refresh_share between them, and refresh steps the rest."""
    if not _has_both_kinds(refresh, refresh_share):
        return np.full(len(refresh), 1 / len(refresh))
    weights: Array = np.where(refresh, refresh_share / refresh.sum(), (1 - refresh_share) / (~refresh).sum())
    return weights


def _has_both_kinds(refresh: Mask, refresh_share: float) -> bool:
    return bool(0 < refresh.sum() < len(refresh)) and 0 < refresh_share < 1


def break_down_steps(trace: Trace, steps: Array, refresh: Mask, refresh_share: float) -> Breakdown:
    weights = step_weights(refresh, refresh_share)
    step_of = under(trace, steps)
    tally = _Tally(trace, lookup(weights, step_of, 0), lookup(weights, lookup(step_of, trace.launch), 0))
    if _has_both_kinds(refresh, refresh_share) and not (tally.phase[tally.members] == REFRESH).any():
        # With no scope to go by, the refresh is what a refresh step does beyond a plain one.
        tally.excess = lookup(np.where(refresh, 1, -refresh_share / (1 - refresh_share)), step_of, 0)
    result = tally.result(waits_outside_ops=True)

    if tally.on_device:
        busy, idle = _device_time(trace, steps, lookup(step_of, trace.launch))
        result.device_busy_ms = float(weights @ busy) / NS_PER_MS
        result.profiled_ms = float(weights @ (busy + idle)) / NS_PER_MS
    else:
        result.profiled_ms = float(weights @ trace.host.duration[steps]) / NS_PER_MS
    return result


def _device_time(trace: Trace, steps: Array, device_step: Array) -> tuple[Array, Array]:
    """For each step: how long its own work kept the device busy, and how long the device had nothing at all to do.

    A step's kernels often queue behind the backward pass's, and that wait is not the step's cost.
    """
    device = trace.device
    order = np.flatnonzero(device.timed)
    order = order[np.argsort(device.start[order], kind="stable")]
    start, end, owner = device.start[order], device.end[order], device_step[order]
    reach, done = np.maximum.accumulate(end), trace.host.end[steps].copy()
    np.maximum.at(done, owner[owner >= 0], end[owner >= 0])
    busy, idle = np.zeros(len(steps)), np.zeros(len(steps))
    for step, (begin, finish) in enumerate(zip(trace.host.start[steps], done, strict=True)):
        near = slice(np.searchsorted(reach, begin), np.searchsorted(start, finish, side="right"))
        own = owner[near] == step
        busy[step] = union_length(start[near][own], end[near][own])
        idle[step] = finish - begin - union_length(start[near].clip(begin, finish), end[near].clip(begin, finish))
    return busy, idle


def break_down_all(trace: Trace, steps: int) -> Breakdown:
    """The whole recording, spread over its steps."""
    tally = _Tally(trace, np.full(len(trace.host), 1 / steps), np.full(len(trace.device), 1 / steps))
    result = tally.result(waits_outside_ops=False)
    result.profiled_ms = trace.span_ns / steps / NS_PER_MS
    if len(trace.device):
        result.device_busy_ms = union_length(trace.device.start, trace.device.end) / steps / NS_PER_MS
    return result


class _Tally:
    def __init__(self, trace: Trace, weight: Array, device_weight: Array) -> None:
        self.trace, self.weight, self.device_weight = trace, weight, device_weight
        self.members = np.flatnonzero(weight)
        self.phase = event_phases(trace)
        self.excess: Array | None = None
        self.on_device = bool(device_weight.any())
        if self.on_device:
            op = trace.launching_op
            holder = np.where(lookup(weight, op, 0) > 0, op, trace.launch)
            self.self_ms = sum_by(holder, trace.device.duration, len(trace.host)) * weight / NS_PER_MS
            self.ranked_ms = float(trace.device.duration @ device_weight) / NS_PER_MS
        else:
            self.self_ms = trace.self_ns * weight / NS_PER_MS
            self.ranked_ms = float(self.self_ms.sum())

    def result(self, waits_outside_ops: bool) -> Breakdown:
        ops = self._ops()
        return Breakdown(
            ranked_by="device" if self.on_device else "cpu",
            ranked_ms=self.ranked_ms,
            outside_ops_ms=max(0.0, round(self.ranked_ms - sum(op.self_ms for op in ops), 9)),
            launches=float(self.device_weight.sum()),
            phases=self._phases(),
            ops=ops,
            host_waits=self._waits(waits_outside_ops),
            block_ms=self._blocks(),
        )

    def _share(self, ms: float) -> float:
        return ms / self.ranked_ms if self.ranked_ms else 0.0

    def _phases(self) -> list[Phase]:
        by_phase = sum_by(self.phase, self.self_ms, len(PHASE_NAMES))
        if self.excess is not None:
            by_phase[REFRESH] = max(0.0, float((self.self_ms * self.excess)[self.phase == OTHER].sum()))
        by_phase[OTHER] = max(0.0, round(self.ranked_ms - by_phase[:OTHER].sum(), 9))
        named = zip(PHASE_NAMES, by_phase.tolist(), strict=True)
        return sorted((Phase(name=n, ms=ms, share=self._share(ms)) for n, ms in named if ms > 0), key=lambda p: -p.ms)

    def _ops(self) -> list[Op]:
        trace, host = self.trace, self.trace.host
        rows = self.members[host.kind[self.members] == Kind.OP]
        n_shapes, n_phases = len(trace.raw_shapes), len(PHASE_NAMES)
        keys, group = np.unique(host.name[rows].astype(np.int64) * n_shapes + host.shape[rows], return_inverse=True)
        calls = self.weight[rows] * trace.counted[rows]
        inclusive = trace.total_device_ns[rows] if self.on_device else host.end[rows] - host.start[rows]
        sums = [sum_by(group, values, len(keys)) for values in (calls, self.self_ms[rows], inclusive * calls)]
        sums.append(np.full(len(keys), np.inf))
        np.minimum.at(sums[-1], group, inclusive.astype(np.float64))
        cells = group * n_phases + self.phase[rows]
        by_phase = sum_by(cells, self.self_ms[rows], len(keys) * n_phases).reshape(-1, n_phases)
        if self.excess is not None:
            more_calls = sum_by(group, calls * self.excess[rows], len(keys)) > 1e-9
            extra = sum_by(group, (self.self_ms * self.excess)[rows], len(keys)).clip(0, by_phase[:, OTHER])
            by_phase[:, REFRESH] = extra * more_calls
            by_phase[:, OTHER] -= by_phase[:, REFRESH]

        inputs: dict[str, dict[str, OpInputs]] = defaultdict(dict)
        phases: dict[str, Array] = defaultdict(lambda: np.zeros(n_phases))
        for key, phase_ms, n, self_ms, total_ns, fastest_ns in zip(
            keys, by_phase, *(s.tolist() for s in sums), strict=True
        ):
            name, (dims, types) = trace.names[key // n_shapes], trace.inputs(int(key % n_shapes))
            empty = OpInputs(dims=dims, types=types, calls=0, self_ms=0, total_ms=0, fastest_ms=math.inf)
            entry = inputs[name].setdefault(repr((dims, types)), empty)  # texts may differ in white space alone
            entry.calls += n
            entry.self_ms += self_ms
            entry.total_ms += total_ns / NS_PER_MS
            entry.fastest_ms = min(entry.fastest_ms, fastest_ns / NS_PER_MS)
            phases[name] += phase_ms
        ops = [self._op(name, entries, phases[name]) for name, entries in inputs.items()]
        return sorted(ops, key=lambda op: (-op.self_ms, op.name))

    def _op(self, name: str, entries: dict[str, OpInputs], phase_ms: Array) -> Op:
        inputs = [entry for _, entry in sorted(entries.items(), key=lambda item: (-item[1].self_ms, item[0]))]
        self_ms = sum(entry.self_ms for entry in inputs)
        return Op(
            name=name,
            calls=round(sum(entry.calls for entry in inputs), 9),
            self_ms=self_ms,
            share=self._share(self_ms),
            phase=PHASE_NAMES[int(phase_ms.argmax())] if self_ms > 0 else "other",
            phase_share=float(phase_ms.max()) / self_ms if self_ms > 0 else 1.0,
            inputs=inputs,
        )

    def _waits(self, outside_ops: bool) -> list[Wait]:
        trace, host = self.trace, self.trace.host
        waits: dict[str, Wait] = {}
        blocking = (host.kind == Kind.RUNTIME) & trace.named(_BLOCKING_CALL.fullmatch) & (self.weight > 0)
        if not blocking.any():
            return []
        # A copy to pageable memory blocks too, so the synchronize that follows it has little left to wait for.
        copies = (host.kind == Kind.RUNTIME) & trace.named(lambda name: "Memcpy" in name) & (trace.op_of >= 0)
        for call in np.flatnonzero(blocking | (copies & np.isin(trace.op_of, trace.op_of[blocking]))):
            op = trace.op_of[call]
            # Outside any op or optimizer step, a wait is the script's own, or the profiler's as it stops.
            if op >= 0 or outside_ops:
                name = trace.names[host.name[op if op >= 0 else call]]
                wait = waits.setdefault(name, Wait(op=name, calls=0, ms=0))
                wait.calls += float(self.weight[call] * blocking[call])
                wait.ms += float(self.weight[call] * (host.end[call] - host.start[call])) / NS_PER_MS
        return sorted(waits.values(), key=lambda wait: (-wait.ms, wait.op))

    def _blocks(self) -> dict[str, float]:
        trace = self.trace
        stacks = trace.named(lambda name: name.startswith(STACK_SCOPE_PREFIX))
        if not stacks.any():
            return {}
        by_name = sum_by(lookup(trace.host.name, nearest(trace.parent, stacks)), self.self_ms, len(trace.names))
        return {trace.names[number]: float(by_name[number]) for number in np.flatnonzero(by_name)}
