"""Pricing a model from a few pieces of each shape, for optimizers whose cost adds up over their pieces."""

import math
from dataclasses import dataclass, replace

import msgspec

from profiler_suite import text
from profiler_suite.config.schema import ADAMW, MUON, ShapeCount, Workload
from profiler_suite.experiments.parts import fit_to_whole
from profiler_suite.experiments.ranks import spread
from profiler_suite.experiments.result import timed_result
from profiler_suite.planner.capacity import weight_bytes
from profiler_suite.planner.pieces import Piece, count_pieces, count_side_by_side, piece_state_bytes, state_bytes
from profiler_suite.planner.running import Measurement
from profiler_suite.preconditioners.blocking import Shape
from profiler_suite.protocol import Job, Share, Survey
from profiler_suite.results.analysis import Parameter
from profiler_suite.results.common import Memory, PartResult, Timing
from profiler_suite.results.estimate import BlockCost, OptimizerEstimate
from profiler_suite.timing.summary import StepTimes, of_parts

# The sample's size, in elements of its blocks or factors. It must outgrow the cache, as the real model does.
SAMPLE_ELEMENTS = {"diagonal": 2**25, "shampoo": 2**23}
DEVICE_SAMPLE_FACTOR = 16
DEVICE_BYTES_PER_ELEMENT = 64  # about three times what a sample needs
MAX_SAMPLE_BLOCKS = 512
MIN_SAMPLE_BLOCKS = 2  # one alone would skip the gathering that a stack needs
# A larger tensor of AdamW's is priced by this share of the sample. Like the tensor, that is past the 32 MiB from which
# the C allocator maps fresh pages for every temporary.
LARGEST_TENSOR_SHARE = 0.3
# Muon's sample goes by the time that its products would take at the machine's ceiling.
MUON_SAMPLE_S, MUON_LIMIT_S = 0.2, 3.0
MUON_ITERATIONS = 5


@dataclass(frozen=True)
class Sampled:
    """All of one entry's pieces of one shape, and the tensors that are measured in their place."""

    share: int
    piece: Piece
    count: int
    measured: Parameter
    pieces_per_tensor: int = 1

    @property
    def scale(self) -> float:
        return self.count * math.prod(self.piece[0]) / self.measured.elements


