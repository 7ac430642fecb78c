"""Rules about where a step's time goes."""

import math

from profiler_suite import text
from profiler_suite.analysis.events.shapes import describe_inputs, list_shapes, tensor_shapes
from profiler_suite.analysis.findings import remedies
from profiler_suite.analysis.findings.evidence import Evidence, self_ms
from profiler_suite.analysis.findings.overhead import SMALL_KERNEL_MS, is_overhead, work_ms
from profiler_suite.analysis.findings.remedies import MOSTLY, finding
from profiler_suite.analysis.findings.slow_ops import reference_gflops
from profiler_suite.analysis.op_kinds import OpKind
from profiler_suite.analysis.roofline import ideal_ms, modelled
from profiler_suite.results.common import Finding, Line, Op, OpInputs

NEAR_CEILING = 0.3
IDLE_AROUND_LARGE_KERNELS = 0.8  # with less idle time, large kernels are not held up by their launches
STEP_CALL_MS = 0.1  # what calling any optimizer costs
MANY_CALLS = 20
LARGE_REFRESH_SHARE = 0.4  # with no scopes, all the rest of a step is one phase
LEADING_DISPATCH_SHARE = 0.35
COPY_SHARE_OF_OPS = 0.25
COPY_SHARE_OF_STEP = 0.10


def refresh_dominates(e: Evidence) -> Finding | None:
    share = e.refresh_share
    others = [phase.ms for phase in e.step.phases if phase.name != "refresh"]
    if share <= min(LARGE_REFRESH_SHARE, (1 - share) * (max(others) / sum(others) if others else 1)):
        return None
    how_often = {None: "as it fell in this window", 1: "run at every step"}.get(e.period, f"every {e.period} steps")
    costliest = next((op for op in e.step.ops if op.phase == "refresh"), next(iter(e.ops(OpKind.DECOMPOSITION)), None))
    message = f"The refresh, {how_often}, is {text.percent(share)} of {e.whole}"
    message += f", led by {text.code(costliest.name)}." if costliest else "."
    line = e.line_with_most(lambda line: line.refresh_ms) or e.line_calling([costliest] if costliest else [])
    return finding(e, "refresh_dominates", message, remedies.cheaper_refresh(e, share), share, line, share=share)


def _ceiling_share(e: Evidence, ops: list[Op]) -> float | None:
    ideal = spent = 0.0
    for group in (group for op in ops for group in modelled(op, e.list_dtype) if group.is_leaf):
        gflops = reference_gflops(e.ceilings, group.work.dtype, e.on_device)
        if call_ms := ideal_ms(group.work, gflops, e.ceilings.memory_gbps):
            ideal = ideal + call_ms * group.inputs.calls
            spent = spent + group.inputs.total_ms
    return min(1.0, ideal / spent) if spent else None


def matmul_bound(e: Evidence) -> Finding | None:
    ops = e.ops(OpKind.PRODUCT)
    share = e.share(self_ms(ops))
    near = _ceiling_share(e, ops)
    if share < MOSTLY or near is None or near < NEAR_CEILING:
        return None
    message = (
        f"Matrix products are {text.percent(share)} of {e.whole}, at {text.percent(near)} of the machine's ceiling."
    )
    if in_double := remedies.float64_products_share(e):
        message += f" Products in float64 alone are {text.percent(in_double)}."
    remedy = remedies.less_arithmetic(e, share)
    return finding(e, "matmul_bound", message, remedy, share, e.line_calling(ops), share=share, ceiling_share=near)


def memory_bound(e: Evidence) -> Finding | None:
    ops = e.ops(OpKind.ELEMENTWISE)
    passes = [e.share(sum(i.self_ms for i in op.inputs if not is_overhead(e, op, i))) for op in ops]
    share = sum(passes)
    near = _ceiling_share(e, ops)
    if share < MOSTLY or near is None or near < NEAR_CEILING:
        return None
    message = f"Elementwise passes are {text.percent(share)} of {e.whole}, at {text.percent(near)} of memory bandwidth."
    remedy = remedies.fewer_passes(e, share, max(passes))
    return finding(e, "memory_bound", message, remedy, share, e.line_calling(ops), share=share, ceiling_share=near)


