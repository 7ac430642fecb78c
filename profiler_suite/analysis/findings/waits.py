"""Rules about a step that waits: for other ranks, or for its own device."""

import math
import re

from profiler_suite import text
from profiler_suite.analysis.events.nearby_waits import EITHER, LOSS_SCALING
from profiler_suite.analysis.events.shapes import tensor_shapes
from profiler_suite.analysis.findings.evidence import TRIVIAL_SHARE, Evidence, self_ms
from profiler_suite.analysis.findings.remedies import MOSTLY, Remedy, finding
from profiler_suite.analysis.op_kinds import OpKind, op_kind
from profiler_suite.results.common import Finding, Op, Wait
from profiler_suite.results.inspection import Collective

READ_ALL_RANKS = "Run 'profsuite inspect' on all ranks' traces. "
LARGE_COMMUNICATION_SHARE = 0.2
SMALL_MESSAGE_BYTES = 1_000_000  # below this, a collective's latency outweighs its transfer
MAX_BATCHED_EIGH = 32  # on CUDA, before this version
BATCHES_ANY_EIGH = (2, 12)


def communication_bound(e: Evidence) -> Finding | None:
    split = e.split if e.on_device else None
    exposed_ms = split.exposed_ms if split else e.communication_ms
    ops = e.ops(OpKind.COMMUNICATION)
    share = min(1.0, exposed_ms / e.step_ms if split and e.step_ms else e.share(exposed_ms))
    work = [self_ms(e.ops(kind)) for kind in OpKind if kind is not OpKind.COMMUNICATION]
    idle_ms = e.step_ms - (e.step.device_busy_ms or 0) if e.on_device else e.step.outside_ops_ms
    is_large = split and share >= LARGE_COMMUNICATION_SHARE
    if not share or not (is_large or share >= MOSTLY or exposed_ms > max(idle_ms, *work)):
        return None
    message = (
        f"Collectives, and waiting for other ranks in them, are {text.percent(share)} of {e.whole}: "
        f"{text.duration(exposed_ms)}"
    )
    message += f", besides {text.duration(split.hidden_ms)} that compute hides." if split and split.hidden_ms else "."
    advice = "send fewer and larger messages, or overlap them with other work."
    if lead := max(e.split.collectives if e.split else (), key=lambda one: one.ms - one.hidden_ms, default=None):
        message += f" {text.code(lead.name)} leads, with {text.plural(round(lead.calls, 1), 'call')}{_sizes(lead)}."
        if _message_bytes(lead) > SMALL_MESSAGE_BYTES:
            advice = "start them earlier, so that other work hides them, or send fewer bytes."
    advice = f"{READ_ALL_RANKS}If one rank arrives late, even out the work before the step; if all wait alike, {advice}"
    remedy = Remedy(None, advice, False, share)
    line = e.line_calling(ops)
    return finding(e, "communication_bound", message, remedy, share, line, share=share, ms=exposed_ms)


def earlier_collectives(e: Evidence) -> list[Finding]:
    """Such as DDP's last bucket. The wait is not the optimizer's, though a timer around its step would say so."""
    ms = e.split.earlier_collective_ms if e.split and e.on_device else 0
    if ms <= MOSTLY * e.step_ms:
        return []
    message = f"Before its kernels can run, {e.whole} waits {text.duration(ms)} for collectives started outside it."
    remedy = f"{READ_ALL_RANKS}If none arrives late, start them earlier, as smaller buckets of gradients do."
    return [Finding(id="communication_bound", message=message, remedy=remedy, saving_ms=ms, outside_optimizer=True)]


def _message_bytes(kind: Collective) -> float:
    return max(kind.input_bytes or 0, kind.output_bytes or 0) / kind.sized_calls if kind.sized_calls else 0


def _sizes(kind: Collective) -> str:
    return f" of {text.size(_message_bytes(kind))} on average" if _message_bytes(kind) else ""


