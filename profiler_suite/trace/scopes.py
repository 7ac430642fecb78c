"""What scope names mean: optimizer steps, phases, and restricting a trace to one scope."""

import re
from dataclasses import replace

import numpy as np

from profiler_suite.errors import TraceError
from profiler_suite.preconditioners.blocking import PHASES, SHARED_REFRESH
from profiler_suite.text import suggestion
from profiler_suite.trace.categories import Kind
from profiler_suite.trace.columns import Array, Mask
from profiler_suite.trace.event_arrays import is_marked, lookup, nearest, outermost
from profiler_suite.trace.intervals import enclosing
from profiler_suite.trace.metadata import recorded_in
from profiler_suite.trace.tree import Events, Trace, once_per_trace, row_name

OPTIMIZER_STEP = "Optimizer.step#"
ZERO_GRAD = "Optimizer.zero_grad#"
OWN_WORK = "profsuite work#"  # an optimizer's hook, or another of its methods than `step`
SET_UP = "profsuite set-up"  # our own work between steps, where the profiler cannot be paused
EMPTY_STEP = "profsuite empty step"  # inside a call of `step` that only accumulated gradients
SUBCLASS_DISPATCH = "PythonSubclass"
COMPILED_GRAPH = "## Call CompiledFxGraph"
BACKWARD_NODE = "autograd::engine::evaluate_function: "
PHASE_NAMES = (*PHASES, "other")
OTHER = PHASE_NAMES.index("other")
REFRESH = PHASE_NAMES.index("refresh")

_SHAMPOO_SCOPE = re.compile(r"## (\w+):(\w+) ##")
_SHAMPOO_METHODS = {
    "update_preconditioners": "statistics",
    "_update_factor_matrices": "statistics",
    "_compute_outer_product_list": "statistics",
    "amortized_computation": "refresh",
    "precondition": "precondition",
}
# Distributed Shampoo names its scopes by class. The first of these that a trace holds preconditions; others graft.
_LEADING_LISTS = ("Shampoo", "SpectralDescent", "SignDescent")


def _phase_of_scope(name: str, leading_list: str) -> str | None:
    if name in PHASES:
        return name
    scope = _SHAMPOO_SCOPE.fullmatch(name)
    if scope is None or scope[2] not in _SHAMPOO_METHODS:
        return None
    return _SHAMPOO_METHODS[scope[2]] if leading_list in scope[1] else "graft"


def _leading_list(names: list[str]) -> str:
    lists = " ".join(scope[1] for scope in map(_SHAMPOO_SCOPE.fullmatch, names) if scope)
    return next((word for word in _LEADING_LISTS if word in lists), "")


@once_per_trace
def event_phases(trace: Trace) -> Array:
    """Return each host event's index into PHASE_NAMES. The innermost scope decides, so nothing counts twice."""
    leading_list = _leading_list(trace.names)
    by_name = [PHASE_NAMES.index(_phase_of_scope(name, leading_list) or "other") for name in trace.names]
    phase = np.array(by_name, np.int8)[trace.host.name]
    return lookup(phase, nearest(trace.parent, (phase != OTHER) & (trace.host.kind == Kind.SCOPE)), OTHER)


@once_per_trace
def working_steps(trace: Trace) -> Array:
    """Return the step markers, without the empty stub that a recording often ends with."""
    markers, host = trace.step_markers, trace.host
    if len(markers) < 2:
        return markers
    is_work = host.kind == Kind.OP if (host.kind == Kind.OP).any() else host.kind == Kind.RUNTIME
    has_work = (is_work & (host.start >= host.start[markers[-1]]) & (host.start < host.end[markers[-1]])).any()
    return markers if has_work else markers[:-1]


@once_per_trace
def optimizer_steps(trace: Trace) -> dict[str, Array]:
    """Return each optimizer's calls, in time order. A step inside another, as a subclass's is, is part of it."""
    by_name = {}
    host = trace.host
    steps = outermost(trace.parent, trace.starting_with(OPTIMIZER_STEP))
    if EMPTY_STEP in trace.names:
        steps = np.delete(steps, np.setdiff1d(under(trace, steps)[trace.named(EMPTY_STEP.__eq__)], [-1]))
    for number in np.unique(host.name[steps]).tolist():
        calls = steps[host.name[steps] == number]
        by_name[trace.names[number]] = calls[np.argsort(host.start[calls], kind="stable")]
    whole = recorded_in(trace).whole_step
    return {whole: by_name[whole]} if whole and whole in by_name else by_name


def with_compiled_graphs_as_ops(trace: Trace) -> Trace:
    """Count compiled graphs as ops. On the CPU their kernels have no events, so they would pass for Python."""
    if len(trace.device) or not any(name.startswith(COMPILED_GRAPH) for name in trace.names):
        return trace
    kind = np.where(trace.starting_with(COMPILED_GRAPH), Kind.OP, trace.host.kind)
    return replace(trace, host=replace(trace.host, kind=kind))


def with_subclass_calls_once(trace: Trace) -> Trace:
    """Rename the outer call of an op on a DTensor to dispatch, since it calls the same op on the local shard."""
    if SUBCLASS_DISPATCH not in trace.names:
        return trace
    name = trace.host.name.copy()
    dispatch = trace.names.index(SUBCLASS_DISPATCH)
    inner = np.flatnonzero(lookup(name, trace.parent) == dispatch)
    outer = trace.parent[trace.parent[inner]]
    name[outer[lookup(name, outer) == name[inner]]] = dispatch
    return replace(trace, host=replace(trace.host, name=name))


