"""From an optimizer's memory and its sample's times to its estimate for the whole model."""

import statistics
from dataclasses import replace

import numpy as np

from profiler_suite import text
from profiler_suite.analysis.events.temporaries import is_large
from profiler_suite.analysis.findings.guards import annealed
from profiler_suite.analysis.findings.temporaries import describe_temporary
from profiler_suite.analysis.timing.step_times import StepTimes, of_parts
from profiler_suite.commands.estimate.fit import Cluster
from profiler_suite.commands.estimate.sampling import SampleGroup, Untimed, depends_on_allocator
from profiler_suite.config.schema import last_name
from profiler_suite.measure.iteration_memory import assign_greedily, estimates_of, needed_whole, step_memory
from profiler_suite.measure.measurement import Measurement
from profiler_suite.measure.optimizer_result import timed_result
from profiler_suite.measure.parameters import count_elements, count_tensors, weight_bytes
from profiler_suite.measure.part_results import fit_to_whole
from profiler_suite.measure.protocol import Job
from profiler_suite.results.common import Memory, PartResult, Timing
from profiler_suite.results.estimate import BlockCost, OptimizerEstimate, OwnSharding, RankEstimate

CHECK_TOLERANCE = 1.4
TICKS_PER_MS = 10**6  # blocks are assigned to ranks in whole numbers


def memory_result(job: Job) -> OptimizerEstimate:
    """Return an estimate that holds the optimizer's own memory, for the whole model on one device."""
    assert job.memory is not None
    names = text.distinct_names([assignment.spec.name for assignment in job.assignments])
    parts = [
        PartResult(
            name=name,
            tensors=count_tensors(assignment.parameters),
            state_bytes=memory.state_bytes,
            optimizer=assignment.spec.preconditioner or last_name(assignment.spec.target or ""),
            parameter_count=count_elements(assignment.parameters),
            parameters=[parameter.name for parameter in assignment.parameters],
        )
        for name, (assignment, memory) in zip(names, estimates_of(job), strict=True)
    ]
    alone = step_memory(replace(job, memory=[replace(memory, played=[]) for memory in job.memory]), "none", 1)
    assert alone is not None
    state = sum(memory.state_bytes for memory in job.memory)
    held = state + weight_bytes(job.workload_info.parameters)
    temporaries = [replace(memory.temporary, held_bytes=held) for memory in job.memory if memory.temporary]
    own = _own_sharding(job)
    return OptimizerEstimate(
        name=job.optimizer.name,
        memory=Memory(state_bytes=state, peak_bytes=state + alone.scratch_bytes + int(alone.transient_bytes[0])),
        parts=parts if job.optimizer.parameters else [],
        whole_matrix_bytes=weight_bytes(needed_whole(job)),
        state_divides=None if own else all(memory.state_adds_up for memory in job.memory),
        own_sharding=own,
        watched_steps=min((memory.watched_steps for memory in job.memory if memory.watched_steps), default=None),
        findings=[describe_temporary(temporary) for temporary in temporaries if is_large(temporary.n_bytes, held)],
    )


def _own_sharding(job: Job) -> OwnSharding | None:
    if not (own := [pair for pair in estimates_of(job) if pair[1].played]):
        return None
    assignment, memory = max(own, key=lambda pair: pair[1].state_bytes)
    states = [rank.state_bytes for rank in memory.played]
    return OwnSharding(
        played_ranks=len(states),
        state_imbalance=max(states) / statistics.fmean(states) if any(states) else 1.0,
        divides_model=assignment.sharding.cuts_rows,
    )


def add_time(
    result: OptimizerEstimate, job: Job, sample: list[SampleGroup], measurement: Measurement, cluster: Cluster
) -> None:
    """Fill in the times of the whole model from those of its sample, or raise `Untimed` if they do not scale."""
    measured = timed_result(measurement)
    if measured.time is None:
        return
    assert measurement.warm_up is not None
    _require_linear_cost(sample, measurement)
    result.warnings = list(dict.fromkeys(measured.warnings))
    if depends_on_allocator(job, sample):
        result.warnings.append(
            "it makes temporaries for all tensors at once. Its time assumes that the CPU's allocator keeps their "
            "pages; a process in which it does not can take twice as long"
        )
    scales = {position: group.scale for position, group in enumerate(sample) if not group.checks}
    result.time, result.period = _time_and_period(measurement, scales)
    if annealing := measurement.annealing:
        scale = result.time.amortized_ms / measured.time.amortized_ms
        early_ms = annealing.early_ms and scale * annealing.early_ms
        result.findings += filter(None, [annealed(replace(annealing, early_ms=early_ms), result.time.amortized_ms)])
    for index, part in enumerate(result.parts):
        of_part = {position: scale for position, scale in scales.items() if sample[position].assignment == index}
        part.time, part.period = _time_and_period(measurement, of_part)
        part.settings = next(
            info.settings for info in measurement.warm_up.parts if info.assignment_index == min(of_part)
        )
    if result.parts:
        fit_to_whole(result.parts, result.time)
    result.blocks = _block_costs(result, sample, measurement)
    if result.own_sharding:
        result.ranks = _own_ranks(result, job, cluster)
    elif cluster.ranks and cluster.shard != "none" and result.blocks:
        result.ranks = assign_blocks_to_ranks(result.blocks, cluster.ranks, weight_bytes(job.workload_info.parameters))


