"""Telling moving data from waiting for a late rank.

A collective ends on all its ranks at about one moment, and the rank that arrives last waits for no one. So its time
is what the data took to move, and what the others spend beyond that is waiting.
"""

from collections import defaultdict
from collections.abc import Mapping
from dataclasses import dataclass, field

import numpy as np

from profiler_suite.analysis.events.rank_record import Arrivals
from profiler_suite.results.inspection import MatchedCollective
from profiler_suite.trace.columns import Array
from profiler_suite.trace.intervals import EMPTY, IntervalSet, union

ByKind = Mapping[tuple[str, str], Arrivals]
_UNMATCHABLE = ("send", "recv")  # each has one peer, which the trace does not name


@dataclass
class MatchedCollectives:
    """Totals over the steps that were given."""

    moving: dict[int, IntervalSet] = field(default_factory=dict)
    present: dict[int, IntervalSet] = field(default_factory=dict)
    rows: list[MatchedCollective] = field(default_factory=list)

    def transfer_ns(self, rank: int) -> int | None:
        return self.moving[rank].length if rank in self.moving else None

    def waiting_ns(self, rank: int) -> int | None:
        return self.present[rank].length - self.moving[rank].length if rank in self.moving else None

    def unmatched_ns(self, rank: int, arrivals: ByKind) -> int:
        each = (IntervalSet.of(own.start[own.step >= 0], own.end[own.step >= 0]) for own in arrivals.values())
        return (union(each) - self.present.get(rank, EMPTY)).length


def match_collectives(by_rank: Mapping[int, ByKind], steps: int) -> MatchedCollectives:
    """Each `step` must mean the same on every rank, and be -1 for a collective that is not to count."""
    found = MatchedCollectives()
    first = next(iter(by_rank.values()))
    offsets = {rank: _clock_offset(first, own) for rank, own in by_rank.items()}
    groups: dict[tuple[str, str], list[int]] = defaultdict(list)
    for rank, own in by_rank.items():
        for key in own:
            groups[key].append(rank)
    for key, ranks in groups.items():
        if len(ranks) > 1 and key[0] not in _UNMATCHABLE:
            lead = by_rank[ranks[0]][key]
            partners = np.array([_partners(lead, by_rank[r][key], offsets[r] - offsets[ranks[0]]) for r in ranks])
            partners = partners[:, (partners >= 0).all(axis=0) & (lead.step >= 0)]
            if partners.size:
                _add(found, key, {rank: by_rank[rank][key] for rank in ranks}, partners, steps)
    found.rows.sort(key=lambda row: -(row.transfer_us + row.waiting_us))
    return found


def _add(
    found: MatchedCollectives, key: tuple[str, str], members: dict[int, Arrivals], partners: Array, steps: int
) -> None:
    start = np.array([own.start[rows] for own, rows in zip(members.values(), partners, strict=True)])
    end = np.array([own.end[rows] for own, rows in zip(members.values(), partners, strict=True)])
    transfer, last = (end - start).min(axis=0), (end - start).argmin(axis=0)
    moving_ns = waiting_ns = 0
    for row, rank in enumerate(members):
        moving = IntervalSet.of(end[row] - transfer, end[row])
        present = IntervalSet.of(start[row], end[row])
        found.moving[rank] = found.moving.get(rank, EMPTY) | moving
        found.present[rank] = found.present.get(rank, EMPTY) | present
        moving_ns = moving_ns + moving.length
        waiting_ns = waiting_ns + present.length - moving.length
    latest = int(np.bincount(last, (end - start - transfer).sum(axis=0)).argmax())
    found.rows.append(
        MatchedCollective(
            name=key[0],
            group=key[1],
            calls=len(transfer),
            transfer_us=moving_ns / len(members) / steps / 1000,
            waiting_us=waiting_ns / len(members) / steps / 1000,
            last_rank=list(members)[latest],
            times_last=int((last == latest).sum()),
        )
    )


def _nearest(times: Array, among: Array) -> Array:
    after = np.searchsorted(among, times).clip(max=len(among) - 1)
    before = (after - 1).clip(0)
    return np.where(np.abs(among[before] - times) < np.abs(among[after] - times), before, after)


def _partners(lead: Arrivals, other: Arrivals, offset: int) -> Array:
    """For each of the lead's collectives, the other's that overlaps it and ends nearest, or -1."""
    start, end = other.start - offset, other.end - offset
    nearest = _nearest(lead.end, end)
    is_mutual = _nearest(end, lead.end)[nearest] == np.arange(len(nearest))
    return np.where(is_mutual & (start[nearest] <= lead.end) & (end[nearest] >= lead.start), nearest, -1)


def _clock_offset(lead: ByKind, other: ByKind) -> int:
    """Machines' clocks differ. A step with as many collectives on both ranks shows by how much, unless it was cut."""
    pairs = [(lead[key], other[key]) for key in lead if key in other]
    differences = [np.zeros(0, np.int64)]
    for ours, theirs in pairs:
        counts = [
            np.bincount(one.step + 1, minlength=max(ours.step.max(), theirs.step.max()) + 2) for one in (ours, theirs)
        ]
        alike = (counts[0] == counts[1]) & (np.arange(len(counts[0])) > 0)
        differences.append(theirs.end[alike[theirs.step + 1]] - ours.end[alike[ours.step + 1]])
    if not len(seen := np.sort(np.concatenate(differences))):
        return 0

    def misfit(offset: int) -> float:
        apart = [
            np.abs(theirs.end[_nearest(ours.end + offset, theirs.end)] - offset - ours.end) for ours, theirs in pairs
        ]
        return float(np.median(np.concatenate(apart)))

    return min(int(seen[len(seen) // 2]), 0, key=misfit)
