"""Rules about where a step's time goes."""

import math
import re
from collections import Counter, defaultdict
from collections.abc import Callable

from profiler_suite import text
from profiler_suite.analysis.findings import remedies
from profiler_suite.analysis.findings.evidence import MOSTLY, SMALL_KERNEL_MS, Evidence, self_ms
from profiler_suite.analysis.findings.remedies import Remedy, finding
from profiler_suite.analysis.findings.slow_ops import reference_gflops
from profiler_suite.analysis.ops.kinds import OpKind, op_kind
from profiler_suite.analysis.ops.shapes import describe_inputs, list_shapes, tensor_shapes
from profiler_suite.analysis.ops.work import ideal_ms, modelled_calls
from profiler_suite.config.schema import ITEM_BYTES
from profiler_suite.results.analysis import ParameterCost
from profiler_suite.results.common import Finding, Line, Op, OpInputs

NEAR_CEILING = 0.3
IDLE_AROUND_LARGE_KERNELS = 0.8  # with less idle time, large kernels are not held up by their launches
STEP_CALL_MS = 0.1  # what calling any optimizer costs
MANY_CALLS = 20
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
_FACTOR_REMEDY = "Split them into smaller blocks, or give them a diagonal preconditioner."
MINOR_RATIO = 1.5  # a finding about a cost this many times smaller than the largest does not name the bottleneck
MISLEADING_RATIO = 2
_KIND_NAMES = {
    OpKind.PRODUCT: "matrix products",
    OpKind.DECOMPOSITION: "decompositions",
    OpKind.ELEMENTWISE: "elementwise passes",
    OpKind.COPY: "copies",
    OpKind.INDEXING: "indexing",
    OpKind.COMPILED: "compiled kernels",
    OpKind.COMMUNICATION: "communication",
}


def refresh_dominates(evidence: Evidence) -> Finding | None:
    """Detect a refresh that is a large part of the step, or larger than any other phase."""
    share = evidence.refresh_share
    others = [phase.ms for phase in evidence.step.phases if phase.name != "refresh"]
    if share <= min(LARGE_REFRESH_SHARE, (1 - share) * (max(others) / sum(others) if others else 1)):
        return None
    period = evidence.period
    how_often = {None: "as it fell in this window", 1: "run at every step"}.get(period, f"every {period} steps")
    ops = [op for op in evidence.step.ops if op.phase == "refresh"] or evidence.ops(OpKind.DECOMPOSITION)
    message = f"The refresh, {how_often}, is {text.percent(share)} of {evidence.whole}"
    message += f", led by {text.code(ops[0].name)}." if ops else "."
    line = evidence.line_with_most(lambda line: line.refresh_ms) or evidence.line_calling(ops[:1])
    remedy = remedies.cheaper_refresh(evidence, share)
    return finding(evidence, "refresh_dominates", message, remedy, share, line, share=share)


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
    """Detect a step that is mostly matrix products, running near the machine's ceiling."""
    ops = evidence.ops(OpKind.PRODUCT)
    share = evidence.share(self_ms(ops))
    near = _ceiling_share(evidence, ops)
    if share < MOSTLY or near is None or near < NEAR_CEILING:
        return None
    message = f"Matrix products are {text.percent(share)} of {evidence.whole}, "
    message += f"at {text.percent(near)} of the machine's ceiling."
    if in_double := remedies.float64_products_share(evidence):
        message += f" Products in float64 alone are {text.percent(in_double)}."
    remedy = remedies.less_arithmetic(evidence, share)
    line = evidence.line_calling(ops)
    return finding(evidence, "matmul_bound", message, remedy, share, line, share=share, ceiling_share=near)


def memory_bound(evidence: Evidence) -> Finding | None:
    """Detect a step that is mostly large elementwise passes, running near memory bandwidth."""
    ops = evidence.ops(OpKind.ELEMENTWISE)
    passes_ms = [sum(inputs.self_ms for inputs in op.inputs if not evidence.is_overhead(op, inputs)) for op in ops]
    passes = list(map(evidence.share, passes_ms))
    share = sum(passes)
    near = _ceiling_share(evidence, ops)
    if share < MOSTLY or near is None or near < NEAR_CEILING:
        return None
    message = f"Elementwise passes are {text.percent(share)} of {evidence.whole}, "
    message += f"at {text.percent(near)} of memory bandwidth."
    remedy = remedies.fewer_passes(evidence, share, max(passes))
    line = evidence.line_calling(ops)
    return finding(evidence, "memory_bound", message, remedy, share, line, share=share, ceiling_share=near)


