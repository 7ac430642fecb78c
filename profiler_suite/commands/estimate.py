"""`estimate`: the built-ins' cost adds up over blocks, so a few blocks of each shape price a model of any size."""

import heapq
import math
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

import msgspec

from profiler_suite import store, text
from profiler_suite.config.load import ConfigSource
from profiler_suite.config.overrides import combinations
from profiler_suite.config.schema import ITEM_BYTES, Config, OptimizerSpec, ShapeCount, Workload
from profiler_suite.diagnose.guards import QUIETEN, is_noisy
from profiler_suite.diagnose.scaling import label
from profiler_suite.errors import ConfigError
from profiler_suite.experiments.assemble import assemble, costliest_first
from profiler_suite.planner.capacity import block_counts, fit_together, weight_bytes
from profiler_suite.planner.plan import Measurement, Progress, interruptible, measure, no_progress, survey
from profiler_suite.preconditioners.blocking import Shape, block_state_bytes
from profiler_suite.protocol import Job, Machine
from profiler_suite.results.analysis import Parameter, Sample
from profiler_suite.results.common import Memory, Timing
from profiler_suite.results.estimate import BlockCost, Estimate, OptimizerEstimate, RankEstimate
from profiler_suite.timing.summary import summarize

# The sample's size, in elements of its blocks or factors. It must outgrow the cache, as the real model does.
SAMPLE_ELEMENTS = {"diagonal": 2**25, "shampoo": 2**23}
DEVICE_SAMPLE_FACTOR = 16
DEVICE_BYTES_PER_ELEMENT = 64  # about three times what a sample needs
MAX_SAMPLE_BLOCKS = 512
MIN_SAMPLE_BLOCKS = 2  # one alone would skip the gathering that a stack needs
MAX_TOGETHER_BYTES = 1_500_000_000


def with_variants(
    source: ConfigSource, vary: dict[str, list[Any]], overrides: Mapping[str, Any], only: Sequence[str]
) -> Config:
    """One config, with a copy of an optimizer for each combination of values that changes it."""
    grid = combinations(vary)
    configs = [source.resolve({**overrides, **values}, only) for values in grid]
    merged = msgspec.structs.replace(configs[0], optimizers=[])
    if any(msgspec.structs.replace(config, optimizers=[]) != merged for config in configs):
        raise ConfigError("estimate varies only the optimizers' options; for another key, run it with each --set")
    if len({tuple(spec.name for spec in config.optimizers) for config in configs}) > 1:
        raise ConfigError("--vary changes which optimizers there are; list them in the config instead")
    for specs in zip(*(config.optimizers for config in configs), strict=True):
        distinct: dict[object, OptimizerSpec] = {}
        for values, spec in zip(grid, specs, strict=True):
            named = msgspec.structs.replace(spec, name=f"{spec.name} {' '.join(map(label, values.values()))}")
            distinct.setdefault(_what_matters(spec), named)
        merged.optimizers += distinct.values() if len(distinct) > 1 else specs[:1]
    return merged


def _what_matters(spec: OptimizerSpec) -> object:
    options = spec.built_in_options()
    if options and not options.method and not options.grafting:  # with no factors, blocks and refreshes mean nothing
        options = msgspec.structs.replace(
            options, max_preconditioner_dim=1, precondition_frequency=1, start_preconditioning_step=-1
        )
    return spec.preconditioner, options


def estimate(config: Config, ranks: int | None = None, progress: Progress = no_progress) -> Estimate:
    specs = [spec for spec in config.optimizers if spec.preconditioner]
    if not specs:
        raise ConfigError("estimate works for the built-in preconditioners only; use 'profsuite analyze' for a target")
    progress("loading torch", 0)
    machine = survey(config, with_ceilings=False)
    measurements = [Measurement(sample_job(config, spec, machine)) for spec in specs]
    together = fit_together([measurement.job for measurement in measurements], MAX_TOGETHER_BYTES)
    result = Estimate(
        created=store.now(),
        optimizers=[],
        config=config,
        environment=machine.environment,
        parameter_count=sum(parameter.elements for parameter in machine.parameters),
    )
    with interruptible(measurements, result):
        measure(measurements, progress, together)
    estimates = [scale_up(measurement, machine.parameters, ranks) for measurement in measurements]
    result.optimizers = sorted(estimates, key=costliest_first)
    result.notes = [
        f"This is an estimate for this device ({machine.environment.device_name}), scaled up from a few blocks of each "
        "shape. State bytes are exact.",
        "It leaves out the forward and backward pass, communication, temporary memory, and the "
        f"{text.size(2 * weight_bytes(machine.parameters))} of parameters and gradients.",
        *(f"{text.code(s.name)} is left out: only built-ins can be estimated." for s in config.optimizers if s.target),
    ]
    if noisy := [text.code(one.name) for one in result.optimizers if one.time and is_noisy(one.time)]:
        result.notes.insert(0, f"The machine was too noisy to trust the time of {', '.join(noisy)}. {QUIETEN}")
    if not together and len(specs) > 1:
        result.notes.append("To bound memory, the optimizers ran one after another, so close times may swap places.")
    if machine.environment.device != "cpu":
        result.notes.append("Blocks cut from a larger tensor take more launches than the sample's, so it may read low.")
    return result


def sample_job(config: Config, spec: OptimizerSpec, machine: Machine) -> Job:
    options = spec.built_in_options()
    assert options is not None
    counts = block_counts(machine.parameters, options.max_preconditioner_dim)
    budget = SAMPLE_ELEMENTS["shampoo" if options.method else "diagonal"]
    if machine.free_device_bytes is not None:
        budget = min(DEVICE_SAMPLE_FACTOR * budget, machine.free_device_bytes // DEVICE_BYTES_PER_ELEMENT)

    def elements(block: Shape) -> int:
        return max(math.prod(block), sum(length**2 for length in block) if options.method else 0)

    fraction = min(1.0, budget / sum(n * elements(block) for (block, _), n in counts.items()))
    sample = [
        Parameter(
            name=text.shape(block),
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
    return Job(sampled, spec, replace(machine, parameters=sample), parameters_are_blocks=True)


def scale_up(measurement: Measurement, parameters: list[Parameter], ranks: int | None = None) -> OptimizerEstimate:
    spec, sample, measured = measurement.job.optimizer, measurement.job.machine.parameters, assemble(measurement)[0]
    options = spec.built_in_options()
    assert options is not None and spec.preconditioner is not None
    counts = block_counts(parameters, options.max_preconditioner_dim)
    scales = [counts[block.shape, block.dtype] / block.count for block in sample]
    states = [block_state_bytes(spec.preconditioner, options, b.shape, ITEM_BYTES[b.dtype]) for b in sample]
    result = OptimizerEstimate(name=spec.name, status=measured.status, error=measured.error, period=measured.period)
    result.memory = Memory(state_bytes=sum(counts[b.shape, b.dtype] * n for b, n in zip(sample, states, strict=True)))
    if measured.status != "ok":
        return result

    def timing(weights: list[float]) -> Timing:
        def cost(step: Sample) -> float:
            return sum(ms * weight for ms, weight in zip(step.part_ms or (), weights, strict=True))

        return summarize(measurement.turns, measurement.schedule, cost=cost)

    result.time = timing(scales)
    blocks = [
        BlockCost(
            shape=block.shape,
            count=counts[block.shape, block.dtype],
            measured=block.count,
            amortized_ms=timing([scale * (other == index) for other, scale in enumerate(scales)]).amortized_ms,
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
