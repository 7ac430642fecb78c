"""Profiler scopes that distort the profile as little as possible."""

from collections.abc import Callable
from typing import Any

import torch

_is_profiling: Callable[[], bool] = getattr(torch.autograd, "_profiler_enabled", lambda: True)
# The same scope as `record_function` makes, without two trips through the dispatcher. It is private to torch.
_enter = getattr(torch.autograd, "_record_function_with_args_enter", None)
_exit = getattr(torch.autograd, "_record_function_with_args_exit", None)


class Scope:
    __slots__ = ("_handle", "_name")

    def __init__(self, name: str) -> None:
        self._name = name
        self._handle: Any = None

    def __enter__(self) -> None:
        if _is_profiling() or torch.autograd.profiler._is_profiler_enabled:  # the first misses a profile of all threads
            self._handle = (
                _enter(self._name) if _enter and _exit else torch.profiler.record_function(self._name).__enter__()
            )

    def __exit__(self, *error: object) -> None:
        if self._handle is None:
            return
        if _enter and _exit:
            _exit(self._handle)
        else:
            self._handle.__exit__(None, None, None)
