"""The former home of these names."""

from profiler_suite.analysis.timing.periods import rare_period

__all__ = ["rare_period"]
