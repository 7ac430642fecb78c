"""Finding the events in a stream, and decoding them many at a time.

A chunk is cut where one event seems to end. Its start is known to be an event's start, so the cut is right exactly
when the chunk decodes. When it does not, the chunks shrink until the repairing parser has a single event to take.
"""

import json
import re
from collections import Counter
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from typing import Any, TypeVar

import msgspec

from profiler_suite.errors import NotATraceError, TraceError
from profiler_suite.text import plural
from profiler_suite.trace.repair import Incomplete, Malformed, Repairer
from profiler_suite.trace.source import Source

T = TypeVar("T")

CHUNK_BYTES = 1 << 19
MIN_CHUNK_BYTES = 256
MAX_EVENT_BYTES = 32 << 20
MAX_DAMAGED_EVENT_BYTES = 2 << 20
_LOOKAHEAD_BYTES = 1 << 12
BOUNDARY = re.compile(rb'\}\s*,\s*(?=\{\s*"(?:ph|name|cat|ts|dur|pid|tid|args|id|s|bp)"\s*:)')
_NOT_SPACE = re.compile(rb"\S")
_KEY = re.compile(rb'"((?:[^"\\]|\\.)*+)"\s*:', re.S)
_STRICT = json.JSONDecoder()
_encode = msgspec.json.Encoder(decimal_format="number").encode


@dataclass
class ScanNotes:
    """What the file holds besides its events, and what was wrong with it."""

    header: dict[str, Any] = field(default_factory=dict)
    repairs: Counter[str] = field(default_factory=Counter)
    skipped_events: int = 0
    cut_off: str | None = None
    stopped: bool = False  # at the scanner's `stop`, so another part goes on from there

    def extend(self, later: "ScanNotes") -> None:
        """Add the notes of the file's next part."""
        self.header |= later.header
        self.repairs += later.repairs
        self.skipped_events += later.skipped_events
        self.cut_off = later.cut_off
        self.stopped = later.stopped

    def warnings(self) -> list[str]:
        warnings = [f"repaired {what} in {plural(n, 'place')}" for what, n in sorted(self.repairs.items())]
        if self.skipped_events:
            warnings.append(f"skipped {plural(self.skipped_events, 'event')} beyond repair; the figures lack them")
        if self.cut_off:
            warnings.append(f"partial trace: {self.cut_off}; the figures cover only what was read")
        return warnings


