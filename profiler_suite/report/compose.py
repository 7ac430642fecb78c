"""The interface behind which each command keeps all that is particular to showing its documents.

A document's kind is the name of its command. `commands/KIND/presentation.py` holds its subclass, as `PRESENTATION`.
"""

from abc import ABC, abstractmethod
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Generic, NamedTuple, TypeVar

from profiler_suite.report.blocks import Report, plain
from profiler_suite.report.records import Record
from profiler_suite.results import AnyDocument
from profiler_suite.results.store import Timelines
from profiler_suite.text import shorten

D = TypeVar("D", bound=AnyDocument)
REPR_LIMIT = 180


class File(NamedTuple):
    """A file to write into a run's folder. A path as its content is a trace, to be adapted for TensorBoard."""

    path: Path
    content: str | bytes | Path


@dataclass(frozen=True)
class Rendering:
    """What a run's extra files are made from."""

    report: Report
    folder: Path  # where the run's measurements are
    traces: Mapping[str, Path]  # where each can be read, by the name that the document gives it
    is_new: bool  # just measured, and not rendered again by `report`


@dataclass
class Presentation(ABC, Generic[D]):
    """How one document is shown: as a report, as flat rows, and in any files besides the report's."""

    document: D
    markdown_has_plots = True

    @abstractmethod
    def report(self, timelines: Timelines) -> Report:
        """Return what the report says."""

    @abstractmethod
    def records(self) -> list[Record]:
        """Return the main table as flat rows, all with the same keys."""

    def extra_files(self, rendering: Rendering) -> Iterable[File]:
        """Yield the files that its run has besides the report and the plots."""
        return ()

    def warnings(self) -> list[str]:
        """Return the warnings that go to stderr, even with `--json`."""
        return []

    def set_top_k(self, top_k: int) -> None:
        """Change how many rows each ranking shows, if the report has rankings."""

    def short_repr(self) -> str:
        return f"<{type(self.document).__name__}: {shorten(plain(self.report({}).answer), REPR_LIMIT)}>"

    def html_fragment(self) -> str:
        from profiler_suite.report.html import render_fragment  # it takes a second to import

        return render_fragment(self.report({}))


def presentation_of(document: D) -> Presentation[D]:
    presentation: Presentation[D] = document._presentation()
    return presentation


def compose(document: AnyDocument, timelines: Timelines | None = None) -> Report:
    """Return the report on a document of any kind."""
    return presentation_of(document).report(timelines or {})
