"""Reading a file into a `Trace`: scan it, in several processes if it is large, and sort its events."""

import itertools
from collections import defaultdict
from dataclasses import replace
from pathlib import Path

import numpy as np

from profiler_suite.errors import CutOffError, NotATraceError, TraceError
from profiler_suite.processes import process_pool, usable_cores
from profiler_suite.text import plural
from profiler_suite.trace.categories import Kind
from profiler_suite.trace.columns import Array, Columns
from profiler_suite.trace.metadata import recorded_in
from profiler_suite.trace.scanner import BOUNDARY, CHUNK_BYTES, Scanner, ScanNotes
from profiler_suite.trace.scopes import with_subclass_calls_once, without_set_up
from profiler_suite.trace.source import Source, open_source
from profiler_suite.trace.tree import Events, MemoryEvents, Trace

MIN_PART_BYTES = 16 << 20
MAX_PARTS = 4


def read_trace(path: Path, parts: int | None = None) -> Trace:
    with open_source(path) as source:
        return read_source(source, parts)


def read_source(source: Source, parts: int | None = None) -> Trace:
    """Read a trace. A plain file is read in `parts`, each by its own process; by default its size decides."""
    path = source.name
    columns, notes = _read_columns(source, parts)
    error = CutOffError if notes.cut_off else TraceError
    if columns.total_events == 0:
        remedy = "record at least one step and export the trace again"
        if notes.skipped_events:
            raise NotATraceError(f"{path} is not a profiler trace: its list holds no events; {remedy}")
        problem = "is cut off before its first event" if notes.cut_off else "has no events"
        raise error(f"{path} {problem}; {remedy}")
    is_from_torch = columns.unknown and "schemaVersion" in notes.header
    if columns.known_events == 0 and not columns.memory["start"][0].size and not is_from_torch:
        problem = "is cut off before its first operator" if notes.cut_off else "is not a PyTorch profiler trace"
        raise error(f"{path} {problem}: it has no events for operators or kernels; record it with torch.profiler")
    trace = with_subclass_calls_once(without_set_up(_assemble(columns, notes)))
    if 0 < (paused_ns := recorded_in(trace).paused_ns) < trace.span_ns:
        return replace(trace, paused_ns=paused_ns)
    return trace


def _read_columns(source: Source, parts: int | None) -> tuple[Columns, ScanNotes]:
    path = source.file
    first = source.stream.head.lstrip()[:1]
    is_plain = not source.stream.layer and source.encoding == "utf-8"  # so offsets in the file are those in the text
    if not (path and first and is_plain and (starts := _part_starts(path, parts))):
        return _scan(source)
    bare_list = first == b"["
    with process_pool(len(starts)) as pool:
        later = [
            pool.submit(_scan_part, path, start, stop, bare_list) for start, stop in itertools.pairwise([*starts, -1])
        ]
        columns, notes = _scan(source, starts[0])
        # A part's start was a guess. Where it was wrong, the part before did not stop and has read the rest.
        while notes.stopped:
            more_columns, more_notes = later.pop(0).result()
            columns.extend(more_columns)
            notes.extend(more_notes)
    return columns, notes


def _scan_part(path: Path, start: int, stop: int, bare_list: bool) -> tuple[Columns, ScanNotes]:
    with open_source(path, start) as source:
        return _scan(source, stop, bare_list)


def _scan(source: Source, stop: int = -1, bare_list: bool = False) -> tuple[Columns, ScanNotes]:
    columns = Columns()
    scanner = Scanner(source, stop)
    for _ in scanner.chunks(columns.add_chunk, bare_list):
        pass
    return columns, scanner.notes


def _part_starts(path: Path, parts: int | None) -> list[int]:
    """Return the offsets at which the parts after the first seem to begin with an event."""
    size = path.stat().st_size
    parts = parts or min(usable_cores(), MAX_PARTS, size // MIN_PART_BYTES)
    starts = set()
    with path.open("rb") as file:
        for part in range(1, parts):
            offset = file.seek(size * part // parts)
            if boundary := BOUNDARY.search(file.read(CHUNK_BYTES)):
                starts.add(offset + boundary.end())
    return sorted(starts)


def _joined(columns: defaultdict[str, list[Array]], name: str) -> Array:
    """Join a column's chunks, and free them."""
    return np.concatenate(columns.pop(name))


def _assemble(columns: Columns, notes: ScanNotes) -> Trace:
    # Numbered in sorted order, so that nothing depends on the order of the file's events.
    names = sorted({name for _, name, _, _ in columns.labels})
    tracks = sorted({(pid, tid) for _, _, pid, tid in columns.labels})
    name_ids = {name: n for n, name in enumerate(names)}
    track_ids = {track: n for n, track in enumerate(tracks)}
    kind_of = np.array([kind for kind, *_ in columns.labels], np.int8)
    name_of = np.array([name_ids[name] for _, name, _, _ in columns.labels], np.int32)
    track_of = np.array([track_ids[pid, tid] for _, _, pid, tid in columns.labels], np.int32)

    label = _joined(columns.events, "label")
    start = _joined(columns.events, "start")
    events = Events(
        name_of[label],
        kind_of[label],
        track_of[label],
        start,
        start + _joined(columns.events, "duration"),
        _joined(columns.events, "shape"),
        _joined(columns.events, "link"),
    )
    del label, start
    memory = MemoryEvents(
        track=track_of[_joined(columns.memory, "label")],
        **{name: _joined(columns.memory, name) for name in list(columns.memory)},
    )
    warnings = notes.warnings()
    if timeless := int((~events.timed & (events.kind < Kind.FRAME)).sum()):
        warnings.append(f"{plural(timeless, 'event')} with no time: counted as calls, and kept out of the span")
    if columns.unknown:
        listed = ", ".join(f"{name} ({n:,})" for name, n in sorted(columns.unknown.items())[:20])
        warnings.append(f"events of unknown categories are left out of every figure: {listed}")
    order = _nesting_order(events)
    kind = events.kind[order]
    return Trace(
        names=names,
        tracks=tracks,
        raw_shapes=list(columns.shapes),
        host=events.take(order[kind <= Kind.RUNTIME]),
        device=events.take(order[(kind == Kind.KERNEL) | (kind == Kind.TRANSFER)]),
        auxiliary=events.take(order[kind >= Kind.FRAME]),
        memory=memory.take(np.lexsort((memory.bytes, memory.start))),
        header=notes.header,
        warnings=warnings,
        partial=notes.cut_off is not None,
        unknown_categories=dict(sorted(columns.unknown.items())),
    )


def _nesting_order(events: Events) -> Array:
    """Return the order that sorts events by thread and time, with each parent before its children."""
    order = np.lexsort((events.start, events.track))
    same_start = np.flatnonzero(np.diff(events.start[order]) == 0)
    slots = np.union1d(same_start, same_start + 1)
    tied = events.take(order[slots])
    # torch numbers ops as they begin, so of two with equal times the lower number is the parent.
    order[slots] = order[slots][np.lexsort((tied.name, tied.link, tied.kind, -tied.end, tied.start, tied.track))]
    return order
