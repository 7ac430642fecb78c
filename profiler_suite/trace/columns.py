"""Decoding events into numpy columns, with every repeated string stored once."""

import itertools
from collections import Counter, defaultdict
from collections.abc import Callable, Hashable, Iterable
from decimal import Decimal, InvalidOperation
from operator import attrgetter
from typing import Any

import msgspec
import numpy as np
from numpy.typing import NDArray

from profiler_suite.trace.categories import Kind, classify, may_have_details

Array = NDArray[Any]
Mask = NDArray[np.bool_]

# Above this many microseconds a double cannot hold the nanosecond.
EXACT_ABOVE_US = 2.0**43
MAX_TIME_US = 4e15
_ABSENT = msgspec.Raw(b"null")


class _Args(msgspec.Struct, gc=False, frozen=True):
    """The arguments of an event that are read. Raw ones are decoded later, once for each distinct value."""

    correlation: int = -1
    external_id: int = msgspec.field(default=0, name="External id")
    dims: msgspec.Raw = msgspec.field(default=_ABSENT, name="Input Dims")
    types: msgspec.Raw = msgspec.field(default=_ABSENT, name="Input type")
    bytes: int = msgspec.field(default=0, name="Bytes")
    total: int = msgspec.field(default=-1, name="Total Allocated")
    device_type: int = msgspec.field(default=0, name="Device Type")
    device_id: int = msgspec.field(default=-1, name="Device Id")
    collective: msgspec.Raw = msgspec.field(default=_ABSENT, name="Collective name")
    group: msgspec.Raw = msgspec.field(default=_ABSENT, name="Process Group Ranks")
    dtype: msgspec.Raw = _ABSENT
    input_elements: msgspec.Raw = msgspec.field(default=_ABSENT, name="In msg nelems")
    output_elements: msgspec.Raw = msgspec.field(default=_ABSENT, name="Out msg nelems")
    stack: msgspec.Raw = msgspec.field(default=msgspec.Raw(), name="Call stack")
    copied_bytes: msgspec.Raw = msgspec.field(default=_ABSENT, name="bytes")
    group_name: msgspec.Raw = msgspec.field(default=_ABSENT, name="Process Group Name")
    sequence: msgspec.Raw = msgspec.field(default=_ABSENT, name="Seq")


class Details(msgspec.Struct, frozen=True):
    """The arguments that only collectives, copies, and ops with a call stack, record."""

    collective: str = ""
    group: str = ""
    dtype: str = ""
    input_elements: int | None = None
    output_elements: int | None = None
    stack: str = ""
    copied_bytes: int | None = None
    group_name: str = ""
    sequence: int | None = None  # a collective's number in its process group


class _Event(msgspec.Struct, gc=False):
    """An event in Chrome's trace format."""

    ph: str = ""
    cat: str = ""
    name: str = ""
    pid: int | str = ""
    tid: int | str = ""
    ts: float = 0.0
    dur: float = 0.0
    args: _Args = _Args()


class _ExactTime(msgspec.Struct, gc=False):
    """An event's start, with all its digits."""

    ts: Any = 0


_decode_events = msgspec.json.Decoder(list[_Event], strict=False).decode
_decode_times = msgspec.json.Decoder(list[_ExactTime], float_hook=str).decode
_LABEL = attrgetter("ph", "cat", "name", "pid", "tid")
_SHAPES = attrgetter("dims", "types")
_STACK = attrgetter("stack")
_SHAPES_AND_DETAILS = attrgetter("dims", "types", *Details.__struct_fields__)


def _numbering() -> defaultdict[Any, int]:
    """Return a dict that gives each new key the next number."""
    return defaultdict(itertools.count().__next__)


