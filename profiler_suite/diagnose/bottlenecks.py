"""Rules about where a step's time goes."""

import math

from profiler_suite import text
from profiler_suite.diagnose.evidence import TRIVIAL_SHARE, Evidence, self_ms
from profiler_suite.diagnose.families import Family, family, is_foreach
from profiler_suite.diagnose.roofline import ideal_ms, modelled, peak_gflops
from profiler_suite.diagnose.slow_ops import reference_gflops
from profiler_suite.results.common import Finding, Op, OpInputs
from profiler_suite.trace.shapes import describe_inputs, dtype_of, list_shapes, tensor_shapes

MOSTLY = 0.5
NEARLY_ALL = 0.9
HALVED = 0.5  # what half the arithmetic, or half the bytes, saves
NEAR_CEILING = 0.3
FLOAT64_SHARE_OF_PRODUCTS = 0.25
IDLE_AROUND_LARGE_KERNELS = 0.8  # with less idle time, large kernels are not held up by their launches
SMALL_CALL_MS = 0.025
SMALL_KERNEL_MS = 0.05
STEP_CALL_MS = 0.1  # what calling any optimizer costs
PYTHON_PER_CALL_MS = 0.2
FEW_CALLS = 5
MANY_CALLS = 20
COPY_SHARE_OF_OPS = 0.25
COPY_SHARE_OF_STEP = 0.10


def refresh_dominates(e: Evidence) -> Finding | None:
    phases = {phase.name: e.share(phase.ms) for phase in e.step.phases}
    share = phases.pop("refresh", None)
    if e.timing and e.timing.refresh_ms is not None and e.period != 1:
        share = 1 - e.timing.plain_ms / e.timing.amortized_ms  # free of the profiler's overhead
    elif share is None:
        share = e.share(self_ms(e.ops(Family.DECOMPOSITION)))
    largest_other = (1 - share) * (max(phases.values()) / sum(phases.values()) if phases else 1)
    if share <= largest_other:
        return None
    how_often = {None: "as it fell in this window", 1: "run at every step"}.get(e.period, f"every {e.period} steps")
    costliest = next((op for op in e.step.ops if op.phase == "refresh"), next(iter(e.ops(Family.DECOMPOSITION)), None))
    whole = "the timed step" if e.timing and e.period != 1 else e.whole
    message = f"The refresh, {how_often}, is {text.percent(share)} of {whole}"
    message += f", led by {text.code(costliest.name)}." if costliest else "."
    remedy = "Refresh less often, or split the parameters into smaller blocks."
    return e.finding("refresh_dominates", message, remedy, True, share, share=share)


def _ceiling_share(e: Evidence, ops: list[Op]) -> float | None:
    ideal = spent = 0.0
    for group in (group for op in ops for group in modelled(op, e.list_dtype) if group.is_leaf):
        gflops = reference_gflops(e.ceilings, group.work.dtype, e.on_device)
        if call_ms := ideal_ms(group.work, gflops, e.ceilings.memory_gbps):
            ideal, spent = ideal + call_ms * group.inputs.calls, spent + group.inputs.total_ms
    return min(1.0, ideal / spent) if spent else None


def matmul_bound(e: Evidence) -> Finding | None:
    ops = e.ops(Family.PRODUCT)
    share, near = e.share(self_ms(ops)), _ceiling_share(e, ops)
    if share < MOSTLY or near is None or near < NEAR_CEILING:
        return None
    message = (
        f"Matrix products are {text.percent(share)} of {e.whole}, at {text.percent(near)} of the machine's ceiling."
    )
    remedy, saved = "Do less arithmetic: blocks of half the size need half of it.", HALVED * share
    in_double = e.share(sum(i.self_ms for op in ops for i in op.inputs if dtype_of(i.types) == "float64"))
    if in_double > FLOAT64_SHARE_OF_PRODUCTS * share and e.list_dtype != "float64":
        message += f" Products in float64 alone are {text.percent(in_double)}."
        remedy = "Multiply in float32, where the precision allows."
        wide, narrow = (peak_gflops(e.ceilings, dtype) for dtype in ("float64", "float32"))
        saved = in_double * (max(HALVED, 1 - wide / narrow) if wide and narrow else 1)
    return e.finding("matmul_bound", message, remedy, True, saved, share=share, ceiling_share=near)


def memory_bound(e: Evidence) -> Finding | None:
    ops = e.ops(Family.ELEMENTWISE)
    passes = [e.share(sum(i.self_ms for i in op.inputs if not _is_overhead(e, op, i))) for op in ops]
    share, near = sum(passes), _ceiling_share(e, ops)
    if share < MOSTLY or near is None or near < NEAR_CEILING:
        return None
    message = f"Elementwise passes are {text.percent(share)} of {e.whole}, at {text.percent(near)} of memory bandwidth."
    if max(passes) > NEARLY_ALL * share:
        remedy, changes_results, saved = (
            "Only fewer bytes help: keep the state in half precision.",
            True,
            HALVED * share,
        )
    else:
        remedy, changes_results = "Fuse the passes into one, with a fused kernel or `torch.compile`.", False
        saved = max(HALVED * share, share - max(passes))
    return e.finding("memory_bound", message, remedy, changes_results, saved, share=share, ceiling_share=near)


def _is_overhead(e: Evidence, op: Op, inputs: OpInputs) -> bool:
    if e.on_device:
        return False
    # On the CPU a foreach op only loops over the ops inside it.
    only_calls_others = is_foreach(op.name) and inputs.self_ms < NEARLY_ALL * inputs.total_ms
    return only_calls_others or family(op.name) is Family.BOOKKEEPING or inputs.self_ms < SMALL_CALL_MS * inputs.calls


