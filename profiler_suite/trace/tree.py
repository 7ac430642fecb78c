"""A trace in memory: host events nested, and device events linked to what launched them. Times are nanoseconds."""

import contextlib
import functools
import operator
import re
from collections.abc import Callable
from dataclasses import dataclass, field, fields, replace
from functools import cached_property
from typing import Any, Self, TypeVar

import msgspec
import numpy as np

from profiler_suite.trace.categories import STEP_MARKER, Kind
from profiler_suite.trace.columns import Array, Details, Mask
from profiler_suite.trace.event_arrays import lookup, nearest, nest, sum_by, with_descendants
from profiler_suite.trace.intervals import IntervalSet

T = TypeVar("T")

NS_PER_MS = 1e6
_NUMBERED_STEP = re.compile(rf"{STEP_MARKER}\d+")


class _Table:
    """A dataclass whose fields are columns of one length."""

    def take(self, rows: Array | Mask) -> Self:
        return replace(self, **{column.name: getattr(self, column.name)[rows] for column in fields(self)})  # type: ignore[arg-type,type-var]


@dataclass
class Events(_Table):
    """Events that have a duration, as columns."""

    name: Array  # an index into the trace's `names`
    kind: Array
    track: Array  # a thread, or a device's stream
    start: Array
    end: Array
    shape: Array  # an index into the trace's `raw_shapes`
    link: Array  # the correlation that ties a kernel to its launch

    def __len__(self) -> int:
        return len(self.start)

    @classmethod
    def joined(cls, tables: "list[Events]") -> "Events":
        return cls(*(np.concatenate([getattr(table, column.name) for table in tables]) for column in fields(cls)))

    def in_nesting_order(self) -> "Events":
        """Sort the events for nesting again, after some were moved or added. Ties keep their order."""
        return self.take(np.lexsort((-self.end, self.start, self.track)))

    def when(self, rows: Array | Mask) -> IntervalSet:
        """Return the time that these rows cover."""
        return IntervalSet.of(self.start[rows], self.end[rows])

    @property
    def duration(self) -> Array:
        return np.asarray(self.end - self.start)

    @property
    def timed(self) -> Mask:
        """Which events have a time. The writer gives one whose time it lost a start and a duration of zero."""
        return np.asarray((self.start != 0) | (self.end != 0))


@dataclass
class MemoryEvents(_Table):
    """Allocations and frees, as columns."""

    track: Array
    start: Array
    bytes: Array
    total: Array
    device_type: Array
    device_id: Array


