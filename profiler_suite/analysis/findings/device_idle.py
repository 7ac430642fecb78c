"""What each cause of idle time means, and the rule for those that no other rule names."""

from collections.abc import Mapping

from profiler_suite import text
from profiler_suite.results.common import Finding
from profiler_suite.results.inspection import IdleCause, TraceResult

LARGE_IDLE_SHARE = 0.2
_SHRINKS_WITH_FEWER_CALLS: tuple[IdleCause, ...] = ("host_launch", "between_kernels", "synchronization")
# How a sentence names each cause, and what to do about it.
CAUSES: dict[IdleCause, tuple[str, str]] = {
    "host_launch": (
        "the host launching too slowly",
        "Move any CPU work to the device, and launch fewer kernels: fuse, compile, or use CUDA graphs.",
    ),
    "synchronization": ("a synchronization", "Read values less often; upload from pinned memory, non-blocking."),
    "other_stream": ("waiting for another stream or device", "Hand work over less often, or overlap it."),
    "waiting_for_data": ("waiting for data", "Use more loader workers, pinned memory and prefetching."),
    "graph_replay": (
        "gaps inside a graph replay, which may be the profiler's doing",
        "Time the replay without the profiler before you act.",
    ),
    "profiler": ("the profiler itself", "It is absent from a normal run."),
    "between_kernels": ("the device's own pause between kernels", "Only fewer, larger kernels shorten it."),
    "allocation": ("allocating memory", "Warm up first, keep shapes fixed, and do not empty the cache."),
    "compiling": ("compiling or loading kernels", "Warm up first; if it recurs, see `TORCH_LOGS=recompiles`."),
    "missing_kernels": ("kernels that the trace lacks", "The device was probably busy; record again."),
    "recording_edges": ("the recording's start and end", "It is no part of a step."),
    "outside_scope": ("work launched outside the scope", "The device was busy with it."),
    "unknown": ("an unknown cause", "The trace may lack launches or kernels, or the device is shared."),
}


def launching_share(idle: Mapping[IdleCause, float]) -> float:
    """Return the share of the idle time that fewer calls or waits could shorten."""
    total = sum(idle.values())
    return sum(idle.get(cause, 0) for cause in _SHRINKS_WITH_FEWER_CALLS) / total if total else 1.0


def device_idle(trace: TraceResult) -> list[Finding]:
    """Detect a device that idles much of a step while the host waits for data or allocates memory."""
    if (step := trace.mean_step) is None:
        return []
    whole_us = step.device_busy_us + step.device_idle_us
    return [
        Finding(
            id="device_idle",
            message=f"The device idles for {text.percent(idle.us / whole_us)} of a step, {CAUSES[idle.cause][0]}.",
            remedy=CAUSES[idle.cause][1],
            saving_ms=idle.us / len(trace.devices) / 1000,
            evidence={"share": idle.us / whole_us},
            outside_optimizer=True,
        )
        for idle in step.idle_causes
        if idle.cause in ("waiting_for_data", "allocation") and idle.us >= LARGE_IDLE_SHARE * whole_us
    ]
