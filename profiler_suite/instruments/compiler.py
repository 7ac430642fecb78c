"""Keeping torch.compile away from our own code, where that runs inside a compiled function.

Unlike `torch.compiler.disable`, neither decorator breaks a graph: torch.compile can still trace through the function.
"""

from collections.abc import Callable
from typing import Any, TypeVar

from torch._dynamo.eval_frame import set_code_exec_strategy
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
