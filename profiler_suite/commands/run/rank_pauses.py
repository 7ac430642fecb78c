"""Telling the other ranks of a job in which iterations our own work delays this one, and so them too."""

import itertools
from typing import Any

import torch

from profiler_suite.worker.instruments.torch_internals import find

DELAYED_RATIO = 1.2  # the store is asked only about an iteration this much longer than the one before
_recordings = itertools.count()


def is_distributed() -> bool:
    return torch.distributed.is_available() and torch.distributed.is_initialized()


class RankPauses:
    """Notes in the job's key-value store. A collective of ours would hang wherever ranks step unevenly."""

    def __init__(self) -> None:
        self._prefix = f"profsuite/{next(_recordings)}/paused/"
        self._default_store = find("torch.distributed.distributed_c10d._get_default_store")
        self.in_window: list[int] = []  # the profiled iterations in which any rank paused
        self._last_s = 0.0

    def announce(self, iterations: range) -> None:
        for iteration in iterations:
            self._ask("set", f"{self._prefix}{iteration}", "1")

    def has_delayed(self, iteration: int, seconds: float, is_in_window: bool) -> bool:
        """Return whether any rank's pause fell into an iteration that has just ended, after so many seconds."""
        is_suspect = is_in_window or seconds > DELAYED_RATIO * self._last_s
        is_delayed = is_suspect and bool(self._ask("check", [f"{self._prefix}{iteration}"]))
        self._last_s = 0.0 if is_delayed else seconds  # a delayed one is no measure for the next
        self.in_window += [iteration] * (is_delayed and is_in_window)
        return is_delayed

    def _ask(self, method: str, *args: Any) -> Any:
        try:
            return getattr(self._default_store(), method)(*args) if self._default_store and is_distributed() else None
        except (RuntimeError, ValueError, AttributeError):  # the rank that keeps the store has ended
            self._default_store = None
            return None
