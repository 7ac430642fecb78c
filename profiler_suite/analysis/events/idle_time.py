"""Find a cause for every moment in which a device has nothing to do, and where the host was meanwhile."""

import re
from collections import Counter, defaultdict
from functools import cached_property

import numpy as np

from profiler_suite.analysis.events import runtime
from profiler_suite.analysis.events.places import Places, loading
from profiler_suite.analysis.events.quality import without_kernels
from profiler_suite.analysis.events.runtime import Syncs, calls_that, nearby_waits, syncs_in
from profiler_suite.analysis.events.step_windows import compilations
from profiler_suite.results.inspection import IdleCause, IdleSource, IdleTime, NearbyWait
from profiler_suite.trace.categories import Kind, host_copy
from profiler_suite.trace.columns import Array, Mask
from profiler_suite.trace.event_arrays import is_marked, lookup
from profiler_suite.trace.intervals import EMPTY, IntervalSet, any_inside, gaps_between, starts_without_overlap
from profiler_suite.trace.metadata import recorded_in
from profiler_suite.trace.scopes import optimizer_steps, working_steps
from profiler_suite.trace.tree import NS_PER_MS, Trace

LATENCY_NS = 30_000  # the most that a kernel takes to start, once it is launched and the device is free
MAX_HANDOVER_NS = 1_000_000
_LOADS_KERNELS = re.compile(r"Loading|Compiler")  # CUPTI files these under its own overhead
_QUEUE_FULL = "Command Buffer Full"  # and this, though it only shows that the host is far ahead

MAX_SOURCES = 10
_HAVE_PLACES = ("host_launch", "allocation", "compiling")

Origin = tuple[str, str | None, str | None]  # place, op, location


