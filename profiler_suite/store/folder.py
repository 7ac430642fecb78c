"""Claiming a folder for one run, and knowing which files in it are ours."""

import contextlib
import datetime
import errno
import itertools
import os
from pathlib import Path
from types import TracebackType
from typing import Self

import filelock

from profiler_suite.errors import InputError, UnwrittenError
from profiler_suite.store.documents import CHROME, PLOTS, POINTS, RESULTS, TENSORBOARD, TIMELINES
from profiler_suite.text import slug

_LOCK = ".profsuite.lock"
# By pattern and not by folder, so that replacing a run spares whatever else the user keeps there.
_OWN_FILES = (
    *(RESULTS, TIMELINES, "report.md", "report.html", "sweep.csv"),
    f"{CHROME}/*.trace.json",
    f"{TENSORBOARD}/*/*.1.pt.trace.json.gz",
    f"{TENSORBOARD}/*/events.out.tfevents.0.profsuite",
    *(f"{PLOTS}/{name}.svg" for name in ("phases", "steps", "memory", "roofline", "times", "pareto", "cost-[0-9]*")),
)


class RunFolder:
    """A folder claimed for one run. An earlier run in it is removed only by `clear`, once the input has passed."""

    def __init__(self, out: str | os.PathLike[str] | None, name: str, force: bool = False, resume: bool = False):
        try:
            self._created = out is None or not Path(out).exists()
            self.path = _new_default_folder(name) if out is None else Path(out)
            self.path.mkdir(parents=True, exist_ok=True)
            # Not by thread: a watched training loop may end in another one.
            self._lock = filelock.FileLock(self.path.resolve() / _LOCK, thread_local=False)
            self._lock.acquire(blocking=False)
            taken = self._own_files()  # under the lock, or a run could finish here in between
        except filelock.Timeout:
            raise InputError(f"another run is writing to {self.path}; wait for it, or pick another --out") from None
        except OSError as error:
            kind = UnwrittenError if error.errno in (errno.ENOSPC, errno.EDQUOT) else InputError
            raise kind(f"cannot write to {out or 'traces'}: {error.strerror}; pick another --out") from None
        if taken and not (force or resume):
            self.release()
            held = "a run" if taken[0].name == RESULTS else taken[0].name
            raise InputError(f"{self.path} already holds {held}; pass --force to replace it, or pick another --out")

    def _own_files(self) -> list[Path]:
        runs = [self.path, *self.path.glob(f"{POINTS}/[0-9][0-9][0-9]")]
        return [path for run in runs for pattern in _OWN_FILES for path in run.glob(pattern)]

    def would_clear(self, path: Path) -> bool:
        return bool({path.resolve(), path.resolve() / RESULTS} & {own.resolve() for own in self._own_files()})

    def clear(self) -> None:
        for path in self._own_files():
            path.unlink()
            for folder in path.relative_to(self.path).parents[:-1]:
                with contextlib.suppress(OSError):
                    (self.path / folder).rmdir()  # only succeeds once it is empty

    def release(self) -> None:
        with contextlib.suppress(OSError):
            for half_written in self.path.glob(f"{CHROME}/.*.part*"):  # by a worker that was killed
                half_written.unlink()
        with contextlib.suppress(OSError):
            (self.path / _LOCK).unlink()  # while it is held, or the next run's lock could be the one deleted
        self._lock.release()
        with contextlib.suppress(OSError):
            if self._created:
                self.path.rmdir()  # only succeeds when nothing was written

    def __enter__(self) -> Self:
        return self

    def __exit__(self, kind: type | None, error: BaseException | None, traceback: TracebackType | None) -> None:
        self.release()


def _new_default_folder(name: str) -> Path:
    stem = f"{slug(name)}-{datetime.datetime.now():%Y%m%d-%H%M%S}"
    Path("traces").mkdir(exist_ok=True)
    copies = itertools.count(2)
    path = Path("traces", stem)
    while True:
        try:
            path.mkdir()
        except FileExistsError:
            path = Path("traces", f"{stem}-{next(copies)}")
        else:
            return path
