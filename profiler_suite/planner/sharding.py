"""What the fullest rank holds under DDP, ZeRO-1 and FSDP."""

import bisect
import itertools
import math
from collections.abc import Sequence

import numpy as np

from profiler_suite.config.schema import ITEM_BYTES
from profiler_suite.pieces import weight_bytes
from profiler_suite.protocol import Load, Share, TensorLoad
from profiler_suite.results.analysis import Parameter
from profiler_suite.results.estimate import RankMemory, Shard
from profiler_suite.selection import count_tensors

MAX_RANKS = 1_000_000
TRIED_ONE_BY_ONE = 128  # another rank can deal the tensors a little worse

Weighed = Sequence[tuple[Share, Load]]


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


def rank_memory(weighed: Weighed, shard: Shard = "none", ranks: int = 1) -> RankMemory | None:
    """None if the state would have to be divided, and does not belong to single tensors."""
    parameters = [one for share, _ in weighed for one in share.parameters]
    weights, kept = weight_bytes(parameters), sum(load.kept_bytes for _, load in weighed)
    if shard == "none" or ranks == 1:
        state, passing = sum(load.state_bytes for _, load in weighed), max(load.passing_bytes for _, load in weighed)
    elif all(load.state_adds_up for _, load in weighed):
        by_rows, owners = ranks if shard == "all" else 1, min(ranks, count_tensors(parameters))
        weights = sum(one.count * _first_rows(_tensor_bytes(one), one, by_rows) for one in parameters)
        states, passings = zip(*(_by_rank(share, load, owners, by_rows) for share, load in weighed), strict=True)
        held, in_passing = np.sum(states, axis=0), np.max(passings, axis=0)  # the parts step one after another
        state, passing = (int(each[(held + in_passing).argmax()]) for each in (held, in_passing))
    else:
        return None
    return RankMemory(
        parameter_bytes=weights,
        gradient_bytes=weights,
        state_bytes=state,
        temporary_bytes=kept + passing,
        total_bytes=2 * weights + state + kept + passing,
    )


def _tensor_bytes(parameter: Parameter) -> int:
    return math.prod(parameter.shape) * ITEM_BYTES[parameter.dtype]


def _first_rows(n_bytes: int, parameter: Parameter, ranks: int) -> int:
    """FSDP cuts along the first axis, and the first rank gets the longest piece."""
    rows = parameter.shape[0] if parameter.shape else 1
    return n_bytes * math.ceil(rows / ranks) // rows


def _by_rank(share: Share, load: Load, owners: int, by_rows: int) -> tuple[np.ndarray, np.ndarray]:
    """State and passing bytes. What is not cut by rows has an owner, chosen as ZeroRedundancyOptimizer does."""
    elements, state, passing = np.zeros((3, owners), np.int64)
    owned: dict[TensorLoad, np.ndarray] = {}
    everywhere = load.state_bytes - sum(one.count * load.tensors[one.name].state_bytes for one in share.parameters)
    largest_first = sorted(share.parameters, key=lambda one: -math.prod(one.shape))
    for (_, own), run in itertools.groupby(largest_first, key=lambda one: (one.shape, load.tensors[one.name])):
        first, *others = run
        count, size = count_tensors([first, *others]), math.prod(first.shape)
        taken = deal(elements, size, count)
        elements += size * taken
        if by_rows == 1:
            state += taken * own.state_bytes
            owned[own] = owned.get(own, 0) + taken
            continue
        everywhere += count * (_first_rows(own.row_bytes, first, by_rows) + own.scalar_bytes)
        state += taken * (own.state_bytes - own.row_bytes - own.scalar_bytes)
        if own.is_whole:  # gathered, and worked on whole
            passing = np.maximum(passing, own.beside_another_bytes + _tensor_bytes(first))
        else:
            passing = np.maximum(passing, _first_rows(own.beside_another_bytes, first, by_rows))
    for own, held in owned.items():
        passing = np.maximum(passing, np.select([held > 1, held == 1], [own.beside_another_bytes, own.alone_bytes]))
    # Where temporaries are made for all tensors at once, as foreach does, they go with a rank's share.
    portion = elements / elements.sum() if by_rows == 1 else 1 / by_rows
    passing = np.maximum(
        passing if by_rows > 1 else np.minimum(passing, load.passing_bytes), portion * load.passing_bytes
    )
    return state + max(0, everywhere), passing.astype(np.int64)


def gathered_bytes(weighed: Weighed) -> int:
    """Of the tensors that the optimizer needs whole."""
    return weight_bytes([one for share, load in weighed for one in share.parameters if load.tensors[one.name].is_whole])


def fewest_ranks(weighed: Weighed, shard: Shard, device_bytes: int) -> int | None:
    """None if no number of ranks would fit, or if that cannot be told."""

    def fits(ranks: int) -> bool:
        memory = rank_memory(weighed, shard, ranks)
        return memory is not None and memory.total_bytes <= device_bytes

    if fits(1):
        return 1
    if not fits(MAX_RANKS):
        return None
    found = bisect.bisect_left(range(MAX_RANKS), True, lo=2, key=fits)
    return next(filter(fits, range(2, min(found, TRIED_ONE_BY_ONE))), found)
