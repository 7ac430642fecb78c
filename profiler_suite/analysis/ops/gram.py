"""Find Gram matrices that are formed on the long side of a matrix, where the short side would give the same result.

For an m×n matrix X with m > n, p(X Xᵀ) X equals X p(Xᵀ X) for any polynomial p. Shampoo's factors are formed by the
same products, but they are kept from step to step, so neither side can stand in for the other. Attention's scores
go through a function that is no polynomial.
"""

import math
import re
from collections import defaultdict
from dataclasses import dataclass

from profiler_suite.analysis.ops.kinds import OpKind, base_name, is_foreach, is_linear_algebra, op_kind
from profiler_suite.analysis.ops.shapes import first_operand, list_shapes, tensor_shapes
from profiler_suite.results.common import Op

MIN_ASPECT = 1.2
MIN_ITERATIONS = 3  # Shampoo forms two Gram matrices of a tensor in a step
_ON_SCORES = re.compile(r".*softmax|relu|gelu|silu|sigmoid|tanh|exp|tril|masked_fill")
_FIRST_OPERAND = {"mm": 0, "bmm": 0, "addmm": 1, "baddbmm": 1}


@dataclass
class _Products:
    """The matrix products of one size in a step."""

    count: float = 0.0
    ms: float = 0.0


@dataclass(frozen=True)
class LongGram:
    """The work on the long side of the matrices of one shape."""

    long: int
    short: int
    ms: float
    short_side_ms: float  # the same work on the short side, at the same rates


def long_grams(ops: list[Op]) -> list[LongGram]:
    """Return the needlessly large Gram matrices among an optimizer's ops, the costliest first."""
    products = _products_by_size(ops)
    shapes = [(rows, inner) for rows, inner, columns in products if rows == columns >= MIN_ASPECT * inner]
    shapes = [shape for shape in shapes if _is_needless(*shape, products, ops)]
    found = []
    for long, short in shapes:
        gram, squared = products[long, short, long], products[long, long, long]
        applied_ms = products[long, long, short].ms + products[short, long, long].ms
        # Square parameters, and other shapes with this long side, also make products and passes of this size.
        all_grams = sum(products[long, inner, long].count for rows, inner in shapes if rows == long)
        own_share = gram.count / max(all_grams, squared.count / 2)
        passes_ms = sum(ms for op, ms in _calls_on_squares(ops, long) if op_kind(op.name) is not OpKind.PRODUCT)
        by_power = {1: gram.ms + applied_ms, 2: own_share * passes_ms, 3: own_share * squared.ms}
        short_side_ms = sum(ms * (short / long) ** power for power, ms in by_power.items())
        found.append(LongGram(long, short, sum(by_power.values()), short_side_ms))
    return sorted(found, key=lambda gram: -gram.ms)


def _products_by_size(ops: list[Op]) -> dict[tuple[int, int, int], _Products]:
    """Add up the products by their rows, inner length and columns."""
    products: dict[tuple[int, int, int], _Products] = defaultdict(_Products)
    for op in ops:
        first = _FIRST_OPERAND.get(base_name(op.name))
        for inputs in op.inputs if first is not None else ():
            operands = tensor_shapes((inputs.dims or [])[first:])
            if len(operands) > 1 and len(operands[0]) > 1 and all(operands[0]):
                (*batch, rows, inner), right = operands[:2]
                products[rows, inner, right[-1]].count += inputs.calls * math.prod(batch)
                products[rows, inner, right[-1]].ms += inputs.total_ms
    return products


def _is_needless(long: int, short: int, products: dict[tuple[int, int, int], _Products], ops: list[Op]) -> bool:
    """Tell whether the Gram matrices only multiply the matrix that they came from, and are then dropped."""
    grams = products[long, short, long].count
    applied = products[long, long, short].count + products[short, long, long].count
    if not grams or not any(math.isclose(applied, times * grams) for times in (1, 2)):
        return False
    if any(_ON_SCORES.fullmatch(base_name(op.name)) for op, _ in _calls_on_squares(ops, long)):
        return False
    solved = (inputs for op in ops if is_linear_algebra(op.name) for inputs in op.inputs)
    if any(long in shape[-2:] for inputs in solved for shape in tensor_shapes(inputs.dims)):
        return False
    if tensors := _most_tensors(ops, long, short):
        iterations = (grams + products[short, long, short].count) / tensors
        return round(iterations, 6) >= MIN_ITERATIONS or not _may_keep_squares(ops, long)
    # Compiled kernels hide the tensors. The quintic iteration still shows, since it squares each Gram matrix once.
    return math.isclose(products[long, long, long].count, grams) and math.isclose(applied, grams)


def _most_tensors(ops: list[Op], long: int, short: int) -> float:
    """Bound the number of tensors of this shape by the calls of their rarest pass; return 0 if no pass shows them."""
    counts = []
    for op in (op for op in ops if op_kind(op.name) is OpKind.ELEMENTWISE):
        count = 0.0
        for inputs in op.inputs:
            for shape in first_operand(inputs.dims):
                if math.prod(shape) == long * short or sorted(shape[-2:]) == [short, long]:
                    count += inputs.calls * math.prod(shape) / (long * short)
        counts.append(count)
    # A pass that only some steps make has a fraction of a call.
    return min((count for count in counts if count and math.isclose(count, round(count))), default=0)


def _may_keep_squares(ops: list[Op], long: int) -> bool:
    """Tell whether a long square may be added to the state: by a pass, by its own product or out of sight."""
    if any(op_kind(op.name) not in (OpKind.PRODUCT, OpKind.BOOKKEEPING) for op, _ in _calls_on_squares(ops, long)):
        return True
    return any(
        op_kind(op.name) is OpKind.COMPILED
        or (is_foreach(op.name) and not list_shapes(inputs.dims))
        or (_FIRST_OPERAND.get(base_name(op.name)) and _is_on_square(inputs.dims, long))
        for op in ops
        for inputs in op.inputs
    )


def _calls_on_squares(ops: list[Op], size: int) -> list[tuple[Op, float]]:
    return [(op, inputs.self_ms) for op in ops for inputs in op.inputs if _is_on_square(inputs.dims, size)]


def _is_on_square(dims: list[object] | None, size: int) -> bool:
    return any(shape[-2:] == [size, size] for shape in first_operand(dims))
