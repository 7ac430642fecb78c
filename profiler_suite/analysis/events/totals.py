"""Figures for a whole trace: ops, kernels, devices, steps and communication."""

import re
from collections.abc import Callable

import numpy as np

from profiler_suite.analysis.events.allocations import memory_use
from profiler_suite.analysis.events.breakdown import CallGroups
from profiler_suite.analysis.events.communication import collectives_in
from profiler_suite.analysis.ops.shapes import describe_inputs
from profiler_suite.results.common import Op, Rate
from profiler_suite.results.inspection import DeviceUse, Kernel, Step, TraceOp, TraceResult
from profiler_suite.trace.categories import Kind
from profiler_suite.trace.columns import Array
from profiler_suite.trace.event_arrays import lookup, outermost, sum_by
from profiler_suite.trace.intervals import enclosing
from profiler_suite.trace.scopes import backward_nodes, working_steps
from profiler_suite.trace.tree import Trace

_RANK_IN_NAME = re.compile(r"(?<![a-z])rank[-_ ]?(\d{1,6})(?!\d)", re.I)

RateOf = Callable[[Op], Rate | None]


def total_figures(
    trace: Trace, path: str, ops: CallGroups | None = None, rate_of: RateOf = lambda op: None
) -> TraceResult:
    """Add up a whole trace. `ops` are its unweighted ops, if they are at hand."""
    devices = _devices(trace)
    collectives = collectives_in(trace)
    backward = outermost(trace.parent, backward_nodes(trace))
    without_op = [events[trace.launching_op[events] < 0] for events in trace.events_by_device.values()]
    return TraceResult(
        path=path,
        rank=_rank(trace, path),
        world_size=_distributed(trace, "world_size"),
        partial=trace.partial,
        warnings=list(trace.warnings),
        span_us=trace.span_ns / 1000,
        device_busy_us=sum(device.busy_us for device in devices),
        device_idle_us=sum(device.idle_us for device in devices),
        device_total_us=int(trace.device.duration.sum()) / 1000,
        unattributed_device_us=sum(trace.device.when(events).length for events in without_op) / 1000,
        communication_us=sum(times.length for times in collectives.running_by_device.values()) / 1000,
        exposed_communication_us=sum(times.length for times in collectives.exposed_by_device.values()) / 1000,
        backward_us=trace.host.when(backward).length / 1000,
        devices=devices,
        collectives=collectives.by_kind(np.ones(len(collectives.events))),
        ops=_op_rows(trace, ops or CallGroups(trace, Kind.OP), rate_of),
        scopes=_scope_rows(trace),
        runtime_calls=_runtime_rows(trace),
        kernels=_device_rows(trace, Kind.KERNEL),
        transfers=_device_rows(trace, Kind.TRANSFER),
        steps=_steps(trace),
        memory=memory_use(trace),
        unknown_categories=trace.unknown_categories,
    )


def _distributed(trace: Trace, key: str) -> int | None:
    info = trace.header.get("distributedInfo")
    stated = str(info.get(key) if isinstance(info, dict) else None).removesuffix(".0")
    return int(stated) if stated.isdecimal() and len(stated) < 10 else None


def _rank(trace: Trace, path: str) -> int | None:
    if (stated := _distributed(trace, "rank")) is not None:
        return stated
    in_name = _RANK_IN_NAME.search(re.split(r"[/\\]", path)[-1])
    return int(in_name[1]) if in_name else None


def _host_rows(groups: CallGroups, more_device_ns: Array | float = 0.0) -> list[TraceOp]:
    device_total_ns = groups.device.total_ns + more_device_ns
    rows = [
        TraceOp(
            name=name,
            calls=int(groups.calls[members].sum()),
            self_cpu_us=float(groups.host.self_ns[members].sum()) / 1000,
            total_cpu_us=float(groups.host.total_ns[members].sum()) / 1000,
            self_device_us=float(groups.device.self_ns[members].sum()) / 1000,
            total_device_us=float(device_total_ns[members].sum()) / 1000,
        )
        for name, members in groups.by_name.items()
    ]
    return sorted(rows, key=lambda row: (-row.self_device_us, -row.self_cpu_us, row.name))


