"""The traces in a file: itself, or an archive's members. A member's name is only ever shown, never opened."""

import contextlib
import itertools
import re
import tarfile
import tempfile
import zipfile
from collections.abc import Iterator
from pathlib import Path, PurePosixPath
from typing import Any

from profiler_suite.errors import TraceError
from profiler_suite.trace.discovery import LeftOut, is_a_runs_own, is_clutter, why_not_read
from profiler_suite.trace.source import Source, is_on_disk, open_stream
from profiler_suite.trace.unpacking import DAMAGE, MAX_UNPACKED_BYTES, PIECE_BYTES, Stream, decompressed

MAX_MEMBERS = 20_000
DAMAGED = "the archive is damaged"
_TAR = re.compile(rb".{257}ustar( {2})?\0", re.S)
_DAMAGED_ARCHIVE = (*DAMAGE, EOFError, ValueError, OverflowError, NotImplementedError)

Content = Source | LeftOut | TraceError


def contents(path: Path | None) -> Iterator[Content]:
    """Read each source before asking for the next. An error that spoils the whole file is raised, not yielded."""
    with open_stream(path) as stream:
        yield from _contents(stream, path if path and is_on_disk(path) else None, itertools.count(1))


def _contents(stream: Stream, file: Path | None, members: Iterator[int]) -> Iterator[Content]:
    stream = decompressed(stream)
    is_zip = stream.head.startswith((b"PK\3\4", b"PK\5\6"))
    if not (is_zip or _TAR.match(stream.head)):
        yield Source(stream, file)
        return
    for member, opened in _zip_members(stream, file) if is_zip else _tar_members(stream):
        name = f"{stream.name}/{member}"
        parts = member.parts
        stream.allowance.check()
        if next(members) > MAX_MEMBERS:
            raise TraceError(
                f"{stream.name} holds more than the limit of {MAX_MEMBERS:,} files; unpack its traces first"
            )
        if any(map(is_clutter, parts)) or is_a_runs_own(member):
            continue
        if reason := opened if isinstance(opened, str) else why_not_read(member):
            yield LeftOut(name, reason)
            continue
        try:
            yield from _contents(Stream(name, opened, "zip" if is_zip else "tar", stream), None, members)
        except TraceError as error:
            yield error
    stream.allowance.check()


def _shown(name: str) -> PurePosixPath:
    return PurePosixPath(name.replace("\\", "/").lstrip("/"))


def _tar_members(stream: Stream) -> Iterator[tuple[PurePosixPath, Any]]:
    """Each with its file, or why it has none."""
    problem = None
    try:
        with tarfile.open(fileobj=stream, mode="r|", bufsize=PIECE_BYTES) as archive:  # type: ignore[call-overload]
            for member in archive:
                if not member.isdir():
                    yield _shown(member.name), archive.extractfile(member) if member.isfile() else "it is not a file"
            if archive.fileobj.tell() < archive.offset + tarfile.BLOCKSIZE:  # tarfile takes this for the end
                problem = "it is cut off between two files"
    except TraceError:
        raise
    except _DAMAGED_ARCHIVE as error:
        problem = str(error)
    while stream.read(PIECE_BYTES):  # a checksum comes last
        pass
    if problem := stream.damage or problem:
        yield PurePosixPath("…"), f"{DAMAGED}, so files may be missing or wrong ({problem}); copy it again"


def _zip_members(stream: Stream, file: Path | None) -> Iterator[tuple[PurePosixPath, Any]]:
    with contextlib.ExitStack() as opened:
        if file and not stream.layer:
            whole = stream.file
            stream.allowance.bytes_by_layer[0] = file.stat().st_size
        else:  # its list of files comes last
            whole = opened.enter_context(tempfile.TemporaryFile())
            _spool(stream, whole)
        try:
            archive = opened.enter_context(zipfile.ZipFile(whole))
        except _DAMAGED_ARCHIVE as error:
            raise TraceError(
                f"{stream.name} is a zip archive that is cut off or damaged ({error}); copy it again"
            ) from None
        for member in (one for one in archive.infolist() if not one.filename.endswith(("/", "\\"))):
            name = _shown(member.filename)
            if not why_not_read(name):
                stream.allowance.check(member.file_size)  # zipfile unpacks some methods with no bound
            try:
                content: Any = "it is encrypted; unpack it first" if member.flag_bits & 1 else archive.open(member)
            except _DAMAGED_ARCHIVE as error:
                content = f"{error}; unpack it first"
            yield name, content


def _spool(stream: Stream, file: Any) -> None:
    while piece := stream.read(PIECE_BYTES):
        if file.tell() + file.write(piece) > MAX_UNPACKED_BYTES:
            raise TraceError(f"{stream.name} is past the limit of 64 GiB; save it, and name the file")
