"""Compare the traces of the ranks of one job, and find the rank that holds the others back."""

import itertools
import statistics
from collections import Counter, defaultdict
from collections.abc import Iterable
from dataclasses import dataclass, replace

import numpy as np

from profiler_suite import text
from profiler_suite.analysis.events.communication import (
    Arrivals,
    ArrivalsByKind,
    collectives_in,
    is_collective_kernel,
    match_collectives,
)
from profiler_suite.analysis.events.fused_updates import fused_events
from profiler_suite.analysis.events.idle_time import DeviceIdleTime
from profiler_suite.analysis.events.pauses import former_times
from profiler_suite.analysis.events.places import Places
from profiler_suite.analysis.events.quality import lacks_many_kernels
from profiler_suite.analysis.events.step_windows import Steps
from profiler_suite.analysis.findings.rank_work import (
    STRAGGLER_RATIO,
    MatrixWork,
    extra_matrices,
    redundant_work,
)
from profiler_suite.analysis.findings.waits import READ_ALL_RANKS
from profiler_suite.analysis.ops.kinds import is_communication
from profiler_suite.results.common import Finding
from profiler_suite.results.inspection import Inspection, RankRow, TraceResult
from profiler_suite.results.training import NamedTime
from profiler_suite.trace.categories import Kind
from profiler_suite.trace.columns import Array
from profiler_suite.trace.event_arrays import lookup
from profiler_suite.trace.intervals import IntervalSet, enclosing
from profiler_suite.trace.scopes import optimizer_steps, under
from profiler_suite.trace.tree import NS_PER_MS, Trace

IDLE_DEVICE = "an idle device"
WHOLE = -1  # the row of the whole recording, after those of the steps

MAX_NAMED_RANGES = 8
STRAGGLER_MIN_SHARE = 0.05
STRAGGLER_MIN_STEPS = 2  # in any one step, some rank is the last
MAX_EXCESSES = 3
MIN_EXCESS_SHARE = 0.1


@dataclass(frozen=True)
class RankRecord:
    """One rank's figures. Each array has an entry for each step, and a last one for the whole recording."""

    on_device: bool
    lacks_kernels: bool
    step_numbers: list[int]
    step_ns: Array
    exposed_ns: Array
    optimizer_ns: Array
    fused_ns: Array
    activity_ns: Counter[tuple[str, str]]  # in a mean step, by place and what is done there
    arrivals: ArrivalsByKind
    matrix_work: MatrixWork | None  # of its costliest optimizer


