"""What to do about each cause, given what the optimizer does already, and the most that it could save.

A bound covers all the time that its remedy can touch, which is often more than the cost that the finding names:
one fused kernel also does away with the calls, the temporaries and the copies around the passes.
"""

from collections.abc import Callable
from dataclasses import dataclass

from profiler_suite import text
from profiler_suite.analysis.events.shapes import dtype_of
from profiler_suite.analysis.findings.evidence import Evidence, self_ms
from profiler_suite.analysis.findings.overhead import NEARLY_ALL, large_calls_ms
from profiler_suite.analysis.findings.settings import Cause, Setting, as_yaml, settings_for
from profiler_suite.analysis.op_kinds import FUSED_OPTIMIZERS, OpKind, base_name, is_foreach, op_kind
from profiler_suite.results.common import TF32, Finding, Line, Op

KEEPS_RESULTS = "This does not change the results, beyond round-off."
CHANGES_RESULTS = "This changes the results, so check convergence."
MOSTLY = 0.5
FLOAT64_SHARE_OF_PRODUCTS = 0.25
PYTHON_PER_CALL_MS = 0.2
TF32_GAIN = 1.5
FEW_CALLS = 5
ITEM_SHARE_OF_CALLS = 0.2
COMPILED_SHARE = 0.3
LEAST_PASSES = 3  # any step reads the gradients, and reads and writes the parameters
_MERGEABLE = (OpKind.ELEMENTWISE, OpKind.COPY, OpKind.INDEXING, OpKind.BOOKKEEPING, OpKind.COMPILED)


@dataclass(frozen=True)
class Remedy:
    cause: Cause | None  # whose settings take its place, where the optimizer has any
    advice: str
    changes_results: bool | None
    saved_share: float


def finding(
    e: Evidence, id: str, message: str, remedy: Remedy, step_share: float, line: Line | None, **evidence: float
) -> Finding:
    """`step_share` is what the cost that it names is of the step."""
    advice = remedy.advice
    changes_results = remedy.changes_results
    current_settings = e.settings_for_cause(remedy.cause)
    settings = settings_for(remedy.cause, current_settings)
    if advised := [setting for setting in settings if not setting.needs_trial and _fits(e, setting)]:
        choices = " or ".join(f"`{as_yaml(setting.options)}`" for setting in advised)
        where = f" in its {text.code(current_settings.part)} part" if current_settings.part else ""
        advice = f"Set {choices}{where}."
        changes_results = advised[0].changes_results
    # One line may run several ops, and a change to it can do away with them all. On a device they may only be hidden.
    line_share = line.share if line and not e.on_device else 0
    saved_share = max([remedy.saved_share, line_share, *(_saved_by(e, one) for one in settings if advised)])
    return Finding(
        id=id,
        message=message,
        remedy=advice + {True: f" {CHANGES_RESULTS}", False: f" {KEEPS_RESULTS}", None: ""}[changes_results],
        saving_ms=min(1.0, saved_share) * e.step_ms,
        changes_results=changes_results,
        evidence={"step_share": step_share, **evidence},
        location=line.location if line else None,
        cause=remedy.cause if advised else None,
    )


def _fits(e: Evidence, setting: Setting) -> bool:
    """An option's value does not tell all: `foreach: null` may mean yes, and only factors get cheaper in blocks."""
    if setting.options.get("foreach"):
        return not any(is_foreach(op.name) for op in e.step.ops)
    return "max_preconditioner_dim" not in setting.options or e.computes_factors


def _saved_by(e: Evidence, setting: Setting) -> float:
    reach = {"calls": _mergeable_share(e), "refresh": e.refresh_share, "step": 1 - _least_share(e)}[setting.reach]
    return reach * (1 - setting.kept_share)


def _least_share(e: Evidence) -> float:
    gbps = max(e.ceilings.cache_gbps or 0, e.ceilings.memory_gbps or 0)
    return min(1.0, e.share(LEAST_PASSES * e.parameter_bytes / gbps / 1e6)) if gbps else 0.0


