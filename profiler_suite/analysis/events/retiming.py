"""The former home of these names."""

from profiler_suite.analysis.events.unprofiled import TYPICAL_COST, EventCost, OpReading, mean_call, read_steps

__all__ = ["TYPICAL_COST", "EventCost", "OpReading", "mean_call", "read_steps"]
