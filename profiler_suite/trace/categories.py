"""What an event is, by its category and name."""

import functools
import re
from enum import IntEnum
from typing import NamedTuple


class Kind(IntEnum):
    """The kinds of event. Of two host events with equal times, the earlier kind is the parent."""

    SCOPE = 0
    OP = 1
    RUNTIME = 2
    KERNEL = 3
    TRANSFER = 4
    FRAME = 5
    OVERHEAD = 6
    COUNTERS = 7  # a range with hardware counters, whose times Kineto makes up
    MEMORY = 8
    IGNORED = 9
    UNKNOWN = 10


STEP_MARKER = "ProfilerStep#"
COLLECTIVE_RECORD = "record_param_comms"
FRAME = re.compile(r"(.+)\((\d+)\): (.+)")  # file, line, function
# A generated kernel is named for the ops around it, which may include a collective.
_COMMUNICATION_KERNEL = re.compile(
    r"^(?!triton_).*?([nrxh]ccl|oneccl|all_?reduce|all_?gather|reduce_?scatter|all_?to_?all|cross_device_reduce)", re.I
)

_KINDS = {
    **dict.fromkeys(("cpu_op", "operator"), Kind.OP),
    **dict.fromkeys(("user_annotation", "collective_comm"), Kind.SCOPE),
    **dict.fromkeys(("runtime", "hpu_op"), Kind.RUNTIME),
    **dict.fromkeys(("kernel", "mtia_ccp_events"), Kind.KERNEL),
    **dict.fromkeys(("gpu_memcpy", "gpu_memset", "memcpy", "memset"), Kind.TRANSFER),
    "python_function": Kind.FRAME,
    "overhead": Kind.OVERHEAD,
    "cuda_profiler_range": Kind.COUNTERS,
    **dict.fromkeys(("gpu_user_annotation", "trace", "xpu_scope_profiler"), Kind.IGNORED),
    **dict.fromkeys(("cuda_sync", "xpu_sync", "cuda_event", "mtia_insight", "mtia_counters"), Kind.IGNORED),
}
# On XPU, M is memory that its runtime did not allocate, and H is pinned. Early ROCm spells the directions out.
_HOST_COPY = re.compile(r"(?:Memcpy ?|Copy)(?:(?P<up>HtoD|[HM]2D|HostToDevice)|DtoH|D2[HM]|DeviceToHost)\b")
_MTIA_KINDS = {"dma_request": Kind.TRANSFER, "event_wait": Kind.IGNORED, "event_record": Kind.IGNORED}
# Old traces file scopes under the operators' category.
_SCOPE_PREFIXES = (STEP_MARKER, "Optimizer.step#", "Optimizer.zero_grad#", "## ", "enumerate(", "nccl:", "gloo:")
_NOT_OPS = {
    "[memory]",
    "[OutOfMemory]",
    "profiler::_record_function_enter",
    "profiler::_record_function_enter_new",
    "profiler::_record_function_exit",
    "aten::is_leaf",
    "aten::output_nr",
    "aten::_version",
}
_TORCH_INTERNALS = re.compile(r"(^|[/\\])torch[/\\](?!optim[/\\](?!optimizer)|.*grad_scaler|.*clip_grad)")


@functools.lru_cache(maxsize=1 << 14)
def classify(ph: str, category: str, name: str, pid: object) -> Kind:
    if ph != "X":
        return Kind.MEMORY if name == "[memory]" else Kind.UNKNOWN if ph == "B" else Kind.IGNORED
    category = category.lower()
    if category.endswith(("_runtime", "_driver")):  # every back end has its own
        return Kind.RUNTIME
    kind = Kind.OP if not category and pid == "CPU functions" else _KINDS.get(category, Kind.UNKNOWN)
    if category == "mtia_ccp_events":
        return _MTIA_KINDS.get(name, kind)
    if (kind <= Kind.OP and name in _NOT_OPS) or (kind == Kind.FRAME and not is_telling_frame(name)):
        return Kind.IGNORED
    return Kind.SCOPE if kind == Kind.OP and name.startswith(_SCOPE_PREFIXES) else kind


def is_telling_frame(name: str) -> bool:
    """Tell whether a user would recognize this Python frame as the caller of an op."""
    return bool(FRAME.fullmatch(name)) and not _TORCH_INTERNALS.search(name)


@functools.lru_cache(maxsize=1 << 14)
def is_communication_kernel(name: str) -> bool:
    return bool(_COMMUNICATION_KERNEL.search(name))


class HostCopy(NamedTuple):
    """A kind of copy between host and device."""

    to_device: bool
    pinned: bool | None


def host_copy(name: str) -> HostCopy | None:
    """Tell from a device event's name what it copies between host and device, if anything."""
    if not (copy := _HOST_COPY.match(name)):
        return None
    is_pinned, is_pageable = re.search("Pinned|H2D|D2H", name), re.search("Pageable|M2D|D2M", name)
    return HostCopy(bool(copy["up"]), False if is_pageable else True if is_pinned else None)


@functools.lru_cache(maxsize=1 << 14)
def may_have_details(kind: Kind, name: str) -> bool:
    """Whether the event may describe a collective, or a copy between host and device."""
    if kind == Kind.TRANSFER:
        return bool(host_copy(name))
    return name == COLLECTIVE_RECORD or (kind == Kind.KERNEL and is_communication_kernel(name))
