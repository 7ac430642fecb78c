"""Keeping torch.compile away from our own code, where that runs inside a compiled function.

Unlike `torch.compiler.disable`, neither decorator breaks a graph: torch.compile can still trace through the function.
"""

from collections.abc import Callable
from typing import Any, TypeVar

from torch._dynamo.convert_frame import input_codes
from torch._dynamo.eval_frame import _debug_get_cache_entry_list, set_code_exec_strategy
from torch._dynamo.types import FrameAction, FrameExecStrategy
from torch._dynamo.utils import counters

Function = TypeVar("Function", bound=Callable[..., Any])


def never_compiled(function: Function) -> Function:
    """Nor is anything that it calls."""
    set_code_exec_strategy(function.__code__, FrameExecStrategy(FrameAction.SKIP, FrameAction.SKIP))
    return function


def passed_over(function: Function) -> Function:
    """What it calls is compiled as if it were not there."""
    set_code_exec_strategy(function.__code__, FrameExecStrategy(FrameAction.SKIP, FrameAction.DEFAULT))
    return function


def compiled_graphs() -> int:
    return counters["stats"]["unique_graphs"] if "stats" in counters else 0


def is_inlined(function: Callable[..., Any]) -> bool:
    """Whether compiled code holds it, and would be compiled again if it were replaced. A guard then names its code."""
    codes = (code for reference in input_codes.seen if (code := reference()) is not None)
    entries = (entry for code in codes for entry in _debug_get_cache_entry_list(code))
    name = str(id(function.__code__))
    return any(name in guard for entry in entries for guard in getattr(entry.guard_manager, "code_parts", ()))
