"""The peak memory of the fullest rank over a training iteration, under DDP, ZeRO-1 and FSDP."""

import bisect
import itertools
import math
from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np

from profiler_suite.config.schema import ITEM_BYTES, MAX_RANKS, Shard
from profiler_suite.measure.parameters import ROOT, count_elements, count_tensors, layer_of, tensor_bytes, weight_bytes
from profiler_suite.measure.protocol import Job, MemoryEstimate, OptimizerAssignment, PassSegment, TensorMemory
from profiler_suite.results.analysis import Parameter, StepCollective
from profiler_suite.results.estimate import RankMemory

TRIED_ONE_BY_ONE = 128  # one more rank can balance the tensors a little worse
# Assumed for a GPU: the CUDA context with its libraries' workspaces, and the fraction that the allocator cannot use.
CONTEXT_BYTES = 1_000_000_000
ALLOCATOR_SHARE = 0.05


@dataclass(frozen=True)
class StepMemory:
    """What the optimizer holds. Each array has an item for every rank that may differ from the others."""

    state_bytes: np.ndarray
    scratch_bytes: int  # work buffers, which stay between steps
    transient_bytes: np.ndarray  # the peak of all other temporaries
    stepped_elements: np.ndarray  # of the weights that the rank updates
    gathered_bytes: int = 0  # one tensor that is gathered whole, to be stepped
    buffer_bytes: int = 0  # that an optimizer keeps for its own collectives


def estimates_of(job: Job) -> list[tuple[OptimizerAssignment, MemoryEstimate]]:
    """Return each assignment of a job whose memory has been estimated, with that estimate."""
    assert job.memory is not None
    return list(zip(job.assignments, job.memory, strict=True))


