"""Choosing a few pieces of each shape to time, for optimizers whose cost adds up over their pieces."""

import math
from dataclasses import dataclass, replace

import msgspec

from profiler_suite import text
from profiler_suite.config.schema import ADAMW, ITEM_BYTES, MUON
from profiler_suite.errors import ProfsuiteError
from profiler_suite.measure.block_counts import Piece, count_pieces, count_side_by_side, weight_bytes
from profiler_suite.measure.capacity import USABLE_SHARE, available_to
from profiler_suite.measure.protocol import Job, MemoryEstimate, OptimizerAssignment, WorkloadInfo
from profiler_suite.measure.selection import by_kind, count_tensors, first_tensors
from profiler_suite.preconditioners.blocking import Shape, block_state_bytes
from profiler_suite.results.analysis import Parameter

# The sample's size, in elements of its blocks or factors. It must outgrow the cache, as the real model does.
SAMPLE_ELEMENTS = {"diagonal": 2**25, "shampoo": 2**23}
DEVICE_SAMPLE_FACTOR = 16
DEVICE_BYTES_PER_ELEMENT = 64  # about three times what a sample needs
MAX_SAMPLE_BLOCKS = 512
MIN_SAMPLE_BLOCKS = 2  # one alone would skip the gathering that a stack needs
# A larger tensor that need not be whole is priced by this share of the sample. Like the tensor, that is past the 32 MiB
# from which the C allocator maps fresh pages for every temporary.
LARGEST_TENSOR_SHARE = 0.3
# A foreign sample also goes by the time that its ops would take at the machine's ceilings.
SAMPLE_STEP_S, SAMPLE_PERIOD_S = 0.3, 2.0
LIMIT_STEP_S, LIMIT_PERIOD_S = 3.0, 15.0
CHECK_SHARE = 0.25


class Untimed(ProfsuiteError):
    """Why an optimizer's time cannot be estimated."""


@dataclass(frozen=True)
class Sampled:
    """Tensors that one optimizer steps, in place of `count` of an entry's pieces."""

    share: int
    tensors: list[Parameter]
    piece: Piece | None = None  # None: they are all of the entry's
    count: int = 1
    state_bytes: int = 0  # of one piece
    pieces_per_tensor: int = 1
    # A check stands for nothing. It holds this share of each of these others, so its time should follow from theirs.
    checks: dict[int, float] | None = None

    @property
    def scale(self) -> float:
        return self.count * math.prod(self.piece[0]) / sum(one.elements for one in self.tensors) if self.piece else 1


def choose_sample(job: Job) -> list[Sampled]:
    assert job.memory is not None
    sample: list[Sampled] = []
    for position, (share, load) in enumerate(zip(job.assignments, job.memory, strict=True)):
        if share.spec.preconditioner:
            sample += _blocks(position, share, job.workload_info)
        else:
            sample += _tensors(position, share, load, job, first=len(sample))
    return sample


