"""The former home of these names."""

from profiler_suite.analysis.timing.readings import NO_LINE, LineReading, SourceLine

__all__ = ["NO_LINE", "LineReading", "SourceLine"]
