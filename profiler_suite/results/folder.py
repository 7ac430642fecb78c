"""Claiming a folder for one run."""

import contextlib
import datetime
import errno
import itertools
import os
import shutil
from collections.abc import Iterator
from pathlib import Path
from types import TracebackType
from typing import Self

from profiler_suite.errors import BusyError, InputError, UnwritableError, UnwrittenError
from profiler_suite.files import named_path
from profiler_suite.results.storage import (
    ADAPTED_SUFFIX,
    CHROME,
    CSV,
    EVENTS,
    HTML,
    MARKDOWN,
    PLOTS,
    POINTS,
    RESULTS,
    TENSORBOARD,
    TIMELINES,
)
from profiler_suite.results.swap import OURS, finish_swap, lock_of, swap, unlock
from profiler_suite.text import slug

UNFINISHED = f"{OURS}.new"
# Whatever a new run might write over.
_IN_THE_WAY = (
    *(RESULTS, TIMELINES, MARKDOWN, HTML, CSV),
    f"{CHROME}/*.trace.json",
    f"{TENSORBOARD}/*/*{ADAPTED_SUFFIX}",
    f"{TENSORBOARD}/*/{EVENTS}",
    f"{POINTS}/*/{RESULTS}",
    *(
        f"{PLOTS}/{name}.svg"
        for name in ("phases", "steps", "memory", "roofline", "times", "ratios", "pareto", "per-rank", "cost-[0-9]*")
    ),
    *(f"{PLOTS}/loss-by-{name}.svg" for name in ("steps", "seconds", "rate")),
)


class RunFolder:
    """A folder claimed for one run. If anything is in the way, the run is built beside it, in `work`, until `swap`."""

    def __init__(self, out: str | os.PathLike[str] | None, name: str, force: bool = False, beside: str = UNFINISHED):
        self._beside = beside
        self._owns_beside = False
        try:
            self.path = _new_default_folder(name) if out is None else named_path(out, "--out")
            self._created = out is None or not self.path.exists()
            self.path.mkdir(parents=True, exist_ok=True)
            self._lock = lock_of(self.path)
            self._lock.acquire()
            finish_swap(self.path)
            # Under the lock, or a run could finish here in between.
            taken = next(in_the_way(self.path), None)
        except TimeoutError:
            raise BusyError(f"another run is writing to {self.path}; wait for it, or pick another --out") from None
        except OSError as error:
            kind = UnwrittenError if error.errno in (errno.ENOSPC, errno.EDQUOT) else UnwritableError
            cause = "it is not a folder" if error.errno == errno.EEXIST else error.strerror
            raise kind(f"cannot write to {out or 'traces'}: {cause}; pick another --out") from None
        self.builds_beside = taken is not None
        if taken and not force:
            self.release()
            held = (
                "a run; pass --force to replace it" if taken.name == RESULTS else f"{taken.name}; pass --force to go on"
            )
            raise InputError(f"{self.path} already holds {held}, or pick another --out")

    @property
    def work(self) -> Path:
        return self.path / self._beside if self.builds_beside else self.path

    def clear(self) -> None:
        """Drop what an unfinished run left beside the folder's own."""
        self._owns_beside = True
        beside = self.path / self._beside
        if beside.is_symlink() or beside.is_file():
            beside.unlink()
        shutil.rmtree(beside, ignore_errors=True)

    def swap(self, earlier: set[Path], keep_earlier: bool = False) -> None:
        """From then on, `work` is the folder itself."""
        if self.builds_beside:
            swap(self.work, earlier, keep_earlier)
            self.builds_beside = False

    def release(self) -> None:
        with contextlib.suppress(OSError):
            finish_swap(self.path)  # if it was interrupted
            if self._owns_beside and not (self.path / self._beside / RESULTS).exists():
                self.clear()
            for half_written in self.work.glob(f"{CHROME}/.*.part*"):  # by a worker that was killed
                half_written.unlink()
        unlock(self._lock)
        with contextlib.suppress(OSError):
            if self._created:
                self.path.rmdir()  # only succeeds when nothing was written

    def __enter__(self) -> Self:
        return self

    def __exit__(self, kind: type | None, error: BaseException | None, traceback: TracebackType | None) -> None:
        self.release()


def in_the_way(folder: Path) -> Iterator[Path]:
    """The files in a folder that a new run might write over."""
    return (path for pattern in _IN_THE_WAY for path in folder.glob(pattern))


def default_name(name: str) -> str:
    return f"{slug(name)}-{datetime.datetime.now():%Y%m%d-%H%M%S}"


def _new_default_folder(name: str) -> Path:
    stem = default_name(name)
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