@dataclass
class Trace:
    """All the events of one recording, with what is derived from them on demand."""

    names: list[str]
    tracks: list[tuple[str, str]]  # pid, tid
    raw_shapes: list[bytes]
    host: Events  # by thread, then start, then longest first
    device: Events
    auxiliary: Events  # Python frames and the profiler's own work: they explain time, and are no part of any sum
    memory: MemoryEvents  # by time
    header: dict[str, Any]
    warnings: list[str]
    partial: bool
    unknown_categories: dict[str, int]
    window: IntervalSet | None = None  # where it is restricted to a scope
    other_device_work: Events | None = None  # and what ran beside that
    paused_ns: int = 0
    _shapes: dict[int, tuple[list[Any] | None, list[str]]] = field(default_factory=dict)

    @cached_property
    def derived(self) -> dict[object, Any]:
        """The cache of `once_per_trace`. It is not a field, so a changed copy starts without it."""
        return {}

    @cached_property
    def parent(self) -> Array:
        return nest(self.host.track, self.host.start, self.host.end)

    @cached_property
    def self_ns(self) -> Array:
        duration = self.host.duration
        return np.asarray(duration - sum_by(self.parent, duration, len(duration)))

    @cached_property
    def counted(self) -> Mask:
        """Which events count as calls: not an only child named like its parent, which `key_averages()` merges."""
        only_child = lookup(np.bincount(self.parent + 1, minlength=len(self.host) + 1)[1:], self.parent) == 1
        return np.asarray(~(only_child & (lookup(self.host.name, self.parent) == self.host.name)))

    @cached_property
    def op_of(self) -> Array:
        """The innermost op at or above each host event."""
        return nearest(self.parent, self.host.kind == Kind.OP)

    @cached_property
    def launch(self) -> Array:
        """Each device event's launch call, or -1 if that was not recorded."""
        calls = np.flatnonzero((self.host.kind == Kind.RUNTIME) & (self.host.link >= 0))
        if len(calls) == 0:
            return np.full(len(self.device), -1)
        calls = calls[np.argsort(self.host.link[calls], kind="stable")]
        nearest_call = calls[np.searchsorted(self.host.link[calls], self.device.link).clip(max=len(calls) - 1)]
        return np.where(self.host.link[nearest_call] == self.device.link, nearest_call, -1)

    @cached_property
    def launching_op(self) -> Array:
        return lookup(self.op_of, self.launch) if len(self.device) else self.launch

    @cached_property
    def total_device_ns(self) -> Array:
        """The device time that each host event and its descendants launched."""
        return with_descendants(self.parent, sum_by(self.launch, self.device.duration, len(self.host)))

    @cached_property
    def span_ns(self) -> int:
        """The length of the recording without its pauses, or of the scope that it is restricted to."""
        return self.window.length if self.window else self.extent[1] - self.extent[0] - self.paused_ns

    @cached_property
    def extent(self) -> tuple[int, int]:
        timed = [(events.start[events.timed], events.end[events.timed]) for events in (self.host, self.device)]
        ends = [(int(start.min()), int(end.max())) for start, end in timed if len(start)]
        return (min(first for first, _ in ends), max(last for _, last in ends)) if ends else (0, 0)

    @cached_property
    def all_device_work(self) -> Events:
        """The rows of `device`, followed by those of the work outside the trace's scope."""
        return self.device if self.other_device_work is None else Events.joined([self.device, self.other_device_work])

    @cached_property
    def events_by_device(self) -> dict[str, Array]:
        return self.by_device(self.device)

    def by_device(self, events: Events) -> dict[str, Array]:
        tracks: dict[str, list[int]] = {}
        for track in np.flatnonzero(np.bincount(events.track)).tolist():
            tracks.setdefault(self.tracks[track][0], []).append(track)
        return {device: np.flatnonzero(np.isin(events.track, streams)) for device, streams in tracks.items()}

    @cached_property
    def step_markers(self) -> Array:
        markers = np.flatnonzero(self.named(_NUMBERED_STEP.fullmatch))
        return markers[np.argsort(self.host.start[markers], kind="stable")]

    def named(self, test: Callable[[str], object], events: Events | None = None) -> Mask:
        """Return which events, by default the host's, have a name that passes the test."""
        matches = np.array(list(map(bool, map(test, self.names))), np.bool_)
        names = (self.host if events is None else events).name
        return matches.take(names) if matches.any() else np.zeros(len(names), np.bool_)

    def host_name(self, event: int) -> str:
        return self.names[int(self.host.name[event])]

    def starting_with(self, *prefixes: str) -> Mask:
        return self.named(operator.methodcaller("startswith", prefixes))

    def inputs(self, shape: int) -> tuple[list[Any] | None, list[str]]:
        """Return an op's input dims, if they were recorded, and types. Each distinct text is decoded once."""
        if shape not in self._shapes:
            self._shapes[shape] = None, []
            with contextlib.suppress(ValueError, RecursionError):
                dims, types = self.raw_shapes[shape].split(b"\0")[:2]
                self._shapes[shape] = (
                    msgspec.json.decode(dims, type=list[list[int | list[int]]] | None, strict=False),
                    msgspec.json.decode(types, type=list[str] | None) or [],
                )
        return self._shapes[shape]

    def details(self, shape: int) -> Details:
        """Return what else was recorded with an event's shapes: its stack, a collective's message or a copy's size."""
        values = {}
        for name, raw in zip(Details.__struct_fields__, self.raw_shapes[shape].split(b"\0")[2:], strict=False):
            with contextlib.suppress(ValueError, RecursionError):
                is_count = name.endswith(("elements", "bytes", "sequence"))
                value = msgspec.json.decode(raw, type=int if is_count else Any, strict=False)
                values[name] = value if is_count else str(value or "")
        return Details(**values)  # type: ignore[arg-type]


def once_per_trace(derive: Callable[[Trace], T]) -> Callable[[Trace], T]:
    """Cache a function of a trace on that trace. Callers share the result, and must not change it."""

    @functools.wraps(derive)
    def cached(trace: Trace) -> T:
        if derive not in trace.derived:
            trace.derived[derive] = derive(trace)
        result: T = trace.derived[derive]
        return result

    return cached


def row_name(name: str) -> str:
    """Return the name under which an event is added up: all step markers share one."""
    return "ProfilerStep*" if _NUMBERED_STEP.fullmatch(name) else name


def step_number(marker: str) -> int:
    return int(marker.removeprefix(STEP_MARKER))
