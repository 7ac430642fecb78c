"""Choosing a few pieces of each shape to time, for optimizers whose cost adds up over their pieces."""

import math
from dataclasses import dataclass, replace

import msgspec

from profiler_suite import text
from profiler_suite.config.schema import ADAMW, ITEM_BYTES, MUON
from profiler_suite.errors import ProfsuiteError
from profiler_suite.measure.block_counts import Piece, count_pieces, count_side_by_side
from profiler_suite.measure.capacity import USABLE_SHARE, available_to
from profiler_suite.measure.iteration_memory import estimates_of
from profiler_suite.measure.parameters import by_kind, count_elements, count_tensors, first_tensors, weight_bytes
from profiler_suite.measure.protocol import Job, MemoryEstimate, OptimizerAssignment, WorkloadInfo
from profiler_suite.preconditioners.blocking import block_state_bytes
from profiler_suite.results.analysis import Parameter

# The sample's size, in elements of its blocks or factors. It must outgrow the cache, as the real model does.
SAMPLE_ELEMENTS = {"diagonal": 2**25, "shampoo": 2**23}
DEVICE_SAMPLE_FACTOR = 16
DEVICE_BYTES_PER_ELEMENT = 64  # about three times what a sample needs
MAX_SAMPLE_BLOCKS = 512
MIN_SAMPLE_BLOCKS = 2  # one alone would skip the gathering that a stack needs
# A larger tensor that need not be whole is timed on this share of the sample. Like the tensor, that is past the 32 MiB
# from which the C allocator maps fresh pages for every temporary.
LARGEST_TENSOR_SHARE = 0.3
# A foreign sample also goes by the time that its ops would take at the machine's ceilings.
SAMPLE_STEP_S = 0.3
SAMPLE_PERIOD_S = 2.0
LIMIT_STEP_S = 3.0
LIMIT_PERIOD_S = 15.0
CHECK_SHARE = 0.25  # the size of a check, against that of the sample


class Untimed(ProfsuiteError):
    """Why an optimizer's time cannot be estimated."""


@dataclass(frozen=True)
class SampleGroup:
    """Tensors that one optimizer steps, in place of `count` of an assignment's blocks or tensors."""

    assignment: int  # its position in the job
    tensors: list[Parameter]
    piece: Piece | None = None  # None: they are all of the assignment's
    count: int = 1
    state_bytes: int = 0  # of one piece
    pieces_per_tensor: int = 1
    # A check stands for nothing. It is this fraction of each of these groups, so its time follows from theirs.
    checks: dict[int, float] | None = None

    @property
    def scale(self) -> float:
        """The factor from the group's time to that of what it stands for."""
        return self.count * math.prod(self.piece[0]) / count_elements(self.tensors) if self.piece else 1


def choose_sample(job: Job) -> list[SampleGroup]:
    """Return what to time in place of a job's model, or raise `Untimed`."""
    sample: list[SampleGroup] = []
    for position, (assignment, memory) in enumerate(estimates_of(job)):
        if assignment.spec.preconditioner:
            sample += _sample_blocks(position, assignment, job.workload_info)
        else:
            sample += _sample_tensors(position, assignment, memory, job, first=len(sample))
    return sample