def _mergeable_share(e: Evidence) -> float:
    """Merging calls leaves the large products and decompositions as they are."""
    kept_ms = sum(large_calls_ms(e, op) for op in e.step.ops if op_kind(op.name) not in _MERGEABLE)
    return 1 - max(e.share(kept_ms + e.unseen_ms), _least_share(e))


def _around_ops_share(e: Evidence) -> float:
    """Whatever goes takes its allocations and its Python with it."""
    return e.share(e.step.outside_ops_ms + self_ms(e.ops(OpKind.BOOKKEEPING)))


def _leads(e: Evidence, is_meant: Callable[[Op], bool]) -> bool:
    def total_ms(op: Op) -> float:
        return sum(inputs.total_ms for inputs in op.inputs)

    return sum(total_ms(op) for op in e.step.ops if is_meant(op)) > MOSTLY * self_ms(e.step.ops)


def _is_one_kernel(e: Evidence) -> bool:
    """Beside products, the fused kernel is another part's."""
    return any(base_name(op.name) in FUSED_OPTIMIZERS for op in e.step.ops) and not e.ops(OpKind.PRODUCT)


def _is_compiled(e: Evidence) -> bool:
    by_lines = sum(line.share for line in e.step.lines if line.compiled) > COMPILED_SHARE
    return by_lines or _leads(e, lambda op: op_kind(op.name) is OpKind.COMPILED)


def fewer_calls(e: Evidence, share: float) -> Remedy:
    calls = max(e.step.launches, sum(op.calls for op in e.step.ops))
    if _is_compiled(e):
        advice = (
            "It is compiled already: enter compiled code once a step, with few tensors and little Python around it."
        )
        return Remedy(None, advice, False, max(share, _mergeable_share(e)))
    if share * e.step_ms > PYTHON_PER_CALL_MS * calls:
        advice = "That is more than dispatch explains: see what the host does, in the timeline or with py-spy."
        if e.step.lines and not e.on_device:
            advice = "That is plain Python, another library or a wait: do it once, less often, or with torch's ops."
        return Remedy(None, advice, None, share)
    if _is_one_kernel(e):
        advice = "The update is one kernel already, so only fewer, larger tensors shrink the work around it."
        return Remedy(None, advice, None, share)
    if e.settings_for_cause("calls").values.get("batch_blocks"):
        advice = "Equal shapes are batched already, so only fewer tensors, of fewer distinct shapes, make fewer calls."
        return Remedy(None, advice, None, share)
    if e.on_device and _leads(e, lambda op: op_kind(op.name) is OpKind.DECOMPOSITION):
        advice = "The decompositions launch these kernels themselves, so refresh less often or use fewer factors."
        return Remedy("refresh", advice, True, share)
    if calls < FEW_CALLS:
        return Remedy("calls", "There are few calls to merge, so this is mostly the fixed cost of a step.", None, share)
    if sum(op.calls for op in e.step.ops if op.name == "aten::item") > ITEM_SHARE_OF_CALLS * calls:
        advice = "Work on whole tensors, and do not read their elements one by one with `.item()`."
    elif _leads(e, lambda op: is_foreach(op.name)):
        advice = "Make fewer, larger calls: stack equal shapes, or use a fused kernel or `torch.compile`."
    else:
        advice = "Make fewer, larger calls: stack equal shapes, or use foreach ops, a fused kernel or `torch.compile`."
    return Remedy("calls", advice, False, max(share, _mergeable_share(e)))


def fewer_passes(e: Evidence, share: float, largest_pass_share: float) -> Remedy:
    if _is_one_kernel(e) or _is_compiled(e):
        return Remedy(None, "Only fewer bytes help: keep the state in half precision.", True, share)
    if largest_pass_share > NEARLY_ALL * share:
        advice = "Make fewer passes over the data, or keep the state in half precision."
        return Remedy("passes", advice, True, share + _around_ops_share(e))
    advice = "Fuse the passes into one, with a fused kernel or `torch.compile`."
    return Remedy("passes", advice, False, max(share - _least_share(e), _mergeable_share(e)))


