"""The rule for an op that is far slower than equivalent work."""

import re
from collections.abc import Iterator
from dataclasses import dataclass

from profiler_suite import text
from profiler_suite.analysis.events.shapes import describe_inputs
from profiler_suite.analysis.findings.evidence import Evidence
from profiler_suite.analysis.findings.remedies import Remedy, finding
from profiler_suite.analysis.op_kinds import OpKind, op_kind
from profiler_suite.analysis.roofline import COMPUTE_FLOPS_PER_BYTE, ideal_ms, modelled, peak_gflops
from profiler_suite.results.common import Ceilings, Finding, Op

# Even the fastest call must be this many times slower, since noise can slow any single one.
SLOW_PRODUCT = 12
SLOW_PASS = 80  # page faults on new memory alone can cost a healthy pass 50 times the ideal
SLOW_BACKWARD = 20
MIN_CALL_MS = 0.2  # a shorter call is slow because of dispatch
MIN_SHARE = 0.10
MIN_SEEN, MIN_SEEN_AT_EVERY_STEP = 6, 3
_BACKWARD = re.compile(r"(?:aten::)?_?(\w+?)_?(?:dense_)?backward\d*", re.I)


@dataclass(frozen=True)
class _Slow:
    op: Op
    ms: float
    ideal_ms: float
    detail: str
    equivalent: str
    remedy: str
    changes_results: bool = False


def reference_gflops(ceilings: Ceilings, dtype: str, on_device: bool) -> float | None:
    """A narrow dtype should be no slower than float32, whatever its own kernels manage."""
    own = peak_gflops(ceilings, dtype)
    if dtype == "float64" and (own or on_device):
        return own
    return max(own or 0, ceilings.matmul_gflops.get("float32", 0)) or None


def slow_op(e: Evidence) -> Finding | None:
    candidates = [*filter(None, (_below_reference(e, op) for op in e.step.ops)), *_slow_backward(e)]
    slow = sorted(candidates, key=lambda candidate: candidate.ideal_ms - candidate.ms)
    if not slow:
        return None
    # Ops that share a cause are one finding. A backward node may contain another candidate, so it stands alone.
    worst = slow[0]
    alike = [worst] if worst.equivalent == _FORWARD else [other for other in slow if other.remedy == worst.remedy]
    ms, ideal = sum(other.ms for other in alike), sum(other.ideal_ms for other in alike)
    if e.share(ms - ideal) < MIN_SHARE:
        return None
    names = " and ".join(text.code(other.op.name) + other.detail for other in alike[:2])
    message = (
        f"{names} {'run' if len(alike) > 1 else 'runs'} {text.times(ms / ideal)} slower than "
        f"{worst.equivalent}: {text.percent(e.share(ms))} of {e.whole}."
    )
    remedy = Remedy(None, worst.remedy, worst.changes_results, e.share(ms - ideal))
    line = e.line_calling([other.op for other in alike])
    return finding(e, "slow_op", message, remedy, e.share(ms), line, slowdown=ms / ideal, ms=ms)


def _was_seen_enough(seen: int, e: Evidence) -> bool:
    """A first call sets things up, and a few in a row can fall into one bad moment."""
    return seen >= MIN_SEEN or seen >= e.step.steps_seen >= MIN_SEEN_AT_EVERY_STEP


def _below_reference(e: Evidence, op: Op) -> _Slow | None:
    kind = op_kind(op.name)
    # Decompositions are always far below a product's rate, and a device's copy may cross the bus.
    if kind is OpKind.DECOMPOSITION or (kind is OpKind.COPY and e.on_device):
        return None
    known = e.ceilings if e.ceilings.matmul_gflops or e.ceilings.memory_gbps else e.observed
    slow = []
    for group in modelled(op, e.list_dtype):
        work = group.work
        ideal = ideal_ms(work, reference_gflops(known, work.dtype, e.on_device), known.memory_gbps)
        is_dense = kind is OpKind.PRODUCT and work.flops > COMPUTE_FLOPS_PER_BYTE * work.bytes
        limit = SLOW_PRODUCT if is_dense else SLOW_PASS
        is_evidence = group.is_leaf and _was_seen_enough(group.inputs.seen, e)
        if ideal and is_evidence and group.inputs.fastest_ms > max(MIN_CALL_MS, limit * ideal):
            slow.append((group, ideal * group.inputs.calls))
    if not slow:
        return None
    first = slow[0][0]
    dtype = first.work.dtype
    equivalent = "this machine can do such work" if known is e.ceilings else "like work elsewhere in the trace"
    remedy = "Check its inputs: strided layouts and denormal numbers take slow paths."
    wrong_dtype = dtype not in ("float32", "float64") and not e.on_device
    if wrong_dtype:
        remedy = f"Do this work in float32: this CPU has no fast path for {dtype}."
        if "dtype" in e.settings_for_cause("products").values:
            remedy += " Set `dtype: float32` in Muon's options."
        equivalent = "float32 would" if known is e.ceilings else equivalent
    ms = sum(group.inputs.total_ms for group, _ in slow)
    ideal = sum(ideal for _, ideal in slow)
    return _Slow(op, ms, ideal, f" ({dtype}, {describe_inputs(first.inputs.dims)})", equivalent, remedy, wrong_dtype)


_FORWARD = "its forward op"


def _slow_backward(e: Evidence) -> Iterator[_Slow]:
    """With no model for an op, its forward pass is the equivalent work."""

    def key(name: str) -> str:
        return name.removeprefix("aten::").replace("_", "").lower()

    def call_ms(op: Op) -> float:
        return sum(inputs.total_ms for inputs in op.inputs) / op.calls if op.calls else 0.0

    forward = {key(op.name): op for op in sorted(e.step.ops, key=call_ms)}
    for op in (op for op in e.step.ops if _was_seen_enough(sum(inputs.seen for inputs in op.inputs), e)):
        match = _BACKWARD.fullmatch(op.name)
        twin = forward.get(key(match[1])) if match else None
        least_ms = sum(inputs.fastest_ms * inputs.calls for inputs in op.inputs) / op.calls if op.calls else 0
        if twin and call_ms(twin) and least_ms > max(MIN_CALL_MS, SLOW_BACKWARD * call_ms(twin)):
            remedy = f"Write {text.code(twin.name)} with ops whose gradient is cheap, or give it a custom backward."
            yield _Slow(op, call_ms(op) * op.calls, call_ms(twin) * op.calls, "", _FORWARD, remedy)