class Columns:
    """Events as chunks of arrays. `labels` and `shapes` map each distinct value to its number in the arrays."""

    def __init__(self) -> None:
        self.labels: dict[tuple[Kind, str, str, str], int] = {}  # kind, name, pid, tid
        self.shapes: dict[bytes, int] = {}  # undecoded, with a NUL between: dims, types, and any details
        self.events: defaultdict[str, list[Array]] = defaultdict(list)
        self.memory: defaultdict[str, list[Array]] = defaultdict(list)
        self.unknown: Counter[str] = Counter()
        self.total_events = 0
        self.known_events = 0

    def add_chunk(self, text: bytes) -> None:
        """Add a JSON list of events. Raise ValueError, having added nothing, if the text is anything else."""
        try:
            events = _decode_events(text)
        except msgspec.ValidationError:
            text = with_usable_fields(text)
            events = _decode_events(text)
        try:
            self._add(events, text)
        except (OverflowError, InvalidOperation) as error:
            raise ValueError("a number is out of range") from error

    def _add(self, events: list[_Event], text: bytes) -> None:
        local = _numbering()
        local_ids = np.fromiter(map(local.__getitem__, map(_LABEL, events)), np.int32, len(events))
        local_kinds = [classify(ph, category, name, pid) for ph, category, name, pid, _ in local]
        kinds = np.array(local_kinds, np.int8)[local_ids]
        start = _start_ns(np.fromiter([event.ts for event in events], np.float64, len(events)), text)

        is_span = kinds < Kind.MEMORY
        is_memory = kinds == Kind.MEMORY
        spans = events if is_span.all() else list(itertools.compress(events, is_span.tolist()))
        args = [event.args for event in spans]
        durations = np.fromiter([event.dur for event in spans], np.float64, len(spans))
        if not (np.abs(durations) < MAX_TIME_US).all():
            raise ValueError("a duration is out of range")
        shapes = _numbering()
        shape_ids = np.fromiter(map(shapes.__getitem__, map(b"\0".join, map(_SHAPES, args))), np.int32, len(spans))
        has_stacks = any(map(_STACK, args))
        has_details = [
            (has_stacks and kind == Kind.OP) or may_have_details(kind, label[2])
            for kind, label in zip(local_kinds, local, strict=True)
        ]
        for row in np.flatnonzero(np.array(has_details, np.bool_)[local_ids[is_span]]).tolist():
            shape_ids[row] = shapes[b"\0".join(_SHAPES_AND_DETAILS(args[row]))]
        # One column serves both: an op's own number breaks ties, and the others link by correlation.
        link = np.fromiter([arg.external_id for arg in args], np.int64, len(spans))
        if (linked := kinds[is_span] >= Kind.RUNTIME).any():
            link[linked] = [arg.correlation for arg in itertools.compress(args, linked.tolist())]
        memory_args = [events[row].args for row in np.flatnonzero(is_memory).tolist()]
        memory = {
            name: np.fromiter(map(attrgetter(name), memory_args), np.int64, len(memory_args))
            for name in ("bytes", "total", "device_type", "device_id")
        }

        # Nothing below can fail, so a rejected chunk leaves no trace.
        label_ids = np.array(
            [
                self.labels.setdefault((kind, name, str(pid), str(tid)), len(self.labels)) if kind < Kind.IGNORED else 0
                for kind, (_, _, name, pid, tid) in zip(local_kinds, local, strict=True)
            ],
            np.int32,
        )[local_ids]
        for name, values in (
            ("label", label_ids[is_span]),
            ("start", start[is_span]),
            ("duration", np.rint(np.maximum(durations, 0) * 1000).astype(np.int64)),
            ("shape", _renumber(shapes, self.shapes)[shape_ids]),
            ("link", link),
        ):
            self.events[name].append(values)
        for name, values in (("label", label_ids[is_memory]), ("start", start[is_memory]), *memory.items()):
            self.memory[name].append(values)
        self.total_events += len(events)
        for kind, (ph, category, *_), n in zip(local_kinds, local, np.bincount(local_ids).tolist(), strict=True):
            if kind == Kind.UNKNOWN:
                self.unknown[(category or "(none)") + (" (begin/end pairs)" if ph == "B" else "")] += n
            elif ph == "X":
                self.known_events += n

    def extend(self, later: "Columns") -> None:
        """Add the columns of the file's next part."""
        numbers = {"label": _renumber(later.labels, self.labels), "shape": _renumber(later.shapes, self.shapes)}
        for columns, later_columns in ((self.events, later.events), (self.memory, later.memory)):
            for name, chunks in later_columns.items():
                columns[name].extend([numbers[name][chunk] for chunk in chunks] if name in numbers else chunks)
        self.unknown += later.unknown
        self.total_events += later.total_events
        self.known_events += later.known_events


def _renumber(values: Iterable[Hashable], numbers: dict[Any, int]) -> Array:
    """Return each value's number in `numbers`, which gains the new ones."""
    return np.array([numbers.setdefault(value, len(numbers)) for value in values], np.int32)


def _start_ns(microseconds: NDArray[np.float64], text: bytes) -> Array:
    largest = np.abs(microseconds).max(initial=0)
    if not largest < MAX_TIME_US:
        raise ValueError("a time is out of range")
    if largest > EXACT_ABOVE_US:
        return np.array([exact_ns(event.ts) for event in _decode_times(text)], np.int64)
    whole = np.floor(microseconds)
    return whole.astype(np.int64) * 1000 + np.rint((microseconds - whole) * 1000).astype(np.int64)


def exact_ns(microseconds: int | str) -> int:
    """Convert a time as the file spells it to nanoseconds, with no rounding through a float."""
    if isinstance(microseconds, int):
        return microseconds * 1000
    if microseconds[-4:-3] == "." and microseconds[-3:].isdigit():
        return int(microseconds.replace(".", ""))
    return round(Decimal(microseconds) * 1000)


def _is_whole(value: Any) -> bool:
    return type(value) is int or (isinstance(value, str) and value.lstrip("-").isdecimal())


_USABLE: dict[str, Callable[[Any], bool]] = {
    **dict.fromkeys(("ph", "cat", "name"), lambda value: isinstance(value, str)),
    **dict.fromkeys(("pid", "tid"), lambda value: type(value) in (int, str)),
    **dict.fromkeys(("ts", "dur"), lambda value: value is not None),
    "args": lambda value: isinstance(value, dict),
}
_WHOLE_ARGS = ("correlation", "External id", "Bytes", "Total Allocated", "Device Type", "Device Id")


def with_usable_fields(text: bytes) -> bytes:
    """Drop the fields whose type is unusable, such as `"args": null`, and keep their events."""
    events = msgspec.json.Decoder(list[dict[str, Any]], float_hook=Decimal).decode(text)
    for event in events:
        if event.get("ph") == "X" and (event.get("ts", 0) is None or event.get("dur", 0) is None):
            raise ValueError("an event has lost its time")
        for key in [key for key, usable in _USABLE.items() if key in event and not usable(event[key])]:
            value = event.pop(key)
            if key in ("name", "pid", "tid") and isinstance(value, int | Decimal):
                event[key] = str(int(value) if value == int(value) else value)
        args = event.get("args", {})
        for key in [key for key in _WHOLE_ARGS if key in args and not _is_whole(args[key])]:
            if isinstance(value := args.pop(key), Decimal):
                args[key] = int(value)
    return msgspec.json.Encoder(decimal_format="number").encode(events)