def _op_rows(trace: Trace, groups: CallGroups, rate_of: RateOf) -> list[TraceOp]:
    rows = _host_rows(groups)
    for row in rows:
        op = groups.op(row.name, on_device=bool(len(trace.device)))
        row.shapes = describe_inputs(op.inputs[0].dims, op.inputs[0].types)
        row.rate = rate_of(op)
    return rows


def _runtime_rows(trace: Trace) -> list[TraceOp]:
    groups = CallGroups(trace, Kind.RUNTIME)
    rows = _host_rows(groups)
    for row in rows:
        calls = groups.events[trace.host.name[groups.events] == trace.names.index(row.name)]
        ns = np.bincount(lookup(trace.host.name, trace.op_of[calls]) + 1, trace.self_ns[calls])
        row.inside = trace.names[ns.argmax() - 1] if ns.argmax() and 2 * ns.max() > ns.sum() else None
    return rows


def _scope_rows(trace: Trace) -> list[TraceOp]:
    groups = CallGroups(trace, Kind.SCOPE)
    backward_ns = groups.sum_inclusive(_backward_device_ns(trace, groups.events)) if len(trace.device) else 0.0
    return sorted(_host_rows(groups, backward_ns), key=lambda row: (-row.total_cpu_us, row.name))


def _backward_device_ns(trace: Trace, scopes: Array) -> Array:
    """Return what backward threads launched while each scope of the loop was open, since nothing nests them."""
    host = trace.host
    launched = trace.launch >= 0
    track, time = host.track[trace.launch[launched]], host.start[trace.launch[launched]]
    backward = np.setdiff1d(host.track[backward_nodes(trace)], host.track[trace.step_markers])
    loop = host.track[trace.step_markers] if len(trace.step_markers) else np.setdiff1d(track, backward)
    theirs = np.flatnonzero(np.isin(track, backward))
    theirs = theirs[np.argsort(time[theirs], kind="stable")]
    so_far = np.concatenate([[0], trace.device.duration[launched][theirs].cumsum()])
    before, after = (so_far[np.searchsorted(time[theirs], edge[scopes])] for edge in (host.start, host.end))
    return np.where(np.isin(host.track[scopes], loop), after - before, 0)


def _device_rows(trace: Trace, kind: Kind) -> list[Kernel]:
    events = trace.device.take(trace.device.kind == kind)
    calls = np.bincount(events.name)
    total = np.bincount(events.name, events.duration)
    rows = [
        Kernel(name=trace.names[n], calls=int(calls[n]), total_us=float(total[n]) / 1000) for n in np.flatnonzero(calls)
    ]
    return sorted(rows, key=lambda row: (-row.total_us, row.name))


def _devices(trace: Trace) -> list[DeviceUse]:
    busy = {device: trace.device.when(events).length for device, events in trace.events_by_device.items()}
    return [DeviceUse(device=name, busy_us=ns / 1000, idle_us=(trace.span_ns - ns) / 1000) for name, ns in busy.items()]


def _steps(trace: Trace) -> list[Step]:
    host = trace.host
    markers = working_steps(trace)
    # By the time of the launch call, since backward launches from a thread that no step encloses.
    step = enclosing(lookup(host.start, trace.launch), host.start[markers], host.end[markers])
    device_ns = sum_by(step, trace.device.duration, len(markers))
    return [
        Step(name=trace.host_name(marker), total_cpu_us=int(cpu_ns) / 1000, device_us=float(ns) / 1000)
        for marker, cpu_ns, ns in zip(markers, host.end[markers] - host.start[markers], device_ns, strict=True)
    ]
