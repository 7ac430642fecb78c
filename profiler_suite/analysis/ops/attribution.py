"""Attribute a step's time and an optimizer's state to its parameters."""

import math
from collections import Counter, defaultdict

from profiler_suite.analysis.ops.kinds import is_decomposition
from profiler_suite.analysis.ops.shapes import tensor_shapes
from profiler_suite.preconditioners.blocking import Shape, count_blocks, stack_scope
from profiler_suite.preconditioners.options import Options
from profiler_suite.results.analysis import Parameter, ParameterCost
from profiler_suite.results.common import Breakdown

MIN_ATTRIBUTED_SHARE = 0.5  # of a foreign optimizer's op time; with less, every parameter's time is unknown


def parameter_costs(
    parameters: list[Parameter], state_bytes: dict[str, int], step: Breakdown, options: Options | None
) -> list[ParameterCost]:
    """Return each parameter's time and state. `state_bytes` goes by tensor name, and `options` are a built-in's."""
    times = _by_blocks(parameters, step, options) if options else _by_shapes(parameters, step)
    held = [sum(state_bytes[name] for name in parameter.tensor_names()) for parameter in parameters]
    return [
        ParameterCost(
            name=parameter.name,
            shape=parameter.shape,
            count=parameter.count,
            ms=times[index] if times else None,
            state_bytes=held[index] if any(held) else None,
        )
        for index, parameter in enumerate(parameters)
    ]


def _by_blocks(parameters: list[Parameter], step: Breakdown, options: Options) -> list[float]:
    """Split each stack's time by the number of blocks, since equal blocks cost the same."""
    if not step.block_ms:
        return []
    blocks = [
        count_blocks(parameter.shape, options.max_preconditioner_dim, options.keep_matrices) for parameter in parameters
    ]
    total: Counter[Shape] = Counter()
    for parameter, counts in zip(parameters, blocks, strict=True):
        total.update({block: n * parameter.count for block, n in counts.items()})
    return [
        sum(
            step.block_ms.get(stack_scope(block), 0) * n * parameter.count / total[block] for block, n in counts.items()
        )
        for parameter, counts in zip(parameters, blocks, strict=True)
    ]


def _by_shapes(parameters: list[Parameter], step: Breakdown) -> list[float]:
    """Give each op's time to the parameters shaped like one of its inputs. A square may also be a factor of others."""
    alike: dict[Shape, list[int]] = defaultdict(list)
    with_axis: dict[int, list[int]] = defaultdict(list)
    for index, parameter in enumerate(parameters):
        alike[tuple(sorted(parameter.shape))].append(index)
        for length in parameter.shape if len(parameter.shape) > 1 else ():
            with_axis[length].append(index)
    calls = [
        (op.name, sorted(map(tuple, tensor_shapes(inputs.dims)), key=math.prod, reverse=True), inputs.self_ms)
        for op in step.ops
        for inputs in op.inputs
    ]

    def oblong_owners(shapes: list[Shape]) -> list[int]:
        return next(filter(None, (alike.get(tuple(sorted(shape))) for shape in shapes if not _is_square(shape))), [])

    # A square that meets an oblong parameter in one op is its factor, as Muon's Gram matrix is.
    with_factor: dict[int, set[int]] = defaultdict(set)
    for _, shapes, _ in calls:
        for length, _ in filter(_is_square, shapes):
            with_factor[length].update(oblong_owners(shapes))

    def square_owners(name: str, length: int) -> list[int]:
        squares = alike.get((length, length), [])
        if with_factor[length]:
            return [index for index in with_axis[length] if index in with_factor[length] or index in squares]
        return squares if squares and not is_decomposition(name) else with_axis[length]

    times = [0.0] * len(parameters)
    for name, shapes, ms in calls:
        owners = oblong_owners(shapes)
        if not owners and shapes and _is_square(shapes[0]):
            owners = square_owners(name, shapes[0][0])
        tensors = sum(parameters[index].count for index in owners)
        for index in owners:
            times[index] += ms * parameters[index].count / tensors
    attributed = sum(times)
    return times if attributed and attributed >= MIN_ATTRIBUTED_SHARE * sum(op.self_ms for op in step.ops) else []


def _is_square(shape: Shape) -> bool:
    return len(shape) == 2 and shape[0] == shape[1]
