"""What to do about each cause, given what the optimizer does already, and the most that it could save.

A bound covers all the time that its remedy can touch, which is often more than the cost that the finding names:
one fused kernel also does away with the calls, the temporaries and the copies around the passes.
"""

from collections.abc import Callable
from dataclasses import KW_ONLY, dataclass

from profiler_suite import text
from profiler_suite.analysis.findings.evidence import MOSTLY, NEARLY_ALL, Evidence, is_in_refresh, self_ms, total_ms
from profiler_suite.analysis.findings.settings import Cause, Setting, as_yaml, settings_for
from profiler_suite.analysis.ops.kinds import FUSED_OPTIMIZERS, OpKind, base_name, is_foreach, op_kind
from profiler_suite.analysis.ops.shapes import dtype_of
from profiler_suite.results.common import TF32, Finding, Line, Op

FLOAT64_SHARE_OF_PRODUCTS = 0.25
PYTHON_PER_CALL_MS = 0.2
TF32_GAIN = 1.5
FEW_CALLS = 5
ITEM_SHARE_OF_CALLS = 0.2
COMPILED_SHARE = 0.3
MIN_PASSES = 3  # any step reads the gradients, and reads and writes the parameters
_EFFECT_ON_RESULTS = {
    True: " This changes the results, so check convergence.",
    False: " This does not change the results, beyond round-off.",
    None: "",
}
_MERGEABLE = (OpKind.ELEMENTWISE, OpKind.COPY, OpKind.INDEXING, OpKind.BOOKKEEPING, OpKind.COMPILED)


@dataclass(frozen=True)
class Remedy:
    """Advice, and the most that following it could save."""

    advice: str
    saved_share: float  # of the step, at most
    _: KW_ONLY
    changes_results: bool | None = None  # None: it depends
    cause: Cause | None = None  # whose settings take the advice's place, where the optimizer has any


def finding(
    evidence: Evidence, id: str, message: str, remedy: Remedy, step_share: float, line: Line | None, **figures: float
) -> Finding:
    """Build a finding. If the optimizer has settings for the remedy's cause, they are advised instead.

    `step_share` is the share of the step that the named cost takes, and `figures` are stored as its evidence.
    """
    advice = remedy.advice
    changes_results = remedy.changes_results
    current = evidence.settings_for_cause(remedy.cause)
    settings = settings_for(remedy.cause, current)
    # One line may run several ops, and a change to it can do away with them all. On a device they may only be hidden.
    saved_share = max(remedy.saved_share, line.share if line and not evidence.on_device else 0)
    if advised := [setting for setting in settings if not setting.needs_trial and _fits(evidence, setting)]:
        choices = " or ".join(f"`{as_yaml(setting.options)}`" for setting in advised)
        where = f" in its {text.code(current.part)} part" if current.part else ""
        advice = f"Set {choices}{where}."
        changes_results = advised[0].changes_results
        saved_share = max(saved_share, *(_saved_by(evidence, setting) for setting in settings))
    return Finding(
        id=id,
        message=message,
        remedy=advice + _EFFECT_ON_RESULTS[changes_results],
        saving_ms=min(1.0, saved_share) * evidence.step_ms,
        changes_results=changes_results,
        evidence={"step_share": step_share, **figures},
        location=line.location if line else None,
        cause=remedy.cause if advised else None,
    )


def _fits(evidence: Evidence, setting: Setting) -> bool:
    """Tell whether a setting would act: `foreach: null` may mean yes, and only factors get cheaper in blocks."""
    if setting.options.get("foreach"):
        return not any(is_foreach(op.name) for op in evidence.step.ops)
    return "max_preconditioner_dim" not in setting.options or evidence.computes_factors


def _saved_by(evidence: Evidence, setting: Setting) -> float:
    if setting.reach == "step":
        return (1 - _unavoidable_share(evidence)) * (1 - setting.kept_share)
    return _mergeable_share(evidence) if setting.reach == "calls" else evidence.refresh_share


def _unavoidable_share(evidence: Evidence) -> float:
    gbps = max(evidence.ceilings.cache_gbps or 0, evidence.ceilings.memory_gbps or 0)
    return min(1.0, evidence.share(MIN_PASSES * evidence.parameter_bytes / gbps / 1e6)) if gbps else 0.0


def _mergeable_share(evidence: Evidence) -> float:
    """Return the share that merging calls can touch, which is all but the large products and decompositions."""
    kept_ms = sum(evidence.large_calls_ms(op) for op in evidence.step.ops if op_kind(op.name) not in _MERGEABLE)
    return 1 - max(evidence.share(kept_ms + evidence.unseen_ms), _unavoidable_share(evidence))


