"""The blocks that a built-in cuts its parameters into, and their state, without torch."""

from collections import Counter

from profiler_suite.config.schema import ITEM_BYTES
from profiler_suite.measure.protocol import OptimizerAssignment
from profiler_suite.preconditioners.blocking import Shape, block_state_bytes, count_blocks, merge_axes
from profiler_suite.results.analysis import Parameter

Piece = tuple[Shape, str]  # a block or a tensor, with its dtype


def count_pieces(assignment: OptimizerAssignment) -> Counter[Piece]:
    """Count a built-in's blocks of each shape and dtype."""
    options = assignment.spec.built_in_options()
    assert options is not None
    counts: Counter[Piece] = Counter()
    for parameter in assignment.parameters:
        for shape, n in count_blocks(parameter.shape, options.max_preconditioner_dim, options.keep_matrices).items():
            counts[shape, parameter.dtype] += n * parameter.count
    return counts


def count_side_by_side(assignment: OptimizerAssignment) -> Counter[Piece]:
    """Count the full-width blocks that are cut from a wider tensor, so that their rows lie apart in memory."""
    options = assignment.spec.built_in_options()
    assert options is not None
    max_dim = options.max_preconditioner_dim
    wide = [
        param
        for param in assignment.parameters
        if merge_axes(param.shape, max_dim, options.keep_matrices)[-1] > max_dim
    ]
    counts = count_pieces(OptimizerAssignment(assignment.spec, wide))
    return Counter(
        {(shape, dtype): n for (shape, dtype), n in counts.items() if len(shape) > 1 and shape[-1] == max_dim}
    )


def flattened_matrices(assignment: OptimizerAssignment) -> list[Parameter]:
    """Return the matrices that a built-in Shampoo preconditions as one long vector."""
    if not ((options := assignment.spec.built_in_options()) and options.method):
        return []
    return [
        parameter
        for parameter in assignment.parameters
        if sum(length > 1 for length in parameter.shape) > 1
        and len(merge_axes(parameter.shape, options.max_preconditioner_dim, options.keep_matrices)) == 1
    ]


def state_bytes(assignment: OptimizerAssignment) -> int | None:
    """Return the bytes of a built-in's state, or None for a foreign optimizer, which has no formula."""
    name = assignment.spec.preconditioner
    options = assignment.spec.built_in_options()
    if not (name and options):
        return None
    pieces = count_pieces(assignment).items()
    return sum(n * block_state_bytes(name, options, shape, ITEM_BYTES[dtype]) for (shape, dtype), n in pieces)
