"""Traces as the ranks of one job."""

import itertools
import statistics

from profiler_suite import text
from profiler_suite.results.common import Finding
from profiler_suite.results.inspection import RankRow, TraceResult

MAX_NAMED_RANKS = 20
STRAGGLER_RATIO = 1.15
STRAGGLER_MIN_SHARE = 0.05


def rank_rows(traces: list[TraceResult]) -> list[RankRow]:
    """Ranks wait for one another, so their steps last alike. The slow one is the one that waits least."""
    per_step = all(trace.steps for trace in traces)
    rows = []
    for trace in traces:
        assert trace.rank is not None
        steps = len(trace.steps) if per_step else 1
        step_us = sum(step.total_cpu_us for step in trace.steps) / steps if per_step else trace.span_us
        exposed_us = trace.exposed_communication_us / steps
        optimizer_us = max((max(step.total_cpu_us, step.device_us) for step in trace.optimizer_steps), default=0)
        rows.append(
            RankRow(
                rank=trace.rank,
                path=trace.path,
                step_us=step_us,
                own_work_us=max(0.0, step_us - exposed_us),
                exposed_communication_us=exposed_us,
                optimizer_us=optimizer_us / steps,
            )
        )
    return rows


def slowest(rows: list[RankRow]) -> RankRow:
    return max(rows, key=lambda row: row.own_work_us)


def straggler(rows: list[RankRow]) -> Finding | None:
    slow = slowest(rows)
    others = [row.own_work_us for row in rows if row is not slow]
    usual = statistics.median(others)
    if slow.own_work_us < STRAGGLER_RATIO * usual or slow.own_work_us - usual < STRAGGLER_MIN_SHARE * slow.step_us:
        return None
    return Finding(
        id="straggler",
        message=f"Rank {slow.rank} holds the others back: it works for {text.duration(slow.own_work_us / 1000)} "
        f"a step, against their median of {text.duration(usual / 1000)}.",
        remedy="Compare its ops with another rank's ('profsuite compare' takes two traces), and even out its data or "
        "its share of the blocks. This does not change the results.",
        saving_ms=(slow.own_work_us - usual) / 1000,
        changes_results=False,
        evidence={"rank": slow.rank, "own_work_ms": slow.own_work_us / 1000, "median_ms": usual / 1000},
    )


def missing_ranks(traces: list[TraceResult]) -> list[str]:
    """A warning, or none."""
    world, read = max(trace.world_size or 0 for trace in traces), {trace.rank for trace in traces}
    count = sum(rank is not None and rank < world for rank in read)
    if count == world:
        return []
    missing = list(itertools.islice((str(rank) for rank in range(world) if rank not in read), MAX_NAMED_RANKS))
    more = f" and {world - count - len(missing):,} more" if world - count > len(missing) else ""
    return [
        f"only {count:,} of {world:,} ranks were read, so the slowest may be among the others "
        f"(the world size is {world:,}; missing: {', '.join(missing)}{more})"
    ]