def choose_sample(job: Job) -> list[Sampled] | None:
    """None if even one piece of each shape would take too long on this machine."""
    sample: list[Sampled] = []
    for position, share in enumerate(job.shares):
        counts, budget = count_pieces(share), _budget(share, job.survey)
        costs = {piece: _cost(share, piece[0]) for piece in counts}
        if share.spec.target == MUON and sum(costs.values()) > budget * MUON_LIMIT_S / MUON_SAMPLE_S:
            return None
        fraction = min(1.0, budget / sum(n * costs[piece] for piece, n in counts.items()))
        if share.spec.target == MUON:  # a fast device could otherwise be given more than it holds
            elements = sum(n * math.prod(shape) for (shape, _), n in counts.items())
            fraction = min(fraction, _element_budget("diagonal", job.survey) / elements)
        side_by_side = count_side_by_side(share)
        for piece, n in counts.items():
            (shape, dtype), is_built_in = piece, share.spec.preconditioner is not None
            at_least = MIN_SAMPLE_BLOCKS if is_built_in and costs[piece] < budget else 1
            count = min(n, MAX_SAMPLE_BLOCKS, max(round(fraction * n), at_least))
            if share.spec.target == ADAMW and costs[piece] > LARGEST_TENSOR_SHARE * budget:
                shape, count = (int(LARGEST_TENSOR_SHARE * budget),), 1
            # Passes over such blocks are slower, and on a GPU take a launch each, so the sample's are cut from pairs.
            abreast = 2 if count > 1 and side_by_side[piece] > n / 2 else 1
            shape = (*shape[:-1], abreast * shape[-1]) if abreast > 1 else shape
            measured = Parameter(name=f"sample {len(sample)}", shape=shape, count=count // abreast, dtype=dtype)
            sample.append(Sampled(position, piece, n, measured, abreast))
    return sample


def _budget(share: Share, survey: Survey) -> float:
    """In the units of `_cost`."""
    if share.spec.target == MUON:
        return MUON_SAMPLE_S * 1e9 * survey.ceilings.matmul_gflops["bfloat16"]
    options = share.spec.built_in_options()
    return _element_budget("shampoo" if options and options.method else "diagonal", survey)


def _element_budget(kind: str, survey: Survey) -> int:
    budget = SAMPLE_ELEMENTS[kind]
    if survey.free_device_bytes is None:
        return budget
    return min(DEVICE_SAMPLE_FACTOR * budget, survey.free_device_bytes // DEVICE_BYTES_PER_ELEMENT)


def _cost(share: Share, shape: Shape) -> int:
    """FLOPs for Muon, and elements otherwise."""
    if share.spec.target == MUON:
        short, long = sorted(shape)
        return MUON_ITERATIONS * (4 * short**2 * long + 2 * short**3)
    options = share.spec.built_in_options()
    return max(math.prod(shape), sum(length**2 for length in shape) if options and options.method else 0)


def sample_job(job: Job, sample: list[Sampled]) -> Job:
    """A part for each shape: stepped in sequence, each pushes the others out of the cache, as in a real step."""
    tensors, measure = [one.measured for one in sample], job.config.measure
    config = msgspec.structs.replace(
        job.config,
        workload=Workload(shapes=[ShapeCount(tensor.shape, tensor.count) for tensor in tensors]),
        measure=msgspec.structs.replace(measure, seconds=measure.seconds / 2),  # an estimate needs less
    )
    shares = [
        Share(msgspec.structs.replace(job.shares[one.share].spec, receives="params"), [one.measured]) for one in sample
    ]
    return Job(config, job.optimizer, replace(job.survey, parameters=tensors), shares, parameters_are_blocks=True)


def state_only(job: Job) -> OptimizerEstimate:
    names = text.distinct_names(share.spec.name for share in job.shares)
    parts = [
        PartResult(
            name=name,
            tensors=sum(parameter.count for parameter in share.parameters),
            state_bytes=state_bytes(share) or 0,
            optimizer=share.spec.preconditioner or (share.spec.target or "").rpartition(".")[2],
            parameter_count=sum(parameter.elements for parameter in share.parameters),
            parameters=[parameter.name for parameter in share.parameters],
        )
        for name, share in zip(names, job.shares, strict=True)
    ]
    memory = Memory(state_bytes=sum(part.state_bytes for part in parts))
    return OptimizerEstimate(name=job.optimizer.name, memory=memory, parts=parts if job.optimizer.parameters else [])


def scale_up(job: Job, sample: list[Sampled], measurement: Measurement, ranks: int | None = None) -> OptimizerEstimate:
    result, measured = state_only(job), timed_result(measurement)
    result.status, result.error = measured.status, measured.error
    if measured.status != "ok" or measurement.warm_up is None:
        return result

    def priced(positions: list[int]) -> tuple[Timing, int]:
        scales, schedules = {position: sample[position].scale for position in positions}, measurement.schedules
        times = StepTimes(of_parts(measurement.turns, schedules, scales), schedules)
        costliest = times.costliest_refresh()
        return times.timing(), 1 if costliest is None else schedules[costliest].period

    result.time, result.period = priced(list(range(len(sample))))
    for share, part in enumerate(result.parts):
        positions = [position for position, one in enumerate(sample) if one.share == share]
        part.time, part.period = priced(positions)
        part.settings = measurement.warm_up.parts[positions[0]].settings
    if result.parts:
        fit_to_whole(result.parts, result.time)
    blocks = [
        BlockCost(
            shape=one.piece[0],
            count=one.count,
            measured=one.measured.count * one.pieces_per_tensor,
            amortized_ms=priced([position])[0].amortized_ms,
            state_bytes=one.count * piece_state_bytes(job.shares[one.share], one.piece),
            part=result.parts[one.share].name if result.parts else None,
        )
        for position, one in enumerate(sample)
    ]
    # Medians of blocks do not quite add up to the median of their sum.
    correction = result.time.amortized_ms / sum(block.amortized_ms for block in blocks)
    for block in blocks:
        block.amortized_ms *= correction
    result.blocks = sorted(blocks, key=lambda block: -block.amortized_ms)
    if ranks:
        result.ranks = spread(result.blocks, ranks, weight_bytes(job.survey.parameters))
    return result
