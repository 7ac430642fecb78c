"""A trace as a stream of UTF-8, whatever its compression and encoding."""

import codecs
import contextlib
import gzip
import itertools
import json
import os
import sys
from collections.abc import Callable, Iterator
from pathlib import Path

from profiler_suite.errors import TraceError
from profiler_suite.trace.unpacking import Stream, decompressed

BLOCK_BYTES = 1 << 20
STANDARD_INPUT = "standard input"


class Source:
    def __init__(self, stream: Stream, file: Path | None = None, start: int = 0) -> None:
        """`file` holds it alone, and can be read again. A pipe cannot, nor can a part of an archive."""
        self.stream = stream
        self.name = stream.name
        self.file = file
        self.start = start
        self._on_block: Callable[[bytes], object] = len

    @property
    def is_plain_utf8(self) -> bool:
        """Whether offsets in the file are offsets in the stream."""
        return not self.stream.layer and json.detect_encoding(self.stream.head) == "utf-8"

    def blocks(self) -> Iterator[bytes]:
        blocks = iter(lambda: self.stream.read(BLOCK_BYTES), b"")
        for block in blocks if self.start else _as_utf8(blocks):
            self._on_block(block)
            yield block

    @contextlib.contextmanager
    def copied_to(self, path: Path) -> Iterator[None]:
        """As it is read."""
        with gzip.open(path, "wb", compresslevel=1) as copy:
            self._on_block = copy.write
            yield


def is_on_disk(path: Path) -> bool:
    """Rather than a pipe, or a descriptor that only this process has."""
    return os.path.isfile(path) and path.parent.as_posix() not in ("/dev", "/dev/fd", "/proc/self/fd")  # noqa: PTH113


@contextlib.contextmanager
def open_stream(path: Path | None, start: int = 0) -> Iterator[Stream]:
    """None is standard input."""
    if path is None:
        if sys.stdin is None or sys.stdin.isatty():
            raise TraceError("nothing is piped to standard input; pipe a trace in, or name its file")
        yield Stream(STANDARD_INPUT, sys.stdin.buffer)
        return
    try:
        file = path.open("rb")
    except OSError as error:
        raise TraceError(f"cannot read {path}: {error.strerror}; check the path") from None
    with file:
        if start:
            file.seek(start)
        yield Stream(str(path), file)


@contextlib.contextmanager
def open_source(path: Path, start: int = 0) -> Iterator[Source]:
    with open_stream(path, start) as stream:
        yield Source(stream if start else decompressed(stream), path, start)


def _as_utf8(blocks: Iterator[bytes]) -> Iterator[bytes]:
    first = next(blocks, b"")
    encoding = json.detect_encoding(first)
    if encoding.startswith("utf-8"):
        return itertools.chain([first.removeprefix(codecs.BOM_UTF8)], blocks)
    return (text.encode() for text in codecs.iterdecode(itertools.chain([first], blocks), encoding, "replace"))
