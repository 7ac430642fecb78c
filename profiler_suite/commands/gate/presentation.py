"""How the result of `gate` is shown."""

from profiler_suite.commands.compare.presentation import ComparisonPresentation
from profiler_suite.report.records import Record, fields


class GatePresentation(ComparisonPresentation):
    """As a comparison, with whether each optimizer's results stayed the same."""

    def records(self) -> list[Record]:
        return [
            record | fields(optimizer, "same_results", "update_error")
            for record, optimizer in zip(super().records(), self.document.optimizers, strict=True)
        ]


PRESENTATION = GatePresentation
