"""The files that are rendered from a stored result: reports, plots, and TensorBoard's."""

import contextlib
import importlib
from collections.abc import Mapping
from dataclasses import replace
from functools import partial
from pathlib import Path

from profiler_suite.errors import InputError, TraceError
from profiler_suite.files import is_really_inside, write_file
from profiler_suite.report.blocks import Name, Report
from profiler_suite.report.compose import compose
from profiler_suite.report.run_files import plot_file
from profiler_suite.results import AnyDocument, store
from profiler_suite.results.analysis import Analysis
from profiler_suite.results.comparison import Comparison
from profiler_suite.results.inspection import Inspection
from profiler_suite.results.race import Race
from profiler_suite.results.store import CSV, HTML, MARKDOWN, Timelines
from profiler_suite.results.sweep import Sweep
from profiler_suite.text import code


def load_writers() -> None:
    """They take a second to import, which a caller may have to spare."""
    for module in ("html", "tensorboard_files"):
        importlib.import_module(f"profiler_suite.report.{module}")


def stored_traces(document: AnyDocument, folder: Path) -> dict[str, Path]:
    """By the name that the document gives each."""
    traces = (trace for trace in store.traces_of(document) if is_really_inside(folder, trace))
    return {trace.as_posix(): folder / trace for trace in traces if (folder / trace).is_file()}


def render(
    document: AnyDocument,
    folder: Path,
    timelines: Timelines,
    is_new: bool = False,
    traces: Mapping[str, Path] | None = None,
) -> None:
    """`traces` says where each can be read, if they are not in the folder."""
    from profiler_suite.commands.sweep.report import sweep_csv
    from profiler_suite.report import html, plots, tensorboard_files
    from profiler_suite.report.markdown import render_markdown

    report = compose(document, timelines)
    # A pull request comment cannot show files that lie beside it.
    write_file(folder / MARKDOWN, render_markdown(report, with_plots=not isinstance(document, Comparison)))
    drawn = plots.render_charts(report)
    for name, svg in drawn.items():
        write_file(folder / plot_file(name), svg)
    write_file(folder / HTML, html.render_html(report, drawn, document.created))
    as_text = partial(render_markdown, report, with_plots=False)
    traces = stored_traces(document, folder) if traces is None else traces
    with contextlib.suppress(TraceError):  # a trace that has since been damaged must not stop the report
        if isinstance(document, Analysis):
            tensorboard_files.write_analysis(document, folder, _texts(document, report), traces, is_new=is_new)
        elif isinstance(document, Inspection):
            tensorboard_files.write_inspection(document, folder, as_text(), traces)
    if isinstance(document, Race):
        tensorboard_files.write_race(document, folder, as_text())
    if isinstance(document, Sweep):
        write_file(folder / CSV, sweep_csv(document))
        texts = {spec.name: as_text() for spec in document.config.optimizers[:1]}
        for run, values in {folder / row.run: row.values for row in document.points if row.run and is_new}.items():
            with contextlib.suppress(InputError):
                if isinstance(point := store.load(run), Analysis):
                    tensorboard_files.write_analysis(point, run, texts, stored_traces(point, run), values)
                    texts = {}


def _texts(run: Analysis, report: Report) -> dict[str, str]:
    """For each optimizer its own section, and for the costliest the rest of the report too."""
    from profiler_suite.report.markdown import render_markdown

    texts = {}
    names = [result.name for result in run.optimizers if result.time]
    for name in names:
        own = [section for section in report.sections if isinstance(section.title, Name) and section.title == name]
        points = [point for point in report.points if point.startswith(code(name))]
        part = replace(report, answer=next(iter(points), ""), points=points[1:], sections=own)
        if name == names[0]:
            part = replace(report, sections=[s for s in report.sections if s in own or not isinstance(s.title, Name)])
        texts[name] = render_markdown(part, with_plots=False)
    return texts
