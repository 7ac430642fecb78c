"""The former home of these names."""

from profiler_suite.analysis.events.step_windows import compilations, is_mostly_compiling, recompiles_in

__all__ = ["compilations", "is_mostly_compiling", "recompiles_in"]
