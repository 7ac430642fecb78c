"""The rule about copies between host and device, as an offloaded optimizer makes them."""

from profiler_suite import text
from profiler_suite.analysis.findings.evidence import MOSTLY, SMALL_CALL_MS, TRIVIAL_SHARE, Evidence
from profiler_suite.analysis.findings.remedies import Remedy, finding
from profiler_suite.analysis.findings.waits import whole_with_idle
from profiler_suite.results.common import Breakdown, Finding, HostTransfer

LARGE_TRANSFER_SHARE = 0.1
MIN_TENSOR_BYTES = 1024


def transfer_ms(step: Breakdown, op: str) -> float:
    """Return the part of an op's time that is copies between host and device."""
    return sum(transfer.ms for transfer in step.host_transfers if transfer.op == op)


def _bulk(step: Breakdown) -> list[HostTransfer]:
    """Return the copies that move tensors. Reading a number costs a launch and a wait, which other rules name."""
    return [
        copy
        for copy in step.host_transfers
        if (copy.bytes >= MIN_TENSOR_BYTES * copy.calls if copy.bytes else copy.ms >= SMALL_CALL_MS * copy.calls)
    ]


def is_offloaded(step: Breakdown) -> bool:
    """Whether copies to and from the host are most of what an optimizer asks of the device."""
    return sum(transfer.ms for transfer in _bulk(step)) > MOSTLY * step.ranked_ms


def host_transfer(evidence: Evidence) -> Finding | None:
    """Detect copies between host and device that no kernel hides, and the idle time around an offloaded update."""
    step = evidence.step
    copies = _bulk(step)
    ms = sum(copy.ms for copy in copies)
    exposed_ms = sum(copy.exposed_ms for copy in copies)
    share = min(1.0, exposed_ms / evidence.step_ms) if evidence.step_ms else 0.0
    idle = max(0.0, 1 - evidence.share(step.device_busy_ms or 0)) if evidence.optimizer and is_offloaded(step) else 0
    if not copies or share + idle < LARGE_TRANSFER_SHARE:
        return None
    message = f"Copies between host and device are {text.percent(share)} of {whole_with_idle(evidence)}: "
    message += text.duration(exposed_ms)
    message += f", besides {text.duration(ms - exposed_ms)} that other work hides" if exposed_ms < 0.95 * ms else ""
    ways = [_way([copy for copy in copies if copy.to_device == up]) for up in (True, False)]
    message += f". They go {', and '.join(filter(None, ways))}."
    if idle >= TRIVIAL_SHARE:
        message += f" The device idles for another {text.percent(idle)}, around them."
    remedy = Remedy(_advice(evidence, copies), share + idle, changes_results=False)
    line = evidence.line_calling([op for op in step.ops if op.name == copies[0].op])
    figures = {"share": share, "ms": exposed_ms}
    if all(copy.bytes for copy in copies):
        figures["bytes"] = sum(copy.bytes or 0 for copy in copies)
    return finding(evidence, "host_transfer", message, remedy, share + idle, line, **figures)


def _way(copies: list[HostTransfer]) -> str:
    """Describe the copies of one direction."""
    if not copies:
        return ""
    kinds = " and ".join(
        sorted({"pinned" if copy.pinned else "pageable" for copy in copies if copy.pinned is not None})
    )
    memory = f"{kinds} host memory".strip()
    way = f"from {memory} to the device" if copies[0].to_device else f"from the device to {memory}"
    calls = text.plural(round(sum(copy.calls for copy in copies), 2), "call")
    if not all(copy.bytes for copy in copies):
        return f"{way} ({calls})"
    n_bytes = sum(copy.bytes or 0 for copy in copies)
    return f"{way} ({text.size(n_bytes)} in {calls}, at {text.size(1000 * n_bytes / sum(c.ms for c in copies))}/s)"


def _advice(evidence: Evidence, copies: list[HostTransfer]) -> str:
    kept = "the optimizer's state and its update" if evidence.optimizer else "these tensors"
    ways = []
    if sum(copy.ms for copy in copies) < SMALL_CALL_MS * sum(copy.calls for copy in copies):
        ways.append("join the small copies into a few large ones")
    if not all(copy.pinned for copy in copies):
        ways.append("copy through pinned buffers that you reuse (`pin_memory=True`)")
    ways.append("overlap the copies with other work (`non_blocking=True`, on a stream of their own)")
    return f"Keep {kept} on the device, if there is room. Otherwise, {text.listed(ways)}."
