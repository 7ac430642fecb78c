"""A copy of a trace that torch-tb-profiler reads correctly.

On a raw trace it hides scopes, counts a GPU step twice, and links kernels to ops by `External id`, which is often
wrong or absent. So host events are written from our own tree, and the links are set from ours.
"""

import contextlib
import gzip
import itertools
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import msgspec
import numpy as np

from profiler_suite.errors import TraceError
from profiler_suite.files import replacing
from profiler_suite.processes import map_over_files
from profiler_suite.trace.categories import Kind, classify
from profiler_suite.trace.columns import exact_ns, with_usable_fields
from profiler_suite.trace.event_arrays import lookup
from profiler_suite.trace.reader import read_trace
from profiler_suite.trace.scanner import Scanner
from profiler_suite.trace.source import Source, open_source
from profiler_suite.trace.tree import Trace

MIN_PARALLEL_BYTES = 20_000_000
_BATCH = 5000
_HEADER_KEYS = ("schemaVersion", "deviceProperties", "distributedInfo")


class _RawEvent(msgspec.Struct):
    """An event as the file has it."""

    ph: str = ""
    cat: str = ""
    name: str = ""
    pid: int | str | None = None
    tid: int | str | None = None
    ts: Any = None
    dur: Any = None
    id: int | str | None = None
    s: str | None = None
    bp: str | None = None
    args: msgspec.Raw = msgspec.Raw(b"{}")


class _MemoryArgs(msgspec.Struct, gc=False, omit_defaults=True):
    """The arguments of an allocation or a release."""

    bytes: int | None = msgspec.field(default=None, name="Bytes")
    address: int | None = msgspec.field(default=None, name="Addr")
    device_type: int | None = msgspec.field(default=None, name="Device Type")
    device_id: int | None = msgspec.field(default=None, name="Device Id")
    allocated: int | None = msgspec.field(default=None, name="Total Allocated")
    reserved: int | None = msgspec.field(default=None, name="Total Reserved")


_decode_memory = msgspec.json.Decoder(_MemoryArgs, strict=False).decode
_decoder = msgspec.json.Decoder(list[_RawEvent], float_hook=str)


def _decode(text: bytes) -> list[_RawEvent]:
    try:
        return _decoder.decode(text)
    except msgspec.ValidationError:
        return _decoder.decode(with_usable_fields(text))


def write_adapted_traces(sources: dict[Path, Path]) -> None:
    """Write the adapted copies of traces. `sources` gives the trace for each destination."""
    map_over_files(_write_unless_damaged, list(sources.values()), list(sources), min_bytes=MIN_PARALLEL_BYTES)


def _write_unless_damaged(source: Path, destination: Path) -> None:
    with contextlib.suppress(TraceError):  # a trace that has since been damaged must not stop the report
        _write(source, destination)


def _write(source: Path, destination: Path) -> None:
    trace = read_trace(source, parts=1)
    header = {"schemaVersion": 1} | {key: trace.header[key] for key in _HEADER_KEYS if key in trace.header}
    adapter = _Adapter(trace)
    with (
        open_source(source) as again,
        replacing(destination) as temporary,
        gzip.open(temporary, "wb", compresslevel=1) as file,
    ):
        events = itertools.chain(adapter.host_events(), adapter.other_events(again))
        # The list comes last, because the plugin splices its own events in at the last bracket.
        file.write(msgspec.json.encode(header)[:-1] + b',"traceEvents":[')
        separator = b""
        while batch := list(itertools.islice(events, _BATCH)):
            file.write(separator + msgspec.json.encode(batch)[1:-1])
            separator = b","
        file.write(b"]}")


def _microseconds(ns: Any) -> Any:
    """Convert to a grid that doubles hold exactly, so that a child never seems to outlast its parent."""
    return np.rint(ns * 1.024) / 1024


def _process(pid: int | str | None) -> int | str | None:
    return int(pid) if isinstance(pid, str) and pid.isdecimal() else pid


