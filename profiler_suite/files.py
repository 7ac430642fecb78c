"""Paths as users give them, and writing files so that a reader never sees half of one."""

import contextlib
import os
from collections.abc import Iterator
from pathlib import Path

from profiler_suite.errors import InputError
from profiler_suite.text import encodable

EMPTY = "is empty, as an unset variable would leave it; give it a value"


def named_path(value: str | os.PathLike[str], what: str) -> Path:
    """An empty one would stand for the current folder."""
    if not os.fspath(value).strip():
        raise InputError(f"{what} {EMPTY}")
    return Path(value)


def real(path: Path) -> Path:
    """`Path.resolve` raises on a loop of links before Python 3.13. This leaves the error to whatever opens it."""
    return Path(os.path.realpath(path))


def is_really_inside(folder: Path, relative: Path) -> bool:
    """Whether it is reached from the folder with no link and no `..`."""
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
    with replacing(path) as temporary:
        temporary.write_bytes(encodable(content).encode() if isinstance(content, str) else content)
