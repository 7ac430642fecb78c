"""Putting a finished run in the place of an earlier one, in a folder that may hold the user's files too.

One rename decides it. A process that is killed before leaves the earlier run; after it, whoever opens the folder
next moves the rest of the new one in.
"""

import contextlib
import itertools
import logging
import os
import shutil
from pathlib import Path
from typing import TYPE_CHECKING

import msgspec

from profiler_suite.files import is_really_inside, real
from profiler_suite.text import printable

if TYPE_CHECKING:
    import filelock

logger = logging.getLogger(__name__)

OURS = ".profsuite"  # how the names of our working files begin
LOCK = f"{OURS}.lock"
_DECIDED = f"{OURS}.swap"
_TO_REMOVE = f"{OURS}.remove"


def lock_of(folder: Path) -> "filelock.BaseFileLock":
    """Not by thread: a watched training loop may end in another one."""
    import filelock  # slow to import, and a command that only reads needs none

    return filelock.FileLock(real(folder) / LOCK, thread_local=False, blocking=False)


def unlock(lock: "filelock.BaseFileLock") -> None:
    with contextlib.suppress(OSError):
        Path(lock.lock_file).unlink()  # while it is held, or the next run's lock could be the one deleted
    lock.release()


def swap(built: Path, earlier: set[Path], keep_earlier: bool) -> None:
    """`built` lies in the run's folder, whose lock the caller holds. Only `earlier` files are replaced or removed."""
    folder = built.parent
    for file in _files_in(built):
        for parent in reversed(file.parents[:-1]):
            if (folder / parent).is_symlink() or not (folder / parent).is_dir():
                _set_aside(folder / parent)
        if file not in earlier or (folder / file).is_dir():
            _set_aside(folder / file)
    to_remove = [str(file) for file in earlier if not keep_earlier and not (built / file).exists()]
    (built / _TO_REMOVE).write_bytes(msgspec.json.encode(to_remove))
    built.rename(folder / _DECIDED)
    finish_swap(folder)


def finish_swap(folder: Path) -> None:
    """The caller holds the lock. A folder that someone sent may name anything, so nothing outside it is touched."""
    decided = folder / _DECIDED
    if not is_really_inside(folder, Path(_DECIDED)) or not decided.is_dir():
        return
    # So that results.json, which is nearest the top, never names a trace that is not there.
    for file in sorted(_files_in(decided), key=lambda file: -len(file.parts)):
        if is_really_inside(folder, file.parent):
            (folder / file).parent.mkdir(parents=True, exist_ok=True)
            (decided / file).replace(folder / file)
    with contextlib.suppress(FileNotFoundError, msgspec.DecodeError):  # it goes last, with the folder
        for file in map(Path, msgspec.json.decode((decided / _TO_REMOVE).read_bytes(), type=list[str])):
            _remove(folder, file)
    shutil.rmtree(decided)


def finish_interrupted_swap(folder: Path) -> None:
    """For readers. One that cannot write, or finds the writer still at work, reads what is there."""
    if os.path.lexists(folder / _DECIDED):
        with contextlib.suppress(OSError):
            (lock := lock_of(folder)).acquire()
            try:
                finish_swap(folder)
            finally:
                unlock(lock)


def _files_in(folder: Path) -> list[Path]:
    found = (Path(parent, name) for parent, _, names in os.walk(folder) for name in names if not name.startswith("."))
    return [file for path in found if not (file := path.relative_to(folder)).parent.name.startswith(".")]


def _remove(folder: Path, file: Path) -> None:
    if is_really_inside(folder, file.parent):
        with contextlib.suppress(OSError):
            (folder / file).unlink(missing_ok=True)
            for parent in file.parents[:-1]:
                (folder / parent).rmdir()  # only succeeds once it is empty


def _set_aside(path: Path) -> None:
    if os.path.lexists(path):
        names = (path.with_name(f"{path.name}.bak{number or ''}") for number in itertools.count())
        path.rename(kept := next(name for name in names if not os.path.lexists(name)))
        logger.warning(printable(f"Warning: {path} was in the way, and no run wrote it; it is now {kept.name}"))
