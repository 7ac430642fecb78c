"""How the result of `sweep` is shown."""

import contextlib
from collections.abc import Iterator
from pathlib import Path

from profiler_suite.commands.analyze.presentation import tensorboard_runs
from profiler_suite.commands.sweep.report import sweep_csv, sweep_report
from profiler_suite.config.overrides import label
from profiler_suite.errors import InputError
from profiler_suite.report.blocks import Report
from profiler_suite.report.compose import File, Presentation, Rendering
from profiler_suite.report.markdown import render_markdown
from profiler_suite.report.records import Record, cost_fields, fields, flat
from profiler_suite.results import store
from profiler_suite.results.analysis import Analysis
from profiler_suite.results.sweep import Sweep


class SweepPresentation(Presentation[Sweep]):
    """A row for each optimizer at each point, also as CSV, and TensorBoard's runs in each point's folder."""

    def report(self, timelines: store.Timelines) -> Report:
        return sweep_report(self.document)

    def records(self) -> list[Record]:
        return [
            {"optimizer": row.optimizer}
            | {key: label(value) if value is None else flat(value) for key, value in row.values.items()}
            | {"status": row.status}
            | cost_fields(row.time, row.memory)
            | fields(row, "bottleneck", "pareto", "error")
            for row in self.document.points
        ]

    def extra_files(self, rendering: Rendering) -> Iterator[File]:
        yield File(Path(store.CSV), sweep_csv(self.document))
        if not rendering.is_new:
            return
        markdown = render_markdown(rendering.report, with_plots=False)
        texts = {spec.name: markdown for spec in self.document.config.optimizers[:1]}
        for run, values in {row.run: row.values for row in self.document.points if row.run}.items():
            with contextlib.suppress(InputError):  # the sweep's own table does not need the point
                if isinstance(point := store.load(rendering.folder / run), Analysis):
                    traces = store.stored_traces(point, rendering.folder / run)
                    for path, content in tensorboard_runs(point, texts, traces, values):
                        yield File(run / path, content)
                    texts = {}  # only the first point holds the report


PRESENTATION = SweepPresentation
