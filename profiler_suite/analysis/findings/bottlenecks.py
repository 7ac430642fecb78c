"""Rules about where a step's time goes."""

import math
from collections import Counter
from collections.abc import Callable

from profiler_suite import text
from profiler_suite.analysis.findings import remedies, savings
from profiler_suite.analysis.findings.evidence import MOSTLY, SMALL_KERNEL_MS, TRIVIAL_SHARE, Evidence, led_by, self_ms
from profiler_suite.analysis.findings.remedies import Remedy, finding
from profiler_suite.analysis.findings.settings import MODEL_SLACK
from profiler_suite.analysis.findings.slow_ops import reference_gflops
from profiler_suite.analysis.findings.subclasses import subclass_sentence
from profiler_suite.analysis.findings.transfers import transfer_ms
from profiler_suite.analysis.ops.gram import long_grams
from profiler_suite.analysis.ops.kinds import OpKind
from profiler_suite.analysis.ops.shapes import describe_inputs, list_shapes, tensor_shapes
from profiler_suite.analysis.ops.work import ideal_ms, modelled_calls
from profiler_suite.config.schema import ITEM_BYTES
from profiler_suite.results.analysis import ParameterCost
from profiler_suite.results.common import Finding, Line, Op, OpInputs

NEAR_CEILING = 0.3
IDLE_AROUND_LARGE_KERNELS = 0.8  # with less idle time, large kernels are not held up by their launches
STEP_CALL_MS = 0.1  # what calling any optimizer costs
MANY_CALLS = 20
ROUNDS_TO_ALL = 0.995
LARGE_REFRESH_SHARE = 0.4  # with no scopes, all the rest of a step is one phase
LEADING_DISPATCH_SHARE = 0.35
COPY_SHARE_OF_OPS = 0.25
COPY_SHARE_OF_STEP = 0.10
OVERSIZED_SHARE = 0.7  # of the time or the state, taken by a few factors
FEW_SHARE = 0.25
FEW_AT_MOST = 5
MIN_TENSORS = 3
MIN_AXIS = 128  # the factor of a shorter axis costs little more than its dispatch
FACTOR_STATE_RATIO = 3.5  # elementwise state stays below this many times the parameter
_FACTOR_REMEDY = "Step them with a diagonal optimizer such as AdamW, or split each into smaller tensors."


def refresh_dominates(evidence: Evidence) -> Finding | None:
    """Detect a refresh that is a large part of the step, or larger than any other phase."""
    share = evidence.refresh_share
    others = [phase.ms for phase in evidence.step.phases if phase.name != "refresh"]
    if share <= min(LARGE_REFRESH_SHARE, (1 - share) * (max(others) / sum(others) if others else 1)):
        return None
    is_refresh = evidence.refresh_phase or evidence.period != 1  # the tables of phases know of no other
    message = f"{'The refresh' if is_refresh else 'Decomposing matrices'}, {_how_often(evidence)}, "
    timing, figures = evidence.timing, {}
    if timing and timing.refresh_ms and evidence.share(evidence.refresh_ms) < MOSTLY * share:
        # The profile lacks most of it, so only the timed steps have a figure for it.
        message += f"makes a step take {text.duration(timing.refresh_ms)} instead of {text.duration(timing.plain_ms)}"
    else:
        message += f"is {evidence.share_text(evidence.refresh_ms)}"
        figures = {"share": evidence.table_share(evidence.refresh_ms)}
    ops = [op for op in evidence.step.ops if op.phase == "refresh"] or evidence.ops(OpKind.DECOMPOSITION)
    ops.sort(key=lambda op: -op.self_ms * op.phase_share)
    message += f"{led_by(ops[0])}." if ops else "."
    line = evidence.line_with_most(lambda line: line.refresh_ms, evidence.refresh_ms)
    line = line or evidence.line_calling(ops[:1])
    remedy = remedies.cheaper_refresh(evidence, share)
    result = finding(evidence, "refresh_dominates", message, remedy, share, line, **figures)
    return remedies.with_stored_roots(evidence, result)


def _how_often(evidence: Evidence) -> str:
    if evidence.period is None:
        return "as it fell in this window"
    if not evidence.is_regular:
        return f"which comes irregularly, in about one step of {evidence.period}"
    return "at every step" if evidence.period == 1 else f"every {evidence.period} steps"


