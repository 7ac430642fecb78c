"""From a parameter's shape to its blocks, and what state a block needs. Plain arithmetic."""

import itertools
import math
from collections import Counter

from profiler_suite.preconditioners.options import Options

Shape = tuple[int, ...]

STACK_SCOPE_PREFIX = "blocks "
SHARED_REFRESH = "refresh, in threads"  # a scope whose own time is mostly the wait for other threads
PHASES = ("statistics", "refresh", "precondition", "graft", "update")


def merge_axes(shape: Shape, max_dim: int, keep_matrices: bool = False) -> Shape:
    """Join neighbouring axes up to `max_dim`. With `keep_matrices`, no matrix, stack or kernel becomes a vector."""
    axes = [length for length in shape if length != 1]
    merged = list[int]()
    if keep_matrices and len(axes) in (2, 3):
        return tuple(axes)
    if keep_matrices and len(axes) > 3 and math.prod(axes) <= max_dim:
        return axes[0], math.prod(axes[1:])
    for length in reversed(axes):
        if merged and merged[-1] * length <= max_dim:
            merged[-1] *= length
        else:
            merged.append(length)
    return tuple(reversed(merged)) or (1,)


def block_slices(merged: Shape, max_dim: int) -> list[tuple[slice, ...]]:
    cuts = [[slice(start, min(start + max_dim, length)) for start in range(0, length, max_dim)] for length in merged]
    return list(itertools.product(*cuts))


def even_cuts(length: int, parts: int) -> list[tuple[int, int]]:
    """Cut a length into near-equal parts, and return the start and stop of each."""
    return list(itertools.pairwise(length * part // parts for part in range(parts + 1)))


def count_blocks(shape: Shape, max_dim: int, keep_matrices: bool = False) -> Counter[Shape]:
    """Count a parameter's blocks of each shape, without listing them."""
    pieces = [
        [(piece, n) for piece, n in ((max_dim, length // max_dim), (length % max_dim, 1)) if piece and n]
        for length in merge_axes(shape, max_dim, keep_matrices)
    ]
    return Counter(
        {tuple(piece for piece, _ in combo): math.prod(n for _, n in combo) for combo in itertools.product(*pieces)}
    )


def largest_tensor(block: Shape, has_factors: bool) -> int:
    """Count the elements of the block or of its largest factor, whichever has more."""
    return max(math.prod(block), max(block) ** 2 if has_factors else 0)


def block_state_bytes(preconditioner: str, options: Options, block: Shape, itemsize: int) -> int:
    elements = math.prod(block)
    squares = sum(length * length for length in block)
    like_parameter = (options.betas[0] > 0) + (preconditioner == "adagrad")
    like_parameter += options.grafting is not None and options.grafting.type != "sgd"
    factor_elements = {
        "root_inverse_shampoo": 2 * squares,
        "eigendecomposed_shampoo": 2 * squares + sum(block),
        "eigenvalue_corrected_shampoo": 2 * squares + elements,
    }.get(preconditioner, 0)
    return like_parameter * elements * itemsize + factor_elements * max(itemsize, 4)


def stack_scope(block: Shape) -> str:
    """Name the profiler scope around a stack of such blocks, as in "blocks 512x512"."""
    return STACK_SCOPE_PREFIX + "x".join(map(str, block))
