"""One result from those of a job's ranks."""

from dataclasses import dataclass, field

import msgspec

from profiler_suite.analysis.findings.diagnose import assemble_findings
from profiler_suite.analysis.findings.guards import BUSY_MACHINE
from profiler_suite.analysis.findings.rank_work import MatrixWork, RankCost, redundant_work, uneven_ranks
from profiler_suite.analysis.findings.waits import IF_ALL_WAIT, READ_ALL_RANKS
from profiler_suite.measure.protocol import Job
from profiler_suite.results.analysis import OptimizerResult, RankResult, Scheme, StepCollective
from profiler_suite.results.common import Finding, Memory, Timeline, Timing
from profiler_suite.results.inspection import OptimizerStep

LEADING_SHARE = 0.25


@dataclass
class RankProfile:
    """One rank's result and, where its profile can be trusted, what that says about the other ranks."""

    result: OptimizerResult
    timelines: list[Timeline] = field(default_factory=list)
    collectives: list[StepCollective] = field(default_factory=list)
    step: OptimizerStep | None = None
    work: MatrixWork | None = None

    @property
    def communication_ms(self) -> float | None:
        """Its time in collectives and waiting for them, as a part of its timed step."""
        step, time = self.step, self.result.time
        if step is None or time is None:
            return None
        if step.ranked_by == "device":
            return min(time.amortized_ms, step.split.exposed_ms if step.split else 0.0)
        share = (step.communication_ms or 0) / step.ranked_ms
        # Many collectives vary far more than compute does, so where they lead, they get what the profiles lack.
        lacking_ms = max(0.0, time.amortized_ms - step.ranked_ms) if share > LEADING_SHARE else 0.0
        return share * (time.amortized_ms - lacking_ms) + lacking_ms


def scheme_of(job: Job) -> Scheme:
    """Name how a job is sharded. Of several parts, the one with the most to say decides."""
    shardings = [assignment.sharding for assignment in job.assignments]
    if any(sharding.is_own for sharding in shardings):
        return "own"
    if job.config.shard != "all":
        return job.config.shard
    if any(sharding.whole for sharding in shardings):
        return "gathered"
    return "all" if any(sharding.as_dtensors for sharding in shardings) else "rows"


def joined(job: Job, ranks: list[RankProfile]) -> RankProfile:
    """Return the ops and findings of the rank that computes most, the slowest's time, and the fullest's memory."""
    rows = [_row(rank, profile) for rank, profile in enumerate(ranks)]
    shown = max(rows, key=lambda row: (row.compute_ms or 0, row.amortized_ms)).rank
    slowest = ranks[max(rows, key=lambda row: row.amortized_ms).rank].result
    busiest = ranks[shown]
    peaks = [row.peak_bytes for row in rows if row.peak_bytes is not None]
    assert busiest.result.memory and slowest.time
    result = msgspec.structs.replace(
        busiest.result,
        time=slowest.time,
        turns=slowest.turns,
        memory=Memory(
            state_bytes=max(row.state_bytes for row in rows),
            peak_bytes=max(peaks) if len(peaks) == len(rows) else None,
            allocations=busiest.result.memory.allocations,
        ),
        training_step_share=None,  # the passes here lack the collectives that reduce gradients
        scheme=scheme_of(job),
        profiled_rank=shown,
        by_rank=rows,
        collectives=busiest.collectives,
    )
    for finding in result.findings:  # the rank that computes most waits for no other
        remedy = finding.remedy.removeprefix(READ_ALL_RANKS + IF_ALL_WAIT)
        finding.remedy = remedy[:1].upper() + remedy[1:]
    others = [finding for rank in ranks for finding in rank.result.findings if finding.id in (BUSY_MACHINE, "leak")]
    own_ids = {finding.id for finding in result.findings}
    result.findings += {finding.id: finding for finding in others if finding.id not in own_ids}.values()
    if across := _findings_across(job, ranks, rows, slowest.time):
        result.findings = assemble_findings([], [*result.findings, *across])
    return RankProfile(result, busiest.timelines)


def _row(rank: int, profile: RankProfile) -> RankResult:
    result, communication_ms = profile.result, profile.communication_ms
    assert result.time and result.memory
    return RankResult(
        rank=rank,
        amortized_ms=result.time.amortized_ms,
        compute_ms=None if communication_ms is None else result.time.amortized_ms - communication_ms,
        communication_ms=communication_ms,
        state_bytes=result.memory.state_bytes,
        peak_bytes=result.memory.peak_bytes,
        trace=result.trace,
    )


def _findings_across(job: Job, ranks: list[RankProfile], rows: list[RankResult], step: Timing) -> list[Finding]:
    costs = [
        RankCost(row.compute_ms, rank.result.parameters, rank.work)
        for row, rank in zip(rows, ranks, strict=True)
        if row.compute_ms is not None and rank.work
    ]
    if len(costs) < len(ranks):
        return []
    scheme = scheme_of(job)
    how = "in its own code" if scheme == "own" else "as `--shard state` does"
    findings = (
        redundant_work([cost.work for cost in costs], len(costs), how),
        uneven_ranks(costs, step, has_whole_tensors=scheme in ("state", "gathered")),
    )
    return list(filter(None, findings))