def fewer_copies(e: Evidence, share: float, mostly_indexing: bool) -> Remedy:
    advice = "Keep each tensor in the dtype and layout in which it is used, and update it in place."
    if mostly_indexing and "DistributedShampoo" in e.optimizer:
        advice = (
            "Keep the factors whole, at twice their memory: `use_symmetric_packing=False` in `preconditioner_config`."
        )
    elif mostly_indexing:
        advice = "Store the tensors whole instead of gathering them by index."
    return Remedy(None if mostly_indexing else "copies", advice, False, share + _around_ops_share(e))


def float64_products_share(e: Evidence) -> float:
    """Zero where they are few, or the parameters need them."""
    ops = e.ops(OpKind.PRODUCT)
    ms = sum(inputs.self_ms for op in ops for inputs in op.inputs if dtype_of(inputs.types) == "float64")
    return e.share(ms) if ms > FLOAT64_SHARE_OF_PRODUCTS * self_ms(ops) and e.list_dtype != "float64" else 0.0


def less_arithmetic(e: Evidence, share: float) -> Remedy:
    beside_share = e.share(self_ms(e.ops(OpKind.COPY))) + _around_ops_share(e)
    if in_double := float64_products_share(e):
        return Remedy(None, "Multiply in float32, where the precision allows.", True, in_double + beside_share)
    gflops = e.ceilings.matmul_gflops
    ops = e.ops(OpKind.PRODUCT)
    single_ms = sum(inputs.self_ms for op in ops for inputs in op.inputs if dtype_of(inputs.types) == "float32")
    if gflops.get(TF32, 0) > TF32_GAIN * gflops.get("float32", 0) > 0 and single_ms > MOSTLY * self_ms(ops):
        return Remedy(None, "Let the tensor cores multiply, with fewer digits: `tf32: true`.", True, e.share(single_ms))
    if "muon" in e.optimizer.lower():
        advice = "Take fewer Newton-Schulz steps, or orthogonalize fewer or smaller matrices."
    elif e.computes_factors:
        advice = "Do less arithmetic: blocks of half the size need half of it."
    else:
        advice = (
            "Do less arithmetic. It is safe to reuse products that do not change, and to skip entries that go unused. "
            "Beyond that, multiply fewer or smaller matrices."
        )
    return Remedy("products", advice, True, share + beside_share)


def cheaper_refresh(e: Evidence, share: float) -> Remedy:
    advice = "Refresh less often, or split the parameters into smaller blocks."
    if e.period == 1:
        advice = "Do this work every few steps and reuse its result, or do it on smaller matrices."
    elif not e.ops(OpKind.DECOMPOSITION, OpKind.PRODUCT):
        advice = "Do the periodic work less often, or on less data."
    return Remedy("refresh", advice, True, max(share, e.refresh_share) + _around_ops_share(e) * (e.period == 1))


def for_ops(e: Evidence, ops: list[Op]) -> Remedy:
    """For ops of one family, costliest first, that are too small a part of the step for that family's rule."""
    op = ops[0]
    kind = op_kind(ops[0].name)
    share = e.share(self_ms(ops))
    if kind is OpKind.DECOMPOSITION or (op.phase == "refresh" and op.phase_share > MOSTLY):
        return cheaper_refresh(e, share)
    if kind is OpKind.BOOKKEEPING or sum(large_calls_ms(e, one) for one in ops) < MOSTLY * self_ms(ops):
        return fewer_calls(e, share)
    if kind is OpKind.PRODUCT:
        return less_arithmetic(e, share)
    if kind is OpKind.ELEMENTWISE:
        return fewer_passes(e, share, e.share(op.self_ms))
    if kind in (OpKind.COPY, OpKind.INDEXING):
        return fewer_copies(e, e.share(self_ms(e.ops(OpKind.COPY, OpKind.INDEXING))), kind is OpKind.INDEXING)
    advice = "Do this work less often or on less data, or find a cheaper op that gives what is needed."
    if kind is OpKind.COMPILED:
        advice = "Profile it uncompiled to see what this work is; then do less of it, or keep the state in fewer bytes."
    # It may be one of several ops inside the one that the author calls.
    with_children = e.share(max(sum(inputs.total_ms for inputs in one.inputs) for one in e.step.ops))
    return Remedy(None, advice, None, max(with_children, share) + _around_ops_share(e))
