"""The rule for an op that is far slower than equivalent work."""

import math
import re
from collections.abc import Iterator
from dataclasses import dataclass

from profiler_suite import text
from profiler_suite.analysis.findings.evidence import TRIVIAL_SHARE, Evidence, ms_in_dtype, self_ms, total_ms
from profiler_suite.analysis.findings.remedies import Remedy, finding
from profiler_suite.analysis.findings.settings import MODEL_SLACK
from profiler_suite.analysis.ops.kinds import OpKind, op_kind
from profiler_suite.analysis.ops.shapes import describe_inputs
from profiler_suite.analysis.ops.work import COMPUTE_FLOPS_PER_BYTE, ideal_ms, modelled_calls, peak_gflops
from profiler_suite.results.common import Ceilings, Finding, Op

# Even the fastest call must be this many times slower, since noise can slow any single one.
SLOW_PRODUCT = 12
SLOW_PASS = 80  # page faults on new memory alone can cost a healthy pass 50 times the ideal
SLOW_BACKWARD = 20
MIN_CALL_MS = 0.2  # a shorter call is slow because of dispatch
MIN_SHARE = 0.10
MIN_SEEN = 6
MIN_SEEN_AT_EVERY_STEP = 3
_FORWARD = "its forward op"
_BACKWARD = re.compile(r"(?:aten::)?_?(\w+?)_?(?:dense_)?backward\d*", re.I)


@dataclass(frozen=True)
class _SlowOp:
    """An op with its time, and the time that `equivalent` work takes."""

    op: Op
    ms: float  # with the ops inside it
    ideal_ms: float
    detail: str
    equivalent: str
    remedy: str
    wrong_dtype: str | None = None  # its remedy then speeds up all the work in that dtype


def reference_gflops(ceilings: Ceilings, dtype: str, on_device: bool) -> float | None:
    """Return the rate to expect. A narrow dtype should be no slower than float32, whatever its own kernels manage."""
    peak = peak_gflops(ceilings, dtype)
    if dtype == "float64" and (peak or on_device):
        return peak
    return max(peak or 0, ceilings.matmul_gflops.get("float32", 0)) or None


def slow_op(evidence: Evidence) -> Finding | None:
    """Detect ops that run far slower than the machine can do such work, or than their own forward op."""
    slow = [*filter(None, (_below_reference(evidence, op) for op in evidence.step.ops)), *_slow_backward(evidence)]
    slow.sort(key=lambda candidate: candidate.ideal_ms - candidate.ms)
    if not slow:
        return None
    # Ops that share a cause are one finding. A backward node may contain another candidate, so it stands alone.
    worst = slow[0]
    alike = [worst] if worst.equivalent == _FORWARD else [other for other in slow if other.remedy == worst.remedy]
    ms = sum(other.ms for other in alike)
    ideal = sum(other.ideal_ms for other in alike)
    if evidence.share(ms - ideal) < MIN_SHARE:
        return None
    names = " and ".join(text.code(other.op.name) + other.detail for other in alike[:2])
    # The table of ops gives each op's self time, in all its calls.
    table_ms = self_ms([other.op for other in alike])
    names += f" and {text.plural(len(alike) - 2, 'other op')}" if len(alike) > 2 else ""
    message = f"{names} {'run' if len(alike) > 1 else 'runs'} {text.times(ms / ideal)} slower than {worst.equivalent}"
    if math.isclose(ms, table_ms, rel_tol=TRIVIAL_SHARE):
        message += f": {evidence.share_text(table_ms)}."
    else:
        which = "With the ops inside them, these" if ms > table_ms else "These slow"
        message += f". {which} calls take {text.duration(ms)} of {evidence.whole}."
    kept_share = MODEL_SLACK * ideal / ms
    touched_ms = max(ms, ms_in_dtype(evidence.step.ops, worst.wrong_dtype) if worst.wrong_dtype else 0)
    remedy = Remedy(worst.remedy, evidence.share(touched_ms), changes_results=False, kept_share=kept_share)
    line = evidence.line_calling([other.op for other in alike])
    return finding(evidence, "slow_op", message, remedy, evidence.share(ms), line, slowdown=ms / ideal, ms=ms)


