"""The files that are rendered from a stored result: its reports, its plots, and those that its command adds."""

import importlib
from collections.abc import Collection, Iterator, Mapping
from pathlib import Path

from profiler_suite.files import write_file
from profiler_suite.report.markdown import render_markdown
from profiler_suite.report.presentation import File, Rendering, compose, presentation_of
from profiler_suite.results import AnyDocument, store


def load_writers() -> None:
    """Import the modules that write a run. That takes a second, which a caller may have to spare."""
    for module in ("html", "tensorboard_files", "adapted_trace"):
        importlib.import_module(f"profiler_suite.report.{module}")


def rendered_files(
    document: AnyDocument, folder: Path, timelines: store.Timelines, traces: Mapping[str, Path], is_new: bool
) -> Iterator[File]:
    """Yield each rendered file of a run with its content, and write nothing."""
    from profiler_suite.report.html import render_html
    from profiler_suite.report.plots import render_charts

    presentation = presentation_of(document)
    report = compose(document, timelines)
    plots = render_charts(report)
    # The page goes first: if the disk fills up before the manifest, it shows that the markdown is ours too.
    yield File(Path(store.HTML), render_html(report, plots, document.created))
    yield File(Path(store.MARKDOWN), render_markdown(report, with_plots=presentation.markdown_has_plots))
    for name, svg in plots.items():
        yield File(Path(store.PLOTS, f"{name}.svg"), svg)
    yield from presentation.extra_files(document, Rendering(report, folder, traces, is_new))


def render(
    document: AnyDocument,
    folder: Path,
    timelines: store.Timelines,
    traces: Mapping[str, Path] | None = None,
    is_new: bool = False,
    kept: Collection[Path] = (),
) -> set[Path]:
    """Write a run's rendered files and its manifest, and return its files in this folder.

    `traces` says where each can be read, if not in the folder. `kept` are the run's files that these are to join.
    """
    from profiler_suite.report.adapted_trace import write_adapted_traces

    if traces is None:
        traces = store.stored_traces(document, folder)
    paths = store.measurement_files(document, folder)
    to_adapt = {}
    for path, content in rendered_files(document, folder, timelines, traces, is_new):
        paths.add(path)
        if isinstance(content, Path):
            to_adapt[folder / path] = content
            continue
        if path.match(store.EVENTS):  # its name is new each time
            for earlier in (folder / path.parent).glob(store.EVENTS):
                earlier.unlink()
        write_file(folder / path, content)
    write_adapted_traces(to_adapt)
    written = {path for path in paths if (folder / path).is_file()}
    store.save_manifest(document, folder, written.union(kept) - store.replaced_events(kept, written))
    return written