def _element_budget(kind: str, workload_info: WorkloadInfo) -> int:
    budget = SAMPLE_ELEMENTS[kind]
    if workload_info.free_device_bytes is None:
        return budget
    return min(DEVICE_SAMPLE_FACTOR * budget, workload_info.free_device_bytes // DEVICE_BYTES_PER_ELEMENT)


def _sample_blocks(position: int, assignment: OptimizerAssignment, workload_info: WorkloadInfo) -> list[SampleGroup]:
    """Choose a built-in's sample: the same fraction of its blocks of each shape."""
    options = assignment.spec.built_in_options()
    assert options and assignment.spec.preconditioner
    counts = count_pieces(assignment)
    side_by_side = count_side_by_side(assignment)
    budget = _element_budget("shampoo" if options.method else "diagonal", workload_info)
    costs = {shape: max(math.prod(shape), sum(n**2 for n in shape) if options.method else 0) for shape, _ in counts}
    fraction = min(1.0, budget / sum(total * costs[shape] for (shape, _), total in counts.items()))
    sample: list[SampleGroup] = []
    for (shape, dtype), total in counts.items():
        at_least = MIN_SAMPLE_BLOCKS if costs[shape] < budget else 1
        state = block_state_bytes(assignment.spec.preconditioner, options, shape, ITEM_BYTES[dtype])
        count = min(total, MAX_SAMPLE_BLOCKS, max(round(fraction * total), at_least))
        # Passes over such blocks are slower, and on a GPU take a launch each, so the sample's are cut from pairs.
        per_tensor = 2 if count > 1 and side_by_side[shape, dtype] > total / 2 else 1
        wide = (*shape[:-1], per_tensor * shape[-1])
        tensor = Parameter(name=f"sample {position} {len(sample)}", shape=wide, count=count // per_tensor, dtype=dtype)
        sample.append(SampleGroup(position, [tensor], (shape, dtype), total, state, per_tensor))
    return sample


def _sample_tensors(
    position: int, assignment: OptimizerAssignment, memory: MemoryEstimate, job: Job, first: int
) -> list[SampleGroup]:
    """Choose a foreign optimizer's sample. `first` is the position that its first group will have."""
    spec = assignment.spec
    if (spec.target or "").endswith("SparseAdam"):
        raise Untimed("it depends on how many rows a batch touches. Analyze a model that fits")
    parameters = assignment.parameters
    if spec.target == MUON:
        parameters, memory = _by_matrix(parameters, memory)
    kinds = by_kind(parameters, by_name=spec.receives != "params")
    budget = _element_budget("diagonal", job.workload_info)
    seconds = sum(parameter.count * memory.tensors[parameter.name].period_s for parameter in parameters)
    fraction = min(budget / count_elements(parameters), min(SAMPLE_STEP_S * memory.period, SAMPLE_PERIOD_S) / seconds)
    is_known_to_add_up = spec.target in (ADAMW, MUON)
    if not is_known_to_add_up and fraction >= 1 and all(count_tensors(kind) <= MAX_SAMPLE_BLOCKS for kind in kinds):
        return [SampleGroup(position, parameters)]
    if not memory.work_adds_up:
        cause = (
            "it takes only the whole model" if memory.work_adds_up is None else "its work does not add up over tensors"
        )
        needed = 2 * weight_bytes(parameters) + memory.state_bytes + memory.scratch_bytes + memory.transient_bytes
        _require_room(f"{cause}, and all of them", seconds, needed, memory.period, job)
        return [SampleGroup(position, parameters)]

    sample = list[SampleGroup]()
    check_tensors = list[Parameter]()
    checks = dict[int, float]()
    seconds = needed = 0
    for kind in kinds:
        per_tensor = memory.tensors[kind[0].name]
        shape = kind[0].shape
        total = count_tensors(kind)
        count = min(total, MAX_SAMPLE_BLOCKS, max(1, round(fraction * total)))
        tensors = first_tensors(kind, count)
        if not per_tensor.is_whole and math.prod(shape) > LARGEST_TENSOR_SHARE * budget:
            rows = max(1, int(LARGEST_TENSOR_SHARE * budget // math.prod(shape[1:])))
            tensors = [msgspec.structs.replace(tensors[0], shape=(rows, *shape[1:]))]
        elif 1 < count < total and not is_known_to_add_up:
            more = first_tensors(kind, math.ceil(CHECK_SHARE * count), skipped=count)
            checks[first + len(sample)] = len(more) / count
            check_tensors += more
        sample.append(group := SampleGroup(position, tensors, (shape, kind[0].dtype), total, per_tensor.state_bytes))
        seconds += per_tensor.period_s * total / group.scale
        needed += round(
            2 * weight_bytes(tensors) + total * (per_tensor.state_bytes + per_tensor.alone_bytes) / group.scale
        )
    _require_room("it needs whole matrices, and one of each shape", seconds, needed, memory.period, job)
    return [*sample, SampleGroup(position, check_tensors, checks=checks)] if checks else sample


def _by_matrix(parameters: list[Parameter], memory: MemoryEstimate) -> tuple[list[Parameter], MemoryEstimate]:
    """Describe each stack of experts as its matrices, which is how torch's Muon gets them."""
    matrices = []
    tensors = {}
    for parameter in parameters:
        shape, n = parameter.matrices()
        whole = memory.tensors[parameter.name]
        matrices.append(msgspec.structs.replace(parameter, shape=shape, count=parameter.count * n, is_stack=False))
        tensors[parameter.name] = replace(whole, state_bytes=whole.state_bytes // n, period_s=whole.period_s / n)
    return matrices, replace(memory, tensors=tensors)


def _require_room(what: str, period_s: float, needed_bytes: int, period: int, job: Job) -> None:
    if period_s > min(LIMIT_STEP_S * period, LIMIT_PERIOD_S):
        span = "a step" if period == 1 else f"for a period of {period:,} steps"
        raise Untimed(
            f"{what} would take at least {text.rough_duration(period_s)} {span} on this device. "
            "Estimate it on the device that you train on, or analyze a smaller model"
        )
    if needed_bytes > USABLE_SHARE * available_to(job):
        raise Untimed(f"{what} would take {text.size(needed_bytes)} of memory. Analyze a smaller model")


def depends_on_allocator(job: Job, sample: list[SampleGroup]) -> bool:
    """Return whether temporaries for all tensors at once may cost page faults that a sample cannot show."""
    assert job.memory is not None
    on_cpu = job.workload_info.environment.device == "cpu"
    return on_cpu and any(group.scale > 1 and job.memory[group.assignment].takes_all_at_once for group in sample)


def sample_job(job: Job, sample: list[SampleGroup]) -> Job:
    """Return a job with a part for each group. Each pushes the others out of the cache, as in a real step."""
    measure = msgspec.structs.replace(job.config.measure, seconds=job.config.measure.seconds_each / 2)  # it needs less
    return Job(
        msgspec.structs.replace(job.config, measure=measure),
        job.optimizer,
        replace(job.workload_info, parameters=[tensor for group in sample for tensor in group.tensors], passes=None),
        [OptimizerAssignment(job.assignments[group.assignment].spec, group.tensors) for group in sample],
        is_sample=True,
        played_ranks=job.played_ranks,
        keeps_freed_memory=depends_on_allocator(job, sample),
    )
