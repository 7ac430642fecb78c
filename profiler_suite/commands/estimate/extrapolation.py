"""From an optimizer's weight and its sample's times to its estimate for the whole model."""

import statistics
from typing import Any

from profiler_suite import text
from profiler_suite.analysis.timing.step_times import StepTimes, of_parts
from profiler_suite.commands.estimate.fit import Cluster
from profiler_suite.commands.estimate.rank_times import assign_blocks_to_ranks
from profiler_suite.commands.estimate.sampling import Sampled, Untimed, depends_on_allocator
from profiler_suite.config.schema import last_name
from profiler_suite.measure.block_counts import weight_bytes
from profiler_suite.measure.measurement import Measurement
from profiler_suite.measure.optimizer_result import timed_result
from profiler_suite.measure.part_results import fit_to_whole
from profiler_suite.measure.protocol import Job
from profiler_suite.measure.selection import count_tensors
from profiler_suite.measure.sharding import gathered_bytes, step_memory
from profiler_suite.results.common import Memory, PartResult
from profiler_suite.results.estimate import BlockCost, OptimizerEstimate

CHECK_TOLERANCE = 1.4


def with_memory(job: Job) -> OptimizerEstimate:
    """An estimate that holds the optimizer's own memory, for the whole model on one device."""
    assert job.memory is not None
    weighed = list(zip(job.assignments, job.memory, strict=True))
    names = [share.spec.name for share in job.assignments]
    parts = [
        PartResult(
            name=name,
            tensors=count_tensors(share.parameters),
            state_bytes=load.state_bytes,
            optimizer=share.spec.preconditioner or last_name(share.spec.target or ""),
            parameter_count=sum(parameter.elements for parameter in share.parameters),
            parameters=[parameter.name for parameter in share.parameters],
        )
        for name, (share, load) in zip(text.distinct_names(names), weighed, strict=True)
    ]
    alone = step_memory(weighed, "none", 1)
    assert alone is not None
    state = sum(load.state_bytes for load in job.memory)
    return OptimizerEstimate(
        name=job.optimizer.name,
        memory=Memory(state_bytes=state, peak_bytes=state + alone.kept_bytes + int(alone.passing_bytes[0])),
        parts=parts if job.optimizer.parameters else [],
        whole_matrix_bytes=gathered_bytes(weighed),
        state_divides=all(load.state_adds_up for load in job.memory),
        watched_steps=min((load.watched_steps for load in job.memory if load.watched_steps), default=None),
    )


class _SampleTimes:
    def __init__(self, measurement: Measurement) -> None:
        assert measurement.warm_up is not None
        self._turns = measurement.turns
        self._schedules = measurement.schedules
        self._parts = measurement.warm_up.parts

    def scaled(self, scales: dict[int, float]) -> StepTimes:
        """By position in the sample. A target may have built several optimizers for one."""
        by_part = {index: scales[part.share] for index, part in enumerate(self._parts) if part.share in scales}
        return StepTimes(of_parts(self._turns, self._schedules, by_part), self._schedules)

    def period(self, times: StepTimes) -> int:
        costliest = times.costliest_refresh()
        return 1 if costliest is None else self._schedules[costliest].period

    def settings(self, position: int) -> dict[str, Any]:
        return next(part.settings for part in self._parts if part.share == position)


def add_time(
    result: OptimizerEstimate, job: Job, sample: list[Sampled], measurement: Measurement, cluster: Cluster
) -> None:
    measured = timed_result(measurement)
    result.status, result.error = measured.status, measured.error
    if measured.status != "ok":
        return
    times = _SampleTimes(measurement)
    scales = {position: one.scale for position, one in enumerate(sample) if not one.checks}
    _check(sample, times)
    result.warnings = list(dict.fromkeys(measured.warnings))
    if depends_on_allocator(job, sample):
        result.warnings.append(
            "it makes temporaries for all tensors at once. Its time assumes that the CPU's allocator keeps their "
            "pages; a process in which it does not can take twice as long"
        )
    result.time = (whole := times.scaled(scales)).timing()
    result.period = times.period(whole)
    for share, part in enumerate(result.parts):
        own = {position: scale for position, scale in scales.items() if sample[position].share == share}
        part.time = (of_part := times.scaled(own)).timing()
        part.period = times.period(of_part)
        part.settings = times.settings(min(own))
    if result.parts:
        fit_to_whole(result.parts, result.time)
    result.blocks = _blocks(result, sample, times)
    if cluster.ranks and cluster.shard != "none" and result.blocks:
        result.ranks = assign_blocks_to_ranks(result.blocks, cluster.ranks, weight_bytes(job.workload_info.parameters))


def _check(sample: list[Sampled], times: _SampleTimes) -> None:
    for position, one in enumerate(sample):
        if one.checks:
            rounds = zip(times.scaled({position: 1}).by_round(), times.scaled(one.checks).by_round(), strict=True)
            ratio = statistics.median(taken / expected for taken, expected in rounds)
            if not 1 / CHECK_TOLERANCE <= ratio <= CHECK_TOLERANCE:
                raise Untimed(
                    f"its cost does not add up over tensors. A smaller sample took {text.times(ratio)} the time that "
                    "the larger one predicted for it. Analyze a model that fits"
                )


def _blocks(result: OptimizerEstimate, sample: list[Sampled], times: _SampleTimes) -> list[BlockCost]:
    """None where an entry was stepped whole, which does not show the time of each shape."""
    assert result.time is not None
    if not all(one.piece or one.checks for one in sample):
        return []
    blocks = [
        BlockCost(
            shape=one.piece[0],
            count=one.count,
            measured=count_tensors(one.tensors) * one.pieces_per_tensor,
            amortized_ms=times.scaled({position: one.scale}).timing().amortized_ms,
            state_bytes=one.count * one.state_bytes,
            part=result.parts[one.share].name if result.parts else None,
        )
        for position, one in enumerate(sample)
        if one.piece
    ]
    # Medians of blocks do not quite add up to the median of their sum.
    correction = result.time.amortized_ms / sum(block.amortized_ms for block in blocks)
    for block in blocks:
        block.amortized_ms *= correction
    return sorted(blocks, key=lambda block: -block.amortized_ms)