def host_sync(e: Evidence) -> Finding | None:
    waits = e.step.host_waits
    if not waits or not e.step_ms:
        return None
    calls, ms = sum(wait.calls for wait in waits), sum(wait.ms for wait in waits)
    if ms < TRIVIAL_SHARE * e.step_ms:
        return None
    # A wait lasts as long as the device works, and that work remains. Only the device's idle time can be saved.
    idle = max(0.0, 1 - e.share(e.step.device_busy_ms or 0)) * e.launching_share_of_idle
    inside = f", inside {text.code(str(waits[0].inside))}" if waits[0].inside not in (None, waits[0].op) else ""
    message = (
        f"The host waits for the device {text.plural(round(calls, 2), 'time')} in {e.whole}, for {text.duration(ms)}, "
        f"longest in {text.code(waits[0].op)}{inside}."
    )
    advice = "Keep values on the device: avoid `.item()`, `if tensor`, `nonzero` and blocking copies in the step."
    remedy = Remedy(None, advice, False, idle)
    ops = [op for op in e.step.ops if op.name == waits[0].op]
    if op_kind(waits[0].op) is OpKind.DECOMPOSITION or any(
        op.phase == "refresh" and op.phase_share > MOSTLY for op in ops
    ):
        remedy = _fewer_decompositions(e, waits[0], idle)
    found = finding(e, "host_sync", message, remedy, idle, e.line_calling(ops), calls=calls, wait_ms=ms)
    found.location = found.location or waits[0].location
    return found


def _fewer_decompositions(e: Evidence, wait: Wait, idle: float) -> Remedy:
    """Batching is the remedy only where the call is not batched yet, and would not loop inside if it were."""
    ops = e.ops(OpKind.DECOMPOSITION)
    op = next((op for op in ops if op.name == wait.op), next(iter(ops), None))
    shape = next(iter(tensor_shapes(op.inputs[0].dims)), []) if op and op.inputs else []
    matrices = math.prod(shape[:-2])
    size = max(shape[-2:], default=0)
    is_eigh = bool(op and "eigh" in op.name)
    may_loop = is_eigh and (not shape or size > MAX_BATCHED_EIGH) and _version(e) < BATCHES_ANY_EIGH
    escape = f"torch 2.12 or later, or blocks of at most {MAX_BATCHED_EIGH}"
    if op and matrices > 1:
        advice = "It is batched already, and must wait for its checks: refresh less often."
        if _loops_inside(op, wait, matrices) or (may_loop and e.torch_version):
            advice = f"It is batched already, but loops inside over its {matrices:,} matrices: "
            advice += f"use {escape}, or refresh less often." if may_loop else "refresh less often."
        return Remedy(None, advice, None, idle)
    if may_loop and e.torch_version and shape:
        advice = (
            f"In torch {e.torch_version}, `eigh` loops over a batch of this size: use {escape}, or refresh less often."
        )
        return Remedy(None, advice, None, idle)
    if op and shape and op.calls <= 1:
        return Remedy(None, "A decomposition and the checks on it must wait: refresh less often.", True, idle)
    advice = "A decomposition and the checks on it must wait: make one batched call for all factors of a size."
    return Remedy(None, advice + f" For `eigh`, that needs {escape}." * may_loop, False, idle)


def _loops_inside(op: Op, wait: Wait, matrices: int) -> bool:
    return wait.op == op.name and wait.calls >= matrices * op.inputs[0].calls


def _version(e: Evidence) -> tuple[int, ...]:
    """Less than any, where it is unknown."""
    return tuple(map(int, re.findall(r"\d+", e.torch_version or "")[:2]))


def nearby_sync(e: Evidence) -> list[Finding]:
    """Find waits for the device just outside the step, as clipping causes. Each reason gets one finding."""
    waits = e.nearby_waits
    found = []
    for reason in dict.fromkeys(wait.reason for wait in waits):
        own = [wait for wait in waits if wait.reason == reason]
        calls, ms, idle_ms = (sum(getattr(wait, name) for wait in own) for name in ("calls", "ms", "idle_ms"))
        if not e.step_ms or ms < TRIVIAL_SHARE * e.step_ms:
            continue
        advice = "Keep the norm on the device: clamp the factor as a tensor, and leave `error_if_nonfinite` off."
        if reason == LOSS_SCALING:
            advice = (
                "Use a fused optimizer, which reads the scaler's flag on the device, or bfloat16, which needs none."
            )
        elif reason == EITHER:
            advice = "Read neither the scaler's flag nor the norm on the host. `with_stack=True` shows which is read."
        found.append(
            Finding(
                id="host_sync",
                message=f"Just outside {e.whole}, {reason} makes the host wait for the device "
                f"{text.plural(round(calls, 2), 'time')} a call, for {text.duration(ms)}, in {text.code(own[0].op)}. "
                f"The device then idles for {text.duration(idle_ms)}.",
                remedy=advice,
                saving_ms=idle_ms,
                evidence={"step_share": min(1.0, idle_ms / e.step_ms), "calls": calls, "wait_ms": ms},
                location=own[0].location,
            )
        )
    return found
