"""Communication time: when a trace's collectives run, how much of that compute hides, and who waits for them.

On a device, a collective is its kernels, and any other kernel on that device hides it. With no such kernels, it is
an event on one of gloo's or MPI's own threads, and any aten op hides it. What nothing hides is exposed.

A collective ends on all its ranks at about one moment, and the rank that arrives last waits for nobody. So that rank's
time is what the data took to move, and what the others spend beyond it is waiting.
"""

from collections import Counter, defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property

import numpy as np

from profiler_suite.analysis.events.messages import Message, messages_of
from profiler_suite.analysis.events.step_windows import calls_on_device
from profiler_suite.analysis.ops.kinds import WAITING, is_communication, is_host_collective
from profiler_suite.results.inspection import Collective, MatchedCollective, StepSplit
from profiler_suite.trace.categories import Kind, is_communication_kernel
from profiler_suite.trace.columns import Array, Mask
from profiler_suite.trace.event_arrays import lookup, sum_by
from profiler_suite.trace.intervals import (
    EMPTY,
    IntervalSet,
    enclosing,
    gaps_between,
    length_by_group,
    starts_without_overlap,
    union,
    union_by_group,
)
from profiler_suite.trace.scopes import under
from profiler_suite.trace.tree import NS_PER_MS, Events, Trace, once_per_trace

MIN_WAIT_NS = 200_000  # a shorter gap may be the Python between two ops, since a collective ends a little late
# Each rank has peers and a count of its own in these, and a send may end before its receiver arrives.
_POINT_TO_POINT = ("send", "recv", "send_recv")


@dataclass(frozen=True)
class Collectives:
    """The collectives of a trace, of which there may be none."""

    events: Events
    launch: Array  # the host event that began each, or -1
    messages: list[Message]
    on_device: bool
    rows_by_device: dict[str, Array]
    compute_by_device: dict[str, IntervalSet]

    @cached_property
    def running_by_device(self) -> dict[str, IntervalSet]:
        return {device: self.events.when(rows) for device, rows in self.rows_by_device.items()}

    @cached_property
    def exposed_by_device(self) -> dict[str, IntervalSet]:
        return {device: times - self.compute_by_device[device] for device, times in self.running_by_device.items()}

    @property
    def running(self) -> IntervalSet:
        """When a collective runs on any device."""
        return union(self.running_by_device.values())

    @cached_property
    def exposed(self) -> IntervalSet:
        """When a collective is exposed on any device."""
        return union(self.exposed_by_device.values())

    def by_kind(self, weight: Array) -> list[Collective]:
        """Add up each kind of collective, costliest first. An event counts `weight` times, and overlaps count once."""
        totals: dict[str, Collective] = {}
        for device, rows in self.rows_by_device.items():
            kinds = defaultdict(list)
            for row in rows[weight[rows] > 0].tolist():
                kinds[self.messages[row].kind].append(row)
            for kind, alike in kinds.items():
                members = np.array(alike)
                end = self.events.end[members]
                start = starts_without_overlap(self.events.start[members], end)
                total = totals.setdefault(kind, Collective(name=kind))
                total.ms += float(weight[members] @ (end - start)) / NS_PER_MS
                total.hidden_ms += (
                    float(weight[members] @ self.compute_by_device[device].inside(start, end)) / NS_PER_MS
                )
                sent = Counter(zip(map(self.messages.__getitem__, alike), weight[members].tolist(), strict=True))
                for (message, each), count in sent.items():
                    message.add_to(total, each * count)
        return sorted(totals.values(), key=lambda total: (-total.ms, total.name))


def is_collective_kernel(trace: Trace, events: Events) -> Mask:
    return np.asarray((events.kind == Kind.KERNEL) & trace.named(is_communication_kernel, events))


@once_per_trace
def collectives_in(trace: Trace) -> Collectives:
    """Find the collectives. In a trace that is restricted to a scope, work from outside it may still hide them."""
    work = trace.all_device_work
    communicates = is_collective_kernel(trace, work)
    if on_device := bool(communicates.any()):
        is_ours = communicates[: len(trace.device)]
        events = trace.device.take(is_ours)
        launch = trace.launch[is_ours]
        rows = trace.by_device(events)
        computes = (work.kind == Kind.KERNEL) & ~communicates
        compute = {device: work.when(among[computes[among]]) for device, among in trace.by_device(work).items()}
    else:
        launch = np.flatnonzero(trace.named(is_host_collective))
        events = trace.host.take(launch)
        rows = {"host": np.arange(len(launch))} if len(launch) else {}
        compute = {host: trace.host.when(trace.starting_with("aten::")) for host in rows}
    return Collectives(events, launch, messages_of(trace, events, launch), on_device, rows, compute)


