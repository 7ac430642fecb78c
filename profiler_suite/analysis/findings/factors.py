"""The rule for a few factors that cost most of the time or memory."""

import math
from collections import Counter
from collections.abc import Callable

from profiler_suite import text
from profiler_suite.analysis.events.shapes import tensor_shapes
from profiler_suite.analysis.findings.evidence import Evidence, self_ms
from profiler_suite.analysis.findings.remedies import Remedy, finding
from profiler_suite.analysis.op_kinds import OpKind
from profiler_suite.config.schema import ITEM_BYTES
from profiler_suite.results.analysis import ParameterCost
from profiler_suite.results.common import Finding

MOST = 0.7
FEW_SHARE = 0.25
FEW_AT_MOST = 5
MIN_TENSORS = 3
MIN_AXIS = 128  # the factor of a shorter axis costs little more than its dispatch
FACTOR_STATE_RATIO = 3.5  # elementwise state stays below this many times the parameter
_REMEDY = "Split them into smaller blocks, or give them a diagonal preconditioner."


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
        if share >= MOST:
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
    remedy = Remedy(_REMEDY, time_share, changes_results=True, cause="factors")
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
    if share < MOST or rarity > FEW_SHARE:
        return None
    message = (
        f"Factors of size {largest} are {text.percent(rarity)} of those decomposed, "
        f"and take {text.percent(share)} of the time to decompose them."
    )
    step_share = evidence.share(ms[largest])
    saved_share = evidence.share(ms[largest] + self_ms(evidence.ops(OpKind.PRODUCT)))
    remedy = Remedy(_REMEDY, saved_share, changes_results=True, cause="factors")
    line = evidence.line_calling(ops)
    return finding(evidence, "oversized_factor", message, remedy, step_share, line, share=share, size=largest)
