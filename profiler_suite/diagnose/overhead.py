"""Telling an op's work from the cost of calling it."""

from profiler_suite.diagnose.evidence import Evidence
from profiler_suite.diagnose.families import Family, family, is_foreach
from profiler_suite.diagnose.roofline import ideal_ms, modelled, peak_gflops
from profiler_suite.results.common import Op, OpInputs

NEARLY_ALL = 0.9
SMALL_CALL_MS = 0.025
SMALL_KERNEL_MS = 0.05


def is_overhead(e: Evidence, op: Op, inputs: OpInputs) -> bool:
    if e.on_device:
        return False
    # On the CPU a foreach op only loops over the ops inside it.
    only_calls_others = is_foreach(op.name) and inputs.self_ms < NEARLY_ALL * inputs.total_ms
    return only_calls_others or family(op.name) is Family.BOOKKEEPING or inputs.self_ms < SMALL_CALL_MS * inputs.calls


def large_calls_ms(e: Evidence, op: Op) -> float:
    if e.on_device:
        return sum(inputs.self_ms for inputs in op.inputs if inputs.self_ms >= SMALL_KERNEL_MS * inputs.calls)
    return sum(inputs.self_ms for inputs in op.inputs if not is_overhead(e, op, inputs))


def work_ms(e: Evidence, op: Op) -> float:
    """An op's time on the CPU without its overhead. A small call's work is what it would take at the ceilings."""
    total_ms = large_calls_ms(e, op)
    for group in modelled(op, e.list_dtype):
        if group.is_leaf and is_overhead(e, op, group.inputs):
            ideal = ideal_ms(group.work, peak_gflops(e.ceilings, group.work.dtype), e.ceilings.memory_gbps)
            total_ms += min(group.inputs.self_ms, (ideal or 0) * group.inputs.calls)
    return total_ms