class Scanner:
    """Reads a source's events in chunks, and keeps `notes` on the rest.

    With `source.start`, reading begins at an event inside the list. With `stop`, it ends if one begins there.
    """

    def __init__(self, source: Source, stop: int = -1) -> None:
        self.notes = ScanNotes()
        self._source = source
        self._blocks = source.blocks()
        self._stop = stop
        self._buffer = b""
        self._position = 0
        self._buffer_offset = source.start

    def chunks(self, decode: Callable[[bytes], T], bare_list: bool = False) -> Iterator[T]:
        """Yield what `decode` makes of JSON lists of events. It must raise ValueError on a list that it rejects."""
        try:
            if not self._source.start:
                bare_list = self._open()
            yield from self._events(decode, bare_list)
            if self.notes.stopped:
                return
            if not bare_list:
                self._members()
            if self._peek():
                raise Malformed
        except Incomplete:
            self.notes.cut_off = "the file is cut off"
        except Malformed:
            self._fill(CHUNK_BYTES)
            if BOUNDARY.search(self._buffer, self._position):
                self.notes.cut_off = "its event list ends early, and more events follow"
            else:
                self.notes.repairs["stray text after the events"] += 1
        except RecursionError:
            raise self._refusal("nests deeper than the limit of about 900 levels") from None
        self.notes.cut_off = self._source.stream.damage or self.notes.cut_off

    def _refusal(self, problem: str) -> TraceError:
        return TraceError(f"{self._source.name} {problem}; export the trace again")

    def _open(self) -> bool:
        """Read up to the first event, and tell whether the file is a bare list."""
        first = self._peek()
        if not first:
            damage = self._source.stream.damage
            raise self._refusal(f"is empty ({damage})" if damage else "is empty")
        self._position += 1
        try:
            if first == b"[" or (first == b"{" and self._members()):
                return first == b"["
        except Incomplete:
            raise self._refusal("is cut off before its first event") from None
        except Malformed:
            pass
        raise NotATraceError(
            f"{self._source.name} is not a profiler trace: it has no traceEvents list; "
            "use a file from export_chrome_trace"
        )

    def _members(self) -> bool:
        """Read the top-level object's keys, up to its event list (True) or its end (False)."""
        while (first := self._peek()) != b"}":
            if first == b",":
                self._position += 1
                continue
            self._fill(_LOOKAHEAD_BYTES)
            key = _KEY.match(self._buffer, self._position)
            if key is None:
                raise Incomplete if first in b'"' and b":" not in self._buffer[self._position :] else Malformed
            self._position = key.end()
            if self._peek() == b"[" and key[1] == b"traceEvents":
                self._position += 1
                return True
            self.notes.header[key[1].decode(errors="replace")] = self._value(msgspec.json.decode)
        self._position += 1
        return False

    def _events(self, decode: Callable[[bytes], T], bare_list: bool) -> Iterator[T]:
        size = CHUNK_BYTES
        after_comma = False
        while (first := self._peek()) != b"]":
            to_stop = self._stop - self._buffer_offset - self._position
            if to_stop == 0:
                self.notes.stopped = True
                return
            if not first and bare_list:
                return  # Chrome's format lets a bare list go unclosed
            if first == b",":
                self._position += 1
                after_comma = True
                continue
            wanted = min(size, max(0, to_stop - MIN_CHUNK_BYTES)) if to_stop > 0 else size
            reach = wanted + 16 * _LOOKAHEAD_BYTES
            self._fill(reach)
            cut = BOUNDARY.search(self._buffer, self._position + wanted, self._position + reach)
            if cut and not 0 < to_stop < cut.end() - self._position:
                try:
                    events = memoryview(self._buffer)[self._position : cut.start() + 1]
                    chunk = decode(b"".join((b"[", events, b"]")))
                except ValueError:
                    pass
                else:
                    self._position = cut.end()
                    size = min(2 * size, CHUNK_BYTES)
                    yield chunk
                    continue
            if size > MIN_CHUNK_BYTES:
                size //= 8
            else:
                after_comma = False
                yield from self._single_event(decode)
        self._position += 1
        if after_comma:
            self.notes.repairs["a trailing comma"] += 1

    def _single_event(self, decode: Callable[[bytes], T]) -> Iterator[T]:
        try:
            yield self._value(lambda text: decode(b"[" + text + b"]"))
        except TraceError:
            raise
        except ValueError:
            self.notes.skipped_events += 1
        except Malformed:
            self.notes.skipped_events += 1
            self._fill(MAX_DAMAGED_EVENT_BYTES)
            following = BOUNDARY.search(self._buffer, self._position, self._position + MAX_DAMAGED_EVENT_BYTES)
            if following is None:
                raise Incomplete from None
            self._position = following.end()

    def _value(self, accept: Callable[[bytes], T]) -> T:
        """Take the next value, repaired if need be, and return what `accept` makes of its JSON text."""
        window = _LOOKAHEAD_BYTES
        while True:
            self._fill(window)
            data = self._buffer[self._position : self._position + window]
            at_end = len(data) < window
            try:
                end = _STRICT.raw_decode(data.decode("latin-1"))[1]
                if end < len(data) or at_end:
                    result = accept(data[:end])
                    self._position += end
                    return result
            except ValueError as error:
                unfinished = isinstance(error, json.JSONDecodeError) and (
                    error.msg.startswith("Unterminated") or error.pos > len(data) - 16
                )
                if not unfinished and (text := self._repaired(data[:MAX_DAMAGED_EVENT_BYTES], at_end)):
                    return accept(text)
                if at_end:
                    raise Incomplete from None
            if window >= MAX_EVENT_BYTES:
                raise self._refusal("has an event larger than the limit of 32 MiB")
            window = min(8 * window, MAX_EVENT_BYTES)

    def _repaired(self, data: bytes, at_end: bool) -> bytes | None:
        """Take the value at the front of `data`, and return it as valid JSON, or None if more data is needed."""
        repairer = Repairer(data)
        try:
            value = repairer.value()
        except Incomplete:
            if len(data) >= MAX_DAMAGED_EVENT_BYTES:
                raise Malformed from None
            return None
        if repairer.position == 0:
            raise Malformed  # a stray bracket
        if repairer.position > len(data) - MIN_CHUNK_BYTES and not at_end:
            return None  # where a string ends was judged by what follows it, so look further
        self._position += repairer.position
        self.notes.repairs.update(repairer.repairs)
        return _encode(value)

    def _fill(self, wanted: int) -> None:
        """Read on until the buffer holds `wanted` bytes past the position, or the source ends."""
        held = len(self._buffer) - self._position
        if held >= wanted:
            return
        parts = [self._buffer[self._position :]]
        while held < wanted and (block := next(self._blocks, None)) is not None:
            parts.append(block)
            held += len(block)
        self._buffer_offset += self._position
        self._buffer = b"".join(parts)
        self._position = 0

    def _peek(self) -> bytes:
        """Skip white space and return the next byte, or nothing at the end."""
        began = self._buffer_offset + self._position
        while self._buffer_offset - began < MAX_EVENT_BYTES:
            if match := _NOT_SPACE.search(self._buffer, self._position):
                self._position = match.start()
                return match[0]
            self._position = len(self._buffer)
            self._fill(CHUNK_BYTES)
            if not self._buffer:
                return b""
        raise self._refusal("has more white space in one place than the limit of 32 MiB")