class _Adapter:
    """The events of one trace, as the plugin needs them."""

    def __init__(self, trace: Trace) -> None:
        self._trace = trace
        starts = [events.start[events.timed] for events in (trace.host, trace.device)]
        self._origin = min((int(start.min()) for start in starts if len(start)), default=0) - 1000
        # A launch belongs to its op or, without one, to the scope around it. Number 0 means neither.
        holder = np.where(trace.op_of >= 0, trace.op_of, trace.parent)
        holder = np.where(lookup(trace.host.kind, holder) == Kind.RUNTIME, -1, holder)
        self._ids = np.where(trace.host.kind == Kind.RUNTIME, holder, np.arange(len(holder))) + 1
        self._id_by_correlation = dict(
            zip(trace.device.link.tolist(), lookup(self._ids, trace.launch, 0).tolist(), strict=True)
        )
        self._thread_numbers: dict[str, int] = {}

    def _thread(self, tid: object) -> int:
        """Return a number for a host thread, since the plugin takes no names."""
        if str(tid).lstrip("-").isdecimal():
            return int(str(tid))
        return self._thread_numbers.setdefault(str(tid), len(self._thread_numbers) + 1)

    def host_events(self) -> Iterator[dict[str, Any]]:
        trace = self._trace
        host = trace.host
        threads = [{"pid": _process(pid), "tid": self._thread(tid)} for pid, tid in trace.tracks]
        start = _microseconds(host.start - self._origin)
        end = _microseconds(host.end - self._origin)
        columns = host.name, host.kind, host.track, start, end - start, host.shape, host.link, self._ids
        timed = np.flatnonzero(host.timed)
        for rows in np.array_split(timed, len(timed) // _BATCH + 1):
            for number, kind, thread, ts, dur, shape, link, external_id in zip(
                *(column[rows].tolist() for column in columns), strict=True
            ):
                name = trace.names[number]
                args = dict[str, Any]({"External id": external_id})
                category = "cpu_op"
                if kind == Kind.RUNTIME:
                    category = "Runtime"
                    args["correlation"] = link
                elif name.startswith(("nccl:", "gloo:")):
                    category = "user_annotation"
                elif (inputs := trace.inputs(shape))[0] is not None:
                    args["Input Dims"], args["Input type"] = inputs
                yield {"ph": "X", "cat": category, "name": name, **threads[thread], "ts": ts, "dur": dur, "args": args}

    def other_events(self, source: Source) -> Iterator[dict[str, Any]]:
        """Yield the device work, memory events, row names and launch arrows, with their own arguments."""
        memory = []
        for event in itertools.chain.from_iterable(Scanner(source).chunks(_decode)):
            if event.cat in ("cpu_op", "user_annotation", "python_function"):
                continue  # most of the file
            kind = classify(event.ph, event.cat, event.name, event.pid)
            if kind not in (Kind.KERNEL, Kind.TRANSFER, Kind.MEMORY) and event.ph != "M" and event.cat != "ac2g":
                continue
            try:
                adapted = self._adapt_memory(event) if kind == Kind.MEMORY else self._adapt(event)
            except (ValueError, ArithmeticError):
                continue  # the reader has skipped it too, with a warning
            if kind == Kind.MEMORY:
                memory.append(adapted)
            elif event.ph == "X" and self._was_left_out(adapted["args"].get("correlation")):
                continue
            elif adapted["ts"] >= 0 or event.ph == "M":
                yield adapted
        level = 0
        for adapted in sorted(memory, key=lambda adapted: adapted["ts"]):
            if (args := adapted["args"]).device_type == 0:  # the CPU's running total is stale across profiles
                level += args.bytes or 0
                args.allocated = max(0, level)
            yield adapted

    def _was_left_out(self, correlation: object) -> bool:
        """Tell whether the reader dropped this device work, as it does that of our own set-up."""
        return isinstance(correlation, int) and correlation not in self._id_by_correlation

    def _adapt_memory(self, event: _RawEvent) -> dict[str, Any]:
        """Adapt a memory event, by a faster path, since there may be one for every other op."""
        pid = _process(event.pid)
        ts = float(_microseconds(exact_ns(str(event.ts or 0)) - self._origin))
        labels = {"ph": event.ph, "cat": event.cat, "name": event.name, "s": event.s or "t"}
        return labels | {"pid": pid, "tid": self._thread(event.tid), "ts": ts, "args": _decode_memory(event.args)}

    def _adapt(self, event: _RawEvent) -> dict[str, Any]:
        args = msgspec.json.decode(bytes(event.args).decode(errors="replace"), type=dict[str, Any] | None) or {}
        if isinstance(args.get("correlation"), str):
            args["correlation"] = int(args["correlation"])
        elif isinstance(args.get("correlation"), list | dict):
            del args["correlation"]
        start = exact_ns(str(event.ts or 0)) - self._origin
        adapted = {key: value for key, value in msgspec.structs.asdict(event).items() if value is not None}
        adapted["args"] = args
        adapted["ts"] = 0 if event.ph == "M" else float(_microseconds(start))
        if event.ph == "X":
            adapted["dur"] = float(str(event.dur or 0))
            args.pop("external id", None)
            args["External id"] = self._id_by_correlation.get(args.get("correlation"), 0)
        if event.pid is not None:
            adapted["pid"] = _process(event.pid)
        return adapted
