"""An optimizer's state and temporaries on each rank, under DDP, ZeRO-1 and FSDP."""

import bisect
import itertools
import math
from dataclasses import dataclass

import numpy as np

from profiler_suite.measure.protocol import Job, MemoryEstimate, OptimizerAssignment, TensorMemory
from profiler_suite.measure.selection import count_elements, count_tensors, tensor_bytes
from profiler_suite.results.analysis import Parameter
from profiler_suite.results.estimate import Shard


@dataclass(frozen=True)
class StepMemory:
    """What the optimizer holds. Each array has an item for every rank that may differ from the others."""

    state_bytes: np.ndarray
    kept_bytes: int  # work buffers, which stay between steps
    passing_bytes: np.ndarray  # the peak of all other temporaries
    stepped_elements: np.ndarray  # of the weights that the rank updates
    gathered_bytes: int = 0  # one tensor that is gathered whole, to be stepped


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
    parameters = [parameter for assignment in job.assignments for parameter in assignment.parameters]
    scratch = sum(estimate.kept_bytes for estimate in job.memory)
    if shard == "none" or ranks == 1:
        # Floats, since a model that is only estimated may pass 2**63 bytes.
        state = np.array([sum(estimate.state_bytes for estimate in job.memory)], float)
        transient = np.array([max(estimate.passing_bytes for estimate in job.memory)], float)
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
        transient = np.maximum(transient, np.minimum(of_tensor, estimate.passing_bytes))
    # Where temporaries are made for all tensors at once, as foreach does, they go with a rank's fraction of the model.
    fraction = elements / elements.sum() if row_ranks == 1 else 1 / row_ranks
    transient = np.maximum(transient, fraction * estimate.passing_bytes)
    return state + max(0, everywhere), transient.astype(np.int64), elements


def _transient_on_rows(tensor: TensorMemory, shape: tuple[int, ...], ranks: int) -> int:
    """Return the temporaries of one tensor on a rank that holds only some of its rows."""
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
        for parameter in assignment.parameters
        if (tensor := estimate.tensors[parameter.name]).is_whole and tensor.one_row_bytes is None
    ]