def _ceiling_share(evidence: Evidence, ops: list[Op]) -> float | None:
    """Return how near these ops run to the machine's ceilings, or None if that is unknown."""
    ideal = spent = 0.0
    for group in (group for op in ops for group in modelled_calls(op, evidence.list_dtype) if group.is_leaf):
        gflops = reference_gflops(evidence.ceilings, group.work.dtype, evidence.on_device)
        if call_ms := ideal_ms(group.work, gflops, evidence.ceilings.memory_gbps):
            ideal += call_ms * group.inputs.calls
            spent += group.inputs.total_ms
    return min(1.0, ideal / spent) if spent else None


def matmul_bound(evidence: Evidence) -> Finding | None:
    """Detect matrix products that are needlessly large, or that are most of the step and run near the ceiling."""
    ops = evidence.ops(OpKind.PRODUCT)
    ms = self_ms(ops)
    share = evidence.share(ms)
    near = _ceiling_share(evidence, ops)
    figures = {"share": evidence.table_share(ms)} | ({} if near is None else {"ceiling_share": near})
    grams = long_grams(evidence.step.ops) if evidence.optimizer else []
    long_ms, short_ms = sum(gram.ms for gram in grams), sum(gram.short_side_ms for gram in grams)
    if evidence.share(long_ms - short_ms) >= TRIVIAL_SHARE:
        long, short = grams[0].long, grams[0].short
        message = f"Matrix products are {evidence.share_text(ms)}. "
        message += f"They form a {text.shape((long, long))} Gram matrix on the long side of a "
        message += f"{text.shape((long, short))} matrix, where {text.shape((short, short))} would do."
        advice = "Use the short side: transpose a tall matrix before and after, or write `(X @ X.mT) @ X` as "
        advice += "`X @ (X.mT @ X)`. For a wide matrix, do the reverse."
        touched = savings.with_calls(evidence, evidence.share(long_ms))
        kept_share = MODEL_SLACK * evidence.share(short_ms) / touched
        remedy = Remedy(advice, touched, changes_results=False, kept_share=kept_share)
    elif share >= MOSTLY and near is not None and near >= NEAR_CEILING:
        message = evidence.cost_sentence("Matrix products are", ops)
        if in_double := remedies.float64_products_ms(evidence):
            message += f" Products in float64 alone are {text.percent(evidence.table_share(in_double))}."
        remedy = remedies.less_arithmetic(evidence, share)
    else:
        return None
    return finding(evidence, "matmul_bound", message, remedy, share, evidence.line_calling(ops), **figures)


def memory_bound(evidence: Evidence) -> Finding | None:
    """Detect a step that is mostly large elementwise passes, running near memory bandwidth."""
    ops = evidence.ops(OpKind.ELEMENTWISE)
    large_ms = sum(inputs.self_ms for op in ops for inputs in op.inputs if not evidence.is_overhead(op, inputs))
    near = _ceiling_share(evidence, ops)
    if evidence.share(large_ms) < MOSTLY or near is None or near < NEAR_CEILING:
        return None
    ms = self_ms(ops)
    share = evidence.share(ms)
    message = f"Elementwise passes are {evidence.share_text(ms)}, at {text.percent(near)} of memory bandwidth."
    remedy = remedies.fewer_passes(evidence, share, ops)
    figures = {"share": evidence.table_share(ms), "ceiling_share": near}
    return finding(evidence, "memory_bound", message, remedy, share, evidence.line_calling(ops), **figures)


def _costliest_small_calls(evidence: Evidence) -> str:
    """Name an op and a shape that point at the loop."""
    frequent = [(op, inputs) for op in evidence.step.ops for inputs in op.inputs if inputs.calls >= MANY_CALLS]
    small = [(op, inputs) for op, inputs in frequent if evidence.is_overhead(op, inputs)]
    if not small or subclass_sentence(evidence.step):
        return ""
    op, inputs = max(small, key=lambda pair: (bool(tensor_shapes(pair[1].dims)), pair[1].self_ms))
    shapes = f" on {describe_inputs(inputs.dims)}" if tensor_shapes(inputs.dims) else ""
    return f", such as {text.count(round(inputs.calls))} of {text.code(op.name)}{shapes}"


