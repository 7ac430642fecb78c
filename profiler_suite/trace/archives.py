"""The traces in a file: itself, or an archive's members. A member's name is only ever shown, never opened."""

import contextlib
import itertools
import re
import tarfile
import tempfile
import zipfile
from collections.abc import Iterator
from pathlib import Path, PurePosixPath
from typing import IO

from profiler_suite.errors import TraceError
from profiler_suite.trace.discovery import LeftOut, is_clutter, is_run_output, why_not_read
from profiler_suite.trace.source import (
    MAX_UNPACKED_BYTES,
    PIECE_BYTES,
    UNPACKING_ERRORS,
    Source,
    Stream,
    decompressed,
    open_source,
)

MAX_MEMBERS = 20_000
DAMAGED = "the archive is damaged"
_TAR = re.compile(rb".{257}ustar( {2})?\0", re.S)
_ARCHIVE_ERRORS = (*UNPACKING_ERRORS, EOFError, ValueError, OverflowError, NotImplementedError)

Content = Source | LeftOut | TraceError
Member = tuple[PurePosixPath, IO[bytes] | str | None]  # its name, and its open file or why it has none


def contents(path: Path | None) -> Iterator[Content]:
    """Yield each trace in a file, or in standard input for None, and whatever is left out or refused.

    Read each source before asking for the next. An error that spoils the whole file is raised, not yielded.
    """
    with open_source(path) as source:
        yield from _contents(source, itertools.count(1))


def _contents(source: Source, member_count: Iterator[int]) -> Iterator[Content]:
    stream = source.stream
    is_zip = stream.head.startswith((b"PK\3\4", b"PK\5\6"))
    if not (is_zip or _TAR.match(stream.head)):
        yield source
        return
    for member, opened in _zip_members(stream, source.file) if is_zip else _tar_members(stream):
        name = f"{stream.name}/{member}"
        stream.check_unpacked_size()
        if next(member_count) > MAX_MEMBERS:
            raise TraceError(
                f"{stream.name} holds more than the limit of {MAX_MEMBERS:,} files; unpack its traces first"
            )
        if any(map(is_clutter, member.parts)) or is_run_output(member):
            continue
        if reason := opened if isinstance(opened, str) else why_not_read(member):
            yield LeftOut(name, reason)
            continue
        try:
            inner = decompressed(Stream(name, opened, "zip" if is_zip else "tar", stream))
            yield from _contents(Source(inner), member_count)
        except TraceError as error:
            yield error
    stream.check_unpacked_size()


def _member_name(name: str) -> PurePosixPath:
    return PurePosixPath(name.replace("\\", "/").lstrip("/"))


def _tar_members(stream: Stream) -> Iterator[Member]:
    problem = None
    try:
        with tarfile.open(fileobj=stream, mode="r|", bufsize=PIECE_BYTES) as archive:  # type: ignore[call-overload]
            for member in archive:
                if not member.isdir():
                    yield (
                        _member_name(member.name),
                        archive.extractfile(member) if member.isfile() else "it is not a file",
                    )
            # tarfile takes a missing or invalid header for the end. The true end is two blocks of zeros.
            if archive.fileobj.tell() < archive.offset + tarfile.BLOCKSIZE:
                problem = "it is cut off between two files"
            elif any(archive.fileobj.read(tarfile.BLOCKSIZE)):
                problem = "a file's header is invalid"
    except TraceError:
        raise
    except _ARCHIVE_ERRORS as error:
        problem = str(error)
    while stream.read(PIECE_BYTES):  # a checksum comes last
        pass
    if problem := stream.damage or problem:
        yield PurePosixPath("…"), f"{DAMAGED}, so files may be missing or wrong ({problem}); copy it again"


def _zip_members(stream: Stream, file: Path | None) -> Iterator[Member]:
    with contextlib.ExitStack() as opened:
        if file and not stream.layer:
            whole = stream.file
            stream.bytes_by_layer[0] = file.stat().st_size
        else:  # its list of files comes last
            whole = opened.enter_context(tempfile.TemporaryFile())
            while piece := stream.read(PIECE_BYTES):
                if whole.tell() + whole.write(piece) > MAX_UNPACKED_BYTES:
                    raise TraceError(f"{stream.name} is past the limit of 64 GiB; save it, and name the file")
        try:
            archive = opened.enter_context(zipfile.ZipFile(whole))
        except _ARCHIVE_ERRORS as error:
            raise TraceError(
                f"{stream.name} is a zip archive that is cut off or damaged ({error}); copy it again"
            ) from None
        for member in (info for info in archive.infolist() if not info.filename.endswith(("/", "\\"))):
            name = _member_name(member.filename)
            if not why_not_read(name):
                stream.check_unpacked_size(member.file_size)  # zipfile unpacks some methods with no bound
            try:
                content = "it is encrypted; unpack it first" if member.flag_bits & 1 else archive.open(member)
            except _ARCHIVE_ERRORS as error:
                content = f"{error}; unpack it first"
            yield name, content