def _costliest_small_calls(e: Evidence) -> str:
    """An op and a shape that point at the loop, where no line does."""
    small = [(op, i) for op in e.step.ops for i in op.inputs if i.calls >= MANY_CALLS and is_overhead(e, op, i)]
    if not small or e.step.lines:
        return ""
    op, inputs = max(small, key=lambda pair: pair[1].self_ms)
    shapes = f" on {describe_inputs(inputs.dims)}" if tensor_shapes(inputs.dims) else ""
    return f", such as {text.count(round(inputs.calls))} of {text.code(op.name)}{shapes}"


def dispatch_bound(e: Evidence) -> Finding | None:
    step = e.step
    if e.on_device:
        calls = step.launches
        share = 1 - e.share(step.device_busy_ms or 0)
        if e.launching_share_of_idle < MOSTLY:
            return None
        if step.ranked_ms > SMALL_KERNEL_MS * calls and share < IDLE_AROUND_LARGE_KERNELS:
            return None
        base = "" if e.timing else f" ({text.duration(e.step_ms)}, without time queued behind other kernels)"
        message = (
            f"The device idles for {text.percent(share)} of {e.whole}{base}, "
            f"around {text.plural(round(calls, 1), 'kernel')} of {text.duration(step.ranked_ms / calls)} on average."
        )
    else:
        # Where the profiler's cost is still in the ops, it has added to the overhead and not to the work.
        share = 1 - sum(work_ms(e, op) for op in step.ops) / min(step.ranked_ms, e.step_ms)
        share = share * e.share(step.ranked_ms)
        calls = sum(op.calls for op in step.ops)
        message = f"Python and dispatch are about {text.percent(share)} of {e.whole}, "
        message += f"for {text.plural(round(calls), 'op call')}{_costliest_small_calls(e)}."
    if (share < MOSTLY and not _leads_the_work(e, share)) or share * e.step_ms < STEP_CALL_MS:
        return None
    line = None if e.on_device else _line_with_most_overhead(e)
    return finding(e, "dispatch_bound", message, remedies.fewer_calls(e, share), share, line, share=share, calls=calls)


def _leads_the_work(e: Evidence, share: float) -> bool:
    """Under half the step, it is trusted only where the profiler's cost has been removed."""
    if e.on_device or not e.step.adds_up or share < LEADING_DISPATCH_SHARE:
        return False
    return all(share > e.share(sum(work_ms(e, op) for op in e.ops(kind))) for kind in OpKind)


def _line_with_most_overhead(e: Evidence) -> Line | None:
    work_share = {op.name: work_ms(e, op) / op.self_ms for op in e.step.ops if op.self_ms}

    def overhead_ms(line: Line) -> float:
        if not line.ops:
            return line.ms - line.refresh_ms  # its ops may only be unknown, and a refresh is work
        return line.ms - sum(ms * work_share.get(name, 0) for name, ms in line.ops.items())

    return e.line_with_most(overhead_ms)


def _moves_data(inputs: OpInputs) -> bool:
    """Python numbers are wrapped and cast as tensors too, which is dispatch and not copying."""
    has_list = "TensorList" in inputs.types or list_shapes(inputs.dims)
    return inputs.dims is None or bool(has_list) or any(math.prod(shape) > 1 for shape in tensor_shapes(inputs.dims))


def copy_overhead(e: Evidence) -> Finding | None:
    by_op = {op.name: sum(i.self_ms for i in op.inputs if _moves_data(i)) for op in e.ops(OpKind.COPY, OpKind.INDEXING)}
    ms = sum(by_op.values())
    indexing_ms = self_ms(e.ops(OpKind.INDEXING))
    products_ms = self_ms(e.ops(OpKind.PRODUCT))
    if not ms or ms < COPY_SHARE_OF_OPS * self_ms(e.step.ops) or e.share(ms) < COPY_SHARE_OF_STEP:
        return None
    costliest = max(by_op, key=lambda name: by_op[name])
    message = f"Copies, casts and indexing are {text.percent(e.share(ms))} of {e.whole}, led by {text.code(costliest)}."
    if indexing_ms > ms / 2 and products_ms:
        message += f" Indexing takes {text.times(indexing_ms / products_ms)} the time of the matrix products."
    share = e.share(ms)
    line = e.line_calling([op for op in e.step.ops if op.name == costliest])
    remedy = remedies.fewer_copies(e, share, indexing_ms > ms / 2)
    return finding(e, "copy_overhead", message, remedy, share, line, share=share, indexing_ms=indexing_ms)
