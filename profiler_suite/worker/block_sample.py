"""For `estimate`: a few blocks of each shape, stepped together and timed shape by shape."""

import itertools
from typing import Any

import torch
from torch import Tensor

from profiler_suite.instruments.device import time_ms
from profiler_suite.preconditioners.optimizer import BlockedOptimizer


class _OnBlocks(BlockedOptimizer):
    merges_axes = False  # a 4×1 block must not become a vector


class BlockSample:
    """Stepping the shapes in sequence lets each push the others out of the cache, as in a real step."""

    def __init__(self, preconditioner: str, blocks: list[Tensor], options: dict[str, Any], device: torch.device):
        alike = itertools.groupby(blocks, lambda block: (block.shape, block.dtype))
        self._parts = [_OnBlocks(preconditioner, list(group), options) for _, group in alike]
        self._device = device
        self.part_ms: list[float] = []

    @property
    def steps_taken(self) -> int:
        return self._parts[0].steps_taken

    @steps_taken.setter
    def steps_taken(self, step: int) -> None:
        for part in self._parts:
            part.steps_taken = step

    def step(self) -> None:
        self.part_ms = [time_ms(part.step, self._device) for part in self._parts]
