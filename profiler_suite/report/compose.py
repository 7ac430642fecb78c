"""The report that belongs to a document."""

from profiler_suite.report.blocks import Report
from profiler_suite.report.content.analysis import analysis_report
from profiler_suite.report.content.comparison import comparison_report
from profiler_suite.report.content.estimate import estimate_report
from profiler_suite.report.content.inspection import inspection_report
from profiler_suite.report.content.race import race_report
from profiler_suite.report.content.sweep import sweep_report
from profiler_suite.results import AnyDocument
from profiler_suite.results.analysis import Analysis
from profiler_suite.results.comparison import Comparison
from profiler_suite.results.inspection import Inspection
from profiler_suite.results.race import Race
from profiler_suite.results.sweep import Sweep
from profiler_suite.store import Timelines


def compose(document: AnyDocument, timelines: Timelines | None = None) -> Report:
    if isinstance(document, Analysis):
        return analysis_report(document, timelines or {})
    if isinstance(document, Inspection):
        return inspection_report(document, timelines or {})
    if isinstance(document, Comparison):
        return comparison_report(document)
    if isinstance(document, Race):
        return race_report(document)
    return sweep_report(document) if isinstance(document, Sweep) else estimate_report(document)