def split_step(trace: Trace, steps: Array, weights: Array) -> StepSplit | None:
    """Divide an optimizer's amortized call into compute, collectives and waiting. None if no collective touches it."""
    collectives = collectives_in(trace)
    if not collectives.compute_by_device:
        return None
    events = collectives.events
    if collectives.on_device:
        step_of = under(trace, steps)
        owner = lookup(step_of, collectives.launch)
        kernel_owner = lookup(step_of, trace.launch)
        work = trace.all_device_work
        communicates = is_collective_kernel(trace, work)
        computes = work.timed & ~communicates
        is_ours = computes[: len(trace.device)]
        kernels = trace.device.take(is_ours)
        compute_ns = length_by_group(kernel_owner[is_ours], kernels.start, kernels.end, len(steps))
        begin, finish = calls_on_device(trace, steps, kernel_owner, computes)
        idle_from, _ = calls_on_device(trace, steps, kernel_owner, work.timed)
        computing, communicating = work.when(computes), work.when(communicates)
    else:
        begin, finish = trace.host.start[steps], trace.host.end[steps]
        owner = enclosing(events.start, begin, finish)
        computing = collectives.compute_by_device["host"]
        communicating = collectives.running
        compute_ns = computing.inside(begin, finish)
        idle_from = begin

    def amortized_ms(ns_by_step: Array) -> float:
        return float(weights @ ns_by_step) / NS_PER_MS

    step, start, end = union_by_group(owner, events.start, events.end)
    end = np.minimum(end, finish[step])
    hidden_ns = end - start - collectives.exposed.inside(start, end)
    split = StepSplit(
        compute_ms=amortized_ms(compute_ns),
        collective_ms=amortized_ms(sum_by(step, end - start, len(steps))),
        hidden_ms=amortized_ms(sum_by(step, hidden_ns, len(steps))),
        earlier_collective_ms=amortized_ms(
            (communicating - computing - IntervalSet.of(start, end)).inside(begin, finish)
        ),
        idle_ms=amortized_ms(finish - idle_from - (computing | communicating).inside(idle_from, finish)),
        collectives=collectives.by_kind(lookup(weights, owner, 0)),
    )
    return split if split.collectives or split.earlier_collective_ms else None


def communication_ms(trace: Trace, steps: Array, weights: Array, split: StepSplit | None) -> float:
    """Return an amortized call's communication: its collectives' kernels, or else its thread's calls and waits."""
    if split and split.collectives and len(trace.device) and collectives_in(trace).on_device:
        return split.collective_ms
    blocked_ns = sum_by(under(trace, steps), trace.self_ns * trace.named(is_communication), len(steps))
    return float(weights @ blocked_ns) / NS_PER_MS


def with_waits_as_ops(trace: Trace) -> Trace:
    """Add an op for each gap between ops in which a collective runs. A wait has no event, and would pass for Python."""
    host = trace.host
    is_collective = trace.named(is_host_collective)
    if not is_collective.any():
        return trace
    running = host.when(is_collective)
    names = [*trace.names, WAITING]
    tables = [host]
    for track in np.setdiff1d(host.track[trace.named(is_communication)], host.track[is_collective]).tolist():
        start, end = _gaps_between_ops(host.take(host.track == track))
        waited_ns = running.inside(start, end)
        is_wait = waited_ns >= MIN_WAIT_NS
        count = int(is_wait.sum())
        tables.append(
            Events(
                name=np.full(count, names.index(WAITING), np.int32),
                kind=np.full(count, Kind.OP, np.int8),
                track=np.full(count, track, np.int32),
                start=start[is_wait],
                end=(start + waited_ns)[is_wait],
                shape=np.full(count, len(trace.raw_shapes), np.int32),
                link=np.full(count, -1, np.int32),
            )
        )
    shapes = [*trace.raw_shapes, b"[]\0[]"]
    return replace(trace, names=names, raw_shapes=shapes, host=Events.joined(tables).in_nesting_order())


def _gaps_between_ops(thread: Events) -> tuple[Array, Array]:
    """Return the starts and ends of a thread's gaps, cut at the edges of its scopes so that each lies in one."""
    is_scope = thread.kind == Kind.SCOPE
    start = np.concatenate([thread.start, thread.end[is_scope]])
    end = np.concatenate([np.where(is_scope, thread.start, thread.end), thread.end[is_scope]])
    return gaps_between(start, end, (start.min(), end.max()))[:2]


@dataclass(frozen=True)
class Arrivals:
    """One rank's collectives of one kind and group, in the order of their ends."""

    step: Array  # -1 outside the steps
    start: Array
    end: Array
    call_ids: Sequence[str] = ()  # as in `Message`

    @cached_property
    def row_by_id(self) -> dict[str, int]:
        """The row of each call; empty unless every one has an id of its own."""
        rows = {call_id: row for row, call_id in enumerate(self.call_ids) if call_id}
        return rows if len(rows) == len(self.end) else {}


ArrivalsByKind = Mapping[tuple[str, str], Arrivals]  # by kind and group


