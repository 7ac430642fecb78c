"""What was asked of `run` or `watch`."""

from collections.abc import Callable
from contextlib import AbstractContextManager
from dataclasses import dataclass
from pathlib import Path

from profiler_suite.results import store


@dataclass(frozen=True)
class Plan:
    skip: int
    steps: int
    top_k: int
    rank: int | None
    folder: Path  # a temporary one, for the trace
    uninterrupted: Callable[[], AbstractContextManager[None]]  # by a signal, which is handled afterwards
    started_in: Path

    @property
    def trace(self) -> Path:
        return Path(store.CHROME, "steps.trace.json" if self.rank is None else f"rank{self.rank}.trace.json")