class Gaps:
    """The gaps between one device's `events`. `unrecorded` are the host events whose kernels the trace lacks."""

    def __init__(self, trace: Trace, events: Array, syncs: Syncs, unrecorded: Array) -> None:
        self._trace = trace
        self._syncs = syncs
        self._unrecorded = unrecorded
        device = trace.device
        self._events = events = events[np.argsort(device.start[events], kind="stable")]
        self.start, self.end, before, after = gaps_between(device.start[events], device.end[events], trace.extent)
        self._before, self._after = lookup(events, before), lookup(events, after)
        self._launch = lookup(trace.launch, self._after)
        launching = np.bincount(lookup(trace.host.track, trace.launch[events]) + 1, minlength=len(trace.tracks) + 1)[1:]
        self._feeds_device = launching[trace.host.track] > 0  # other threads may block without holding it up
        self._launched_before = lookup(trace.host.start, lookup(trace.launch, self._before), trace.extent[0])

    def by_cause(self) -> dict[IdleCause, IntervalSet]:
        """Divide the idle time among its causes. Where several hold, the first listed has the moment."""
        trace = self._trace
        auxiliary = trace.auxiliary
        late = self._until_launched()
        is_overhead = auxiliary.kind == Kind.OVERHEAD
        loads = is_overhead & trace.named(_LOADS_KERNELS.search, auxiliary)
        profiling = auxiliary.when(is_overhead & ~loads & ~trace.named(_QUEUE_FULL.__eq__, auxiliary))
        stepping = trace.host.when(np.concatenate([working_steps(trace), *optimizer_steps(trace).values()]))
        is_elsewhere = trace.device.timed
        is_elsewhere[self._events] = False
        syncing = IntervalSet.of(self._syncs.start, self._syncs.end)
        left = IntervalSet.of(self.start, self.end)
        causes: list[tuple[IdleCause, IntervalSet]] = [
            ("profiler", profiling | self._pauses()),
            ("missing_kernels", self._after_unrecorded()),
            ("graph_replay", self._whole(self._is_in_replay())),
            ("compiling", late & (trace.host.when(compilations(trace)) | auxiliary.when(loads))),
            ("waiting_for_data", late & (loading(trace) | self._uploads())),
            ("allocation", late & trace.host.when(calls_that(trace, runtime.ALLOCATES) & self._feeds_device)),
            ("recording_edges", self._whole((self._before < 0) | (self._after < 0)) - (late & stepping)),
            ("other_stream", late & syncing & trace.device.when(is_elsewhere)),
            ("synchronization", late & IntervalSet.of(*self.drained_by_syncs())),
            ("host_launch", late),
            ("other_stream", self._whole(self._waits_for_a_stream())),
            ("between_kernels", self._whole(self.end - self.start < LATENCY_NS)),
            ("unknown", left),
        ]
        by_cause: dict[IdleCause, IntervalSet] = {}
        for cause, times in causes:
            by_cause[cause] = by_cause.get(cause, EMPTY) | (left & times)
            left = left - times
        return by_cause

    def _whole(self, gaps: Mask) -> IntervalSet:
        return IntervalSet.of(self.start[gaps], self.end[gaps])

    def _until_launched(self) -> IntervalSet:
        """Return the idle time in which the host had not yet handed over the next piece of work."""
        host = self._trace.host
        has_launch = self._launch >= 0
        handed_over = np.where(has_launch, lookup(host.end, self._launch), self.start)
        is_whole = (handed_over > self.start) & (self.end - handed_over < LATENCY_NS)
        is_whole |= (self._after < 0) & bool((self._trace.launch >= 0).any())
        return IntervalSet.of(self.start, np.where(is_whole, self.end, handed_over))

    def drained_by_syncs(self) -> tuple[Array, Array]:
        """Return each sync's start, and the end of the idle time that it explains.

        Without it, the host would have come to its next launch earlier by just as long as it waited.
        """
        syncs = self._syncs
        gap = np.searchsorted(self.start, syncs.end + LATENCY_NS // 10, side="right") - 1  # the clocks differ a little
        ran_dry = np.maximum(lookup(self.start, gap), syncs.start)
        end = np.minimum(ran_dry + syncs.end - syncs.start, lookup(self.end, gap))
        return syncs.start, np.where(self._feeds_device[syncs.call], np.maximum(end, syncs.start), syncs.start)

    def _pauses(self) -> IntervalSet:
        if not recorded_in(self._trace).paused_ns:
            return EMPTY
        markers, host = self._trace.step_markers, self._trace.host
        return IntervalSet.of(host.end[markers[:-1]], host.start[markers[1:]])

    def _after_unrecorded(self) -> IntervalSet:
        """Return when a missing kernel may have run: between those that were launched before and after it."""
        times = np.append(np.sort(self._trace.host.start[self._unrecorded]), np.iinfo(np.int64).max)
        first = times[np.searchsorted(times, self._launched_before)]
        is_between = first < np.where(self._launch >= 0, lookup(self._trace.host.start, self._launch), self.end)
        is_between &= (self._launch >= 0) | (self._after < 0)
        return IntervalSet.of(np.maximum(self.start, first)[is_between], self.end[is_between])

    def _is_in_replay(self) -> Mask:
        """Return which gaps lie in a graph's replay. Its kernels share one correlation, even with no launch."""
        device = self._trace.device
        events = self._events
        is_later = np.zeros(len(device), np.bool_)
        is_later[events] = device.link[events] > 0
        is_later[events[np.unique(device.link[events], return_index=True)[1]]] = False
        is_replay = is_marked(calls_that(self._trace, runtime.REPLAYS), self._launch)
        is_replay |= (self._launch < 0) & (lookup(device.kind, self._after) == Kind.KERNEL)
        return is_replay & is_marked(is_later, self._after)

    def _uploads(self) -> IntervalSet:
        """Return when the host stages a copy from pageable memory, before the device sees it."""
        trace = self._trace
        calls = trace.launch[trace.named(lambda name: (copy := host_copy(name)) and copy.to_device, trace.device)]
        calls = calls[calls >= 0]
        return trace.host.when(calls[trace.host.duration[calls] > LATENCY_NS])

    def _waits_for_a_stream(self) -> Mask:
        """Return the gaps whose next kernel's stream was told to wait, or takes over just as another ends."""
        trace = self._trace
        track = trace.device.track
        after = self._after
        previous = (after - 1).clip(-1)  # on its stream, if that has one
        earlier = np.where(lookup(track, previous) == lookup(track, after), lookup(trace.launch, previous), -1)
        since, until = (lookup(trace.host.start, call, trace.extent[0]) for call in (earlier, self._launch))
        was_told = any_inside(trace.host.start[calls_that(trace, runtime.ORDERS_STREAMS)], since, until)
        length = self.end - self.start
        takes_over = lookup(track, self._before) != lookup(track, after)
        waits = np.where(takes_over, was_told | (length < MAX_HANDOVER_NS), was_told & (length >= LATENCY_NS))
        return np.asarray(waits & (self._launch >= 0) & (self._before >= 0))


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

    def causes(self, part: Trace, window: IntervalSet | None = None, steps: int = 1) -> list[IdleTime]:
        """Return causes that add up to the idle time of `part`: the recording, or what ran in one of its scopes.

        With a `window`, only its time counts, spread over the `steps` in it.
        """
        devices = part.events_by_device
        by_cause = self.during(window or part.window, list(devices))
        busy = [part.device.when(events) for events in devices.values()]
        idle_ns = sum((window - times).length if window else part.span_ns - times.length for times in busy)
        totals = Counter({cause: sum(sources.values()) for cause, sources in by_cause.items()})
        rest = idle_ns - totals.total()
        totals["outside_scope" if part.window else "unknown"] += max(0, rest)
        # The pauses of a long window are no part of its span.
        for cause in sorted(totals, key=lambda cause: (cause != "profiler", -totals[cause])):
            paused = min(totals[cause], max(0, -rest))
            totals[cause] -= paused
            rest += paused
        return [
            IdleTime(cause=cause, us=ns / steps / 1000, sources=_sources(by_cause[cause], ns, steps))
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
            sources[
                self._reasons[sync] or names[place],
                self._trace.host_name(self._syncs.op[sync]),
                self._syncs.location(sync),
            ] += int(ns[sync])
        return sources

    def waits_near(self, optimizer: str, calls: int) -> list[NearbyWait]:
        """Return the waits that belong to an optimizer but lie outside its step, for one of its calls."""
        trace = self._trace
        syncs = self._syncs
        waits = dict[tuple[str, str, str | None], NearbyWait]()
        idle_ns = sum(self._by_sync(device, times["synchronization"]) for device, times in self._by_cause.items())
        for sync in np.flatnonzero(np.isin(self._owners, np.flatnonzero(trace.named(optimizer.__eq__)))).tolist():
            reason, op, location = key = (
                self._reasons[sync],
                self._trace.host_name(self._syncs.op[sync]),
                self._syncs.location(sync),
            )
            wait = waits.setdefault(key, NearbyWait(reason=reason, op=op, location=location, calls=0, ms=0))
            wait.calls += 1 / calls
            wait.ms += int(syncs.end[sync] - syncs.start[sync]) / calls / NS_PER_MS
            wait.idle_ms += int(np.asarray(idle_ns)[sync]) / calls / NS_PER_MS
        return sorted(waits.values(), key=lambda wait: -wait.ms)


def _sources(sources: Counter[Origin], total_ns: int, steps: int) -> list[IdleSource]:
    return [
        IdleSource(place=place, op=op, location=location, us=min(ns, total_ns) / steps / 1000)
        for (place, op, location), ns in sources.most_common(MAX_SOURCES)
        if place
    ]
