"""How the result of `inspect` is shown."""

from collections.abc import Iterator
from pathlib import Path

from profiler_suite.commands.inspect.report import inspection_report
from profiler_suite.report.blocks import Report
from profiler_suite.report.compose import File, Presentation, Rendering
from profiler_suite.report.markdown import render_markdown
from profiler_suite.report.records import Record, fields
from profiler_suite.results.inspection import Inspection
from profiler_suite.results.store import Timelines
from profiler_suite.text import unique_slugs


class InspectionPresentation(Presentation[Inspection]):
    """A row for each op in each trace. Ranks are the workers of one TensorBoard run; any other trace has its own."""

    def report(self, timelines: Timelines) -> Report:
        return inspection_report(self.document, timelines)

    def records(self) -> list[Record]:
        names = "name", "calls", "self_cpu_us", "total_cpu_us", "self_device_us", "total_device_us", "shapes"
        return [
            fields(trace, "path", "rank") | fields(op, *names) for trace in self.document.traces for op in trace.ops
        ]

    def extra_files(self, rendering: Rendering) -> Iterator[File]:
        from profiler_suite.report.tensorboard_files import events_file, trace_file

        traces = self.document.traces
        slugs = unique_slugs(Path(trace.path).name.split(".json")[0].removesuffix(".trace") for trace in traces)
        for trace, slug in zip(traces, slugs, strict=True):
            run = "ranks" if self.document.ranks else slug
            steps = [("step_ms", step, ms) for step, ms in trace.numbered_step_times()]
            if trace is traces[0]:
                yield events_file(run, steps, render_markdown(rendering.report, with_plots=False))
            elif not self.document.ranks:
                yield events_file(run, steps)
            if trace.path in rendering.traces:
                yield trace_file(run, slug, rendering.traces[trace.path])

    def warnings(self) -> list[str]:
        return self.document.warnings + [
            f"{trace.path}: {warning}" if trace.path else warning
            for trace in self.document.traces
            for warning in trace.warnings
        ]

    def set_top_k(self, top_k: int) -> None:
        self.document.top_k = top_k


PRESENTATION = InspectionPresentation
