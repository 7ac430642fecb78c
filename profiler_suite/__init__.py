"""Find out what a PyTorch optimizer step costs, where the time goes and what to change.

The names in `__all__` are the public API. They load on first use, so importing the package does not import torch.
"""

import importlib
from typing import TYPE_CHECKING, Any

from profiler_suite.errors import ConfigError, InputError, PreconditionerValueError, ProfsuiteError, TraceError

if TYPE_CHECKING:
    from profiler_suite.commands.analyze import analyze
    from profiler_suite.commands.compare import compare
    from profiler_suite.commands.estimate import estimate
    from profiler_suite.commands.gate import gate
    from profiler_suite.commands.inspect import inspect_trace
    from profiler_suite.commands.race import race
    from profiler_suite.commands.sweep import sweep
    from profiler_suite.preconditioners.optimizer import build_optimizer
    from profiler_suite.results.analysis import Analysis, OptimizerResult
    from profiler_suite.results.common import Finding
    from profiler_suite.results.comparison import Comparison
    from profiler_suite.results.inspection import Inspection, TraceResult
    from profiler_suite.watching.watch import watch

__version__ = "0.1.0"

__all__ = [
    "Analysis",
    "Comparison",
    "ConfigError",
    "Finding",
    "InputError",
    "Inspection",
    "OptimizerResult",
    "PreconditionerValueError",
    "ProfsuiteError",
    "TraceError",
    "TraceResult",
    "analyze",
    "build_optimizer",
    "compare",
    "estimate",
    "gate",
    "inspect_trace",
    "race",
    "sweep",
    "watch",
]

_MODULES = {
    "Analysis": "results.analysis",
    "Comparison": "results.comparison",
    "Finding": "results.common",
    "Inspection": "results.inspection",
    "OptimizerResult": "results.analysis",
    "TraceResult": "results.inspection",
    "analyze": "commands.analyze",
    "build_optimizer": "preconditioners.optimizer",
    "compare": "commands.compare",
    "estimate": "commands.estimate",
    "gate": "commands.gate",
    "inspect_trace": "commands.inspect",
    "race": "commands.race",
    "sweep": "commands.sweep",
    "watch": "watching.watch",
}


def __getattr__(name: str) -> Any:
    if name not in _MODULES:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(importlib.import_module(f"{__name__}.{_MODULES[name]}"), name)


def __dir__() -> list[str]:
    return [*__all__, "__version__"]  # for completion in a notebook
