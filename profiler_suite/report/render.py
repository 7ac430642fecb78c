"""The files that are rendered from a stored result: reports, plots, and TensorBoard's."""

import contextlib
import importlib
from pathlib import Path

from profiler_suite import store
from profiler_suite.errors import InputError, TraceError
from profiler_suite.files import write_file
from profiler_suite.report.compose import compose
from profiler_suite.report.content.sweep import sweep_csv
from profiler_suite.report.markdown import render_markdown
from profiler_suite.results import AnyDocument
from profiler_suite.results.analysis import Analysis
from profiler_suite.results.comparison import Comparison
from profiler_suite.results.inspection import Inspection
from profiler_suite.results.sweep import Sweep
from profiler_suite.store import Timelines


def load_writers() -> None:
    """They take a second to import, which a caller may have to spare."""
    for module in ("html", "tensorboard_files"):
        importlib.import_module(f"profiler_suite.report.{module}")


def render(document: AnyDocument, folder: Path, timelines: Timelines, is_new: bool = False) -> None:
    from profiler_suite.report import html, plots, tensorboard_files

    report = compose(document, timelines)
    # A pull request comment cannot show files that lie beside it.
    write_file(folder / "report.md", render_markdown(report, with_plots=not isinstance(document, Comparison)))
    drawn = {chart.name: plots.render_svg(chart) for chart in report.charts()}
    for name, svg in drawn.items():
        write_file(folder / store.PLOTS / f"{name}.svg", svg)
    write_file(folder / "report.html", html.render_html(report, drawn))
    text = render_markdown(report, with_plots=False)
    with contextlib.suppress(TraceError):  # a trace that has since been damaged must not stop the report
        if isinstance(document, Analysis):
            tensorboard_files.write_analysis(document, folder, text, is_new=is_new)
        elif isinstance(document, Inspection):
            tensorboard_files.write_inspection(document, folder, text, with_traces=is_new)
    if isinstance(document, Sweep):
        write_file(folder / "sweep.csv", sweep_csv(document))
        for run, values in {row.run: row.values for row in document.points if row.run and is_new}.items():
            with contextlib.suppress(InputError):
                if isinstance(point := store.load(folder / run), Analysis):
                    tensorboard_files.write_analysis(point, folder / run, text, values)
