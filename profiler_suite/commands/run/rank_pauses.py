"""Telling the other ranks of a job in which iterations our own work delays this one, and so them too."""

import itertools
from typing import Any

import torch

from profiler_suite.worker.instruments.torch_internals import find

_recordings = itertools.count()


def is_distributed() -> bool:
    return torch.distributed.is_available() and torch.distributed.is_initialized()


class RankPauses:
    """Notes in the job's key-value store. A collective of ours would hang wherever ranks step unevenly."""

    def __init__(self) -> None:
        self._prefix = f"profsuite/{next(_recordings)}/paused/"
        self._default_store = find("torch.distributed.distributed_c10d._get_default_store")
        self.in_window: list[int] = []  # the profiled iterations in which any rank paused

    def announce(self, iterations: range) -> None:
        for iteration in iterations:
            self._ask("set", f"{self._prefix}{iteration}", "1")

    def is_delayed(self, iteration: int) -> bool:
        return bool(self._ask("check", [f"{self._prefix}{iteration}"]))

    def _ask(self, method: str, *args: Any) -> Any:
        try:
            return getattr(self._default_store(), method)(*args) if self._default_store and is_distributed() else None
        except (RuntimeError, ValueError, AttributeError):  # the rank that keeps the store has ended
            self._default_store = None
            return None
