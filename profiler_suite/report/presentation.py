"""The interface behind which each command shows its documents, as `PRESENTATION` in its `report.py`."""

from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Generic, NamedTuple, TypeVar, cast

from profiler_suite import presentation_hook
from profiler_suite.report.blocks import Report, plain
from profiler_suite.report.opening import with_short_opening
from profiler_suite.results import AnyDocument
from profiler_suite.results.common import Memory, Timing
from profiler_suite.results.store import Timelines
from profiler_suite.text import label, shorten

D = TypeVar("D", bound=AnyDocument)
REPR_LIMIT = 180
Record = dict[str, Any]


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


@dataclass(frozen=True)
class Presentation(Generic[D]):
    """The functions that show one kind of document."""

    report: Callable[[D, Timelines], Report]
    records: Callable[[D], list[Record]]  # the main table as flat rows, all with the same keys
    extra_files: Callable[[D, Rendering], Iterable[File]] = lambda *_: ()  # besides the report and the plots
    warnings: Callable[[D], list[str]] = lambda _: []  # for stderr, with --json
    set_top_k: Callable[[D, int], None] = lambda *_: None
    markdown_has_plots: bool = True

    def short_repr(self, document: D) -> str:
        return f"<{type(document).__name__}: {shorten(plain(self.report(document, {}).answer), REPR_LIMIT)}>"

    def html_fragment(self, document: D) -> str:
        from profiler_suite.report.html import render_fragment  # it takes a second to import

        return render_fragment(compose(document))


def presentation_of(document: D) -> Presentation[D]:
    return cast(Presentation[D], presentation_hook.of_kind(document.kind))


def compose(document: AnyDocument, timelines: Timelines | None = None) -> Report:
    return with_short_opening(presentation_of(document).report(document, timelines or {}))


def flat(value: Any) -> Any:
    """Return a config's value as a number, a string or None."""
    return value if value is None or type(value) in (bool, int, float) else label(value)


def fields(source: object, *names: str) -> Record:
    """Return the named attributes, or None for each if there is no source."""
    return {name: None if source is None else getattr(source, name) for name in names}


def interval_fields(ends: tuple[float, float] | None, low: str, high: str) -> Record:
    return dict(zip((low, high), ends or (None, None), strict=True))


def cost_fields(time: Timing | None, memory: Memory | None) -> Record:
    return (
        fields(time, "amortized_ms")
        | interval_fields(time.amortized_ci_ms if time else None, "ci_low_ms", "ci_high_ms")
        | fields(time, "plain_ms", "refresh_ms")
        | fields(memory, "state_bytes", "peak_bytes")
    )
