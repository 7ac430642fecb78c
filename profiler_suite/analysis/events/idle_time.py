"""Why a trace's devices are idle, and where the host was meanwhile."""

from collections import Counter, defaultdict
from functools import cached_property

import numpy as np

from profiler_suite.analysis.events.gaps import Gaps
from profiler_suite.analysis.events.nearby_waits import nearby_waits
from profiler_suite.analysis.events.places import Places
from profiler_suite.analysis.events.quality import without_kernels
from profiler_suite.analysis.events.runtime import syncs_in
from profiler_suite.results.inspection import IdleCause, IdleSource, IdleTime, NearbyWait
from profiler_suite.trace.columns import Array
from profiler_suite.trace.intervals import IntervalSet, starts_without_overlap
from profiler_suite.trace.tree import NS_PER_MS, Trace

MAX_SOURCES = 10
_HAVE_PLACES = ("host_launch", "allocation", "compiling")

Origin = tuple[str, str | None, str | None]  # place, op, location


class DeviceIdleTime:
    """Of a whole recording that has device events."""

    def __init__(self, trace: Trace) -> None:
        self._trace = trace
        self._syncs = syncs_in(trace)
        lost = without_kernels(trace)
        self._gaps = {
            device: Gaps(trace, events[trace.device.timed[events]], self._syncs, lost)
            for device, events in trace.events_by_device.items()
        }
        self._by_cause = {device: gaps.by_cause() for device, gaps in self._gaps.items()}
        self._reasons, self._owners = nearby_waits(trace, self._syncs)

    @cached_property
    def places(self) -> Places:
        return Places(self._trace)

    def causes(self, part: Trace) -> list[IdleTime]:
        """They add up to the idle time of `part`: the recording, or what ran in one of its scopes."""
        devices = part.events_by_device
        found = self.during(part.window, list(devices))
        totals = Counter({cause: sum(sources.values()) for cause, sources in found.items()})
        rest = sum(part.span_ns - part.device.when(events).length for events in devices.values()) - totals.total()
        totals["outside_scope" if part.window else "unknown"] += max(0, rest)
        # The pauses of a long window are no part of its span.
        for cause in sorted(totals, key=lambda cause: (cause != "profiler", -totals[cause])):
            paused = min(totals[cause], max(0, -rest))
            totals[cause] = totals[cause] - paused
            rest = rest + paused
        return [
            IdleTime(cause=cause, us=ns / 1000, sources=_sources(found[cause], ns))
            for cause, ns in totals.most_common()
            if ns
        ]

    def during(self, window: IntervalSet | None, devices: list[str] | None = None) -> dict[IdleCause, Counter[Origin]]:
        found: dict[IdleCause, Counter[Origin]] = defaultdict(Counter)
        for device in self._gaps if devices is None else devices:
            for cause, whole in self._by_cause[device].items():
                stretches = whole & window if window else whole
                if cause == "synchronization":
                    found[cause] += self._by_sync_source(self._by_sync(device, stretches))
                elif cause in _HAVE_PLACES and stretches.length:
                    found[cause].update({(place, None, None): ns for place, ns in self.places.split(stretches).items()})
                else:
                    found[cause]["", None, None] += stretches.length
        return found

    def _by_sync(self, device: str, idle: IntervalSet) -> Array:
        """A moment that several syncs explain goes to the first."""
        start, end = self._gaps[device].drained_by_syncs()
        return idle.inside(starts_without_overlap(start, end), end)

    def _by_sync_source(self, ns: Array) -> Counter[Origin]:
        found = Counter[Origin]()
        syncs = np.flatnonzero(ns)
        names = self.places.names
        places = self.places.at(self._syncs.start[syncs])
        for sync, place in zip(syncs.tolist(), places.tolist(), strict=True):
            found[self._reasons[sync] or names[place], self._op(sync), self._syncs.location(sync)] += int(ns[sync])
        return found

    def _op(self, sync: int) -> str:
        return str(self._trace.names[self._trace.host.name[self._syncs.op[sync]]])

    def waits_near(self, optimizer: str, calls: int) -> list[NearbyWait]:
        """For each of its calls."""
        trace = self._trace
        syncs = self._syncs
        waits = dict[tuple[str, str, str | None], NearbyWait]()
        idle_ns = sum(self._by_sync(device, found["synchronization"]) for device, found in self._by_cause.items())
        for sync in np.flatnonzero(np.isin(self._owners, np.flatnonzero(trace.named(optimizer.__eq__)))).tolist():
            reason, op, location = key = self._reasons[sync], self._op(sync), self._syncs.location(sync)
            wait = waits.setdefault(key, NearbyWait(reason=reason, op=op, location=location, calls=0, ms=0))
            wait.calls += 1 / calls
            wait.ms += int(syncs.end[sync] - syncs.start[sync]) / calls / NS_PER_MS
            wait.idle_ms += int(np.asarray(idle_ns)[sync]) / calls / NS_PER_MS
        return sorted(waits.values(), key=lambda wait: -wait.ms)


def _sources(found: Counter[Origin], total_ns: int) -> list[IdleSource]:
    return [
        IdleSource(place=place, op=op, location=location, us=min(ns, total_ns) / 1000)
        for (place, op, location), ns in found.most_common(MAX_SOURCES)
        if place
    ]
