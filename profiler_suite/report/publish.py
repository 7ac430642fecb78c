"""The one way that a command stores its result: it claims a folder, and publishes into it."""

import contextlib
import datetime
import errno
import itertools
import os
import shutil
from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Generic, Self

from profiler_suite.errors import BusyError, InputError, UnwritableError, UnwrittenError
from profiler_suite.files import named_path, real
from profiler_suite.report.presentation import D
from profiler_suite.report.render import render
from profiler_suite.results import AnyDocument, store, swap
from profiler_suite.text import slug

DEFAULT_PARENT = Path("traces")


@dataclass(frozen=True)
class Destination:
    """What `--out` and `--force` say."""

    out: str | os.PathLike[str] | None = None
    force: bool = False

    def claim(self, default_name: str | None = None) -> "RunFolder":
        return RunFolder(self.out, default_name, self.force)


@dataclass(frozen=True)
class Published(Generic[D]):
    """A command's result, and where it was stored."""

    document: D
    folder: Path | None  # None where nothing was written
    warnings: tuple[str, ...] = ()

    def document_or_raise(self) -> D:
        """Return the document to a Python caller, or pass on the interruption now that its results are stored."""
        if _is_interrupted(self.document):
            raise KeyboardInterrupt
        return self.document


class RunFolder:
    """A folder that is locked for one run. An earlier run in it stays whole until the new one is.

    If any file is in the way, the run is built in the subfolder `beside` until `swap`.
    """

    def __init__(
        self,
        out: str | os.PathLike[str] | None,
        name: str | None = None,
        force: bool = False,
        beside: str = store.UNFINISHED,
    ) -> None:
        """Claim `out`, or else a new folder that is named for `name`. With neither, nothing is ever written."""
        self._writes_nothing = out is None and name is None
        if self._writes_nothing:
            return
        self._beside = beside
        self.is_cleared = False  # what is beside belongs to this run
        self._lock = contextlib.ExitStack()
        try:
            self.path = _new_default_folder(name or "") if out is None else named_path(out, "--out")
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
            self._release()
            held = f"{taken.name}; pass --force to go on"
            if taken.name == store.RESULTS:
                held = "a run; pass --force to replace it"
            raise InputError(f"{self.path} already holds {held}, or pick another --out")

    @property
    def folder(self) -> Path:
        """Where the run is being built."""
        return self.path / self._beside if self.builds_beside else self.path

    def would_remove(self, paths: Iterable[Path]) -> bool:
        """Tell whether publishing would remove any of these files or runs."""
        if self._writes_nothing:
            return False
        folder = real(self.path)
        inputs = {real(file) for path in paths for file in (path, path / store.RESULTS)}
        is_unfinished = any(path.is_relative_to(folder / store.UNFINISHED) for path in inputs)
        return is_unfinished or not inputs.isdisjoint(folder / file for file in store.run_files(folder))

    def clear(self) -> None:
        """Drop what an unfinished run left. Call it only once the input has passed, since that may hold results."""
        if not self.is_cleared:
            self.is_cleared = True
            _remove(self.path / self._beside)

    def publish(
        self,
        document: D,
        timelines: store.Timelines | None = None,
        make_room: Callable[[], None] | None = None,
        traces: Mapping[str, Path] | None = None,
        is_unfinished: bool = False,
    ) -> Published[D]:
        """Store and render a document, in the place of any earlier run. `make_room` is called if the disk is full."""
        if self._writes_nothing:
            return Published(document, None)
        self.clear()
        saved = ""
        try:
            try:
                store.save(document, self.folder)  # first, so that a later failure loses no measurement
            except InputError:
                if make_room is None:
                    raise
                make_room()
                store.save(document, self.folder)
            saved = f". The results are saved: 'profsuite report' on {self.folder} renders them"
            if timelines:
                store.save_timelines(timelines, self.folder)
            render(document, self.folder, timelines or {}, traces, is_new=True)
            is_unfinished |= _is_interrupted(document)
            if is_unfinished and self.builds_beside and _holds_a_finished_run(self.path):
                kept = f"this run is unfinished, so the earlier one stays in {self.path}"
                return Published(document, self.folder, (kept,))
            self.swap()
        except InputError as error:
            raise UnwrittenError(f"{error}{saved}", document) from None
        return Published(document, self.folder)

    def swap(self, earlier: set[Path] | None = None) -> None:
        """Put what was built beside in the place of `earlier`, which is the folder's whole run unless it is given."""
        if self.builds_beside:
            earlier = store.run_files(self.path) if earlier is None else earlier
            swap.swap(self.folder, earlier | {Path(store.MANIFEST)})
            self.builds_beside = False

    def _release(self) -> None:
        """Remove the working files, and give up the lock."""
        with contextlib.suppress(OSError):
            swap.finish_swap(self.path)  # if it was interrupted
            if self.is_cleared and not (self.path / self._beside / store.RESULTS).exists():
                _remove(self.path / self._beside)
            for half_written in self.folder.glob(f"{store.CHROME}/.*.part*"):  # by a worker that was killed
                half_written.unlink()
        self._lock.close()
        with contextlib.suppress(OSError):
            if self._created:
                self.path.rmdir()  # only succeeds when nothing was written

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        if not self._writes_nothing:
            self._release()


def _remove(path: Path) -> None:
    if path.is_symlink() or path.is_file():
        path.unlink()
    shutil.rmtree(path, ignore_errors=True)


def _is_interrupted(document: AnyDocument) -> bool:
    return bool(getattr(document, "interrupted", False))


def _holds_a_finished_run(folder: Path) -> bool:
    with contextlib.suppress(InputError):
        return not _is_interrupted(store.load(folder))
    return False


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
