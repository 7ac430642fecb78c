"""The little of one rank's trace that comparing it with the others needs."""

from collections import Counter, defaultdict
from dataclasses import dataclass

import numpy as np

from profiler_suite.analysis.events.communication import Arrivals, collectives_in, is_collective_kernel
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
    on_device: bool
    lacks_kernels: bool
    step_numbers: list[int]
    step_ns: Array
    exposed_ns: Array
    optimizer_ns: Array
    doing_ns: Counter[tuple[str, str]]  # in a mean step, by place and what is done there
    arrivals: dict[tuple[str, str], Arrivals]  # by kind and group


def rank_record(trace: Trace, idleness: DeviceIdleTime | None) -> RankRecord:
    steps = steps_in(trace)
    held = trace.window or IntervalSet.of([trace.extent[0]], [trace.extent[1]])
    start, end = np.append(steps.start, trace.extent[0]), np.append(steps.end, trace.extent[1])
    exposed = collectives_in(trace).exposed
    calls = np.concatenate([trace.step_markers[:0], *optimizer_steps(trace).values()])
    in_optimizer = trace.host.when(calls)
    if len(trace.device):
        in_optimizer = trace.device.when(lookup(under(trace, calls), trace.launch) >= 0)
    stepping = held & IntervalSet.of(steps.start, steps.end) if len(steps) else held
    doing = _on_device(trace, stepping, idleness) if idleness else _on_host(trace, stepping, exposed)
    return RankRecord(
        on_device=bool(len(trace.device)),
        lacks_kernels=lacks_many_kernels(trace),
        step_numbers=steps.numbers,
        step_ns=held.inside(start, end),
        exposed_ns=(exposed & held).inside(start, end),
        optimizer_ns=in_optimizer.inside(start, end),
        doing_ns=Counter({key: ns // max(1, len(steps)) for key, ns in doing.items()}),
        arrivals=_arrivals(trace, steps),
    )


def _by_place(trace: Trace, places: Places, times: Array, names: Array, ns: Array) -> Counter[tuple[str, str]]:
    width = len(trace.names)
    labels = places.names
    sums = np.bincount(places.at(times) * width + names, ns)
    found = Counter[tuple[str, str]]()
    for cell in np.flatnonzero(sums).tolist():
        found[labels[cell // width], code(trace.names[cell % width])] += int(sums[cell])
    return found


def _on_device(trace: Trace, stepping: IntervalSet, idleness: DeviceIdleTime) -> Counter[tuple[str, str]]:
    host, device = trace.host, trace.device
    own = stepping.holds(device.start) & ~is_collective_kernel(trace, device)
    names = np.where(trace.launching_op >= 0, lookup(host.name, trace.launching_op), device.name)
    doing = _by_place(trace, idleness.places, lookup(host.start, trace.launch)[own], names[own], device.duration[own])
    for cause, sources in idleness.during(stepping).items():
        for (place, _, _), ns in sources.items():
            doing[IDLE_DEVICE, cause.replace("_", " ") + f" in {place}" * bool(place)] += ns
    return doing


def _on_host(trace: Trace, stepping: IntervalSet, exposed: IntervalSet) -> Counter[tuple[str, str]]:
    host = trace.host
    places = Places(trace)
    is_op = trace.host.kind == Kind.OP
    own = is_op & stepping.holds(host.start) & ~trace.named(is_communication)
    doing = _by_place(trace, places, host.start[own], host.name[own], trace.self_ns[own])
    for place, ns in places.split(stepping - host.when(own) - exposed).items():
        doing[place, "time outside any op"] += ns
    return doing


def _arrivals(trace: Trace, steps: Steps) -> dict[tuple[str, str], Arrivals]:
    collectives = collectives_in(trace)
    events = collectives.events
    members = defaultdict(list)
    for index in np.argsort(events.end, kind="stable").tolist():
        members[collectives.messages[index][:2]].append(index)
    launched = np.where(collectives.launch >= 0, lookup(trace.host.start, collectives.launch), np.iinfo(np.int64).min)
    step = enclosing(launched, steps.host_start, steps.host_end)
    base = trace.header.get("baseTimeNanoseconds")
    base = base if isinstance(base, int) and 0 < base < 2**62 else 0
    return {key: Arrivals(step[own], events.start[own] + base, events.end[own] + base) for key, own in members.items()}