@dataclass
class MatchedCollectives:
    """The collectives that were found on all their ranks: for each rank, when they ran and when they moved data."""

    moving: dict[int, IntervalSet] = field(default_factory=dict)
    running: dict[int, IntervalSet] = field(default_factory=dict)
    rows: list[MatchedCollective] = field(default_factory=list)

    def transfer_ns(self, rank: int) -> int | None:
        return self.moving[rank].length if rank in self.moving else None

    def waiting_ns(self, rank: int) -> int | None:
        return self.running[rank].length - self.moving[rank].length if rank in self.moving else None

    def unmatched_ns(self, rank: int, arrivals: ArrivalsByKind) -> int:
        """Return the time in which the rank ran only collectives that were not matched."""
        times = (IntervalSet.of(kind.start[kind.step >= 0], kind.end[kind.step >= 0]) for kind in arrivals.values())
        return (union(times) - self.running.get(rank, EMPTY)).length

    def add(self, kind: str, group: str, ranks: list[int], start: Array, end: Array, steps: int) -> None:
        """Add one kind of collective. `start` and `end` have a row for each rank and a column for each call."""
        duration = end - start
        transfer, last = duration.min(axis=0), duration.argmin(axis=0)
        moving_ns = waiting_ns = 0
        for row, rank in enumerate(ranks):
            moving = IntervalSet.of(end[row] - transfer, end[row])
            running = IntervalSet.of(start[row], end[row])
            self.moving[rank] = self.moving.get(rank, EMPTY) | moving
            self.running[rank] = self.running.get(rank, EMPTY) | running
            moving_ns += moving.length
            waiting_ns += running.length - moving.length
        latest = int(np.bincount(last, (duration - transfer).sum(axis=0)).argmax())
        self.rows.append(
            MatchedCollective(
                name=kind,
                group=group,
                calls=len(transfer),
                transfer_us=moving_ns / len(ranks) / steps / 1000,
                waiting_us=waiting_ns / len(ranks) / steps / 1000,
                last_rank=ranks[latest],
                times_last=int((last == latest).sum()),
            )
        )


def match_collectives(by_rank: Mapping[int, ArrivalsByKind], steps: int) -> MatchedCollectives:
    """Find each collective on all its ranks. A `step` must mean the same on every rank; those of -1 are left out."""
    matched = MatchedCollectives()
    first = next(iter(by_rank.values()))
    offsets = {rank: _clock_offset(first, by_kind) for rank, by_kind in by_rank.items()}
    for kind, group in dict.fromkeys(key for by_kind in by_rank.values() for key in by_kind):
        members = {rank: by_kind[kind, group] for rank, by_kind in by_rank.items() if (kind, group) in by_kind}
        if len(members) < 2 or kind in _POINT_TO_POINT:
            continue
        ranks = list(members)
        lead = members[ranks[0]]
        partners = np.array([_partners(lead, members[rank], offsets[rank] - offsets[ranks[0]]) for rank in ranks])
        partners = partners[:, (partners >= 0).all(axis=0) & (lead.step >= 0)]
        if partners.size:
            start = np.array([members[rank].start[rows] for rank, rows in zip(ranks, partners, strict=True)])
            end = np.array([members[rank].end[rows] for rank, rows in zip(ranks, partners, strict=True)])
            matched.add(kind, group, ranks, start, end, steps)
    matched.rows.sort(key=lambda row: -(row.transfer_us + row.waiting_us))
    return matched


def _nearest(times: Array, among: Array) -> Array:
    """Return the position of the nearest of the sorted `among` to each time."""
    after = np.searchsorted(among, times).clip(max=len(among) - 1)
    before = (after - 1).clip(0)
    return np.where(np.abs(among[before] - times) < np.abs(among[after] - times), before, after)


def _partners(lead: Arrivals, other: Arrivals, offset: int) -> Array:
    """Return, for each of the lead's collectives, the other's row or -1: by id, or else by overlap and nearest end."""
    if lead.row_by_id and other.row_by_id:
        return np.array([other.row_by_id.get(call_id, -1) for call_id in lead.call_ids])
    start, end = other.start - offset, other.end - offset
    nearest = _nearest(lead.end, end)
    is_mutual = _nearest(end, lead.end)[nearest] == np.arange(len(nearest))
    return np.where(is_mutual & (start[nearest] <= lead.end) & (end[nearest] >= lead.start), nearest, -1)


def _clock_offset(lead: ArrivalsByKind, other: ArrivalsByKind) -> int:
    """Estimate how far the other rank's clock is ahead, from the steps with as many collectives on both.

    Such a step misleads if the recording cut it, so an offset of 0 is tried too.
    """
    pairs = [(lead[key], other[key]) for key in lead if key in other]
    differences = [np.zeros(0, np.int64)]
    for ours, theirs in pairs:
        slots = max(ours.step.max(), theirs.step.max()) + 2
        alike = np.bincount(ours.step + 1, minlength=slots) == np.bincount(theirs.step + 1, minlength=slots)
        alike[0] = False  # outside the steps
        differences.append(theirs.end[alike[theirs.step + 1]] - ours.end[alike[ours.step + 1]])
    if not len(offsets := np.sort(np.concatenate(differences))):
        return 0

    def misfit(offset: int) -> float:
        apart = [
            np.abs(theirs.end[_nearest(ours.end + offset, theirs.end)] - offset - ours.end) for ours, theirs in pairs
        ]
        return float(np.median(np.concatenate(apart)))

    return min(int(offsets[len(offsets) // 2]), 0, key=misfit)
