"""Profiler scopes that distort the profile as little as possible."""

from collections.abc import Callable
from typing import Any

import torch
from torch.autograd import profiler

# These names are private to torch. Without them a scope only costs more.
_is_profiling: Callable[[], bool] = getattr(torch.autograd, "_profiler_enabled", lambda: True)
_enter = getattr(torch.autograd, "_record_function_with_args_enter", None)
_exit = getattr(torch.autograd, "_record_function_with_args_exit", None)


class Scope:
    """The scope that `record_function` makes, without two trips through the dispatcher, and only while profiling."""

    __slots__ = ("_handle", "_name")

    def __init__(self, name: str) -> None:
        self._name = name
        self._handle: Any = None

    def __enter__(self) -> None:
        if _is_profiling() or getattr(profiler, "_is_profiler_enabled", True):  # the first misses all-thread profiles
            self._handle = _enter(self._name) if _enter and _exit else profiler.record_function(self._name).__enter__()

    def __exit__(self, *error: object) -> None:
        if self._handle is None:
            return
        if _enter and _exit:
            _exit(self._handle)
        else:
            self._handle.__exit__(None, None, None)
