"""Paths as users give them, and safe writing: a file is whole or absent, and a closed pipe is no error."""

import contextlib
import io
import os
import sys
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from profiler_suite.errors import InputError
from profiler_suite.text import encodable

EMPTY = "is empty, as an unset variable would leave it; give it a value"


def named_path(value: str | os.PathLike[str], what: str) -> Path:
    """Return the path that a user gave as `what`. An empty one is refused: it would stand for the current folder."""
    if not os.fspath(value).strip():
        raise InputError(f"{what} {EMPTY}")
    return Path(value)


def real(path: Path) -> Path:
    """Return the path with its links resolved. Unlike `Path.resolve` before Python 3.13, never raise on a loop."""
    return Path(os.path.realpath(path))


def is_really_inside(folder: Path, relative: Path) -> bool:
    """Tell whether `relative` is reached from the folder with no link and no `..`."""
    if relative.anchor or ".." in relative.parts:
        return False
    return not any((folder / part).is_symlink() for part in (relative, *relative.parents[:-1]) if part.parts)


@contextlib.contextmanager
def replacing(path: Path) -> Iterator[Path]:
    """Yield a temporary path, which takes the place of `path` if the block succeeds."""
    temporary = path.with_name(f".{path.name}.{os.getpid()}.part")
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        yield temporary
        temporary.replace(path)
    except OSError as error:
        raise InputError(f"cannot write {path}: {error.strerror or error}; free space or pick another --out") from None
    finally:
        with contextlib.suppress(OSError):
            temporary.unlink()


def write_file(path: Path, content: str | bytes) -> None:
    """Write a file whole or not at all, with text as UTF-8."""
    with replacing(path) as temporary:
        temporary.write_bytes(encodable(content).encode() if isinstance(content, str) else content)


class _Output(io.FileIO):
    """A standard stream that discards all output after a write has failed."""

    def write(self, data: Any) -> int:
        try:
            return super().write(data)
        except OSError as error:
            # What is still buffered would otherwise fail again at exit.
            os.dup2(null := os.open(os.devnull, os.O_WRONLY), self.fileno())
            os.close(null)
            if isinstance(error, BrokenPipeError) or self.fileno() != 1:
                return len(data)
            raise OSError(error.errno, error.strerror, "standard output") from None


def ignore_broken_pipes() -> None:
    """Let the command go on, and keep its exit code, when the reader of its output leaves, as `head` does."""
    for descriptor, name in ((1, "stdout"), (2, "stderr")):
        stream = getattr(sys, name)
        if stream is None:  # it was closed
            setattr(sys, name, open(os.devnull, "w", encoding="utf-8"))  # noqa: SIM115, PTH123
        elif stream is getattr(sys, f"__{name}__") and not stream.isatty():
            output = io.BufferedWriter(_Output(descriptor, "w", closefd=False))
            setattr(sys, name, io.TextIOWrapper(output, stream.encoding, stream.errors, line_buffering=True))