def _element_budget(kind: str, workload_info: WorkloadInfo) -> int:
    budget = SAMPLE_ELEMENTS[kind]
    if workload_info.free_device_bytes is None:
        return budget
    return min(DEVICE_SAMPLE_FACTOR * budget, workload_info.free_device_bytes // DEVICE_BYTES_PER_ELEMENT)


def _blocks(position: int, share: OptimizerAssignment, workload_info: WorkloadInfo) -> list[Sampled]:
    options = share.spec.built_in_options()
    assert options and share.spec.preconditioner
    counts, side_by_side = count_pieces(share), count_side_by_side(share)
    budget = _element_budget("shampoo" if options.method else "diagonal", workload_info)
    costs = {piece: max(math.prod(piece[0]), sum(n**2 for n in piece[0]) * bool(options.method)) for piece in counts}
    fraction = min(1.0, budget / sum(n * costs[piece] for piece, n in counts.items()))
    sample: list[Sampled] = []
    for piece, n in counts.items():
        (shape, dtype) = piece
        at_least = MIN_SAMPLE_BLOCKS if costs[piece] < budget else 1
        state = block_state_bytes(share.spec.preconditioner, options, shape, ITEM_BYTES[dtype])
        count = min(n, MAX_SAMPLE_BLOCKS, max(round(fraction * n), at_least))
        # Passes over such blocks are slower, and on a GPU take a launch each, so the sample's are cut from pairs.
        abreast = 2 if count > 1 and side_by_side[piece] > n / 2 else 1
        shape = (*shape[:-1], abreast * shape[-1])
        tensor = Parameter(name=f"sample {position} {len(sample)}", shape=shape, count=count // abreast, dtype=dtype)
        sample.append(Sampled(position, [tensor], piece, n, state, abreast))
    return sample


def _tensors(position: int, share: OptimizerAssignment, load: MemoryEstimate, job: Job, first: int) -> list[Sampled]:
    if (share.spec.target or "").endswith("SparseAdam"):
        raise Untimed("it depends on how many rows a batch touches. Analyze a model that fits")
    if share.spec.target == MUON:
        share, load = _by_matrix(share, load)
    kinds = by_kind(share.parameters, by_name=share.spec.receives != "params")
    budget = _element_budget("diagonal", job.workload_info)
    seconds = sum(one.count * load.tensors[one.name].period_s for one in share.parameters)
    fraction = min(
        budget / sum(one.elements for one in share.parameters),
        min(SAMPLE_STEP_S * load.period, SAMPLE_PERIOD_S) / seconds,
    )
    is_known = share.spec.target in (ADAMW, MUON)  # to add up
    if not is_known and fraction >= 1 and all(count_tensors(kind) <= MAX_SAMPLE_BLOCKS for kind in kinds):
        return [Sampled(position, share.parameters)]
    if not load.work_adds_up:
        cause = (
            "its work does not add up over tensors" if load.work_adds_up is False else "it takes only the whole model"
        )
        needed = 2 * weight_bytes(share.parameters) + load.state_bytes + load.kept_bytes + load.passing_bytes
        _require_room(f"{cause}, and all of them", seconds, needed, load, job)
        return [Sampled(position, share.parameters)]

    sample = list[Sampled]()
    spare = list[Parameter]()
    checks = dict[int, float]()
    seconds, needed = 0, 0
    for kind in kinds:
        own = load.tensors[kind[0].name]
        n = count_tensors(kind)
        shape = kind[0].shape
        tensors = first_tensors(kind, count := min(n, MAX_SAMPLE_BLOCKS, max(1, round(fraction * n))))
        if not own.is_whole and math.prod(shape) > LARGEST_TENSOR_SHARE * budget:
            tensors = [msgspec.structs.replace(tensors[0], shape=_first_rows(shape, LARGEST_TENSOR_SHARE * budget))]
        elif count > 1 and not is_known and (more := first_tensors(kind, math.ceil(CHECK_SHARE * count), count)):
            checks[first + len(sample)] = len(more) / count
            spare += more
        sample.append(one := Sampled(position, tensors, (shape, kind[0].dtype), n, own.state_bytes))
        seconds += own.period_s * n / one.scale
        needed += round(2 * weight_bytes(tensors) + (n * own.state_bytes + n * own.alone_bytes) / one.scale)
    _require_room("it needs whole matrices, and one of each shape", seconds, needed, load, job)
    return sample + [Sampled(position, spare, checks=checks)] * bool(spare)


def _by_matrix(share: OptimizerAssignment, load: MemoryEstimate) -> tuple[OptimizerAssignment, MemoryEstimate]:
    """torch's Muon is given each matrix of a stack of experts by itself, so one can stand for the rest."""
    parameters = []
    tensors = {}
    for one in share.parameters:
        (shape, n) = one.matrices()
        own = load.tensors[one.name]
        parameters.append(msgspec.structs.replace(one, shape=shape, count=one.count * n, is_stack=False))
        tensors[one.name] = replace(own, state_bytes=own.state_bytes // n, period_s=own.period_s / n)
    return OptimizerAssignment(share.spec, parameters), replace(load, tensors=tensors)


def _first_rows(shape: Shape, elements: float) -> Shape:
    return (max(1, int(elements // math.prod(shape[1:]))), *shape[1:])


def _require_room(what: str, period_s: float, needed_bytes: int, load: MemoryEstimate, job: Job) -> None:
    if period_s > min(LIMIT_STEP_S * load.period, LIMIT_PERIOD_S):
        span = "a step" if load.period == 1 else f"for a period of {load.period:,} steps"
        raise Untimed(
            f"{what} would take at least {text.rough_duration(period_s)} {span} on this device. "
            "Estimate it on the device that you train on, or analyze a smaller model"
        )
    if needed_bytes > USABLE_SHARE * available_to(job):
        raise Untimed(f"{what} would take {text.size(needed_bytes)} of memory. Analyze a smaller model")


def depends_on_allocator(job: Job, sample: list[Sampled]) -> bool:
    """Temporaries for many tensors at once may cost a page fault for every page, or none. A sample cannot say which."""
    assert job.memory is not None
    on_cpu = job.workload_info.environment.device == "cpu"
    return on_cpu and any(one.scale > 1 and job.memory[one.share].takes_all_at_once for one in sample)


def sample_job(job: Job, sample: list[Sampled]) -> Job:
    """A part for each shape: stepped in sequence, each pushes the others out of the cache, as in a real step."""
    measure = msgspec.structs.replace(job.config.measure, seconds=job.config.measure.seconds / 2)  # it needs less
    return Job(
        msgspec.structs.replace(job.config, measure=measure),
        job.optimizer,
        replace(job.workload_info, parameters=[tensor for one in sample for tensor in one.tensors], passes=None),
        [OptimizerAssignment(job.assignments[one.share].spec, one.tensors) for one in sample],
        is_sample=True,
        keeps_freed_memory=depends_on_allocator(job, sample),
    )
