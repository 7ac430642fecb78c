"""Keeping torch.compile away from our own code, and asking what it has compiled.

Unlike `torch.compiler.disable`, neither decorator breaks a graph: torch.compile can still trace through the function.
"""

import functools
from collections.abc import Callable
from typing import Any, TypeVar

from profiler_suite.worker.instruments.torch_internals import FRAME_SKIPPING, Internal, find

Function = TypeVar("Function", bound=Callable[..., Any])

_set_strategy, _Strategy, _Action = map(find, FRAME_SKIPPING)


def never_compiled(function: Function) -> Function:
    """Keep a function, and all that it calls, from being compiled."""
    if _set_strategy and _Strategy and _Action:
        _set_strategy(function.__code__, _Strategy(_Action.SKIP, _Action.SKIP))
    return function


def skip_frame(function: Function) -> Function:
    """Keep a function from being compiled, while what it calls is compiled as if it were not there."""
    if _set_strategy and _Strategy and _Action:
        _set_strategy(function.__code__, _Strategy(_Action.SKIP, _Action.DEFAULT))
    return function


@functools.cache
def _counters() -> Any:
    return find(Internal.COMPILE_COUNTERS, {})


def compiled_graphs() -> int:
    return int(_counters()["stats"]["unique_graphs"]) if "stats" in _counters() else 0


def is_inlined(function: Callable[..., Any]) -> bool:
    """Return whether compiled code holds a function, and so would be compiled again if that were replaced."""
    entries_of = find(Internal.CACHE_ENTRIES, lambda code: ())
    codes = (code for reference in find(Internal.COMPILED_CODE, ()) if (code := reference()) is not None)
    managers = (getattr(entry, "guard_manager", None) for code in codes for entry in entries_of(code))
    code_id = str(id(function.__code__))  # a guard names the code of each function that was inlined
    return any(code_id in guard for manager in managers for guard in getattr(manager, "code_parts", ()))
