"""Blocks of equal shape, stacked across parameters."""

import itertools
from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass

import torch
from torch import Tensor

from profiler_suite.preconditioners.blocking import Shape, block_slices, largest_tensor, merge_axes, stack_scope
from profiler_suite.preconditioners.options import Options
from profiler_suite.preconditioners.variant import Variant

# Bounds one stacked tensor, and so every temporary, whatever the model's size.
# A GPU needs larger batches to fill it; a CPU gains from staying near its cache.
MAX_STACK_ELEMENTS = {"cpu": 2**21}
MAX_STACK_ELEMENTS_ON_DEVICE = 2**25


class Blocked:
    """One parameter, with its weights and its gradient cut into blocks."""

    def __init__(self, param: Tensor, merged: Shape, max_dim: int) -> None:
        self.param = param
        self.merged = merged
        self.slices = block_slices(merged, max_dim)
        self._is_one_block = len(self.slices) == 1 and merged == param.shape
        self.steps_missed = 0  # of its group's, before its own count began
        self._address = -1
        self._copy: Tensor | None = None
        self.weights: list[Tensor] = []
        self.grads: list[Tensor] = []

    def begin_step(self) -> None:
        grad = self.param.grad
        if grad is None:
            self.grads = []
        elif grad.is_sparse:
            raise ValueError("sparse gradients are not supported; build the layer with sparse=False")
        elif self._is_one_block:
            self.weights = [self.param]
            self.grads = [grad]
        else:
            self.grads = self._cut(grad)
            if not self.param.is_contiguous():
                self._copy = self.param.contiguous()
                self.weights = self._cut(self._copy)
                self._address = -1
            elif self._address != self.param.data_ptr():
                self.weights = self._cut(self.param.detach())
                self._address = self.param.data_ptr()

    def end_step(self) -> None:
        self.grads = []
        if self._copy is not None:
            self.param.copy_(self._copy)
            self._copy = None
            self.weights = []

    def _cut(self, tensor: Tensor) -> list[Tensor]:
        merged = tensor.reshape(self.merged)
        return [merged] if len(self.slices) == 1 else [merged[cut] for cut in self.slices]


@dataclass
class Stack:
    shape: Shape
    device: torch.device
    scope: str
    members: list[tuple[Blocked, int]]
    state: dict[str, Tensor]
    failures: list[int]  # each block's run of failed refreshes

    def active_runs(self) -> Iterator[tuple[range, int]]:
        """Of blocks that have a gradient and missed as many steps. A run's state is a view, so is updated in place."""
        start = 0
        for missed, run in itertools.groupby([one.steps_missed if one.grads else None for one, _ in self.members]):
            stop = start + len(list(run))
            if missed is not None:
                yield range(start, stop), missed
            start = stop


def cut_parameters(params: list[Tensor], options: Options, merge: bool) -> list[Blocked]:
    max_dim, keep = options.max_preconditioner_dim, options.keep_matrices
    return [Blocked(p, merge_axes(p.shape, max_dim, keep) if merge else tuple(p.shape), max_dim) for p in params]


def build_stacks(parameters: list[Blocked], variant: Variant, options: Options) -> list[Stack]:
    alike: dict[tuple[Shape, torch.dtype, torch.device], list[tuple[Blocked, int]]] = defaultdict(list)
    for blocked in parameters:
        for index, cut in enumerate(blocked.slices):
            shape = tuple(piece.stop - piece.start for piece in cut)
            alike[shape, blocked.param.dtype, blocked.param.device].append((blocked, index))
    stacks = []
    for (shape, dtype, device), members in alike.items():
        height = _stack_height(shape, len(members), variant, device) if options.batch_blocks else 1
        for start in range(0, len(members), height):
            chunk = members[start : start + height]
            stacked = (len(chunk), *shape)
            state = variant.initial_state(stacked, dtype, device)
            if options.betas[0] > 0:
                state["momentum"] = torch.zeros(stacked, dtype=dtype, device=device)
            if options.grafting and options.grafting.type != "sgd":
                state["graft_squares"] = torch.zeros(stacked, dtype=dtype, device=device)
            stacks.append(Stack(shape, device, stack_scope(shape), chunk, state, [0] * len(chunk)))
    return stacks


def _stack_height(shape: Shape, blocks: int, variant: Variant, device: torch.device) -> int:
    limit = MAX_STACK_ELEMENTS.get(device.type, MAX_STACK_ELEMENTS_ON_DEVICE)
    return max(1, min(blocks, limit // largest_tensor(shape, variant.has_refresh)))
