"""The report that belongs to a document."""

from profiler_suite.report.blocks import Report
from profiler_suite.results import AnyDocument
from profiler_suite.results.analysis import Analysis
from profiler_suite.results.comparison import Comparison
from profiler_suite.results.inspection import Inspection
from profiler_suite.results.race import Race
from profiler_suite.results.sweep import Sweep
from profiler_suite.store import Timelines


def compose(document: AnyDocument, timelines: Timelines | None = None) -> Report:
    """Only the one kind's module is imported, since start-up is a third of `inspect` on a large trace."""
    if isinstance(document, Analysis):
        from profiler_suite.report.content.analysis import analysis_report

        return analysis_report(document, timelines or {})
    if isinstance(document, Inspection):
        from profiler_suite.report.content.inspection import inspection_report

        return inspection_report(document, timelines or {})
    if isinstance(document, Comparison):
        from profiler_suite.report.content.comparison import comparison_report

        return comparison_report(document)
    if isinstance(document, Race):
        from profiler_suite.report.content.race import race_report

        return race_report(document)
    if isinstance(document, Sweep):
        from profiler_suite.report.content.sweep import sweep_report

        return sweep_report(document)
    from profiler_suite.report.content.estimate import estimate_report

    return estimate_report(document)
