"""The rule about a temporary that dwarfs the parameters and the state."""

from profiler_suite import text
from profiler_suite.analysis.events.temporaries import Temporary
from profiler_suite.analysis.findings.evidence import MOSTLY, TRIVIAL_SHARE, Evidence
from profiler_suite.analysis.ops.kinds import OpKind, base_name, op_kind
from profiler_suite.results.common import OUTSIDE_OPS, Finding

TIMED_SHARE = " Making and reading such tensors is"  # begins the one sentence that rests on times
# What making and reading a temporary looks like to the other rules.
_SYMPTOMS = ("memory_bound", "matmul_bound", "copy_overhead", "oversized_factor", "largest_cost")
_PRODUCTS = ("matmul", "outer", "ger", "tensordot")  # besides the ops that they call


def describe_temporary(temporary: Temporary) -> Finding:
    """Report a large temporary by its op and size, which is all that is known of one that was never allocated."""
    maker = "Code outside any op" if temporary.op == OUTSIDE_OPS else text.code(temporary.op)
    figures = {"temporary_bytes": float(temporary.n_bytes)}
    beside = "far more than the parameters and state"
    if temporary.held_bytes:
        figures["held_bytes"] = temporary.held_bytes
        beside = f"for {text.size(temporary.held_bytes)} of parameters and state"
    return Finding(
        id="large_temporary",
        message=f"{maker} makes a temporary of {text.size(temporary.n_bytes)}, {beside}.",
        remedy=f"{_advice(temporary.op)} This does not change the results, beyond round-off.",
        changes_results=False,
        evidence=figures,
        location=temporary.location,
    )


def _is_product(op: str) -> bool:
    return op_kind(op) is OpKind.PRODUCT or base_name(op) in _PRODUCTS


def _advice(op: str) -> str:
    if base_name(op) == "einsum":
        return (
            "Apply the factors to the gradient one at a time. Without the `opt_einsum` package, `einsum` multiplies "
            "from left to right, so put the gradient first."
        )
    if base_name(op) == "kron":
        return "Apply the factors to the gradient one at a time, and never form their product."
    if base_name(op) in ("diag", "diag_embed", "diagflat", "eye"):
        return "Keep the diagonal as a vector, and multiply by it elementwise."
    if _is_product(op):
        return "Regroup the products so that the long side is summed over first, as in `a @ (b.T @ x)`."
    return "Reduce before broadcasting, or compute the result a few rows at a time."


def with_large_temporary(evidence: Evidence, findings: list[Finding]) -> list[Finding]:
    """Put a large temporary, if the step has one, in the place of the findings that only describe its cost."""
    if (temporary := evidence.temporary) is None:
        return findings
    step = evidence.step
    result = describe_temporary(temporary)
    if line := next((line for line in step.lines if line.largest_allocation_bytes == temporary.n_bytes), None):
        result.location = line.location
    calls = (inputs for op in step.ops for inputs in op.inputs if (op.name, inputs.signature) in temporary.calls)
    share = evidence.share(sum(inputs.self_ms for inputs in calls)) if step.has_shapes else 0.0
    result.evidence["step_share"] = share
    if share >= TRIVIAL_SHARE:
        result.message += f"{TIMED_SHARE} {text.percent(share)} of {evidence.whole}."
        result.saving_ms = share * evidence.step_ms
        result.evidence["saving_share"] = share

    def is_symptom(finding: Finding) -> bool:
        has_exact_fix = _is_product(temporary.op) and finding.changes_results is False
        is_same_cost = share >= MOSTLY or (finding.location is not None and finding.location == result.location)
        return finding.id in _SYMPTOMS and is_same_cost and not has_exact_fix

    return [result, *(finding for finding in findings if not is_symptom(finding))]