def _costliest_small_calls(evidence: Evidence) -> str:
    """Name an op and a shape that point at the loop, where no line does."""
    frequent = [(op, inputs) for op in evidence.step.ops for inputs in op.inputs if inputs.calls >= MANY_CALLS]
    small = [(op, inputs) for op, inputs in frequent if evidence.is_overhead(op, inputs)]
    if not small or evidence.step.lines:
        return ""
    op, inputs = max(small, key=lambda pair: pair[1].self_ms)
    shapes = f" on {describe_inputs(inputs.dims)}" if tensor_shapes(inputs.dims) else ""
    return f", such as {text.count(round(inputs.calls))} of {text.code(op.name)}{shapes}"


def dispatch_bound(evidence: Evidence) -> Finding | None:
    """Detect a step that goes on Python and dispatch, or in which the device idles between small kernels."""
    step = evidence.step
    if evidence.on_device:
        calls = step.launches
        share = 1 - evidence.share(step.device_busy_ms or 0)
        if evidence.launching_share_of_idle < MOSTLY:
            return None
        if step.ranked_ms > SMALL_KERNEL_MS * calls and share < IDLE_AROUND_LARGE_KERNELS:
            return None
        message = f"The device idles for {text.percent(share)} of {evidence.whole}"
        if not evidence.timing:
            message += f" ({text.duration(evidence.step_ms)}, without time queued behind other kernels)"
        mean_ms = step.ranked_ms / calls
        message += f", around {text.plural(round(calls, 1), 'kernel')} of {text.duration(mean_ms)} on average."
    else:
        # Where the profiler's cost is still in the ops, it has added to the overhead and not to the work.
        share = 1 - sum(evidence.work_ms(op) for op in step.ops) / min(step.ranked_ms, evidence.step_ms)
        share *= evidence.share(step.ranked_ms)
        calls = sum(op.calls for op in step.ops)
        message = f"Python and dispatch are about {text.percent(share)} of {evidence.whole}, "
        message += f"for {text.plural(round(calls), 'op call')}{_costliest_small_calls(evidence)}."
    if (share < MOSTLY and not _leads_the_work(evidence, share)) or share * evidence.step_ms < STEP_CALL_MS:
        return None
    line = None if evidence.on_device else _line_with_most_overhead(evidence)
    remedy = remedies.fewer_calls(evidence, share)
    return finding(evidence, "dispatch_bound", message, remedy, share, line, share=share, calls=calls)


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
    ms = sum(by_op.values())
    share = evidence.share(ms)
    indexing_ms = self_ms(evidence.ops(OpKind.INDEXING))
    products_ms = self_ms(evidence.ops(OpKind.PRODUCT))
    if not ms or ms < COPY_SHARE_OF_OPS * self_ms(evidence.step.ops) or share < COPY_SHARE_OF_STEP:
        return None
    costliest = max(by_op, key=lambda name: by_op[name])
    message = f"Copies, casts and indexing are {text.percent(share)} of {evidence.whole}, "
    message += f"led by {text.code(costliest)}."
    if indexing_ms > ms / 2 and products_ms:
        message += f" Indexing takes {text.times(indexing_ms / products_ms)} the time of the matrix products."
    line = evidence.line_calling([op for op in ops if op.name == costliest])
    remedy = remedies.fewer_copies(evidence, share, indexing_ms > ms / 2)
    return finding(evidence, "copy_overhead", message, remedy, share, line, share=share, indexing_ms=indexing_ms)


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
    message = f"{count} of {tensors:,} tensors {'take' if count > 1 else 'takes'} {text.percent(share)} of the {what}"
    message += f" in its {text.code(part)} part: {names}." if part else f": {names}."
    time_share = share if what == "time" and not part else evidence.share(sum(cost.ms or 0 for cost in few))
    remedy = Remedy(_FACTOR_REMEDY, time_share, changes_results=True, cause="factors")
    line = evidence.line_calling(evidence.ops(OpKind.DECOMPOSITION)) if what == "time" else None
    result = finding(evidence, "oversized_factor", message, remedy, time_share, line, share=share, tensors=count)
    if what == "state":  # what it saves is memory
        result.saving_ms = None
        result.evidence["step_share"] = 0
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


