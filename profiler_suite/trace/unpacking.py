"""Bytes as they come out of any compression, which is told by its first bytes and never by a name."""

import bz2
import gzip
import lzma
import re
import sys
import tarfile
import zipfile
import zlib
from collections import Counter
from collections.abc import Callable
from typing import Any

from profiler_suite.errors import TraceError

if sys.version_info >= (3, 14):
    from compression import zstd
else:
    from backports import zstd

HEAD_BYTES = 4096
PIECE_BYTES = 1 << 16  # a read that meets damage loses what it had
MAX_UNPACKED_BYTES = 64 << 30
# Real traces shrink 10 to 50 times. Small files are exempt, since unpacking them costs little.
MAX_COMPRESSION_RATIO = 250
RATIO_EXEMPT_BYTES = 256 << 20
MAX_LAYERS = 6  # a zip of a .tar.gz of .json.gz files has four
DAMAGE = (OSError, zlib.error, lzma.LZMAError, zstd.ZstdError, tarfile.TarError, zipfile.BadZipFile)

_COMPRESSIONS: dict[str, tuple[bytes, Callable[[Any], Any]]] = {
    "gzip": (rb"\x1f\x8b", gzip.open),
    "bzip2": (rb"BZh\d", bz2.open),
    "xz": (rb"\xfd7zXZ\0", lzma.open),
    "zstd": (rb"\x28\xb5\x2f\xfd|[\x50-\x5f]\x2a\x4d\x18", zstd.open),
}
_NOT_READ = {"7z": b"7z\xbc\xaf", "rar": b"Rar!\x1a", "lz4": b"\x04\x22\x4d\x18"}


class Allowance:
    """What one file may unpack to, with all that it holds."""

    def __init__(self, name: str) -> None:
        self._name = name
        self.bytes_by_layer = Counter[int]()

    def check(self, more_bytes: int = 0) -> None:
        packed = self.bytes_by_layer[0]
        unpacked = max((n for layer, n in self.bytes_by_layer.items() if layer), default=0)
        if unpacked + more_bytes > min(MAX_UNPACKED_BYTES, max(RATIO_EXEMPT_BYTES, MAX_COMPRESSION_RATIO * packed)):
            raise TraceError(
                f"{self._name} unpacks past the limit of 64 GiB or {MAX_COMPRESSION_RATIO} times its size; "
                "if it is a real trace, unpack it first"
            )


class Stream:
    """Read once, from the front. It ends where it is damaged, and says so."""

    def __init__(self, name: str, file: Any, packing: str = "", outer: "Stream | None" = None) -> None:
        self.name = name
        self.file = file
        self._packing = packing
        self._outer = outer
        self.layer: int = outer.layer + 1 if outer else 0
        self.allowance: Allowance = outer.allowance if outer else Allowance(name)
        if self.layer > MAX_LAYERS:
            raise TraceError(f"{name} is packed more than {MAX_LAYERS} times over; unpack it first")
        self._own_damage: str | None = None
        self._unread = b""
        self.head = self._unread = self.read(HEAD_BYTES)

    @property
    def damage(self) -> str | None:
        """The outermost, since that causes the rest."""
        return self._own_damage and ((self._outer and self._outer.damage) or self._own_damage)

    def read(self, size: int) -> bytes:
        pieces = [self._unread[:size]]
        self._unread = self._unread[size:]
        size -= len(pieces[0])
        while size > 0 and (piece := self._piece(size)):
            pieces.append(piece)
            size -= len(piece)
        return b"".join(pieces)

    def _piece(self, size: int) -> bytes:
        piece = b""
        try:
            if not self._own_damage:
                piece = self.file.read1(min(size, PIECE_BYTES) if self._outer else size)
        except EOFError:
            self._own_damage = f"its {self._packing} stream is cut off"
        except DAMAGE as error:
            if not self._outer:
                raise TraceError(f"cannot read {self.name}: {error}; check the disk") from None
            self._own_damage = f"its {self._packing} data is damaged ({error})"
        self.allowance.bytes_by_layer[self.layer] += len(piece)
        self.allowance.check()
        return piece


def decompressed(stream: Stream) -> Stream:
    for packing, (magic, open_file) in _COMPRESSIONS.items():
        if re.match(magic, stream.head):
            return decompressed(Stream(stream.name, open_file(stream), packing, stream))
    for packing, magic in _NOT_READ.items():
        if stream.head.startswith(magic):
            raise TraceError(f"{stream.name} is packed with {packing}, which profsuite does not read; unpack it first")
    return stream