def with_waits_in_shared_ops(trace: Trace) -> Trace:
    """Give a refresh's wait for its other threads to the ops that this thread ran, since those threads run the same.

    The ops are stretched alike. They lose their shapes, which tell only this thread's part of the work.
    """
    if SHARED_REFRESH not in trace.names:
        return trace
    host = trace.host
    is_root = trace.named(SHARED_REFRESH.__eq__)
    root_of = lookup(nearest(trace.parent, is_root), trace.parent)
    inside = np.flatnonzero(root_of >= 0)
    roots = root_of[inside]
    first_start, last_end = host.end.copy(), host.start.copy()
    np.minimum.at(first_start, roots, host.start[inside])
    np.maximum.at(last_end, roots, host.end[inside])
    stretch = host.duration[roots] / np.maximum(1, last_end - first_start)[roots]
    start, end, shape = host.start.copy(), host.end.copy(), host.shape.copy()
    for times in (start, end):
        times[inside] = host.start[roots] + np.rint((times[inside] - first_start[roots]) * stretch).astype(np.int64)
    shape[inside] = len(trace.raw_shapes)
    host = replace(host, start=start, end=end, shape=shape)
    return replace(trace, host=host, raw_shapes=[*trace.raw_shapes, b"null\0null"])


def activity_scope(activity: str) -> str:
    return f"profsuite {activity}"


def scope_of(optimizer: object) -> str:
    """Return the name that torch gives the scope of this optimizer's step."""
    return f"{OPTIMIZER_STEP}{type(optimizer).__name__}.step"


def own_work_scope(optimizer: object, function: str) -> str:
    return f"{OWN_WORK}{type(optimizer).__name__}.{function}"


def step_scope_of(scope: str) -> str:
    """Return the scope of the step that an optimizer's own work belongs to, and any other name as it is."""
    if not scope.startswith(OWN_WORK):
        return scope
    return f"{OPTIMIZER_STEP}{scope.removeprefix(OWN_WORK).rpartition('.')[0]}.step"


def part_scope(position: int) -> str:
    return f"profsuite part {position + 1}"


@once_per_trace
def backward_nodes(trace: Trace) -> Mask:
    nodes = trace.starting_with(BACKWARD_NODE)
    # Before 2022 nothing wrapped the nodes.
    return nodes if nodes.any() else trace.named(re.compile(r"Backward\d*$|::AccumulateGrad$").search)


def under(trace: Trace, roots: Array) -> Array:
    """Return, for each host event, the position in `roots` of the one that it is nested in, or -1."""
    last_roots, root_of = trace.derived.get(under, (None, None))  # most callers in a row ask about the same
    if last_roots is None or not np.array_equal(last_roots, roots):
        position = np.full(len(trace.host), -1, np.int32)
        position[roots] = np.arange(len(roots))
        root_of = lookup(position, nearest(trace.parent, position >= 0))
        trace.derived[under] = roots.copy(), root_of
    return np.array(root_of)


def during(trace: Trace, roots: Array) -> Array:
    """Do as `under`, but assign backward threads by time, since nothing nests them under their caller."""
    host = trace.host
    position = under(trace, roots)
    elsewhere = np.isin(host.track, np.setdiff1d(host.track[backward_nodes(trace)], host.track[roots]))
    position[elsewhere] = enclosing(host.start[elsewhere], host.start[roots], host.end[roots])
    return position


def restrict(trace: Trace, scope: str, source: str) -> Trace:
    """Keep only what ran in the scope, and the device work launched from it. `source` names the trace in an error."""
    roots = outermost(trace.parent, _matching(trace, scope, source))
    kept = during(trace, roots) >= 0
    launched = is_marked(kept, trace.launch)
    host = trace.host.take(kept)
    device = trace.device.take(launched)
    others = trace.device.take(~launched)
    start, end = trace.host.start[roots], trace.host.end[roots]
    in_scope = (enclosing(trace.memory.start, start, end) >= 0) & np.isin(trace.memory.track, host.track)
    window = trace.host.when(roots) | device.when(device.timed)
    memory = trace.memory.take(in_scope)
    return replace(trace, host=host, device=device, memory=memory, window=window, other_device_work=others)


def without_set_up(trace: Trace) -> Trace:
    """Count our own work between steps as the profiler's overhead, and drop its events."""
    if SET_UP not in trace.names:
        return trace
    roots = outermost(trace.parent, trace.named(SET_UP.__eq__))
    ours = under(trace, roots) >= 0
    overhead = replace(trace.host.take(roots), kind=np.full(len(roots), Kind.OVERHEAD, np.int8))
    return replace(
        trace,
        host=trace.host.take(~ours),
        auxiliary=Events.joined([trace.auxiliary, overhead]),
        device=trace.device.take(~is_marked(ours, trace.launch)),
        memory=trace.memory.take(enclosing(trace.memory.start, trace.host.start[roots], trace.host.end[roots]) < 0),
    )


def _matching(trace: Trace, scope: str, source: str) -> Mask:
    """Return the events that `--within` means: by their name, else by their phase, else by a part of their name."""
    is_scope: Mask = trace.host.kind == Kind.SCOPE
    wanted = scope.lower()
    if (exact := trace.named(lambda name: wanted in (name.lower(), row_name(name).lower()))).any():
        return exact
    if wanted in PHASES and (in_phase := is_scope & np.isin(event_phases(trace), PHASES.index(wanted))).any():
        return in_phase
    if (similar := is_scope & trace.named(lambda name: wanted.rstrip("*") in name.lower())).any():
        return similar
    known = sorted({row_name(trace.names[number]) for number in np.unique(trace.host.name[is_scope])})[:30]
    remedy = suggestion(scope, known) if known else "it has no scopes at all, so leave out --within"
    raise TraceError(f"{source} has no scope {scope!r}; {remedy}")