def _work_ms(e: Evidence, op: Op) -> float:
    """An op's time without its overhead. A small call's work is what it would take at the ceilings."""
    work_ms = sum(inputs.self_ms for inputs in op.inputs if not _is_overhead(e, op, inputs))
    for group in modelled(op, e.list_dtype):
        if group.is_leaf and _is_overhead(e, op, group.inputs):
            ideal = ideal_ms(group.work, peak_gflops(e.ceilings, group.work.dtype), e.ceilings.memory_gbps)
            work_ms += min(group.inputs.self_ms, (ideal or 0) * group.inputs.calls)
    return work_ms


def _costliest_small_calls(e: Evidence) -> str:
    """An op and a shape that point at the loop."""
    small = [(op, i) for op in e.step.ops for i in op.inputs if i.calls >= MANY_CALLS and _is_overhead(e, op, i)]
    if not small:
        return ""
    op, inputs = max(small, key=lambda pair: pair[1].self_ms)
    shapes = f" on {describe_inputs(inputs.dims)}" if tensor_shapes(inputs.dims) else ""
    return f", such as {text.count(round(inputs.calls))} of {text.code(op.name)}{shapes}"


def dispatch_bound(e: Evidence) -> Finding | None:
    step = e.step
    if e.on_device:
        calls, share = step.launches, 1 - e.share(step.device_busy_ms or 0)
        if step.ranked_ms > SMALL_KERNEL_MS * calls and share < IDLE_AROUND_LARGE_KERNELS:
            return None
        base = "" if e.timing else f" ({text.duration(e.step_ms)}, without time queued behind other kernels)"
        message = (
            f"The device idles for {text.percent(share)} of {e.whole}{base}, "
            f"around {text.plural(round(calls, 1), 'kernel')} of {text.duration(step.ranked_ms / calls)} on average."
        )
    else:
        work_ms = sum(_work_ms(e, op) for op in step.ops)
        # The profiler adds to the overhead and not to the work, so the unprofiled step is the fairer base.
        calls, share = sum(op.calls for op in step.ops), 1 - work_ms / min(step.ranked_ms, e.step_ms)
        message = f"Python and dispatch are about {text.percent(share)} of {e.whole}, "
        message += f"for {text.plural(round(calls), 'op call')}{_costliest_small_calls(e)}."
    if share < MOSTLY or share * e.step_ms < STEP_CALL_MS:
        return None
    remedy = "Make fewer, larger calls: stack equal shapes, or use foreach ops, a fused kernel or `torch.compile`."
    if share * e.step_ms > PYTHON_PER_CALL_MS * max(calls, sum(op.calls for op in step.ops)):
        remedy = "That is more than dispatch explains: see what the host does, in the timeline or with py-spy."
    elif calls < FEW_CALLS:
        remedy = "There are few calls to merge, so this is mostly the fixed cost of a step."
    return e.finding("dispatch_bound", message, remedy, False, share, share=share, calls=calls)


def _moves_data(inputs: OpInputs) -> bool:
    """Python numbers are wrapped and cast as tensors too, which is dispatch and not copying."""
    has_list = "TensorList" in inputs.types or list_shapes(inputs.dims)
    return inputs.dims is None or bool(has_list) or any(math.prod(shape) > 1 for shape in tensor_shapes(inputs.dims))


def copy_overhead(e: Evidence) -> Finding | None:
    by_op = {op.name: sum(i.self_ms for i in op.inputs if _moves_data(i)) for op in e.ops(Family.COPY, Family.INDEXING)}
    ms, indexing_ms, products_ms = sum(by_op.values()), self_ms(e.ops(Family.INDEXING)), self_ms(e.ops(Family.PRODUCT))
    if not ms or ms < COPY_SHARE_OF_OPS * self_ms(e.step.ops) or e.share(ms) < COPY_SHARE_OF_STEP:
        return None
    costliest = max(by_op, key=lambda name: by_op[name])
    message = f"Copies, casts and indexing are {text.percent(e.share(ms))} of {e.whole}, led by {text.code(costliest)}."
    remedy = "Keep each tensor in the dtype and layout in which it is used, and update it in place."
    if indexing_ms > ms / 2:
        remedy = (
            "Store the tensors whole instead of gathering them by index "
            "(Distributed Shampoo: `use_symmetric_packing: false` in its `preconditioner_config`)."
        )
        if products_ms:
            message += f" Indexing takes {text.times(indexing_ms / products_ms)} the time of the matrix products."
    share = e.share(ms)
    return e.finding("copy_overhead", message, remedy, False, share, share=share, indexing_ms=indexing_ms)


def host_sync(e: Evidence) -> Finding | None:
    waits = e.step.host_waits
    if not waits or not e.step_ms:
        return None
    calls, ms = sum(wait.calls for wait in waits), sum(wait.ms for wait in waits)
    if ms < TRIVIAL_SHARE * e.step_ms:
        return None
    # A wait lasts as long as the device works, and that work remains. Only the device's idle time can be saved.
    idle = max(0.0, 1 - e.share(e.step.device_busy_ms or 0))
    message = (
        f"The host waits for the device {text.plural(round(calls, 2), 'time')} in {e.whole}, for {text.duration(ms)}, "
        f"longest in {text.code(waits[0].op)}."
    )
    remedy = "Keep values on the device: avoid `.item()`, `if tensor`, `nonzero` and blocking copies in the step."
    in_refresh = any(op.name == waits[0].op and op.phase == "refresh" and op.phase_share > MOSTLY for op in e.step.ops)
    if in_refresh or family(waits[0].op) is Family.DECOMPOSITION:
        remedy = "A decomposition and the checks on it must wait: make one batched call for all factors of a size."
    return e.finding("host_sync", message, remedy, False, idle, calls=calls, wait_ms=ms)
