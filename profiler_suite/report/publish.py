"""The one way that a command stores its result."""

import contextlib
import os
from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Generic

from profiler_suite.errors import InputError, UnwrittenError
from profiler_suite.files import real
from profiler_suite.report.compose import D
from profiler_suite.report.render import render
from profiler_suite.results import AnyDocument, store
from profiler_suite.results.folder import RunFolder


def _is_interrupted(document: AnyDocument) -> bool:
    return bool(getattr(document, "interrupted", False))


@dataclass(frozen=True)
class Published(Generic[D]):
    """A command's result, and where it was stored."""

    document: D
    folder: Path | None  # None where nothing was written
    warnings: tuple[str, ...] = ()

    def finished(self) -> D:
        """Return the document to a Python caller, or pass on the interruption now that its results are stored."""
        if _is_interrupted(self.document):
            raise KeyboardInterrupt
        return self.document


class Output:
    """A claimed folder, or none. An earlier run in it stays whole until the new one is."""

    def __init__(self, claim: RunFolder | None, is_cleared: bool = False) -> None:
        self._claim = claim
        self._is_cleared = is_cleared

    @property
    def folder(self) -> Path:
        """Where the run is being built."""
        assert self._claim is not None
        return self._claim.work

    def would_remove(self, paths: Iterable[Path]) -> bool:
        """Tell whether publishing would remove any of these files or runs."""
        if self._claim is None:
            return False
        folder = real(self._claim.path)
        inputs = {real(file) for path in paths for file in (path, path / store.RESULTS)}
        is_unfinished = any(path.is_relative_to(folder / store.UNFINISHED) for path in inputs)
        return is_unfinished or not inputs.isdisjoint(folder / file for file in store.run_files(folder))

    def clear(self) -> None:
        """Drop what an unfinished run left. Call it only once the input has passed, since that may hold results."""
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
        """Store and render a document, in the place of any earlier run. `make_room` is called if the disk is full."""
        if self._claim is None:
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
            if is_unfinished and self._claim.builds_beside and _holds_a_finished_run(self._claim.path):
                kept = f"this run is unfinished, so the earlier one stays in {self._claim.path}"
                return Published(document, self.folder, (kept,))
            self.swap()
        except InputError as error:
            raise UnwrittenError(f"{error}{saved}", document) from None
        return Published(document, self.folder)

    def swap(self) -> None:
        """Put the run that was built in the place of the earlier one, if there is one."""
        if self._claim is not None and self._claim.builds_beside:
            self._claim.swap(store.run_files(self._claim.path))


def _holds_a_finished_run(folder: Path) -> bool:
    with contextlib.suppress(InputError):
        return not _is_interrupted(store.load(folder))
    return False


@dataclass(frozen=True)
class Destination:
    """What `--out` and `--force` say."""

    out: str | os.PathLike[str] | None = None
    force: bool = False

    @contextlib.contextmanager
    def claim(self, default_name: str | None = None) -> Iterator[Output]:
        """Claim `out`, or else a new folder that is named for `default_name`. With neither, nothing is written."""
        if self.out is None and default_name is None:
            yield Output(None)
            return
        with RunFolder(self.out, default_name or "", self.force) as claim:
            yield Output(claim)