def rank_record(
    trace: Trace, steps: Steps, idle: DeviceIdleTime | None, cut: IntervalSet, work: MatrixWork | None
) -> RankRecord:
    """Take a rank's figures from its trace, from which the time `cut` was taken. With no device, `idle` is None."""
    held = trace.window or IntervalSet.of([trace.extent[0]], [trace.extent[1]])
    start, end = np.append(steps.start, trace.extent[0]), np.append(steps.end, trace.extent[1])
    exposed = collectives_in(trace).exposed
    calls = np.concatenate([trace.step_markers[:0], *optimizer_steps(trace).values()])
    if len(trace.device):
        in_optimizer = trace.device.when(lookup(under(trace, calls), trace.launch) >= 0)
    else:
        in_optimizer = trace.host.when(calls)
    stepping = steps.times(trace) if len(steps) else held
    activity = _on_device(trace, stepping, idle) if idle else _on_host(trace, stepping, exposed)
    return RankRecord(
        on_device=bool(len(trace.device)),
        lacks_kernels=lacks_many_kernels(trace),
        step_numbers=steps.numbers,
        step_ns=held.inside(start, end),
        exposed_ns=(exposed & held).inside(start, end),
        optimizer_ns=in_optimizer.inside(start, end),
        fused_ns=(trace.device if len(trace.device) else trace.host).when(fused_events(trace)[0]).inside(start, end),
        activity_ns=Counter({key: ns // max(1, len(steps)) for key, ns in activity.items()}),
        arrivals=_arrivals(trace, steps, cut),
        matrix_work=work,
    )


def _by_place(trace: Trace, places: Places, times: Array, names: Array, ns: Array) -> Counter[tuple[str, str]]:
    width = len(trace.names)
    labels = places.names
    sums = np.bincount(places.at(times) * width + names, ns)
    activity = Counter[tuple[str, str]]()
    for cell in np.flatnonzero(sums).tolist():
        activity[labels[cell // width], text.code(trace.names[cell % width])] += int(sums[cell])
    return activity


def _on_device(trace: Trace, stepping: IntervalSet, idle: DeviceIdleTime) -> Counter[tuple[str, str]]:
    host, device = trace.host, trace.device
    kept = stepping.holds(device.start) & ~is_collective_kernel(trace, device)
    names = np.where(trace.launching_op >= 0, lookup(host.name, trace.launching_op), device.name)
    activity = _by_place(trace, idle.places, lookup(host.start, trace.launch)[kept], names[kept], device.duration[kept])
    for cause, sources in idle.during(stepping).items():
        for (place, _, _), ns in sources.items():
            activity[IDLE_DEVICE, cause.replace("_", " ") + (f" in {place}" if place else "")] += ns
    return activity


def _on_host(trace: Trace, stepping: IntervalSet, exposed: IntervalSet) -> Counter[tuple[str, str]]:
    host = trace.host
    places = Places(trace)
    is_op = trace.host.kind == Kind.OP
    kept = is_op & stepping.holds(host.start) & ~trace.named(is_communication)
    activity = _by_place(trace, places, host.start[kept], host.name[kept], trace.self_ns[kept])
    for place, ns in places.split(stepping - host.when(kept) - exposed).items():
        activity[place, "time outside any op"] += ns
    return activity


def _arrivals(trace: Trace, steps: Steps, cut: IntervalSet) -> ArrivalsByKind:
    """Group the collectives, with their times on the machine's clock where the trace gives its base."""
    collectives = collectives_in(trace)
    events = collectives.events
    members = defaultdict(list)
    for index in np.argsort(events.end, kind="stable").tolist():
        members[collectives.messages[index][:2]].append(index)
    launched = np.where(collectives.launch >= 0, lookup(trace.host.start, collectives.launch), np.iinfo(np.int64).min)
    step = enclosing(launched, steps.host_start, steps.host_end)
    base = trace.header.get("baseTimeNanoseconds")
    base = base if isinstance(base, int) and 0 < base < 2**62 else 0
    end = former_times(events.end, cut) + base
    start = end - events.duration
    ids = [message.call_id for message in collectives.messages]
    return {key: Arrivals(step[rows], start[rows], end[rows], [ids[n] for n in rows]) for key, rows in members.items()}


def compare_ranks(
    inspection: Inspection, traces: list[TraceResult], records: dict[int, RankRecord], may_name_slowest: bool
) -> Finding | None:
    """Fill in the ranks' figures, and return the finding about a straggler, if there is one.

    Ranks wait for one another, so their steps last alike. The slow one is the one that waits least.
    """
    rows = dict(zip(records, _common_steps(list(records.values())), strict=True))
    step, exposed, optimizer, fused = (
        np.array([getattr(record, name)[rows[rank]] for rank, record in records.items()]) / 1000
        for name in ("step_ns", "exposed_ns", "optimizer_ns", "fused_ns")
    )
    work_us = step - exposed
    steps = step.shape[1]
    paths = {trace.rank: trace.path for trace in traces}
    arrivals = {rank: _in_steps(record, rows[rank]) for rank, record in records.items()}
    matched = match_collectives(arrivals, steps)
    times_slowest = (work_us > np.sort(work_us, axis=0)[-2]).sum(axis=1)
    for n, rank in enumerate(records):
        transfer_ns, waiting_ns = matched.transfer_ns(rank), matched.waiting_ns(rank)
        inspection.ranks.append(
            RankRow(
                rank=rank,
                path=paths[rank],
                step_us=float(step[n].mean()),
                own_work_us=float(work_us[n].mean()),
                exposed_communication_us=float(exposed[n].mean()),
                optimizer_us=float(optimizer[n].mean()),
                fused_update_us=float(fused[n].mean()),
                transfer_us=None if transfer_ns is None else transfer_ns / steps / 1000,
                waiting_us=None if waiting_ns is None else waiting_ns / steps / 1000,
                unmatched_us=matched.unmatched_ns(rank, arrivals[rank]) / steps / 1000,
                steps_slowest=int(times_slowest[n]),
            )
        )
    has_steps = all(record.step_numbers for record in records.values())
    inspection.rank_clock = "device" if all(record.on_device for record in records.values()) else "cpu"
    inspection.rank_steps = steps if has_steps else 0
    inspection.rank_collectives = matched.rows
    for finding in (finding for trace in traces for finding in trace.findings):
        finding.remedy = finding.remedy.removeprefix(READ_ALL_RANKS)
    if not may_name_slowest:
        return None
    slow = int(work_us.mean(axis=1).argmax())
    inspection.slowest_rank = list(records)[slow]
    if has_steps or not any(record.step_numbers for record in records.values()):
        inspection.slowest_rank_excess = _excess(records, inspection.slowest_rank)
    extra = extra_matrices(works, slow) if (works := _matrix_work(records)) else ""
    return _straggler(inspection, slow, work_us, step[slow], extra)


def _matrix_work(records: dict[int, RankRecord]) -> list[MatrixWork]:
    """Return every rank's matrix work, or none if some rank has no optimizer."""
    works = [record.matrix_work for record in records.values() if record.matrix_work]
    return works if len(works) == len(records) else []


def repeated_work(traces: list[TraceResult], records: dict[int, RankRecord]) -> Finding | None:
    """Return the finding that all ranks do the same work. It replaces each one's advice to do less of that work."""
    works = _matrix_work(records)
    ranks = max(len(records), *(trace.world_size or 0 for trace in traces))
    if not works or not (finding := redundant_work(works, ranks, "as ZeroRedundancyOptimizer does")):
        return None
    for trace in traces:
        trace.findings = [each for each in trace.findings if each.id not in ("matmul_bound", "largest_cost")]
    return finding


def _common_steps(records: list[RankRecord]) -> list[list[int]]:
    """Return each rank's rows for the steps that all recorded: by their numbers, or else in order."""
    shared = set.intersection(*(set(record.step_numbers) for record in records))
    if shared and all(len(set(record.step_numbers)) == len(record.step_numbers) for record in records):
        return [[row for row, number in enumerate(record.step_numbers) if number in shared] for record in records]
    return [list(range(min(len(record.step_numbers) for record in records))) or [WHOLE]] * len(records)


def _in_steps(record: RankRecord, rows: list[int]) -> ArrivalsByKind:
    """Return a rank's collectives with their steps numbered among `rows`, as they are on every rank."""
    position = np.full(len(record.step_ns), 0 if rows == [WHOLE] else -1)
    position[rows] = np.arange(len(rows))
    return {key: replace(arrivals, step=position[arrivals.step]) for key, arrivals in record.arrivals.items()}


def _excess(records: dict[int, RankRecord], slowest: int) -> list[NamedTime]:
    """Return the places in which the slowest rank spends more than the median of the others."""
    slow = records[slowest].activity_ns
    others = [record.activity_ns for rank, record in records.items() if rank != slowest]
    more = {key: slow[key] - statistics.median(other[key] for other in others) for key in set(slow).union(*others)}
    by_place = Counter[str]()
    for (place, _), ns in sorted(more.items()):
        by_place[place] += int(ns)
    parts = []
    for place, ns in by_place.most_common(MAX_EXCESSES):
        if ns > MIN_EXCESS_SHARE * (+by_place).total():
            what = max(sorted(key for key in more if key[0] == place), key=more.__getitem__)[1]
            parts.append(NamedTime(name=f"{place} (most of all {what})", ms=ns / NS_PER_MS))
    return parts


def excess_sentence(parts: list[NamedTime], who: str = "it", per: str = "In a step") -> str:
    each = [f"{text.duration(part.ms)} more on {part.name}" for part in parts]
    return f" {per}, beside the others, {who} spends {text.listed(each)}." if each else ""


def _is_late(work_us: Array, usual_us: Array, step_us: Array) -> Array:
    return np.asarray((work_us >= STRAGGLER_RATIO * usual_us) & (work_us - usual_us >= STRAGGLER_MIN_SHARE * step_us))


def _straggler(inspection: Inspection, slow: int, work_us: Array, step_us: Array, extra: str) -> Finding | None:
    """Detect a rank that is late in several steps. `extra` names the matrices that it has beyond the others'."""
    usual = np.median(np.delete(work_us, slow, axis=0), axis=0)
    late_steps = int(_is_late(work_us[slow], usual, step_us).sum())
    usual_us = np.median(np.delete(work_us, slow, axis=0).mean(axis=1))  # ranks that are late in turn are all alike
    if late_steps < STRAGGLER_MIN_STEPS or not _is_late(work_us[slow].mean(), usual_us, step_us.mean()):
        return None
    rank = inspection.ranks[slow].rank
    work_ms = float(work_us[slow].mean()) / 1000
    usual_ms = float(usual_us) / 1000
    even_ms = float(work_us.mean()) / 1000
    remedy = "Compare its ops with another rank's ('profsuite compare' takes two traces), and even out its data or "
    remedy += "its share of the blocks."
    if extra:
        remedy = f"Assign the tensors by their cost: a balanced assignment would take {text.duration(even_ms)}."
    return Finding(
        id="straggler",
        message=f"Rank {rank} holds the others back in {late_steps:,} of {len(usual):,} steps: it works for "
        f"{text.duration(work_ms)} a step, against their median of {text.duration(usual_ms)}."
        + excess_sentence(inspection.slowest_rank_excess)
        + extra,
        remedy=f"{remedy} This does not change the results.",
        saving_ms=work_ms - (even_ms if extra else usual_ms),
        changes_results=False,
        evidence={
            "rank": rank,
            "own_work_ms": work_ms,
            "median_ms": usual_ms,
            "steps": late_steps,
            "of_steps": len(usual),
        },
    )


def rank_ranges(ranks: Iterable[int]) -> str:
    """Write ranks as in "0, 2 to 7 and 9"."""
    runs = [list(run) for _, run in itertools.groupby(enumerate(sorted(set(ranks))), lambda pair: pair[1] - pair[0])]
    return _ranges([range(run[0][1], run[-1][1] + 1) for run in runs])


def _ranges(runs: list[range]) -> str:
    parts = [part for run in runs for part in ([run] if run[2:] else (range(rank, rank + 1) for rank in run))]
    words = [f"{part[0]} to {part[-1]}" if part[1:] else str(part[0]) for part in parts[:MAX_NAMED_RANGES]]
    more = sum(part.stop - part.start for part in parts[MAX_NAMED_RANGES:])
    return text.listed(words + [f"{more:,} more"] * bool(more), MAX_NAMED_RANGES + 1)


def missing_ranks(traces: list[TraceResult]) -> list[str]:
    """Return a warning if some of the job's ranks were not read."""
    world = max(trace.world_size or 0 for trace in traces)
    read = sorted({trace.rank for trace in traces if trace.rank is not None and trace.rank < world})
    if len(read) == world:
        return []
    missing = _ranges([range(before + 1, after) for before, after in itertools.pairwise([-1, *read, world])])
    return [f"only {len(read):,} of {world:,} ranks were read, so the slowest may be among the missing: {missing}"]
