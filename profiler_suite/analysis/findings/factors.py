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


def oversized_factor(e: Evidence) -> Finding | None:
    if e.parameters:
        found = _few_parameters(e, "time", lambda cost: cost.ms) if e.computes_factors else None
        return found or _few_parameters(e, "state", lambda cost: cost.state_bytes)
    return _few_matrices(e)


def _few_parameters(e: Evidence, what: str, amount: Callable[[ParameterCost], float | None]) -> Finding | None:
    tensors = sum(cost.count for cost in e.parameters)
    total = sum(amount(cost) or 0 for cost in e.parameters)
    allowed = min(FEW_AT_MOST, max(1, int(FEW_SHARE * tensors)))
    if tensors < MIN_TENSORS or not total:
        return None
    few: list[ParameterCost] = []
    for cost in sorted(e.parameters, key=lambda cost: -(amount(cost) or 0) / cost.count):
        few.append(cost)
        share = sum(amount(cost) or 0 for cost in few) / total
        if share >= MOST:
            break
    count = sum(cost.count for cost in few)
    weights = sum(math.prod(cost.shape) * cost.count for cost in few) * max(4, ITEM_BYTES[e.list_dtype or "float32"])
    is_large = all(max(cost.shape, default=1) >= MIN_AXIS for cost in few)
    if not is_large or count > allowed or (what == "state" and share * total < FACTOR_STATE_RATIO * weights):
        return None
    names = ", ".join(f"{text.code(cost.name)} ({text.shape(cost.shape)})" for cost in few[:3])
    names += f" and {more} more" if (more := sum(cost.count for cost in few[3:])) else ""
    part = e.settings_for_cause("factors").part
    message = f"{count} of {tensors:,} tensors {'take' if count > 1 else 'takes'} {text.percent(share)} of the {what}"
    message += f" in its {text.code(part)} part: " if part else ": "
    time_share = share if what == "time" and not part else e.share(sum(cost.ms or 0 for cost in few))
    remedy = Remedy("factors", _REMEDY, True, time_share)
    line = e.line_calling(e.ops(OpKind.DECOMPOSITION))
    found = finding(e, "oversized_factor", f"{message}{names}.", remedy, time_share, line, share=share, tensors=count)
    if what == "state":  # what it saves is memory
        found.saving_ms = None
        found.location = None
        found.evidence["step_share"] = 0
    return found


def _few_matrices(e: Evidence) -> Finding | None:
    """A trace has no parameter names, but its decompositions have sizes."""
    ops = e.ops(OpKind.DECOMPOSITION)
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
    remedy = Remedy("factors", _REMEDY, True, e.share(ms[largest] + self_ms(e.ops(OpKind.PRODUCT))))
    line = e.line_calling(ops)
    return finding(e, "oversized_factor", message, remedy, e.share(ms[largest]), line, share=share, size=largest)
