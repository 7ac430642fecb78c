"""The former home of these names."""

from profiler_suite.analysis.timing.step_times import StepKind, covers, is_plain, kind_weights

__all__ = ["StepKind", "covers", "is_plain", "kind_weights"]
