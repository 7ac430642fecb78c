"""Name the tensor subclass whose Python code dispatches a trace's ops. torch records all of them under one name."""

import math
import re
from typing import Any

import numpy as np

from profiler_suite.analysis.ops.kinds import DISPATCH, DTENSOR, LIKELY_DTENSOR, SOME_SUBCLASS
from profiler_suite.results.common import Breakdown
from profiler_suite.trace.columns import Array
from profiler_suite.trace.event_arrays import lookup
from profiler_suite.trace.metadata import recorded_in
from profiler_suite.trace.scopes import SUBCLASS_DISPATCH, under
from profiler_suite.trace.tree import Trace

# FSDP2's scopes, DTensor's autograd functions, and its frames.
_ONLY_WITH_DTENSOR = re.compile(
    r"^FSDP::|^(Redistribute|_FromTorchTensor|_ToTorchTensor)$|distributed[/\\]_?tensor[/\\]"
)


def dispatch_name(trace: Trace, calls: Array | None = None) -> str | None:
    """Return the name for the subclass dispatch in an optimizer's calls, or in the whole trace; None if it has none."""
    if SUBCLASS_DISPATCH not in trace.names:
        return None
    host = trace.host
    is_dispatch = host.name == trace.names.index(SUBCLASS_DISPATCH)
    if calls is not None:
        is_dispatch &= under(trace, calls) >= 0
    if not is_dispatch.any():
        return None
    subclass = recorded_in(trace).subclass
    if subclass or any(map(_ONLY_WITH_DTENSOR.search, trace.names)):
        return (subclass or DTENSOR) + DISPATCH
    inner = np.flatnonzero(lookup(is_dispatch, trace.parent, False) & ~is_dispatch)
    pairs = set(zip(host.shape[trace.parent[inner]].tolist(), host.shape[inner].tolist(), strict=True))
    inputs = [(trace.inputs(whole), trace.inputs(local)) for whole, local in pairs]
    if any(types == local_types and _is_shard(dims, local) for (dims, types), (local, local_types) in inputs):
        return DTENSOR + DISPATCH
    # A replicated DTensor runs the same op on the same shapes, which is also how any looks with no shapes recorded.
    is_likely = "distributedInfo" in trace.header and any(whole == local for whole, local in inputs)
    return (LIKELY_DTENSOR if is_likely else SOME_SUBCLASS) + DISPATCH


def _is_shard(whole: Any, local: Any) -> bool:
    """Whether the first tensor among an op's local inputs is one of several equal parts of that among the whole."""
    while whole and local and isinstance(whole[0], list) and isinstance(local[0], list):
        whole, local = whole[0], local[0]
    if not whole or not local or len(whole) != len(local) or not all(type(n) is int for n in whole + local):
        return False
    cut = [(length, part) for length, part in zip(whole, local, strict=True) if length != part]
    return bool(cut) and all(0 < part <= math.ceil(length / 2) for length, part in cut)


def names_with_dispatch(trace: Trace, name: str | None) -> list[str]:
    """Return the trace's names, with this one for subclass dispatch."""
    return [name if name and old == SUBCLASS_DISPATCH else old for old in trace.names]


def rename_dispatch(step: Breakdown, name: str) -> None:
    """Rename the row of subclass dispatch. Until now it had torch's name, by which several profiles were joined."""
    for op in step.ops:
        op.name = name if op.name == SUBCLASS_DISPATCH else op.name
    for line in step.lines:
        line.ops = {name if op == SUBCLASS_DISPATCH else op: ms for op, ms in line.ops.items()}
