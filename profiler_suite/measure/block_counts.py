"""The sizes of parameters, and the blocks that a built-in cuts them into."""

from collections import Counter

from profiler_suite.config.schema import ITEM_BYTES
from profiler_suite.measure.protocol import OptimizerAssignment
from profiler_suite.preconditioners.blocking import Shape, block_state_bytes, count_blocks, merge_axes
from profiler_suite.results.analysis import Parameter

Piece = tuple[Shape, str]  # a block or a tensor, with its dtype


def weight_bytes(parameters: list[Parameter]) -> int:
    return sum(parameter.elements * ITEM_BYTES[parameter.dtype] for parameter in parameters)


def count_pieces(share: OptimizerAssignment) -> Counter[Piece]:
    counts: Counter[Piece] = Counter()
    options = share.spec.built_in_options()
    assert options is not None
    for parameter in share.parameters:
        for shape, n in count_blocks(parameter.shape, options.max_preconditioner_dim, options.keep_matrices).items():
            counts[shape, parameter.dtype] += n * parameter.count
    return counts


def count_side_by_side(share: OptimizerAssignment) -> Counter[Piece]:
    """Full-width blocks that are cut from a wider tensor, so that their rows lie apart in memory."""
    options = share.spec.built_in_options()
    assert options is not None
    max_dim = options.max_preconditioner_dim
    wide = [one for one in share.parameters if merge_axes(one.shape, max_dim, options.keep_matrices)[-1] > max_dim]
    counts = count_pieces(OptimizerAssignment(share.spec, wide))
    return Counter({piece: n for piece, n in counts.items() if len(piece[0]) > 1 and piece[0][-1] == max_dim})


def flattened(share: OptimizerAssignment) -> list[Parameter]:
    """The matrices that a built-in Shampoo preconditions as one long vector."""
    if not ((options := share.spec.built_in_options()) and options.method):
        return []
    matrices = [one for one in share.parameters if sum(length > 1 for length in one.shape) > 1]
    return [m for m in matrices if len(merge_axes(m.shape, options.max_preconditioner_dim, options.keep_matrices)) == 1]


def state_bytes(share: OptimizerAssignment) -> int | None:
    """A foreign optimizer's is unknown until it is weighed."""
    name = share.spec.preconditioner
    options = share.spec.built_in_options()
    if not (name and options):
        return None
    pieces = count_pieces(share).items()
    return sum(n * block_state_bytes(name, options, shape, ITEM_BYTES[dtype]) for (shape, dtype), n in pieces)
