"""An optimizer's state and temporaries on each rank, under DDP, ZeRO-1 and FSDP."""

import bisect
import itertools
import math
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from profiler_suite.config.schema import ITEM_BYTES
from profiler_suite.measure.block_counts import weight_bytes
from profiler_suite.measure.protocol import MemoryEstimate, OptimizerAssignment, TensorMemory
from profiler_suite.measure.selection import count_tensors
from profiler_suite.results.analysis import Parameter
from profiler_suite.results.estimate import Shard

AssignmentMemory = Sequence[tuple[OptimizerAssignment, MemoryEstimate]]


@dataclass(frozen=True)
class StepMemory:
    """What the optimizer holds. Each array has an item for every rank that may differ from the others."""

    state_bytes: np.ndarray
    kept_bytes: int  # work buffers, which stay between steps
    passing_bytes: np.ndarray
    stepped_elements: np.ndarray  # of the weights that the rank updates
    gathered_bytes: int = 0  # one tensor that is gathered whole, to be stepped


def deal(loads: np.ndarray, size: int, count: int) -> np.ndarray:
    """How many of `count` equal items each rank gets, if each goes to the first of the least loaded."""

    def taken_below(level: int) -> np.ndarray:
        return np.asarray(np.maximum(0, -((loads - level) // size)))

    if count == 1:
        return np.bincount([loads.argmin()], minlength=len(loads))
    levels = range(int(loads.min()), int(loads.min()) + size * count + 1)
    last = levels[bisect.bisect_left(levels, count, key=lambda level: int(taken_below(level).sum())) - 1]
    taken = taken_below(last)
    taken[np.flatnonzero(loads + size * taken == last)[: count - taken.sum()]] += 1
    return taken


def step_memory(weighed: AssignmentMemory, shard: Shard, ranks: int) -> StepMemory | None:
    """None if the state would have to be divided, and does not belong to single tensors."""
    parameters = [one for share, _ in weighed for one in share.parameters]
    kept = sum(load.kept_bytes for _, load in weighed)
    if shard == "none" or ranks == 1:
        state, passing = sum(load.state_bytes for _, load in weighed), max(load.passing_bytes for _, load in weighed)
        elements = sum(one.elements for one in parameters)
        # Floats, since a model that is only estimated may pass 2**63 bytes.
        return StepMemory(np.array([float(state)]), kept, np.array([float(passing)]), np.array([float(elements)]))
    if not all(load.state_adds_up for _, load in weighed):
        return None
    by_rows = ranks if shard == "all" else 1
    owners = min(ranks, count_tensors(parameters))
    states, passings, owned = zip(*(_by_rank(share, load, owners, by_rows) for share, load in weighed), strict=True)
    state_by_rank = np.sum(states, axis=0)
    passing_by_rank = np.max(passings, axis=0)  # the parts step one after another
    if shard == "state":
        return StepMemory(state_by_rank, kept, passing_by_rank, np.sum(owned, axis=0))
    elements = sum(one.count * first_rows(math.prod(one.shape), one.shape, ranks) for one in parameters)
    gathered = max((_tensor_bytes(one) for one in _needed_whole(weighed)), default=0)
    return StepMemory(state_by_rank, kept, passing_by_rank, np.full(owners, elements), gathered)


def _tensor_bytes(parameter: Parameter) -> int:
    return math.prod(parameter.shape) * ITEM_BYTES[parameter.dtype]


def first_rows(amount: int, shape: tuple[int, ...], ranks: int) -> int:
    """The first rank's part of a tensor's bytes or elements, which is the longest. FSDP cuts the first axis."""
    rows = max(shape[:1], default=1) or 1
    return amount * math.ceil(rows / ranks) // rows


def _by_rank(
    share: OptimizerAssignment, load: MemoryEstimate, owners: int, by_rows: int
) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """State, passing bytes and owned elements. What is not cut by rows is dealt out as ZeroRedundancyOptimizer does."""
    elements, state, passing = np.zeros((3, owners), np.int64)
    owned: dict[TensorMemory, np.ndarray] = {}
    everywhere = load.state_bytes - sum(one.count * load.tensors[one.name].state_bytes for one in share.parameters)
    largest_first = sorted(share.parameters, key=lambda one: -math.prod(one.shape))
    for (shape, own), run in itertools.groupby(largest_first, key=lambda one: (one.shape, load.tensors[one.name])):
        count = count_tensors(list(run))
        size = math.prod(shape)
        taken = deal(elements, size, count)
        elements += size * taken
        if by_rows == 1:
            state += taken * own.state_bytes
            owned[own] = owned.get(own, 0) + taken
            continue
        everywhere += count * (first_rows(own.row_bytes, shape, by_rows) + own.scalar_bytes)
        state += taken * (own.state_bytes - own.row_bytes - own.scalar_bytes)
        passing = np.maximum(passing, _passing_on_rows(own, shape, by_rows))
    for own, held in owned.items():
        passing = np.maximum(passing, np.select([held > 1, held == 1], [own.beside_another_bytes, own.alone_bytes]))
    # Where temporaries are made for all tensors at once, as foreach does, they go with a rank's share.
    portion = elements / elements.sum() if by_rows == 1 else 1 / by_rows
    passing = np.maximum(
        passing if by_rows > 1 else np.minimum(passing, load.passing_bytes), portion * load.passing_bytes
    )
    return state + max(0, everywhere), passing.astype(np.int64), elements


def _passing_on_rows(own: TensorMemory, shape: tuple[int, ...], ranks: int) -> int:
    """The temporaries of one tensor on a rank that holds only some of its rows."""
    if own.one_row_bytes is not None:
        further_rows = math.ceil(shape[0] / ranks) - 1
        return own.one_row_bytes + (own.beside_another_bytes - own.one_row_bytes) * further_rows // max(1, shape[0] - 1)
    return own.beside_another_bytes if own.is_whole else first_rows(own.beside_another_bytes, shape, ranks)


def _needed_whole(weighed: AssignmentMemory) -> list[Parameter]:
    """The tensors that a rank cannot step from its own rows. A stack's rows are whole matrices already."""
    loads = ((one, load.tensors[one.name]) for share, load in weighed for one in share.parameters)
    return [parameter for parameter, own in loads if own.is_whole and own.one_row_bytes is None]


def gathered_bytes(weighed: AssignmentMemory) -> int:
    """The bytes of gradients that a step must gather under FSDP."""
    return weight_bytes(_needed_whole(weighed))
