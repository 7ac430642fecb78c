"""Find optimizer updates that run inside the backward pass with no call of `step`, as in FBGEMM's embedding tables.

Only names tell of them: a kernel or op of the backward pass that is named for an optimizer is taken to update.
"""

import re

import numpy as np

from profiler_suite.results.inspection import FusedUpdate
from profiler_suite.trace.categories import Kind
from profiler_suite.trace.columns import Array, Mask
from profiler_suite.trace.event_arrays import is_marked, lookup, nearest, outermost
from profiler_suite.trace.scopes import BACKWARD_NODE, backward_nodes, optimizer_steps, under
from profiler_suite.trace.tree import NS_PER_MS, Trace, once_per_trace

_ALGORITHMS = ("adamw", "adam", "adagrad", "adafactor", "lamb", "lion", "rmsprop", "sgd")
_OPTIMIZER = re.compile(rf"(?<![a-z])((approx|partial|rowwise|weighted|lars)_)*({'|'.join(_ALGORITHMS)})(?![a-z])")
_WORD_BOUNDARY = re.compile(r"(?<=[a-z])(?=[A-Z][a-z])")
_FORWARD = re.compile(r"forward|codegen_lookup")  # FBGEMM names its forward op for the optimizer too
_BACKWARD = re.compile(r"backward|bwd|CppNode<", re.I)


def optimizer_in(name: str) -> str | None:
    """Return the optimizer that a kernel or op is named for."""
    lowered = name.lower()
    if not any(word in lowered for word in _ALGORITHMS) or name.startswith(BACKWARD_NODE):
        return None
    function = name.partition("(")[0].lower()
    match = _OPTIMIZER.search(_WORD_BOUNDARY.sub("_", name).lower())
    return match[0] if match and not _FORWARD.search(function) else None


@once_per_trace
def fused_events(trace: Trace) -> tuple[Array, Array]:
    """Return the updates, and the name that tells of each. They are kernels, or ops in a trace that has none."""
    host, device = trace.host, trace.device
    is_named = np.array([bool(optimizer_in(name)) for name in trace.names], np.bool_)
    if not is_named.any():
        return host.name[:0], host.name[:0]
    calls = np.concatenate([trace.step_markers[:0], *optimizer_steps(trace).values()])
    in_step: Mask = under(trace, calls) >= 0
    in_backward: Mask = nearest(trace.parent, backward_nodes(trace)) >= 0
    ops = outermost(trace.parent, is_named[host.name] & (host.kind == Kind.OP) & in_backward & ~in_step)
    if not len(device):
        return ops, host.name[ops]
    # A kernel that a graph replays has no op, and only its name says that it is of the backward pass.
    is_backward = is_marked(in_backward, trace.launch) | trace.named(_BACKWARD.search, device)
    if len(kernels := np.flatnonzero(is_named[device.name] & is_backward & ~is_marked(in_step, trace.launch))):
        return kernels, device.name[kernels]
    op = lookup(under(trace, ops), trace.launch)
    return np.flatnonzero(op >= 0), host.name[ops[op[op >= 0]]]


def fused_updates(trace: Trace, host_weight: Array, device_weight: Array) -> list[FusedUpdate]:
    """Add up each optimizer's updates, costliest first. An event counts as many times as its weight says."""
    rows, names = fused_events(trace)
    events, weight = (trace.device, device_weight) if len(trace.device) else (trace.host, host_weight)
    ms = np.bincount(names, weight[rows] * (events.end[rows] - events.start[rows])) / NS_PER_MS
    updates: dict[str, FusedUpdate] = {}
    for number in np.argsort(-ms, kind="stable")[: np.count_nonzero(ms)].tolist():
        name = trace.names[number]
        optimizer = optimizer_in(name) or ""
        first = FusedUpdate(name=optimizer, ms=0, costliest=name, with_gradients=bool(_BACKWARD.search(name)))
        updates.setdefault(optimizer, first).ms += float(ms[number])
    return sorted(updates.values(), key=lambda update: -update.ms)