def dispatch_bound(evidence: Evidence) -> Finding | None:
    """Detect a step that goes on Python and dispatch, or in which the device idles between small kernels."""
    step = evidence.step
    line = None
    if evidence.on_device:
        calls = step.launches
        share = stated = 1 - evidence.share(step.device_busy_ms or 0)
        if evidence.launching_share_of_idle < MOSTLY:
            return None
        if step.ranked_ms > SMALL_KERNEL_MS * calls and share < IDLE_AROUND_LARGE_KERNELS:
            return None
        message = f"The device idles for {text.percent(share) if share < ROUNDS_TO_ALL else 'nearly all'} of "
        message += f"the {text.duration(evidence.step_ms)} that {evidence.whole} lasts there"
        mean_ms = step.ranked_ms / calls
        message += f", around {text.plural(round(calls, 1), 'kernel')} of {text.duration(mean_ms)} on average."
    else:
        # Where the profiler's cost is still in the ops, it has added to the overhead and not to the work.
        stated = 1 - sum(evidence.work_ms(op) for op in step.ops) / min(step.ranked_ms, evidence.step_ms)
        share = evidence.share(stated * step.ranked_ms)
        calls = sum(op.calls for op in step.ops)
        line = _line_with_most_overhead(evidence)
        amount = f"about {text.percent(stated)}" if stated < ROUNDS_TO_ALL else "nearly all"
        message = f"Python and dispatch are {amount} of {evidence.table_whole}, "
        message += f"for {text.plural(round(calls), 'op call')}{'' if line else _costliest_small_calls(evidence)}."
    if (share < MOSTLY and not _leads_the_work(evidence, share)) or share * evidence.step_ms < STEP_CALL_MS:
        return None
    message += subclass_sentence(step)
    remedy = remedies.less_python(evidence, share)
    return finding(evidence, "dispatch_bound", message, remedy, share, line, share=stated, calls=calls)


def _leads_the_work(evidence: Evidence, share: float) -> bool:
    """Tell whether overhead exceeds every kind of work. That is trusted only with the profiler's cost removed."""
    if evidence.on_device or not evidence.step.adds_up or share < LEADING_DISPATCH_SHARE:
        return False
    return all(share > evidence.share(sum(evidence.work_ms(op) for op in evidence.ops(kind))) for kind in OpKind)


def _line_with_most_overhead(evidence: Evidence) -> Line | None:
    work_share = {op.name: evidence.work_ms(op) / op.self_ms for op in evidence.step.ops if op.self_ms}

    def overhead_ms(line: Line) -> float:
        if not line.ops:
            return line.ms - line.refresh_ms  # its ops may only be unknown, and a refresh is work
        return line.ms - sum(ms * work_share.get(name, 0) for name, ms in line.ops.items())

    return evidence.line_with_most(overhead_ms)


def _moves_data(inputs: OpInputs) -> bool:
    """Tell whether the calls copy tensors. Wrapping and casting a Python number is dispatch, and not copying."""
    has_list = "TensorList" in inputs.types or list_shapes(inputs.dims)
    return inputs.dims is None or bool(has_list) or any(math.prod(shape) > 1 for shape in tensor_shapes(inputs.dims))


def copy_overhead(evidence: Evidence) -> Finding | None:
    """Detect copies, casts and indexing that take a large part of the ops and of the step."""
    ops = evidence.ops(OpKind.COPY, OpKind.INDEXING)
    by_op = {op.name: sum(inputs.self_ms for inputs in op.inputs if _moves_data(inputs)) for op in ops}
    by_op = {name: max(0.0, ms - transfer_ms(evidence.step, name)) for name, ms in by_op.items()}
    ms = sum(by_op.values())
    share = evidence.share(ms)
    indexing_ms = self_ms(evidence.ops(OpKind.INDEXING))
    products_ms = self_ms(evidence.ops(OpKind.PRODUCT))
    # Time that the profile lacks does not count against them: it is often their own, spent on fresh pages.
    seen_share = share if evidence.on_device else evidence.table_share(ms)
    if not ms or ms < COPY_SHARE_OF_OPS * self_ms(evidence.step.ops) or seen_share < COPY_SHARE_OF_STEP:
        return None
    costliest = max(by_op, key=lambda name: by_op[name])
    ops = [op for op in ops if by_op[op.name]]
    transfers_ms = sum(transfer_ms(evidence.step, op.name) for op in ops)
    table_ms = self_ms(ops) - transfers_ms
    message = f"Copies, casts and indexing{' within the device' if transfers_ms else ''} "
    message += f"are {evidence.share_text(table_ms)}, led by {text.code(costliest)}."
    if indexing_ms > ms / 2 and products_ms:
        message += f" Indexing takes {text.times(indexing_ms / products_ms)} the time of the matrix products."
    line = evidence.line_calling([op for op in ops if op.name == costliest])
    remedy = remedies.fewer_copies(evidence, share, indexing_ms > ms / 2)
    figures = {"share": evidence.table_share(table_ms), "indexing_ms": indexing_ms}
    return finding(evidence, "copy_overhead", message, remedy, share, line, **figures)