def _around_ops_share(evidence: Evidence) -> float:
    """Return the share of allocations and Python, which go with whatever work is removed."""
    return evidence.share(evidence.step.outside_ops_ms + self_ms(evidence.ops(OpKind.BOOKKEEPING)))


def _leads(evidence: Evidence, is_meant: Callable[[Op], bool]) -> bool:
    """Tell whether such ops, with the ops inside them, take most of all op time."""
    return sum(total_ms(op) for op in evidence.step.ops if is_meant(op)) > MOSTLY * self_ms(evidence.step.ops)


def _is_one_kernel(evidence: Evidence) -> bool:
    """Tell whether the update is a fused kernel. Beside products, such a kernel is another part's."""
    return any(base_name(op.name) in FUSED_OPTIMIZERS for op in evidence.step.ops) and not evidence.ops(OpKind.PRODUCT)


def _is_compiled(evidence: Evidence) -> bool:
    by_lines = sum(line.share for line in evidence.step.lines if line.compiled) > COMPILED_SHARE
    return by_lines or _leads(evidence, lambda op: op_kind(op.name) is OpKind.COMPILED)


def fewer_calls(evidence: Evidence, share: float) -> Remedy:
    calls = max(evidence.step.launches, sum(op.calls for op in evidence.step.ops))
    merged_share = max(share, _mergeable_share(evidence))
    if _is_compiled(evidence):
        advice = (
            "It is compiled already: enter compiled code once a step, with few tensors and little Python around it."
        )
        return Remedy(advice, merged_share, changes_results=False)
    if share * evidence.step_ms > PYTHON_PER_CALL_MS * calls:
        advice = "That is more than dispatch explains: see what the host does, in the timeline or with py-spy."
        if evidence.step.lines and not evidence.on_device:
            advice = "That is plain Python, another library or a wait: do it once, less often, or with torch's ops."
        return Remedy(advice, share)
    if _is_one_kernel(evidence):
        advice = "The update is one kernel already, so only fewer, larger tensors shrink the work around it."
        return Remedy(advice, share)
    if evidence.settings_for_cause("calls").values.get("batch_blocks"):
        advice = "Equal shapes are batched already, so only fewer tensors, of fewer distinct shapes, make fewer calls."
        return Remedy(advice, share)
    if evidence.on_device and _leads(evidence, lambda op: op_kind(op.name) is OpKind.DECOMPOSITION):
        advice = "The decompositions launch these kernels themselves, so refresh less often or use fewer factors."
        return Remedy(advice, share, changes_results=True, cause="refresh")
    if calls < FEW_CALLS:
        return Remedy("There are few calls to merge, so this is mostly the fixed cost of a step.", share, cause="calls")
    if sum(op.calls for op in evidence.step.ops if op.name == "aten::item") > ITEM_SHARE_OF_CALLS * calls:
        advice = "Work on whole tensors, and do not read their elements one by one with `.item()`."
    elif _leads(evidence, lambda op: is_foreach(op.name)):
        advice = "Make fewer, larger calls: stack equal shapes, or use a fused kernel or `torch.compile`."
    else:
        advice = "Make fewer, larger calls: stack equal shapes, or use foreach ops, a fused kernel or `torch.compile`."
    return Remedy(advice, merged_share, changes_results=False, cause="calls")


def fewer_passes(evidence: Evidence, share: float, largest_pass_share: float) -> Remedy:
    if _is_one_kernel(evidence) or _is_compiled(evidence):
        return Remedy("Only fewer bytes help: keep the state in half precision.", share, changes_results=True)
    if largest_pass_share > NEARLY_ALL * share:
        advice = "Make fewer passes over the data, or keep the state in half precision."
        return Remedy(advice, share + _around_ops_share(evidence), changes_results=True, cause="passes")
    advice = "Fuse the passes into one, with a fused kernel or `torch.compile`."
    saved_share = max(share - _unavoidable_share(evidence), _mergeable_share(evidence))
    return Remedy(advice, saved_share, changes_results=False, cause="passes")


