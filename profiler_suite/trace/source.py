"""A trace as a stream of UTF-8, whatever its compression and encoding. Both are told by content, never by a name."""

import bz2
import codecs
import contextlib
import gzip
import json
import lzma
import os
import re
import sys
import tarfile
import zipfile
import zlib
from collections import Counter
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

from profiler_suite.errors import TraceError

if sys.version_info >= (3, 14):
    from compression import zstd
else:
    from backports import zstd

STANDARD_INPUT = "standard input"
HEAD_BYTES = 4096
BLOCK_BYTES = 1 << 20
PIECE_BYTES = 1 << 16  # of packed data, since a read that meets damage loses what it had
MAX_UNPACKED_BYTES = 64 << 30
# Real traces shrink 10 to 50 times. Small files are exempt, since unpacking them costs little.
MAX_COMPRESSION_RATIO = 250
RATIO_EXEMPT_BYTES = 256 << 20
MAX_LAYERS = 6  # a zip of a .tar.gz of .json.gz files has four
UNPACKING_ERRORS = (OSError, zlib.error, lzma.LZMAError, zstd.ZstdError, tarfile.TarError, zipfile.BadZipFile)

_COMPRESSIONS: dict[str, tuple[bytes, Callable[[Any], Any] | None]] = {  # the first bytes, and the opener if any
    "gzip": (rb"\x1f\x8b", gzip.open),
    "bzip2": (rb"BZh\d", bz2.open),
    "xz": (rb"\xfd7zXZ\0", lzma.open),
    "zstd": (rb"\x28\xb5\x2f\xfd|[\x50-\x5f]\x2a\x4d\x18", zstd.open),
    "7z": (rb"7z\xbc\xaf", None),
    "rar": (rb"Rar!\x1a", None),
    "lz4": (rb"\x04\x22\x4d\x18", None),
}


class Stream:
    """Bytes that are read once, from the front: a file, or a layer unpacked from an `outer` stream.

    It ends where it is damaged, and `damage` says so.
    """

    def __init__(self, name: str, file: Any, packing: str = "", outer: "Stream | None" = None) -> None:
        self.name = name
        self.file = file
        self._packing = packing
        self._outer = outer
        self._file_name: str = outer._file_name if outer else name
        self.bytes_by_layer: Counter[int] = outer.bytes_by_layer if outer else Counter()  # of the whole file
        self.layer: int = outer.layer + 1 if outer else 0
        if self.layer > MAX_LAYERS:
            raise TraceError(f"{name} is packed more than {MAX_LAYERS} times over; unpack it first")
        self._damage: str | None = None
        self._unread = b""
        self.head = self._unread = self.read(HEAD_BYTES)

    @property
    def damage(self) -> str | None:
        """Why the stream ended early, if it did. The outermost damage is given, since that causes the rest."""
        return self._damage and ((self._outer and self._outer.damage) or self._damage)

    def read(self, size: int) -> bytes:
        """Read `size` bytes, or fewer only at the end."""
        pieces = [self._unread[:size]]
        self._unread = self._unread[size:]
        size -= len(pieces[0])
        while size > 0 and not self._damage and (piece := self._read_piece(size)):
            pieces.append(piece)
            size -= len(piece)
        return b"".join(pieces)

    def _read_piece(self, size: int) -> bytes:
        piece = b""
        try:
            piece = self.file.read1(min(size, PIECE_BYTES) if self._outer else size)
        except EOFError:
            self._damage = f"its {self._packing} stream is cut off"
        except UNPACKING_ERRORS as error:
            if not self._outer:
                raise TraceError(f"cannot read {self.name}: {error}; check the disk") from None
            self._damage = f"its {self._packing} data is damaged ({error})"
        self.bytes_by_layer[self.layer] += len(piece)
        self.check_unpacked_size()
        return piece

    def check_unpacked_size(self, more_bytes: int = 0) -> None:
        """Refuse the whole file once what it has unpacked to, with `more_bytes`, is past the limits."""
        packed = self.bytes_by_layer[0]
        unpacked = max((n for layer, n in self.bytes_by_layer.items() if layer), default=0)
        if unpacked + more_bytes > min(MAX_UNPACKED_BYTES, max(RATIO_EXEMPT_BYTES, MAX_COMPRESSION_RATIO * packed)):
            raise TraceError(
                f"{self._file_name} unpacks past the limit of 64 GiB or {MAX_COMPRESSION_RATIO} times its size; "
                "if it is a real trace, unpack it first"
            )


class Source:
    """One trace's text, from the offset `start` on.

    `file` holds it alone, and can be read again. A pipe has none, nor has a member of an archive.
    """

    def __init__(self, stream: Stream, file: Path | None = None, start: int = 0) -> None:
        self.stream = stream
        self.name = stream.name
        self.file = file
        self.start = start
        self.encoding = json.detect_encoding(stream.head)
        self._copy: gzip.GzipFile | None = None

    def blocks(self) -> Iterator[bytes]:
        """Yield the text as UTF-8."""
        blocks = iter(lambda: self.stream.read(BLOCK_BYTES), b"")
        if self.encoding != "utf-8":
            blocks = map(str.encode, codecs.iterdecode(blocks, self.encoding, "replace"))
        for block in blocks:
            if self._copy:
                self._copy.write(block)
            yield block

    @contextlib.contextmanager
    def copied_to(self, path: Path) -> Iterator[None]:
        """Write the text to a gzip file as it is read."""
        with gzip.open(path, "wb", compresslevel=1) as self._copy:
            yield


def is_on_disk(path: Path) -> bool:
    """Tell whether the path is a file, and not a pipe or a descriptor that only this process has."""
    return os.path.isfile(path) and path.parent.as_posix() not in ("/dev", "/dev/fd", "/proc/self/fd")  # noqa: PTH113


def decompressed(stream: Stream) -> Stream:
    """Return the stream without its layers of compression, if it has any."""
    for packing, (magic, open_file) in _COMPRESSIONS.items():
        if not re.match(magic, stream.head):
            continue
        if open_file is None:
            raise TraceError(f"{stream.name} is packed with {packing}, which profsuite does not read; unpack it first")
        return decompressed(Stream(stream.name, open_file(stream), packing, stream))
    return stream


@contextlib.contextmanager
def open_source(path: Path | None, start: int = 0) -> Iterator[Source]:
    """Open a file, or standard input for None. In a plain file, `start` may be the offset of an event."""
    if path is None:
        if sys.stdin is None or sys.stdin.isatty():
            raise TraceError("nothing is piped to standard input; pipe a trace in, or name its file")
        yield Source(decompressed(Stream(STANDARD_INPUT, sys.stdin.buffer)))
        return
    try:
        file = path.open("rb")
    except OSError as error:
        raise TraceError(f"cannot read {path}: {error.strerror}; check the path") from None
    with file:
        if start:
            file.seek(start)
        yield Source(decompressed(Stream(str(path), file)), path if is_on_disk(path) else None, start)
