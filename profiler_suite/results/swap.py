"""Putting a finished run in the place of an earlier one, in a folder that may hold the user's files too.

One rename commits the swap. A process that is killed before it leaves the earlier run; after it, whoever opens the
folder next moves the rest of the new run in. The user's files are why the folder cannot simply be renamed.
"""

import contextlib
import itertools
import logging
import os
import shutil
from collections.abc import Iterator
from pathlib import Path

import msgspec

from profiler_suite.files import is_really_inside, real
from profiler_suite.text import printable

logger = logging.getLogger(__name__)

OURS = ".profsuite"  # how the names of our working files begin
_LOCK = f"{OURS}.lock"
_COMMITTED = f"{OURS}.swap"
_TO_REMOVE = f"{OURS}.remove"  # the earlier run's files that no new one replaces


@contextlib.contextmanager
def locked(folder: Path) -> Iterator[None]:
    """Hold a folder's lock, and first finish any swap in it. Raise TimeoutError if another run holds it."""
    import filelock  # slow to import, and a command that only reads needs none

    # Not by thread: a watched training loop may end in another one.
    with filelock.FileLock(path := real(folder) / _LOCK, thread_local=False, blocking=False):
        try:
            finish_swap(folder)
            yield
        finally:
            with contextlib.suppress(OSError):
                path.unlink()  # while it is held, or the next run's lock could be the one deleted


def swap(built: Path, earlier: set[Path]) -> None:
    """Move the files of `built` up into the locked folder that holds it, and remove the rest of `earlier`.

    Anything else that is in their way is renamed to NAME.bak.
    """
    folder = built.parent
    for file in _files_in(built):
        for parent in reversed(file.parents[:-1]):
            if (folder / parent).is_symlink() or not (folder / parent).is_dir():
                _set_aside(folder / parent)
        if file not in earlier or (folder / file).is_dir():
            _set_aside(folder / file)
    # By the disk and not by name, since a file system may ignore letter case.
    to_remove = [str(file) for file in earlier if not (built / file).exists()]
    (built / _TO_REMOVE).write_bytes(msgspec.json.encode(to_remove))
    built.rename(folder / _COMMITTED)
    finish_swap(folder)


def finish_swap(folder: Path) -> None:
    """Carry out the locked folder's committed swap, if it has one. Nothing outside the folder is touched."""
    committed = folder / _COMMITTED
    if committed.is_symlink() or not committed.is_dir():
        return
    # The deepest first, so that results.json never names a trace that is not there.
    for file in sorted(_files_in(committed), key=lambda file: -len(file.parts)):
        if is_really_inside(folder, file.parent):
            (folder / file).parent.mkdir(parents=True, exist_ok=True)
            (committed / file).replace(folder / file)
    with contextlib.suppress(FileNotFoundError, msgspec.DecodeError):  # the list goes last, with its folder
        for name in msgspec.json.decode((committed / _TO_REMOVE).read_bytes(), type=list[str]):
            _remove(folder, Path(name))
    shutil.rmtree(committed)


def finish_interrupted_swap(folder: Path) -> None:
    """Finish a killed run's swap before reading it, unless the folder is read-only or its writer is still at work."""
    if os.path.lexists(folder / _COMMITTED):
        with contextlib.suppress(OSError), locked(folder):
            pass


def _files_in(folder: Path) -> list[Path]:
    """List a folder's files, relative to it, without the hidden working files."""
    files = (Path(parent, name).relative_to(folder) for parent, _, names in os.walk(folder) for name in names)
    return [file for file in files if not any(part.startswith(".") for part in file.parts)]


def _remove(folder: Path, file: Path) -> None:
    if is_really_inside(folder, file.parent):
        with contextlib.suppress(OSError):
            (folder / file).unlink(missing_ok=True)
            for parent in file.parents[:-1]:
                (folder / parent).rmdir()  # only succeeds once it is empty


def _set_aside(path: Path) -> None:
    if os.path.lexists(path):
        names = (path.with_name(f"{path.name}.bak{number or ''}") for number in itertools.count())
        backup = next(name for name in names if not os.path.lexists(name))
        path.rename(backup)
        logger.warning(printable(f"Warning: {path} was in the way, and no run wrote it; it is now {backup.name}"))
