"""Pricing a model from a few blocks of each shape, since a built-in's cost adds up over blocks."""

import heapq
import math
from dataclasses import replace

import msgspec

from profiler_suite import text
from profiler_suite.config.schema import ITEM_BYTES, Config, OptimizerSpec, ShapeCount, Workload
from profiler_suite.experiments.result import timed_result
from profiler_suite.planner.capacity import block_counts, weight_bytes
from profiler_suite.planner.plan import Measurement
from profiler_suite.preconditioners.blocking import Shape, block_state_bytes
from profiler_suite.protocol import Job, Share, Survey
from profiler_suite.results.analysis import Parameter
from profiler_suite.results.common import Memory, Timing
from profiler_suite.results.estimate import BlockCost, OptimizerEstimate, RankEstimate
from profiler_suite.timing.summary import StepTimes, of_parts

# The sample's size, in elements of its blocks or factors. It must outgrow the cache, as the real model does.
SAMPLE_ELEMENTS = {"diagonal": 2**25, "shampoo": 2**23}
DEVICE_SAMPLE_FACTOR = 16
DEVICE_BYTES_PER_ELEMENT = 64  # about three times what a sample needs
MAX_SAMPLE_BLOCKS = 512
MIN_SAMPLE_BLOCKS = 2  # one alone would skip the gathering that a stack needs


def sample_job(config: Config, spec: OptimizerSpec, survey: Survey) -> Job:
    options = spec.built_in_options()
    assert options is not None
    counts = block_counts(survey.parameters, options.max_preconditioner_dim)
    budget = SAMPLE_ELEMENTS["shampoo" if options.method else "diagonal"]
    if survey.free_device_bytes is not None:
        budget = min(DEVICE_SAMPLE_FACTOR * budget, survey.free_device_bytes // DEVICE_BYTES_PER_ELEMENT)

    def elements(block: Shape) -> int:
        return max(math.prod(block), sum(length**2 for length in block) if options.method else 0)

    fraction = min(1.0, budget / sum(n * elements(block) for (block, _), n in counts.items()))
    sample = [
        Parameter(
            name=f"{text.shape(block)} {dtype}",
            shape=block,
            count=min(
                n, MAX_SAMPLE_BLOCKS, max(round(fraction * n), MIN_SAMPLE_BLOCKS if elements(block) < budget else 1)
            ),
            dtype=dtype,
        )
        for (block, dtype), n in counts.items()
    ]
    workload = Workload(shapes=[ShapeCount(block.shape, block.count) for block in sample])
    quicker = msgspec.structs.replace(config.measure, seconds=config.measure.seconds / 2)  # an estimate needs less
    sampled = msgspec.structs.replace(config, workload=workload, measure=quicker)
    # A part for each shape: stepped in sequence, each pushes the others out of the cache, as in a real step.
    shares = [Share(spec, [block]) for block in sample]
    return Job(sampled, spec, replace(survey, parameters=sample), shares, parameters_are_blocks=True)


def scale_up(measurement: Measurement, parameters: list[Parameter], ranks: int | None = None) -> OptimizerEstimate:
    spec, sample, measured = measurement.job.optimizer, measurement.job.survey.parameters, timed_result(measurement)
    options = spec.built_in_options()
    assert options is not None and spec.preconditioner is not None
    counts = block_counts(parameters, options.max_preconditioner_dim)
    scales = [counts[block.shape, block.dtype] / block.count for block in sample]
    states = [block_state_bytes(spec.preconditioner, options, b.shape, ITEM_BYTES[b.dtype]) for b in sample]
    result = OptimizerEstimate(name=spec.name, status=measured.status, error=measured.error, period=measured.period)
    result.memory = Memory(state_bytes=sum(counts[b.shape, b.dtype] * n for b, n in zip(sample, states, strict=True)))
    if measured.status != "ok":
        return result

    def timing(scales: dict[int, float]) -> Timing:
        return StepTimes(of_parts(measurement.turns, measurement.schedules, scales), measurement.schedules).timing()

    result.time = timing(dict(enumerate(scales)))
    blocks = [
        BlockCost(
            shape=block.shape,
            count=counts[block.shape, block.dtype],
            measured=block.count,
            amortized_ms=timing({index: scales[index]}).amortized_ms,
            state_bytes=counts[block.shape, block.dtype] * states[index],
        )
        for index, block in enumerate(sample)
    ]
    # Medians of parts do not quite add up to the median of their sum.
    correction = result.time.amortized_ms / sum(block.amortized_ms for block in blocks)
    for block in blocks:
        block.amortized_ms *= correction
    result.blocks = sorted(blocks, key=lambda block: -block.amortized_ms)
    if ranks:
        result.ranks = spread(result.blocks, ranks, weight_bytes(parameters))
    return result


def spread(blocks: list[BlockCost], ranks: int, update_bytes: int) -> RankEstimate:
    """Each block, costliest first, goes to the rank with the least work so far."""
    loads = [(0.0, 0)] * ranks
    for block in sorted(blocks, key=lambda block: -block.amortized_ms / block.count):
        ms, state, left = block.amortized_ms / block.count, block.state_bytes // block.count, block.count
        while left:
            if left >= ranks and left % ranks == 0 and max(loads)[0] - loads[0][0] <= ms:
                each, left = left // ranks, 0  # level ranks take equal blocks in rotation
                loads = [(load + each * ms, held + each * state) for load, held in loads]
            else:
                heapq.heapreplace(loads, (loads[0][0] + ms, loads[0][1] + state))
                left -= 1
    return RankEstimate(
        ranks=ranks,
        slowest_ms=max(loads)[0],
        slowest_state_bytes=max(loads)[1],
        largest_state_bytes=max(held for _, held in loads),
        gathered_bytes=update_bytes if ranks > 1 else 0,
    )