def _was_seen_enough(calls_seen: int, evidence: Evidence) -> bool:
    """Tell whether there are enough calls: a first one sets things up, and a few can fall into one bad moment."""
    return calls_seen >= MIN_SEEN or calls_seen >= evidence.step.steps_seen >= MIN_SEEN_AT_EVERY_STEP


def _below_reference(evidence: Evidence, op: Op) -> _SlowOp | None:
    """Return the op's calls that are far below the ceilings, or below the best rates in the trace."""
    kind = op_kind(op.name)
    # Decompositions are always far below a product's rate, and a device's copy may cross the bus.
    if kind is OpKind.DECOMPOSITION or (kind is OpKind.COPY and evidence.on_device):
        return None
    known = evidence.ceilings if evidence.ceilings.matmul_gflops or evidence.ceilings.memory_gbps else evidence.observed
    slow = []
    for group in modelled_calls(op, evidence.list_dtype):
        work = group.work
        ideal = ideal_ms(work, reference_gflops(known, work.dtype, evidence.on_device), known.memory_gbps)
        is_dense = kind is OpKind.PRODUCT and work.flops > COMPUTE_FLOPS_PER_BYTE * work.bytes
        limit = SLOW_PRODUCT if is_dense else SLOW_PASS
        is_evidence = group.is_leaf and _was_seen_enough(group.inputs.seen, evidence)
        if ideal and is_evidence and group.inputs.fastest_ms > max(MIN_CALL_MS, limit * ideal):
            slow.append((group, ideal * group.inputs.calls))
    if not slow:
        return None
    first = slow[0][0]
    dtype = first.work.dtype
    equivalent = "this machine can do such work" if known is evidence.ceilings else "like work elsewhere in the trace"
    remedy = "Check its inputs: strided layouts and denormal numbers take slow paths."
    wrong_dtype = None if dtype in ("float32", "float64") or evidence.on_device else dtype
    if wrong_dtype:
        remedy = f"Do this work in float32: this CPU has no fast path for {dtype}."
        if evidence.has_config and "dtype" in evidence.settings_for_cause("products").values:
            remedy = f"Set `dtype: float32` in Muon's options: this CPU has no fast path for {dtype}."
        equivalent = "float32 would" if known is evidence.ceilings else equivalent
    ms = sum(group.inputs.total_ms for group, _ in slow)
    ideal = sum(ideal for _, ideal in slow)
    return _SlowOp(op, ms, ideal, f" ({dtype}, {describe_inputs(first.inputs.dims)})", equivalent, remedy, wrong_dtype)


def _slow_backward(evidence: Evidence) -> Iterator[_SlowOp]:
    """Yield the backward ops that take far longer than their forward ops. That needs no model of their work."""

    def key(name: str) -> str:
        return name.removeprefix("aten::").replace("_", "").lower()

    def call_ms(op: Op) -> float:
        return total_ms(op) / op.calls if op.calls else 0.0

    by_key = {key(op.name): op for op in sorted(evidence.step.ops, key=call_ms)}
    for op in (op for op in evidence.step.ops if _was_seen_enough(sum(inputs.seen for inputs in op.inputs), evidence)):
        match = _BACKWARD.fullmatch(op.name)
        forward = by_key.get(key(match[1])) if match else None
        least_ms = sum(inputs.fastest_ms * inputs.calls for inputs in op.inputs) / op.calls if op.calls else 0
        if forward and call_ms(forward) and least_ms > max(MIN_CALL_MS, SLOW_BACKWARD * call_ms(forward)):
            remedy = f"Write {text.code(forward.name)} with ops whose gradient is cheap, or give it a custom backward."
            yield _SlowOp(op, call_ms(op) * op.calls, call_ms(forward) * op.calls, "", _FORWARD, remedy)
