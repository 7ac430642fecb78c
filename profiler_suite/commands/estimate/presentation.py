"""How the result of `estimate` is shown."""

from profiler_suite.commands.estimate.report import estimate_report
from profiler_suite.report.blocks import Report
from profiler_suite.report.compose import Presentation
from profiler_suite.report.records import Record, cost_fields, fields
from profiler_suite.results.estimate import Estimate
from profiler_suite.results.store import Timelines


class EstimatePresentation(Presentation[Estimate]):
    """A row for each optimizer."""

    def report(self, timelines: Timelines) -> Report:
        return estimate_report(self.document)

    def records(self) -> list[Record]:
        return [
            fields(optimizer, "name", "status", "period")
            | cost_fields(optimizer.time, optimizer.memory)
            | {f"rank_{name}": size for name, size in fields(optimizer.per_rank, "total_bytes", "peak_bytes").items()}
            | fields(optimizer, "fits", "room_bytes", "largest_batch", "error")
            for optimizer in self.document.optimizers
        ]


PRESENTATION = EstimatePresentation
