"""Reading and changing the learning rates of optimizers that are built."""

import math
import numbers
from collections.abc import Sequence
from typing import Any

from torch import Tensor

from profiler_suite.measure.protocol import RATE_NAMES
from profiler_suite.worker.parts import Part


def is_rate(value: Any) -> bool:
    """Return whether a value is a positive, finite number, or a tensor of one."""
    is_number = value.numel() == 1 if isinstance(value, Tensor) else isinstance(value, numbers.Real)
    return is_number and not isinstance(value, bool) and 0 < float(value) < math.inf


class LearningRates:
    """The parts' learning rates, wherever they keep them: in their groups, or else in an attribute."""

    def __init__(self, parts: Sequence[Part]) -> None:
        self._parts = parts
        self._places = [place for place, holder in self._holders().items() if is_rate(holder.get(place[-1]))]

    def _holders(self) -> dict[tuple[int, int, str], dict[str, Any]]:
        """Find the dict that holds each rate. It is looked up every time, since groups may be replaced."""
        holders: dict[tuple[int, int, str], dict[str, Any]] = {}
        visited = set[int]()
        for position, part in enumerate(self._parts):
            groups = getattr(part.optimizer, "param_groups", None) or ()
            if not any(name in group for group in groups for name in RATE_NAMES):
                groups = [getattr(part.optimizer, "__dict__", {})]
            for index, group in enumerate(groups):
                if id(group) not in visited:
                    holders |= {(position, index, name): group for name in RATE_NAMES if name in group}
                visited.add(id(group))
        return holders

    def read(self) -> list[float]:
        holders = self._holders()
        return [float(holders[place][place[-1]]) for place in self._places]

    def write(self, rates: Sequence[float]) -> None:
        holders = self._holders()
        for place, rate in zip(self._places, rates, strict=True):
            if isinstance(current := holders[place][place[-1]], Tensor):
                current.fill_(rate)
            else:
                holders[place][place[-1]] = rate

    def multiply(self, factor: float) -> None:
        """Scale the rates. Setting them outright would undo what an optimizer does to its own rate."""
        if factor != 1:
            self.write([rate * factor for rate in self.read()])
