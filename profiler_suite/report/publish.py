"""The one way that a command stores its result."""

import contextlib
import os
from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Generic, TypeVar

from profiler_suite.errors import InputError, UnwrittenError
from profiler_suite.files import real
from profiler_suite.report.render import render
from profiler_suite.report.run_files import run_files
from profiler_suite.results import AnyDocument, store

D = TypeVar("D", bound=AnyDocument)


def _is_interrupted(document: AnyDocument) -> bool:
    return bool(getattr(document, "interrupted", False))


@dataclass(frozen=True)
class Published(Generic[D]):
    document: D
    folder: Path | None  # None where nothing was written
    warnings: tuple[str, ...] = ()

    def finished(self) -> D:
        """For Python callers, to whom an interruption is passed on once its results are stored."""
        if _is_interrupted(self.document):
            raise KeyboardInterrupt
        return self.document


class Output:
    """A claimed folder, or none. An earlier run in it stays whole until the new one is."""

    def __init__(self, claim: store.RunFolder | None, is_cleared: bool = False) -> None:
        self._claim = claim
        self._is_cleared = is_cleared

    @property
    def folder(self) -> Path:
        """Where the run is being built."""
        assert self._claim is not None
        return self._claim.work

    def would_remove(self, paths: Iterable[Path]) -> bool:
        """Each is a file, or a run's folder."""
        if self._claim is None:
            return False
        folder = real(self._claim.path)
        inputs = {real(file) for one in paths for file in (one, one / store.RESULTS)}
        is_unfinished = any(path.is_relative_to(folder / store.UNFINISHED) for path in inputs)
        return is_unfinished or not inputs.isdisjoint(folder / file for file in run_files(folder))

    def clear(self) -> None:
        """Once the input has passed, since an unfinished run may have left results."""
        if self._claim is not None and not self._is_cleared:
            self._claim.clear()
        self._is_cleared = True

    def publish(
        self,
        document: D,
        timelines: store.Timelines | None = None,
        make_room: Callable[[], None] | None = None,
        traces: Mapping[str, Path] | None = None,
        is_unfinished: bool = False,
    ) -> Published[D]:
        """The results go first, so that a later failure loses no measurement. `make_room` is for a full disk."""
        if self._claim is None:
            return Published(document, None)
        self.clear()
        saved = ""
        try:
            try:
                store.save(document, self.folder)
            except InputError:
                if make_room is None:
                    raise
                make_room()
                store.save(document, self.folder)
            saved = f". The results are saved: 'profsuite report' on {self.folder} renders them"
            if timelines:
                store.save_timelines(timelines, self.folder)
            render(document, self.folder, timelines or {}, is_new=True, traces=traces)
            is_unfinished |= _is_interrupted(document)
            if is_unfinished and self._claim.builds_beside and self._holds_a_finished_run():
                kept = f"this run is unfinished, so the earlier one stays in {self._claim.path}"
                return Published(document, self.folder, (kept,))
            self.swap()
        except InputError as error:
            raise UnwrittenError(f"{error}{saved}", document) from None
        return Published(document, self.folder)

    def _holds_a_finished_run(self) -> bool:
        assert self._claim is not None
        with contextlib.suppress(InputError):
            return not _is_interrupted(store.load(self._claim.path))
        return False

    def swap(self) -> None:
        assert self._claim is not None
        if self._claim.builds_beside:
            self._claim.swap(run_files(self._claim.path))


@dataclass(frozen=True)
class Destination:
    """What `--out` and `--force` say."""

    out: str | os.PathLike[str] | None = None
    force: bool = False

    @contextlib.contextmanager
    def claim(self, default_name: str | None = None) -> Iterator[Output]:
        """With no `out`, a new folder under traces/ is named for `default_name`; with neither, nothing is written."""
        if self.out is None and default_name is None:
            yield Output(None)
            return
        with store.RunFolder(self.out, default_name or "", self.force) as claim:
            yield Output(claim)
