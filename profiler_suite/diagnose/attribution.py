"""Which parameters the time and the state belong to."""

import math
from collections import Counter, defaultdict

from profiler_suite.preconditioners.blocking import Shape, count_blocks, stack_scope
from profiler_suite.preconditioners.options import Options
from profiler_suite.results.analysis import Parameter, ParameterCost
from profiler_suite.results.common import Breakdown
from profiler_suite.timing.periods import is_decomposition
from profiler_suite.trace.shapes import tensor_shapes

MIN_ATTRIBUTED_SHARE = 0.5  # of a foreign optimizer's op time; with less, every parameter's time is unknown


def parameter_costs(
    parameters: list[Parameter], state_bytes: dict[str, int], step: Breakdown, options: Options | None
) -> list[ParameterCost]:
    """`state_bytes` goes by each tensor's name, and `options` are a built-in's."""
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
    """Equal blocks cost the same, so a stack's time is split by block count."""
    if not step.block_ms:
        return []
    blocks = [count_blocks(parameter.shape, options.max_preconditioner_dim) for parameter in parameters]
    total: Counter[Shape] = Counter()
    for parameter, own in zip(parameters, blocks, strict=True):
        total.update({block: n * parameter.count for block, n in own.items()})
    return [
        sum(step.block_ms.get(stack_scope(block), 0) * n * parameter.count / total[block] for block, n in own.items())
        for parameter, own in zip(parameters, blocks, strict=True)
    ]


def _by_shapes(parameters: list[Parameter], step: Breakdown) -> list[float]:
    """An op belongs to the parameters shaped like one of its inputs; a square input, to those with such an axis."""
    alike: dict[Shape, list[int]] = defaultdict(list)
    with_axis: dict[int, list[int]] = defaultdict(list)
    for index, parameter in enumerate(parameters):
        alike[tuple(sorted(parameter.shape))].append(index)
        for length in parameter.shape if len(parameter.shape) > 1 else ():
            with_axis[length].append(index)
    times = [0.0] * len(parameters)
    for name, inputs in ((op.name, inputs) for op in step.ops for inputs in op.inputs):
        shapes = sorted(tensor_shapes(inputs.dims), key=math.prod, reverse=True)
        oblong = (alike.get(tuple(sorted(shape))) for shape in shapes if len(shape) != 2 or shape[0] != shape[1])
        owners = next(filter(None, oblong), None)
        if owners is None and shapes and len(shapes[0]) == 2 and shapes[0][0] == shapes[0][1]:
            as_factor = is_decomposition(name) or tuple(shapes[0]) not in alike
            owners = with_axis.get(shapes[0][0]) if as_factor else alike[tuple(shapes[0])]
        tensors = sum(parameters[index].count for index in owners or ())
        for index in owners or ():
            times[index] += inputs.self_ms * parameters[index].count / tensors
    attributed = sum(times)
    return times if attributed and attributed >= MIN_ATTRIBUTED_SHARE * sum(op.self_ms for op in step.ops) else []