def _own_ranks(result: OptimizerEstimate, job: Job, cluster: Cluster) -> RankEstimate:
    """Give the slowest rank the part of the whole step's time that its ops are of all the ops."""
    slowest_ms, slowest_state, largest_state = 0.0, 0, 0
    parts = [(part.name, part.time) for part in result.parts] or [(result.name, result.time)]
    for (assignment, memory), (name, time) in zip(estimates_of(job), parts, strict=True):
        assert time is not None
        if memory.played:
            slowest = max(memory.played, key=lambda rank: rank.period_s)
            whole_s = sum(each.count * memory.tensors[each.name].period_s for each in assignment.parameters)
            slowest_ms += time.amortized_ms * slowest.period_s / whole_s
            states = slowest.state_bytes, max(rank.state_bytes for rank in memory.played)
        else:
            blocks = [block for block in result.blocks if block.part == name]
            spread = assign_blocks_to_ranks(blocks, 1 if cluster.shard == "none" else job.played_ranks, 0)
            slowest_ms += spread.slowest_ms if blocks else time.amortized_ms
            states = spread.slowest_state_bytes, spread.largest_state_bytes
        slowest_state, largest_state = slowest_state + states[0], largest_state + states[1]
    return RankEstimate(
        ranks=job.played_ranks,
        slowest_ms=slowest_ms,
        slowest_state_bytes=slowest_state,
        largest_state_bytes=largest_state,
        gathered_bytes=weight_bytes(job.workload_info.parameters),
    )


def _scaled(measurement: Measurement, scales: dict[int, float]) -> StepTimes:
    """Return the scaled times of some groups, by position in the sample. A target may build several parts for one."""
    assert measurement.warm_up is not None
    by_part = {
        index: scales[part.assignment_index]
        for index, part in enumerate(measurement.warm_up.parts)
        if part.assignment_index in scales
    }
    return StepTimes(of_parts(measurement.turns, measurement.schedules, by_part), measurement.schedules)


def _time_and_period(measurement: Measurement, scales: dict[int, float]) -> tuple[Timing, int]:
    times = _scaled(measurement, scales)
    costliest = times.costliest_refresh()
    return times.timing(), 1 if costliest is None else measurement.schedules[costliest].period


def _require_linear_cost(sample: list[SampleGroup], measurement: Measurement) -> None:
    for position, group in enumerate(sample):
        if group.checks:
            taken = _scaled(measurement, {position: 1}).by_round()
            expected = _scaled(measurement, group.checks).by_round()
            ratio = statistics.median(ms / expected_ms for ms, expected_ms in zip(taken, expected, strict=True))
            if not 1 / CHECK_TOLERANCE <= ratio <= CHECK_TOLERANCE:
                raise Untimed(
                    f"its cost does not add up over tensors. A smaller sample took {text.times(ratio)} the time that "
                    "the larger one predicted for it. Analyze a model that fits"
                )


def _block_costs(result: OptimizerEstimate, sample: list[SampleGroup], measurement: Measurement) -> list[BlockCost]:
    """Return the cost of each shape, costliest first. There are none if an entry had to be stepped whole."""
    assert result.time is not None
    if not all(group.piece or group.checks for group in sample):
        return []
    blocks = [
        BlockCost(
            shape=group.piece[0],
            count=group.count,
            measured=count_tensors(group.tensors) * group.pieces_per_tensor,
            amortized_ms=_scaled(measurement, {position: group.scale}).timing().amortized_ms,
            state_bytes=group.count * group.state_bytes,
            part=result.parts[group.assignment].name if result.parts else None,
        )
        for position, group in enumerate(sample)
        if group.piece
    ]
    # Medians of blocks do not quite add up to the median of their sum.
    correction = result.time.amortized_ms / sum(block.amortized_ms for block in blocks)
    for block in blocks:
        block.amortized_ms *= correction
    return sorted(blocks, key=lambda block: -block.amortized_ms)


def assign_blocks_to_ranks(blocks: list[BlockCost], ranks: int, update_bytes: int) -> RankEstimate:
    """Give each block, costliest first, to the rank with the least work so far."""
    ticks, state = np.zeros((2, ranks), np.int64)
    ms = np.zeros(ranks)
    for block in sorted(blocks, key=lambda block: -block.amortized_ms / block.count):
        each = max(1, round(TICKS_PER_MS * block.amortized_ms / block.count))
        taken = assign_greedily(ticks, each, block.count)
        ticks += taken * each
        ms += taken * (block.amortized_ms / block.count)
        state += taken * (block.state_bytes // block.count)
    return RankEstimate(
        ranks=ranks,
        slowest_ms=float(ms.max()),
        slowest_state_bytes=int(state[ms == ms.max()].max()),
        largest_state_bytes=int(state.max()),
        gathered_bytes=update_bytes if ranks > 1 else 0,
    )
