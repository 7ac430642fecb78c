"""The former home of these names."""

from profiler_suite.analysis.timing.readings import MARK, ops_by_mark

__all__ = ["MARK", "ops_by_mark"]