def assign_greedily(loads: np.ndarray, size: int, count: int) -> np.ndarray:
    """Return how many of `count` equal items each rank gets, if each goes to the first of the least loaded."""

    def taken_below(level: int) -> np.ndarray:
        return np.asarray(np.maximum(0, -((loads - level) // size)))

    if count == 1:
        return np.bincount([loads.argmin()], minlength=len(loads))
    levels = range(int(loads.min()), int(loads.min()) + size * count + 1)
    last = levels[bisect.bisect_left(levels, count, key=lambda level: int(taken_below(level).sum())) - 1]
    taken = taken_below(last)
    taken[np.flatnonzero(loads + size * taken == last)[: count - taken.sum()]] += 1
    return taken


def step_memory(job: Job, shard: Shard, ranks: int) -> StepMemory | None:
    """Return what the optimizer holds on each rank. None if its state must be divided, and is not per tensor."""
    assert job.memory is not None
    if any(estimate.played for estimate in job.memory):
        return _with_played(job, shard, ranks) if (shard, ranks) == (job.config.shard, job.played_ranks) else None
    parameters = [parameter for assignment in job.assignments for parameter in assignment.parameters]
    scratch = sum(estimate.scratch_bytes for estimate in job.memory)
    if shard == "none" or ranks == 1:
        # Floats, since a model that is only estimated may pass 2**63 bytes.
        state = np.array([sum(estimate.state_bytes for estimate in job.memory)], float)
        transient = np.array([max(estimate.transient_bytes for estimate in job.memory)], float)
        return StepMemory(state, scratch, transient, np.array([count_elements(parameters)], float))
    if not all(estimate.state_adds_up for estimate in job.memory):
        return None
    row_ranks = ranks if shard == "all" else 1
    owners = min(ranks, count_tensors(parameters))
    states, transients, owned = zip(*(_by_rank(*pair, owners, row_ranks) for pair in estimates_of(job)), strict=True)
    state = np.sum(states, axis=0)
    transient = np.max(transients, axis=0)  # the parts step one after another
    if shard == "state":
        return StepMemory(state, scratch, transient, np.sum(owned, axis=0))
    elements = sum(param.count * first_rows(math.prod(param.shape), param.shape, ranks) for param in parameters)
    gathered = max(map(tensor_bytes, needed_whole(job)), default=0)
    return StepMemory(state, scratch, transient, np.full(owners, elements), gathered)


def _with_played(job: Job, shard: Shard, ranks: int) -> StepMemory | None:
    """Add the fullest rank of each entry that shards itself to what the other entries hold."""
    own = [pair for pair in estimates_of(job) if pair[1].played]
    others = [pair for pair in estimates_of(job) if not pair[1].played]
    step: StepMemory | None = StepMemory(np.zeros(1), 0, np.zeros(1), np.zeros(1))
    if others:
        step = step_memory(
            replace(job, assignments=[a for a, _ in others], memory=[m for _, m in others]), shard, ranks
        )
    for assignment, estimate in own:
        state, transient, buffers = np.max(
            [(rank.state_bytes, rank.transient_bytes, rank.buffer_bytes) for rank in estimate.played], 0
        )
        stepped = count_elements(assignment.parameters) / (ranks if assignment.sharding.cuts_rows else 1)
        step = step and replace(
            step,
            state_bytes=step.state_bytes + state,
            transient_bytes=np.maximum(step.transient_bytes, transient),
            stepped_elements=step.stepped_elements + stepped,
            buffer_bytes=step.buffer_bytes + int(buffers),
        )
    return step


def first_rows(amount: int, shape: tuple[int, ...], ranks: int) -> int:
    """Return the first rank's part of a tensor's bytes or elements, which is the largest. FSDP cuts the first axis."""
    rows = max(shape[:1], default=1) or 1
    return amount * math.ceil(rows / ranks) // rows


def _by_rank(
    assignment: OptimizerAssignment, estimate: MemoryEstimate, owners: int, row_ranks: int
) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Return each rank's state, temporaries and owned elements. Whole tensors go as in ZeroRedundancyOptimizer."""
    elements, state, transient = np.zeros((3, owners), np.int64)
    owned: dict[TensorMemory, np.ndarray] = {}
    tensors = estimate.tensors
    everywhere = estimate.state_bytes - sum(
        param.count * tensors[param.name].state_bytes for param in assignment.parameters
    )
    largest_first = sorted(assignment.parameters, key=lambda param: -math.prod(param.shape))
    for (shape, tensor), alike in itertools.groupby(
        largest_first, key=lambda param: (param.shape, tensors[param.name])
    ):
        count = count_tensors(list(alike))
        taken = assign_greedily(elements, math.prod(shape), count)
        elements += math.prod(shape) * taken
        if row_ranks == 1:
            state += taken * tensor.state_bytes
            owned[tensor] = owned.get(tensor, 0) + taken
            continue
        everywhere += count * (first_rows(tensor.row_bytes, shape, row_ranks) + tensor.scalar_bytes)
        state += taken * (tensor.state_bytes - tensor.row_bytes - tensor.scalar_bytes)
        transient = np.maximum(transient, _transient_on_rows(tensor, shape, row_ranks))
    for tensor, held in owned.items():
        of_tensor = np.select([held > 1, held == 1], [tensor.beside_another_bytes, tensor.alone_bytes])
        transient = np.maximum(transient, np.minimum(of_tensor, estimate.transient_bytes))
    # Where temporaries are made for all tensors at once, as foreach does, they go with a rank's fraction of the model.
    fraction = elements / elements.sum() if row_ranks == 1 else 1 / row_ranks
    transient = np.maximum(transient, fraction * estimate.transient_bytes)
    return state + max(0, everywhere), transient.astype(np.int64), elements


def _transient_on_rows(tensor: TensorMemory, shape: tuple[int, ...], ranks: int) -> int:
    all_rows = tensor.beside_another_bytes
    if tensor.one_row_bytes is not None:
        further_rows = math.ceil(shape[0] / ranks) - 1
        return tensor.one_row_bytes + (all_rows - tensor.one_row_bytes) * further_rows // max(1, shape[0] - 1)
    return all_rows if tensor.is_whole else first_rows(all_rows, shape, ranks)


def needed_whole(job: Job) -> list[Parameter]:
    """Return the tensors that a rank cannot step from its own rows. A stack's rows are whole matrices already."""
    return [
        parameter
        for assignment, estimate in estimates_of(job)
        for parameter in (() if estimate.played else assignment.parameters)
        if (tensor := estimate.tensors[parameter.name]).is_whole and tensor.one_row_bytes is None
    ]


def step_collectives(job: Job, shard: Shard, ranks: int) -> list[StepCollective]:
    """Return the collectives in a step of the rank that sends most, as `analyze` runs them."""
    calls, sent = defaultdict[str, float](float), Counter[str]()
    for assignment, estimate in estimates_of(job) if ranks > 1 else ():
        kinds: list[tuple[str, float, int]] = []
        if estimate.played:
            most = max(estimate.played, key=lambda rank: sum(each.bytes or 0 for each in rank.collectives))
            kinds = [(each.name, each.calls, each.bytes or 0) for each in most.collectives]
        elif shard == "state":
            kinds = [("broadcast", count_tensors(assignment.parameters), weight_bytes(assignment.parameters))]
        elif shard == "all" and (whole := needed_whole(replace(job, assignments=[assignment], memory=[estimate]))):
            rows = [(first_rows(tensor_bytes(each), each.shape, ranks), each.count) for each in whole]
            owned = np.zeros(min(ranks, count_tensors(whole)), np.int64)
            for n_bytes, count in sorted(rows, reverse=True):
                owned += n_bytes * assign_greedily(owned, n_bytes, count)
            kinds = [
                ("gather", count_tensors(whole), int(owned.sum())),
                ("scatter", count_tensors(whole), ranks * int(owned.max())),
            ]
        for name, its_calls, n_bytes in kinds:
            calls[name] += its_calls
            sent[name] += n_bytes
    return [StepCollective(name=name, calls=calls[name], bytes=sent[name]) for name in calls]


@dataclass(frozen=True)
class _Moment:
    """The memory at one point of the passes under FSDP."""

    held: int  # by the passes: activations, and gradients that are still whole
    gathered: int  # by FSDP: whole layers, and the buffers of its collectives
    reduced: int  # of the gradients that have been divided among the ranks, before that


@dataclass(frozen=True)
class Iteration:
    """One optimizer's iteration. Where its passes were not counted, every figure is a floor."""

    job: Job
    passes: Sequence[PassSegment] | None
    device_type: str = "cpu"

    def memory(self, shard: Shard = "none", ranks: int = 1) -> RankMemory | None:
        """Return the fullest rank's memory, or None if the optimizer's state must be divided and cannot be."""
        if (step := step_memory(self.job, shard, ranks)) is None:
            return None
        info = self.job.workload_info
        needs_replicas = any(each.sharding.is_own and not each.sharding.cuts_rows for each in self.job.assignments)
        row_ranks = ranks if shard == "all" and not needs_replicas else 1
        weights = sum(param.count * first_rows(self._bytes(param), param.shape, row_ranks) for param in info.parameters)
        frozen = sum(
            first_rows(tensor.n_bytes, tensor.shape, 1 if tensor.is_buffer else row_ranks) for tensor in info.frozen
        )
        buckets = step.buffer_bytes + (weights if ranks > 1 and row_ranks == 1 else 0)
        in_passes, gathered = self._sharded_passes(weights) if row_ranks > 1 else (self._whole_passes(), 0)
        masters = step.stepped_elements * (ITEM_BYTES["float32"] if self.job.config.has_master_weights else 0)
        transient = step.transient_bytes + masters // 2  # a master's float32 gradient replaces its weight's half one
        lasting = weights + frozen + buckets + step.scratch_bytes + masters + step.state_bytes
        peaks = lasting + np.maximum(in_passes, weights + transient + step.gathered_bytes)
        rank = int(np.argmax(peaks))
        state = int(step.state_bytes[rank])
        temporary = step.scratch_bytes + int(transient[rank])
        activations = self.passes and max(segment.activation_bytes for segment in self.passes)
        accumulating = max(peaks[rank], lasting[rank] + weights + gathered + (activations or 0))
        return RankMemory(
            parameter_bytes=weights,
            gradient_bytes=weights,
            state_bytes=state,
            temporary_bytes=temporary,
            total_bytes=2 * weights + state + temporary,
            frozen_bytes=frozen,
            master_bytes=int(masters[rank]),
            communication_bytes=buckets + max(gathered, step.gathered_bytes),
            activation_bytes=activations or None,
            reserve_bytes=self._reserve(peaks[rank]),
            peak_bytes=int(peaks[rank]) + self._reserve(peaks[rank]),
            accumulating_bytes=int(accumulating) + self._reserve(accumulating),
        )

    def fits(self, device_bytes: int, shard: Shard, ranks: int) -> bool:
        memory = self.memory(shard, ranks)
        return memory is not None and memory.peak_bytes <= device_bytes

    def fewest_ranks(self, device_bytes: int, shard: Shard) -> int | None:
        """Return the fewest ranks that would fit, or None if no number is known to."""

        def fits(ranks: int) -> bool:
            return self.fits(device_bytes, shard, ranks)

        if fits(1):
            return 1
        if not fits(MAX_RANKS):
            return None
        enough = bisect.bisect_left(range(MAX_RANKS), True, lo=2, key=fits)
        return next(filter(fits, range(2, min(enough, TRIED_ONE_BY_ONE))), enough)

    def _bytes(self, parameter: Parameter) -> int:
        """Return the bytes of one tensor as the passes use it: in half precision, if it has a float32 master."""
        return tensor_bytes(parameter) // (2 if self.job.config.has_master_weights else 1)

    def _reserve(self, n_bytes: float) -> int:
        return CONTEXT_BYTES + int(ALLOCATOR_SHARE * n_bytes) if self.device_type == "cuda" else 0

    def _whole_passes(self) -> int:
        return max((segment.peak_bytes for segment in self.passes or ()), default=0)

    def _sharded_passes(self, gradient_bytes: int) -> tuple[int, int]:
        """Return the passes' peak under FSDP, and the most that FSDP itself holds in them."""
        moments = self._fsdp_moments
        fraction = gradient_bytes / sum(param.count * self._bytes(param) for param in self.job.workload_info.parameters)
        peak = max(moment.held + moment.gathered + int(fraction * moment.reduced) for moment in moments)
        return peak, max(moment.gathered for moment in moments)

    @cached_property
    def _fsdp_moments(self) -> list[_Moment]:
        weights = Counter[str]()
        gradients = Counter[str]()
        workload_info = self.job.workload_info
        if workload_info.roles_from == "shapes":  # nothing says which share a layer, so each is taken for one
            largest = max(map(self._bytes, workload_info.parameters))
            return [_Moment(0, 2 * largest, 0)]
        for parameter in workload_info.parameters:
            gradients[layer_of(parameter.name)] += self._bytes(parameter)
        for tensor in workload_info.frozen:
            if not tensor.is_buffer:
                weights[layer_of(tensor.name)] += tensor.n_bytes
        weights.update(gradients)
        passes = self.passes or _without_activations(weights, gradients)
        return list(_moments(passes, weights, gradients, buffers=2 if self.device_type == "cpu" else 1))


def _without_activations(weights: Counter[str], gradients: Counter[str]) -> list[PassSegment]:
    """Return a backward pass that holds nothing but the gradients so far."""
    layers = [layer for layer in reversed(weights) if layer != ROOT]
    so_far = itertools.accumulate(gradients[layer] for layer in layers)
    return [PassSegment(layer, True, 0, n_bytes) for layer, n_bytes in zip(layers, so_far, strict=True)]


def _moments(
    passes: Sequence[PassSegment], weights: Counter[str], gradients: Counter[str], buffers: int
) -> Iterator[_Moment]:
    """Yield what FSDP2 holds in each segment, with `fully_shard` on every layer and on the root, which stays gathered.

    A collective needs so many `buffers` while it runs: gloo makes a copy, and NCCL does not.
    """
    ran = {segment.layer for segment in passes} - {ROOT}
    root, root_gradients = (sizes.total() - sum(sizes[layer] for layer in ran) for sizes in (weights, gradients))
    ahead = list(dict.fromkeys(segment.layer for segment in passes if segment.is_backward and segment.layer != ROOT))
    last_gathered = root
    reducing = 0
    reduced = 0
    current = ROOT
    first = next((weights[segment.layer] for segment in passes if segment.layer != ROOT), 0)
    yield _Moment(0, 2 * root + buffers * first, 0)
    for segment in passes:
        layer_bytes = weights[segment.layer] if segment.layer != ROOT else 0
        if not segment.is_backward:  # a gather's buffer lives until the next one is done
            last_gathered = layer_bytes or last_gathered
            yield _Moment(segment.peak_bytes, root + layer_bytes + last_gathered, 0)
            continue
        if current not in (ROOT, segment.layer):  # and so does a reduction's
            reducing = gradients[current]
            current = ROOT
            reduced += reducing
        if segment.layer in ahead:
            ahead.remove(current := segment.layer)
        prefetched = weights[ahead[0]] if ahead else 0
        yield _Moment(segment.peak_bytes - reduced, root + layer_bytes + prefetched + reducing, reduced)
    yield _Moment(0, (1 + buffers) * root_gradients, gradients.total() - root_gradients)
