"""The former home of these names."""

from profiler_suite.analysis.events.breakdown import CallGroups
from profiler_suite.trace.tree import NS_PER_MS

__all__ = ["NS_PER_MS", "CallGroups"]
