"""How the result of `compare` is shown."""

from profiler_suite.commands.compare.report import comparison_report
from profiler_suite.report.blocks import Report
from profiler_suite.report.compose import Presentation
from profiler_suite.report.records import Record, fields, interval_fields
from profiler_suite.results.comparison import Comparison
from profiler_suite.results.store import Timelines


class ComparisonPresentation(Presentation[Comparison]):
    """A row for each optimizer or, for two traces, for each op that changed."""

    markdown_has_plots = False  # a pull request comment cannot show files that lie beside it

    def report(self, timelines: Timelines) -> Report:
        return comparison_report(self.document)

    def records(self) -> list[Record]:
        if self.document.verdict is None:
            names = "name", "shapes", "change", "base_ms", "new_ms", "base_calls", "new_calls"
            return [fields(op, *names) for op in self.document.ops]
        return [
            fields(optimizer, "name", "verdict", "base_ms", "new_ms", "time_ratio")
            | interval_fields(optimizer.time_ratio_ci, "time_ratio_low", "time_ratio_high")
            | {"memory_ratio": optimizer.memory_ratio, "reasons": "; ".join(optimizer.reasons)}
            for optimizer in self.document.optimizers
        ]


PRESENTATION = ComparisonPresentation