def oversized_factor(evidence: Evidence) -> Finding | None:
    """Detect a few large parameters whose factors take most of the time, or most of the state."""
    if not evidence.parameters:
        return _few_matrices(evidence)
    by_time = _few_parameters(evidence, "time", lambda cost: cost.ms or 0) if evidence.computes_factors else None
    return by_time or _few_parameters(evidence, "state", lambda cost: cost.state_bytes or 0)


def _few_parameters(evidence: Evidence, what: str, amount: Callable[[ParameterCost], float]) -> Finding | None:
    tensors = sum(cost.count for cost in evidence.parameters)
    total = sum(map(amount, evidence.parameters))
    allowed = min(FEW_AT_MOST, max(1, int(FEW_SHARE * tensors)))
    if tensors < MIN_TENSORS or not total:
        return None
    few: list[ParameterCost] = []
    for cost in sorted(evidence.parameters, key=lambda cost: -amount(cost) / cost.count):
        few.append(cost)
        share = sum(map(amount, few)) / total
        if share >= OVERSIZED_SHARE:
            break
    count = sum(cost.count for cost in few)
    item_bytes = max(4, ITEM_BYTES[evidence.list_dtype or "float32"])
    weight_bytes = item_bytes * sum(math.prod(cost.shape) * cost.count for cost in few)
    is_large = all(max(cost.shape, default=1) >= MIN_AXIS for cost in few)
    if not is_large or count > allowed or (what == "state" and share * total < FACTOR_STATE_RATIO * weight_bytes):
        return None
    names = ", ".join(f"{text.code(cost.name)} ({text.shape(cost.shape)})" for cost in few[:3])
    names += f" and {more} more" if (more := sum(cost.count for cost in few[3:])) else ""
    part = evidence.settings_for_cause("factors").part
    message = f"{count} of {tensors:,} tensors {'take' if count > 1 else 'takes'} {text.percent(share)} of "
    message += f"the parameters' {what}"
    message += f" in its {text.code(part)} part: {names}." if part else f": {names}."
    time_share = share if what == "time" and not part else evidence.share(sum(cost.ms or 0 for cost in few))
    remedy = Remedy(_FACTOR_REMEDY, time_share, changes_results=True, cause="factors")
    line = evidence.line_calling(evidence.ops(OpKind.DECOMPOSITION)) if what == "time" else None
    result = finding(evidence, "oversized_factor", message, remedy, time_share, line, share=share, tensors=count)
    if what == "state":  # what it saves is memory
        result.saving_ms = None
        result.evidence |= {"step_share": 0, "saving_share": 0}
    return result


def _few_matrices(evidence: Evidence) -> Finding | None:
    """Detect a few large factors in a trace, which names no parameters but sizes its decompositions."""
    ops = evidence.ops(OpKind.DECOMPOSITION)
    ms: Counter[int] = Counter()
    matrices: Counter[int] = Counter()
    for inputs in (inputs for op in ops for inputs in op.inputs if inputs.self_ms > inputs.total_ms / 2):
        for shape in tensor_shapes(inputs.dims)[:1]:
            ms.update({shape[-1]: inputs.self_ms})
            matrices.update({shape[-1]: inputs.calls * math.prod(shape[:-2])})
    if not ms:
        return None
    largest = max(ms)
    share = ms[largest] / self_ms(ops)
    rarity = matrices[largest] / matrices.total()
    if share < OVERSIZED_SHARE or rarity > FEW_SHARE:
        return None
    message = (
        f"Factors of size {largest} are {text.percent(rarity)} of those decomposed, "
        f"and take {text.percent(share)} of the time to decompose them."
    )
    step_share = evidence.share(ms[largest])
    saved_share = evidence.share(ms[largest] + self_ms(evidence.ops(OpKind.PRODUCT)))
    remedy = Remedy(_FACTOR_REMEDY, saved_share, changes_results=True, cause="factors")
    line = evidence.line_calling(ops)
    return finding(evidence, "oversized_factor", message, remedy, step_share, line, share=share, size=largest)
