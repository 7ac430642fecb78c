"""The former home of these names."""

from profiler_suite.analysis.events.runtime import EITHER, LOSS_SCALING

__all__ = ["EITHER", "LOSS_SCALING"]