def fewer_copies(evidence: Evidence, share: float, mostly_indexing: bool) -> Remedy:
    saved_share = share + _around_ops_share(evidence)
    if not mostly_indexing:
        advice = "Keep each tensor in the dtype and layout in which it is used, and update it in place."
        return Remedy(advice, saved_share, changes_results=False, cause="copies")
    advice = "Store the tensors whole instead of gathering them by index."
    if "DistributedShampoo" in evidence.optimizer:
        advice = "Keep the factors whole, at twice their memory: "
        advice += "`use_symmetric_packing=False` in `preconditioner_config`."
    return Remedy(advice, saved_share, changes_results=False)


def float64_products_share(evidence: Evidence) -> float:
    """Return the share of products in float64; or zero, if they are few or the parameters need them."""
    ops = evidence.ops(OpKind.PRODUCT)
    ms = _ms_in_dtype(ops, "float64")
    is_avoidable = ms > FLOAT64_SHARE_OF_PRODUCTS * self_ms(ops) and evidence.list_dtype != "float64"
    return evidence.share(ms) if is_avoidable else 0.0


def _ms_in_dtype(ops: list[Op], dtype: str) -> float:
    return sum(inputs.self_ms for op in ops for inputs in op.inputs if dtype_of(inputs.types) == dtype)


def less_arithmetic(evidence: Evidence, share: float) -> Remedy:
    beside_share = evidence.share(self_ms(evidence.ops(OpKind.COPY))) + _around_ops_share(evidence)
    if in_double := float64_products_share(evidence):
        advice = "Multiply in float32, where the precision allows."
        return Remedy(advice, in_double + beside_share, changes_results=True)
    gflops = evidence.ceilings.matmul_gflops
    ops = evidence.ops(OpKind.PRODUCT)
    single_ms = _ms_in_dtype(ops, "float32")
    if gflops.get(TF32, 0) > TF32_GAIN * gflops.get("float32", 0) > 0 and single_ms > MOSTLY * self_ms(ops):
        advice = "Let the tensor cores multiply, with fewer digits: `tf32: true`."
        return Remedy(advice, evidence.share(single_ms), changes_results=True)
    if "muon" in evidence.optimizer.lower():
        advice = "Take fewer Newton-Schulz steps, or orthogonalize fewer or smaller matrices."
    elif evidence.computes_factors:
        advice = "Do less arithmetic: blocks of half the size need half of it."
    else:
        advice = (
            "Do less arithmetic. It is safe to reuse products that do not change, and to skip entries that go unused. "
            "Beyond that, multiply fewer or smaller matrices."
        )
    return Remedy(advice, share + beside_share, changes_results=True, cause="products")


def cheaper_refresh(evidence: Evidence, share: float) -> Remedy:
    advice = "Refresh less often, or split the parameters into smaller blocks."
    if evidence.period == 1:
        advice = "Do this work every few steps and reuse its result, or do it on smaller matrices."
    elif not evidence.ops(OpKind.DECOMPOSITION, OpKind.PRODUCT):
        advice = "Do the periodic work less often, or on less data."
    around = _around_ops_share(evidence) if evidence.period == 1 else 0
    return Remedy(advice, max(share, evidence.refresh_share) + around, changes_results=True, cause="refresh")


def for_ops(evidence: Evidence, ops: list[Op]) -> Remedy:
    """Return the remedy for ops of one kind, costliest first, that are too small a part for that kind's rule."""
    kind = op_kind(ops[0].name)
    share = evidence.share(self_ms(ops))
    if kind is OpKind.DECOMPOSITION or is_in_refresh(ops[0]):
        return cheaper_refresh(evidence, share)
    if kind is OpKind.BOOKKEEPING or sum(map(evidence.large_calls_ms, ops)) < MOSTLY * self_ms(ops):
        return fewer_calls(evidence, share)
    if kind is OpKind.PRODUCT:
        return less_arithmetic(evidence, share)
    if kind is OpKind.ELEMENTWISE:
        return fewer_passes(evidence, share, evidence.share(ops[0].self_ms))
    if kind in (OpKind.COPY, OpKind.INDEXING):
        both_share = evidence.share(self_ms(evidence.ops(OpKind.COPY, OpKind.INDEXING)))
        return fewer_copies(evidence, both_share, mostly_indexing=kind is OpKind.INDEXING)
    advice = "Do this work less often or on less data, or find a cheaper op that gives what is needed."
    if kind is OpKind.COMPILED:
        advice = "Profile it uncompiled to see what this work is; then do less of it, or keep the state in fewer bytes."
    # It may be one of several ops inside the one that the author calls.
    with_children = evidence.share(max(map(total_ms, evidence.step.ops)))
    return Remedy(advice, max(with_children, share) + _around_ops_share(evidence))
