"""Claiming a folder for one run."""

import contextlib
import datetime
import errno
import itertools
import os
import shutil
from collections.abc import Iterator
from pathlib import Path
from typing import Self

from profiler_suite.errors import BusyError, InputError, UnwritableError, UnwrittenError
from profiler_suite.files import named_path
from profiler_suite.results import store, swap
from profiler_suite.text import slug

DEFAULT_PARENT = Path("traces")


class RunFolder:
    """A folder that is locked for one run.

    If any file is in the way, the run is built in the subfolder `beside` until `swap`. `work` is where to write.
    """

    def __init__(
        self, out: str | os.PathLike[str] | None, name: str = "", force: bool = False, beside: str = store.UNFINISHED
    ) -> None:
        """Claim `out` or, without one, a new folder that is named for `name`."""
        self._beside = beside
        self._owns_beside = False
        self._lock = contextlib.ExitStack()
        try:
            self.path = _new_default_folder(name) if out is None else named_path(out, "--out")
            self._created = out is None or not self.path.exists()
            self.path.mkdir(parents=True, exist_ok=True)
            self._lock.enter_context(swap.locked(self.path))
            in_the_way = list(store.in_the_way(self.path))  # under the lock, or a run could finish here in between
        except TimeoutError:
            raise BusyError(f"another run is writing to {self.path}; wait for it, or pick another --out") from None
        except OSError as error:
            kind = UnwrittenError if error.errno in (errno.ENOSPC, errno.EDQUOT) else UnwritableError
            cause = "it is not a folder" if error.errno == errno.EEXIST else error.strerror
            raise kind(f"cannot write to {out or DEFAULT_PARENT}: {cause}; pick another --out") from None
        self.builds_beside = bool(in_the_way)
        # The user's plots are no reason to refuse: ours are named only later, and the swap keeps any that they meet.
        taken = next((path for path in in_the_way if path.suffix != ".svg"), None)
        if taken and not force:
            self.release()
            held = f"{taken.name}; pass --force to go on"
            if taken.name == store.RESULTS:
                held = "a run; pass --force to replace it"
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

    def swap(self, earlier: set[Path]) -> None:
        """Put the files that were built beside in the place of `earlier`. From then on, `work` is the folder itself."""
        swap.swap(self.work, earlier | {Path(store.MANIFEST)})
        self.builds_beside = False

    def release(self) -> None:
        """Remove the working files, and give up the lock."""
        with contextlib.suppress(OSError):
            swap.finish_swap(self.path)  # if it was interrupted
            if self._owns_beside and not (self.path / self._beside / store.RESULTS).exists():
                self.clear()
            for half_written in self.work.glob(f"{store.CHROME}/.*.part*"):  # by a worker that was killed
                half_written.unlink()
        self._lock.close()
        with contextlib.suppress(OSError):
            if self._created:
                self.path.rmdir()  # only succeeds when nothing was written

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.release()


def default_folder(name: str) -> Path:
    """Return the folder for a run that starts now and was given no `--out`."""
    return DEFAULT_PARENT / f"{slug(name)}-{datetime.datetime.now():%Y%m%d-%H%M%S}"


def numbered(first: Path) -> Iterator[Path]:
    """Yield NAME, NAME-2, NAME-3 and so on."""
    return (Path(f"{first}-{number}") if number > 1 else first for number in itertools.count(1))


def _new_default_folder(name: str) -> Path:
    DEFAULT_PARENT.mkdir(exist_ok=True)
    paths = numbered(default_folder(name))
    while True:
        with contextlib.suppress(FileExistsError):
            (path := next(paths)).mkdir()
            return path
