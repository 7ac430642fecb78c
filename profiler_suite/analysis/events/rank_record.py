"""Reduce one rank's trace to what comparing it with the others needs."""

from collections import Counter, defaultdict
from dataclasses import dataclass

import numpy as np

from profiler_suite.analysis.events.communication import Arrivals, ArrivalsByKind, collectives_in, is_collective_kernel
from profiler_suite.analysis.events.idle_time import DeviceIdleTime
from profiler_suite.analysis.events.places import Places
from profiler_suite.analysis.events.quality import lacks_many_kernels
from profiler_suite.analysis.events.step_windows import Steps, steps_in
from profiler_suite.analysis.op_kinds import is_communication
from profiler_suite.text import code
from profiler_suite.trace.categories import Kind
from profiler_suite.trace.columns import Array
from profiler_suite.trace.event_arrays import lookup
from profiler_suite.trace.intervals import IntervalSet, enclosing
from profiler_suite.trace.scopes import optimizer_steps, under
from profiler_suite.trace.tree import Trace

IDLE_DEVICE = "an idle device"
WHOLE = -1  # the row of the whole recording, after those of the steps


@dataclass(frozen=True)
class RankRecord:
    """One rank's figures. Each array has an entry for each step, and a last one for the whole recording."""

    on_device: bool
    lacks_kernels: bool
    step_numbers: list[int]
    step_ns: Array
    exposed_ns: Array
    optimizer_ns: Array
    activity_ns: Counter[tuple[str, str]]  # in a mean step, by place and what is done there
    arrivals: ArrivalsByKind


def rank_record(trace: Trace, idle: DeviceIdleTime | None) -> RankRecord:
    """Take a rank's figures from its trace. `idle` is None if the trace has no device events."""
    steps = steps_in(trace)
    held = trace.window or IntervalSet.of([trace.extent[0]], [trace.extent[1]])
    start, end = np.append(steps.start, trace.extent[0]), np.append(steps.end, trace.extent[1])
    exposed = collectives_in(trace).exposed
    calls = np.concatenate([trace.step_markers[:0], *optimizer_steps(trace).values()])
    if len(trace.device):
        in_optimizer = trace.device.when(lookup(under(trace, calls), trace.launch) >= 0)
    else:
        in_optimizer = trace.host.when(calls)
    stepping = held & IntervalSet.of(steps.start, steps.end) if len(steps) else held
    activity = _on_device(trace, stepping, idle) if idle else _on_host(trace, stepping, exposed)
    return RankRecord(
        on_device=bool(len(trace.device)),
        lacks_kernels=lacks_many_kernels(trace),
        step_numbers=steps.numbers,
        step_ns=held.inside(start, end),
        exposed_ns=(exposed & held).inside(start, end),
        optimizer_ns=in_optimizer.inside(start, end),
        activity_ns=Counter({key: ns // max(1, len(steps)) for key, ns in activity.items()}),
        arrivals=_arrivals(trace, steps),
    )


def _by_place(trace: Trace, places: Places, times: Array, names: Array, ns: Array) -> Counter[tuple[str, str]]:
    """Add up `ns` by the place of each time and by name."""
    width = len(trace.names)
    labels = places.names
    sums = np.bincount(places.at(times) * width + names, ns)
    activity = Counter[tuple[str, str]]()
    for cell in np.flatnonzero(sums).tolist():
        activity[labels[cell // width], code(trace.names[cell % width])] += int(sums[cell])
    return activity


def _on_device(trace: Trace, stepping: IntervalSet, idle: DeviceIdleTime) -> Counter[tuple[str, str]]:
    host, device = trace.host, trace.device
    kept = stepping.holds(device.start) & ~is_collective_kernel(trace, device)
    names = np.where(trace.launching_op >= 0, lookup(host.name, trace.launching_op), device.name)
    activity = _by_place(trace, idle.places, lookup(host.start, trace.launch)[kept], names[kept], device.duration[kept])
    for cause, sources in idle.during(stepping).items():
        for (place, _, _), ns in sources.items():
            activity[IDLE_DEVICE, cause.replace("_", " ") + (f" in {place}" if place else "")] += ns
    return activity


def _on_host(trace: Trace, stepping: IntervalSet, exposed: IntervalSet) -> Counter[tuple[str, str]]:
    host = trace.host
    places = Places(trace)
    is_op = trace.host.kind == Kind.OP
    kept = is_op & stepping.holds(host.start) & ~trace.named(is_communication)
    activity = _by_place(trace, places, host.start[kept], host.name[kept], trace.self_ns[kept])
    for place, ns in places.split(stepping - host.when(kept) - exposed).items():
        activity[place, "time outside any op"] += ns
    return activity


def _arrivals(trace: Trace, steps: Steps) -> ArrivalsByKind:
    """Group the collectives, with their times on the machine's clock where the trace gives its base."""
    collectives = collectives_in(trace)
    events = collectives.events
    members = defaultdict(list)
    for index in np.argsort(events.end, kind="stable").tolist():
        members[collectives.messages[index][:2]].append(index)
    launched = np.where(collectives.launch >= 0, lookup(trace.host.start, collectives.launch), np.iinfo(np.int64).min)
    step = enclosing(launched, steps.host_start, steps.host_end)
    base = trace.header.get("baseTimeNanoseconds")
    base = base if isinstance(base, int) and 0 < base < 2**62 else 0
    return {
        key: Arrivals(step[rows], events.start[rows] + base, events.end[rows] + base) for key, rows in members.items()
    }
