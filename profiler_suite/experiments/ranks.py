"""Spreading an optimizer's blocks over ranks."""

import heapq

from profiler_suite.results.estimate import BlockCost, RankEstimate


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
