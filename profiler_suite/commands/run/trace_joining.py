"""Joining profiles that one process exported in turn. After each, the file is a whole trace."""

import re
from pathlib import Path

import msgspec

from profiler_suite.errors import TraceError
from profiler_suite.trace.metadata import METADATA_KEY, Recorded

UNFINISHED = "profsuite part of an iteration"
HEAD_BYTES = 300
_EVENTS_BEGIN = re.compile(rb'"traceEvents"\s*:\s*\[')
_LAST_EVENT = b'"Record Window End"'


class JoinedTrace:
    """A Chrome trace file that grows by whole exports."""

    def __init__(self, path: Path) -> None:
        self.path = path
        self.size = 0  # up to the end of its last event
        self._tail = self._head = b""
        self._before_last = 0, b"", b""  # the size, the head and the tail

    def append(self, piece: bytes, note: Recorded, unfinished_marker: str | None = None) -> None:
        """Add the events of an export, and replace the metadata. If the piece cannot be written, earlier ones stay."""
        if unfinished_marker:
            piece = piece.replace(msgspec.json.encode(unfinished_marker), msgspec.json.encode(UNFINISHED))
        begin = _EVENTS_BEGIN.search(piece)
        last = piece.rfind(_LAST_EVENT)
        end = piece.find(b"]", last)
        if begin is None or min(last, end) < 0 or not piece[end:].rstrip().endswith(b"}"):
            raise TraceError("torch's export was cut off, as happens on a full disk")
        events = memoryview(piece)[begin.end() if self.size else piece.index(b"{") + 1 : end]
        try:
            self._write(_head(note), [b"," if self.size else b"", events, piece[end:]])
        except OSError:
            if self.size:
                self._write(_head(note), [self._tail])
            else:
                self.path.unlink(missing_ok=True)
            raise
        self._before_last = self.size, self._head, self._tail
        self.size = (self.size + 1 if self.size else HEAD_BYTES) + len(events)
        self._head, self._tail = _head(note), piece[end:]

    def remove_last(self) -> None:
        """Take the last of several pieces out again."""
        self.size, self._head, self._tail = self._before_last
        self._write(self._head, [self._tail])

    def _write(self, head: bytes, parts: list[bytes | memoryview]) -> None:
        self.path.parent.mkdir(parents=True, exist_ok=True)
        with self.path.open("r+b" if self.size else "wb") as file:
            file.write(head)
            file.truncate(file.seek(self.size or HEAD_BYTES))
            file.writelines(parts)


def _head(note: Recorded) -> bytes:
    """Return the start of the file, padded so that later metadata fits in its place."""
    return (msgspec.json.encode({METADATA_KEY: note})[:-1] + b",").ljust(HEAD_BYTES)
