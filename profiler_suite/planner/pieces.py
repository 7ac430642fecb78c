"""The pieces that an optimizer treats one by one, for the optimizers whose insides are known.

A built-in's pieces are blocks, torch's Muon's are matrices and its AdamW's are whole tensors.
"""

import math
from collections import Counter

from profiler_suite.config.schema import ADAMW, ITEM_BYTES, MUON
from profiler_suite.preconditioners.blocking import Shape, block_state_bytes, count_blocks, merge_axes
from profiler_suite.protocol import Share

STEP_COUNTER_BYTES = 4  # AdamW keeps a float32 for each tensor

Piece = tuple[Shape, str]  # with its dtype


def is_known(share: Share) -> bool:
    if share.spec.target == MUON:  # it refuses anything else
        gets_views = share.spec.parameters is not None
        return all(len(one.matrices()[0] if gets_views else one.shape) == 2 for one in share.parameters)
    return share.spec.preconditioner is not None or share.spec.target == ADAMW


def count_pieces(share: Share) -> Counter[Piece]:
    counts: Counter[Piece] = Counter()
    options = share.spec.built_in_options()
    for parameter in share.parameters:
        if options:
            shapes = count_blocks(parameter.shape, options.max_preconditioner_dim).items()
        else:
            shapes = dict([parameter.matrices() if share.spec.target == MUON else (parameter.shape, 1)]).items()
        for shape, n in shapes:
            counts[shape, parameter.dtype] += n * parameter.count
    return counts


def count_side_by_side(share: Share) -> Counter[Piece]:
    """A built-in's full-width blocks that are cut from a wider tensor, so that their rows lie apart in memory."""
    if not (options := share.spec.built_in_options()):
        return Counter()
    max_dim = options.max_preconditioner_dim
    wide = [one for one in share.parameters if merge_axes(one.shape, max_dim)[-1] > max_dim]
    counts = count_pieces(Share(share.spec, wide))
    return Counter({piece: n for piece, n in counts.items() if len(piece[0]) > 1 and piece[0][-1] == max_dim})


def piece_state_bytes(share: Share, piece: Piece) -> int:
    spec, (shape, dtype) = share.spec, piece
    if spec.preconditioner and (options := spec.built_in_options()):
        return block_state_bytes(spec.preconditioner, options, shape, ITEM_BYTES[dtype])
    weight_bytes = math.prod(shape) * ITEM_BYTES[dtype]
    if spec.target == MUON:
        return weight_bytes
    return (3 if spec.options.get("amsgrad") else 2) * weight_bytes + STEP_COUNTER_BYTES


def state_bytes(share: Share) -> int | None:
    """Exact, or unknown."""
    if not is_known(share):
        return None
    return sum(n * piece_state_bytes(share, piece) for piece, n in count_pieces(share).items())
