"""Spreading an optimizer's blocks over ranks."""

import numpy as np

from profiler_suite.measure.sharding import deal
from profiler_suite.results.estimate import BlockCost, RankEstimate

TICKS_PER_MS = 10**6


def assign_blocks_to_ranks(blocks: list[BlockCost], ranks: int, update_bytes: int) -> RankEstimate:
    """Each block, costliest first, goes to the rank with the least work so far."""
    (ticks, state) = np.zeros((2, ranks), np.int64)
    ms = np.zeros(ranks)
    for block in sorted(blocks, key=lambda block: -block.amortized_ms / block.count):
        each = max(1, round(TICKS_PER_MS * block.amortized_ms / block.count))
        taken = deal(ticks, each, block.count)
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
