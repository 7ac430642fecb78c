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
    """The idle time of a whole recording that has device events, by cause and by where the host was."""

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
        """Return causes that add up to the idle time of `part`: the recording, or what ran in one of its scopes."""
        devices = part.events_by_device
        by_cause = self.during(part.window, list(devices))
        totals = Counter({cause: sum(sources.values()) for cause, sources in by_cause.items()})
        rest = sum(part.span_ns - part.device.when(events).length for events in devices.values()) - totals.total()
        totals["outside_scope" if part.window else "unknown"] += max(0, rest)
        # The pauses of a long window are no part of its span.
        for cause in sorted(totals, key=lambda cause: (cause != "profiler", -totals[cause])):
            paused = min(totals[cause], max(0, -rest))
            totals[cause] -= paused
            rest += paused
        return [
            IdleTime(cause=cause, us=ns / 1000, sources=_sources(by_cause[cause], ns))
            for cause, ns in totals.most_common()
            if ns
        ]

    def during(self, window: IntervalSet | None, devices: list[str] | None = None) -> dict[IdleCause, Counter[Origin]]:
        """Return the idle nanoseconds within the window, if there is one, by cause and origin."""
        by_cause: dict[IdleCause, Counter[Origin]] = defaultdict(Counter)
        for device in self._gaps if devices is None else devices:
            for cause, whole in self._by_cause[device].items():
                times = whole & window if window else whole
                if cause == "synchronization":
                    by_cause[cause] += self._by_sync_source(self._by_sync(device, times))
                elif cause in _HAVE_PLACES and times.length:
                    by_cause[cause].update({(place, None, None): ns for place, ns in self.places.split(times).items()})
                else:
                    by_cause[cause]["", None, None] += times.length
        return by_cause

    def _by_sync(self, device: str, idle: IntervalSet) -> Array:
        """Return the idle time that each sync explains. A moment that several explain goes to the first."""
        start, end = self._gaps[device].drained_by_syncs()
        return idle.inside(starts_without_overlap(start, end), end)

    def _by_sync_source(self, ns: Array) -> Counter[Origin]:
        sources = Counter[Origin]()
        syncs = np.flatnonzero(ns)
        names = self.places.names
        places = self.places.at(self._syncs.start[syncs])
        for sync, place in zip(syncs.tolist(), places.tolist(), strict=True):
            sources[self._reasons[sync] or names[place], self._op(sync), self._syncs.location(sync)] += int(ns[sync])
        return sources

    def _op(self, sync: int) -> str:
        return str(self._trace.names[self._trace.host.name[self._syncs.op[sync]]])

    def waits_near(self, optimizer: str, calls: int) -> list[NearbyWait]:
        """Return the waits that belong to an optimizer but lie outside its step, for one of its calls."""
        trace = self._trace
        syncs = self._syncs
        waits = dict[tuple[str, str, str | None], NearbyWait]()
        idle_ns = sum(self._by_sync(device, times["synchronization"]) for device, times in self._by_cause.items())
        for sync in np.flatnonzero(np.isin(self._owners, np.flatnonzero(trace.named(optimizer.__eq__)))).tolist():
            reason, op, location = key = self._reasons[sync], self._op(sync), self._syncs.location(sync)
            wait = waits.setdefault(key, NearbyWait(reason=reason, op=op, location=location, calls=0, ms=0))
            wait.calls += 1 / calls
            wait.ms += int(syncs.end[sync] - syncs.start[sync]) / calls / NS_PER_MS
            wait.idle_ms += int(np.asarray(idle_ns)[sync]) / calls / NS_PER_MS
        return sorted(waits.values(), key=lambda wait: -wait.ms)


def _sources(sources: Counter[Origin], total_ns: int) -> list[IdleSource]:
    return [
        IdleSource(place=place, op=op, location=location, us=min(ns, total_ns) / 1000)
        for (place, op, location), ns in sources.most_common(MAX_SOURCES)
        if place
    ]
