"""The report that belongs to a document."""

from profiler_suite.report.blocks import Report
from profiler_suite.results import AnyDocument
from profiler_suite.results.analysis import Analysis
from profiler_suite.results.comparison import Comparison
from profiler_suite.results.inspection import Inspection
from profiler_suite.results.race import Race
from profiler_suite.results.store import Timelines
from profiler_suite.results.sweep import Sweep


def compose(document: AnyDocument, timelines: Timelines | None = None) -> Report:
    """Only the one kind's module is imported, since start-up is a third of `inspect` on a large trace."""
    if isinstance(document, Analysis):
        from profiler_suite.commands.analyze.report import analysis_report

        return analysis_report(document, timelines or {})
    if isinstance(document, Inspection):
        from profiler_suite.commands.inspect.report import inspection_report

        return inspection_report(document, timelines or {})
    if isinstance(document, Comparison):
        from profiler_suite.commands.compare.report import comparison_report

        return comparison_report(document)
    if isinstance(document, Race):
        from profiler_suite.commands.race.report import race_report

        return race_report(document)
    if isinstance(document, Sweep):
        from profiler_suite.commands.sweep.report import sweep_report

        return sweep_report(document)
    from profiler_suite.commands.estimate.report import estimate_report

    return estimate_report(document)
