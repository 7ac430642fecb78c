"""The parts of a step that remedies can touch, and the work that must remain. All are shares of the step.

A bound covers all the time that its remedy can touch, which is often more than the cost that the finding names:
one fused kernel also does away with the calls, the temporaries and the copies around the passes.
"""

import math
from collections import Counter, defaultdict

from profiler_suite.analysis.findings.evidence import Evidence, self_ms
from profiler_suite.analysis.findings.settings import MODEL_SLACK, Setting
from profiler_suite.analysis.ops.kinds import FUSED_OPTIMIZERS, OpKind, base_name, op_kind
from profiler_suite.analysis.ops.shapes import first_operand
from profiler_suite.analysis.ops.work import best_observed, ideal_ms, modelled_calls, work_of
from profiler_suite.results.common import Op, OpInputs

MIN_CALL_MS = 0.01  # torch's wrappers around any `step`
MIN_PASSES = 3  # any step reads the gradients, and reads and writes the parameters
MAX_STATE_RATIO = 2  # to the parameters; state beyond two moments may not be touched at every step
_MERGEABLE = (OpKind.ELEMENTWISE, OpKind.COPY, OpKind.INDEXING, OpKind.BOOKKEEPING, OpKind.COMPILED)


def call_share(evidence: Evidence) -> float:
    """Return the least that calling the step costs, whatever it does."""
    if evidence.on_device or not evidence.step_ms:
        return 0.0
    return MODEL_SLACK * min(1.0, max(MIN_CALL_MS, evidence.entry_ms) / evidence.step_ms)


def passes_share(evidence: Evidence, with_state: bool = True) -> float:
    """Return the least that one fused pass over the parameters, their gradients and their state takes."""
    ms = _cheapest_passes_ms(evidence)
    ceilings = evidence.ceilings
    if evidence.parameter_bytes and ceilings.memory_gbps:
        # The step's own best pass shows how much the cache helps tensors of this size.
        gbps = max(ceilings.memory_gbps, best_observed(evidence.step).memory_gbps or ceilings.cache_gbps or 0)
        state_bytes = min(evidence.state_bytes, MAX_STATE_RATIO * evidence.parameter_bytes)
        moved = MIN_PASSES * evidence.parameter_bytes + (2 * state_bytes if with_state and evidence.period == 1 else 0)
        ms = max(ms, moved / gbps / 1e6)
    return MODEL_SLACK * min(1.0, evidence.share(ms))


def _cheapest_passes_ms(evidence: Evidence) -> float:
    """Add up the cheapest in-place call on each tensor. That needs neither the ceilings nor the parameters."""
    call_ms: dict[int, list[float]] = defaultdict(list)
    calls: dict[int, Counter[str]] = defaultdict(Counter)
    for op in evidence.ops(OpKind.ELEMENTWISE, OpKind.COPY):
        # On the CPU, a foreach op leaves its work to the ops inside it.
        for inputs in (inputs for inputs in op.inputs if inputs.calls and inputs.self_ms > inputs.total_ms / 2):
            size = sum(map(math.prod, first_operand(inputs.dims)))
            calls[size].update({op.name: inputs.calls})
            if op.name.endswith("_"):
                call_ms[size].append(_least_call_ms(evidence, op, inputs))
    known = Counter[int]()
    for shape, tensors in evidence.settings_for_cause(None).shapes.items():
        known[math.prod(shape)] += tensors
    return sum(min(ms) * _least_tensors(list(calls[size].values()), known[size]) for size, ms in call_ms.items())


def _least_call_ms(evidence: Evidence, op: Op, inputs: OpInputs) -> float:
    ms = 0.0 if evidence.is_small(op, inputs) else inputs.self_ms / inputs.calls
    if work := work_of(op.name, inputs.dims, inputs.types, evidence.list_dtype):
        ms = min(ms, ideal_ms(work, None, evidence.ceilings.memory_gbps) or ms)
    return ms / MIN_PASSES if base_name(op.name) in FUSED_OPTIMIZERS else ms  # it makes up to nine, with the state's


def _least_tensors(calls: list[float], known: int) -> float:
    """Return how many tensors of a size are stepped at least, given each op's calls on that size."""
    # One or two ops with equal counts may as well be a loop over a single tensor.
    is_telling = len(calls) > 2 or len(set(calls)) > 1
    return min(*calls, known or (math.gcd(*map(round, calls)) if is_telling else 1))


def mergeable_share(evidence: Evidence) -> float:
    """Return what merging calls can save: all but the call, and the large products or else one pass."""
    unmerged = [op for op in evidence.step.ops if op_kind(op.name) not in _MERGEABLE]
    kept_ms = sum(map(evidence.large_calls_ms, unmerged))
    if evidence.on_device and not evidence.optimizer:  # a model's layers cannot be stacked, so small products remain
        kept_ms = max(kept_ms, MODEL_SLACK * self_ms(evidence.ops(OpKind.PRODUCT)))
    kept = call_share(evidence) + max(evidence.share(kept_ms), passes_share(evidence))
    return max(0.0, 1 - evidence.share(evidence.unseen_ms) - kept)


def with_calls(evidence: Evidence, share: float) -> float:
    """Add to some work's share the allocations and the Python, which go with whatever work is removed."""
    around = evidence.share(evidence.step.outside_ops_ms + self_ms(evidence.ops(OpKind.BOOKKEEPING)))
    return share + max(0.0, around - call_share(evidence))


def refresh_share(evidence: Evidence) -> float:
    """Return all that may belong to the refresh. Where only its decompositions show, so may products and Python."""
    if evidence.is_refresh_timed or evidence.refresh_phase:
        return max(evidence.refresh_share, evidence.share(evidence.refresh_phase.ms) if evidence.refresh_phase else 0)
    return with_calls(evidence, evidence.share(self_ms(evidence.ops(OpKind.DECOMPOSITION, OpKind.PRODUCT))))


def saved_by(evidence: Evidence, setting: Setting) -> float:
    """Return the most that a setting can save."""
    if setting.reach == "calls":
        return mergeable_share(evidence)
    if setting.reach == "refresh":
        return refresh_share(evidence) * (1 - setting.kept_share)
    if setting.reach == "precondition":
        return evidence.share(sum(phase.ms for phase in evidence.step.phases if phase.name == "precondition"))
    gflops = evidence.ceilings.matmul_gflops.get(setting.options.get("dtype", ""))
    flops = (
        group.work.flops * group.inputs.calls
        for op in evidence.ops(OpKind.PRODUCT)
        for group in modelled_calls(op, evidence.list_dtype)
        if group.is_leaf
    )
    products = MODEL_SLACK * min(1.0, evidence.share(sum(flops) / gflops / 1e6)) if gflops else 0
    return 1 - max(setting.kept_share, products, call_share(evidence) + passes_share(evidence, with_state=False))
