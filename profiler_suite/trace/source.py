"""A trace file as a stream of UTF-8, whatever its name, compression and encoding."""

import codecs
import itertools
import json
import zlib
from collections.abc import Iterator
from pathlib import Path
from typing import BinaryIO

from profiler_suite.errors import TraceError

BLOCK_BYTES = 1 << 20
MAX_UNPACKED_BYTES = 64 << 30
# Real traces shrink 10 to 50 times. Small files are exempt, since unpacking them costs little.
MAX_COMPRESSION_RATIO = 250
RATIO_EXEMPT_BYTES = 256 << 20
_GZIP_MAGIC = b"\x1f\x8b"


class Source:
    def __init__(self, path: Path, start: int = 0) -> None:
        self.path = path
        self.start = start
        self.damage: str | None = None

    def blocks(self) -> Iterator[bytes]:
        try:
            with self.path.open("rb") as file:
                if self.start:
                    file.seek(self.start)
                    yield from _read(file)
                else:
                    packed = file.peek(2)[:2] == _GZIP_MAGIC
                    yield from _as_utf8(self._unpack(file) if packed else _read(file))
        except OSError as error:
            raise TraceError(f"cannot read {self.path}: {error.strerror}; check the path") from None

    def _unpack(self, file: BinaryIO) -> Iterator[bytes]:
        # gzip.open would drop the last block of a cut-off file, and gives no count of packed bytes.
        unpacker, packed, unpacked = zlib.decompressobj(wbits=31), 0, 0
        for data in _read(file, BLOCK_BYTES // 16):
            packed += len(data)
            while True:
                if unpacker.eof:
                    if not data.strip(b"\0"):
                        break
                    unpacker = zlib.decompressobj(wbits=31)
                try:
                    block = unpacker.decompress(data, 4 * BLOCK_BYTES)
                except zlib.error as error:
                    self.damage = f"its gzip data is damaged ({error})"
                    return
                unpacked += len(block)
                if unpacked > min(MAX_UNPACKED_BYTES, max(RATIO_EXEMPT_BYTES, MAX_COMPRESSION_RATIO * packed)):
                    raise TraceError(
                        f"{self.path} unpacks past the limit of 64 GiB or {MAX_COMPRESSION_RATIO} times its size; "
                        "if it is a real trace, gunzip it first"
                    )
                data = unpacker.unused_data if unpacker.eof else unpacker.unconsumed_tail
                if block:
                    yield block
                elif not data:
                    break
        if not unpacker.eof:
            self.damage = "its gzip stream is cut off"


def is_plain_utf8(path: Path) -> bool:
    """Whether offsets in the file are offsets in the stream."""
    with path.open("rb") as file:
        head = file.read(4)
    return not head.startswith(_GZIP_MAGIC) and json.detect_encoding(head) == "utf-8"


def _read(file: BinaryIO, size: int = BLOCK_BYTES) -> Iterator[bytes]:
    return iter(lambda: file.read(size), b"")


def _as_utf8(blocks: Iterator[bytes]) -> Iterator[bytes]:
    first = next(blocks, b"")
    encoding = json.detect_encoding(first)
    if encoding.startswith("utf-8"):
        return itertools.chain([first.removeprefix(codecs.BOM_UTF8)], blocks)
    return (text.encode() for text in codecs.iterdecode(itertools.chain([first], blocks), encoding, "replace"))