def largest_cost(evidence: Evidence, named_share: float) -> Finding | None:
    """Name the largest cost, unless other findings are about nearly as much: `named_share` of the step."""
    step = evidence.step
    python_ms = 0 if evidence.on_device else step.outside_ops_ms
    if evidence.unseen_ms > step.ranked_ms:
        return _unseen(evidence)
    ops = step.ops
    if evidence.split and evidence.on_device:  # hidden collectives cost nothing, and the rest have their own rule
        ops = [op for op in ops if op_kind(op.name) is not OpKind.COMMUNICATION]
    if evidence.share(max(python_ms, self_ms(ops[:1]))) <= MINOR_RATIO * named_share:
        return None
    groups: dict[str, list[Op]] = defaultdict(list)
    for op in ops:
        groups[_KIND_NAMES.get(op_kind(op.name), text.code(op.name))].append(op)
    what = max(groups, key=lambda label: self_ms(groups[label]), default="")
    share = evidence.share(max(python_ms, self_ms(groups[what])))
    if groups[what] and self_ms(groups[what]) >= python_ms:
        remedy = remedies.for_ops(evidence, groups[what])
        line = evidence.line_calling(groups[what])
    else:
        what = "Python outside any op"
        remedy = remedies.fewer_calls(evidence, share)
        line = evidence.line_with_most(lambda line: line.ms - sum(line.ops.values()))
    line = line or next(iter(step.lines), None)
    message = f"The largest cost is {what}, at {text.percent(share)} of {evidence.whole}."
    message += _leaders(evidence, what, line)
    return finding(evidence, "largest_cost", message, remedy, share, line, share=share)


def costliest_line(evidence: Evidence) -> Finding | None:
    """Detect a step that does other work under the profiler, and name its costliest line instead of its ops."""
    step = evidence.step
    if evidence.on_device or step.remainder_ms is None or step.ranked_ms <= MISLEADING_RATIO * evidence.step_ms:
        return None
    if not (line := evidence.line_with_most(lambda line: line.ms)):
        return None
    message = f"Its costliest line takes {text.percent(line.share)} of {evidence.whole}. Its ops are no guide, "
    message += f"since they take {text.times(step.ranked_ms / evidence.step_ms)} as long under the profiler."
    remedy = Remedy("Do that line's work less often, or on less data.", line.share)
    return finding(evidence, "largest_cost", message, remedy, line.share, line, share=line.share)


def _unseen(evidence: Evidence) -> Finding:
    share = evidence.share(evidence.unseen_ms)
    message = f"Its largest cost is unknown: {text.percent(share)} of {evidence.whole} "
    message += "is time that the profiled steps lack."
    advice = "If some steps do rare work, profile more of them (`--steps`), or state the `period` in the config."
    return finding(evidence, "largest_cost", message, Remedy(advice, share), share, None, share=share)


def _leaders(evidence: Evidence, what: str, located: Line | None) -> str:
    """Name the costliest phase, op and line, where the finding does not name them already."""
    step = evidence.step
    leaders = []
    if step.phases and step.phases[0].name != "other":
        leaders.append((f"phase is {step.phases[0].name}", evidence.share(step.phases[0].ms)))
    if step.ops and (name := text.code(step.ops[0].name)) != what:
        leaders.append((f"op is {name}", evidence.share(step.ops[0].self_ms)))
    if (line := evidence.line_with_most(lambda line: line.ms)) and line is not located:
        leaders.append(("line is " + text.code(re.split(r"[/\\]", line.location)[-1]), line.share))
    each = [f"the costliest {leader} ({text.percent(share)})" for leader, share in leaders]
    return f" T{text.listed(each)[1:]}." if each else ""
