"""The one way that a command stores its result."""

import contextlib
import os
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Generic, TypeVar

from profiler_suite import store
from profiler_suite.errors import InputError, UnwrittenError
from profiler_suite.report.render import render
from profiler_suite.results import AnyDocument

D = TypeVar("D", bound=AnyDocument)


@dataclass(frozen=True)
class Published(Generic[D]):
    document: D
    folder: Path | None  # None where nothing was written

    def finished(self) -> D:
        """For Python callers, to whom an interruption is passed on once its results are stored."""
        if getattr(self.document, "interrupted", False):
            raise KeyboardInterrupt
        return self.document


class Output:
    """A claimed folder, or none. An earlier run in it stays until `clear` or `publish`."""

    def __init__(self, claim: store.RunFolder | None, is_cleared: bool = False) -> None:
        self._claim, self._is_cleared = claim, is_cleared

    @property
    def folder(self) -> Path:
        assert self._claim is not None
        return self._claim.path

    def would_clear(self, path: Path) -> bool:
        return self._claim is not None and self._claim.would_clear(path)

    def clear(self) -> None:
        if self._claim is not None:
            self._claim.clear()
        self._is_cleared = True

    def publish(
        self, document: D, timelines: store.Timelines | None = None, make_room: Callable[[], None] | None = None
    ) -> Published[D]:
        """The results go first, so that a later failure loses no measurement. `make_room` is for a full disk."""
        if self._claim is None:
            return Published(document, None)
        if not self._is_cleared:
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
            render(document, self.folder, timelines or {}, is_new=True)
        except InputError as error:
            raise UnwrittenError(f"{error}{saved}", document) from None
        return Published(document, self.folder)


@dataclass(frozen=True)
class Destination:
    """What `--out` and `--force` say."""

    out: str | os.PathLike[str] | None = None
    force: bool = False

    @contextlib.contextmanager
    def claim(self, default_name: str | None = None, resume: bool = False) -> Iterator[Output]:
        """With no `out`, a new folder under traces/ is named for `default_name`; with neither, nothing is written."""
        if self.out is None and default_name is None:
            yield Output(None)
            return
        with store.RunFolder(self.out, default_name or "", self.force, resume) as claim:
            yield Output(claim, is_cleared=resume)
