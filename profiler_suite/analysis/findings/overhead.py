"""Telling an op's work from the cost of calling it."""

import math

from profiler_suite.analysis.events.shapes import tensor_shapes
from profiler_suite.analysis.findings.evidence import Evidence
from profiler_suite.analysis.op_kinds import OpKind, is_foreach, op_kind
from profiler_suite.analysis.roofline import Calls, ideal_ms, modelled, peak_gflops
from profiler_suite.results.common import Op, OpInputs

NEARLY_ALL = 0.9
SMALL_CALL_MS = 0.025
SMALL_KERNEL_MS = 0.05
DISPATCH_MS = 0.001  # of an op's own time, whatever its tensors' size
TINY_ELEMENTS = 1024


def _only_calls_others(op: Op, inputs: OpInputs) -> bool:
    """On the CPU a foreach op only loops over the ops inside it."""
    return is_foreach(op.name) and inputs.self_ms < NEARLY_ALL * inputs.total_ms


def is_overhead(e: Evidence, op: Op, inputs: OpInputs) -> bool:
    """Whether merging these calls could save much of their time."""
    if op_kind(op.name) is OpKind.COMMUNICATION:
        return False
    is_small = op_kind(op.name) is OpKind.BOOKKEEPING or inputs.self_ms < SMALL_CALL_MS * inputs.calls
    return not e.on_device and (is_small or _only_calls_others(op, inputs))


def large_calls_ms(e: Evidence, op: Op) -> float:
    if e.on_device:
        return sum(inputs.self_ms for inputs in op.inputs if inputs.self_ms >= SMALL_KERNEL_MS * inputs.calls)
    return sum(inputs.self_ms for inputs in op.inputs if not is_overhead(e, op, inputs))


def work_ms(e: Evidence, op: Op) -> float:
    """An op's time on the CPU without its overhead."""
    if op_kind(op.name) is OpKind.BOOKKEEPING:
        return 0.0
    known = {id(group.inputs): group for group in modelled(op, e.list_dtype)}
    small = [inputs for inputs in op.inputs if is_overhead(e, op, inputs) and not _only_calls_others(op, inputs)]
    return large_calls_ms(e, op) + sum(_small_work_ms(e, inputs, known.get(id(inputs))) for inputs in small)


def _small_work_ms(e: Evidence, inputs: OpInputs, group: Calls | None) -> float:
    """What the calls take beyond dispatch; or, while the profiler's cost is in them, their time at the ceilings."""
    call_ms = 0.0
    if group and group.is_leaf:
        call_ms = ideal_ms(group.work, peak_gflops(e.ceilings, group.work.dtype), e.ceilings.memory_gbps) or 0
    is_tiny = inputs.dims is not None and all(math.prod(shape) < TINY_ELEMENTS for shape in tensor_shapes(inputs.dims))
    beyond_ms = 0 if is_tiny or e.step.remainder_ms is None else inputs.self_ms - DISPATCH_MS * inputs.calls
    return min(inputs.self_ms, max(call_ms * inputs.calls, beyond_ms))
