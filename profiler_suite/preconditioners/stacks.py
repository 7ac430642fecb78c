"""Blocks of equal shape, stacked across parameters."""

import itertools
from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass

import torch
from torch import Tensor

from profiler_suite.preconditioners.base import Preconditioner
from profiler_suite.preconditioners.blocking import Shape, block_slices, largest_tensor, merge_axes, stack_scope
from profiler_suite.preconditioners.options import Options

# Bounds one stacked tensor, and so every temporary, whatever the model's size.
# A GPU needs larger batches to fill it; a CPU gains from staying near its cache.
MAX_STACK_ELEMENTS = {"cpu": 2**21}
MAX_STACK_ELEMENTS_ON_DEVICE = 2**25


class BlockedParameter:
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
        """Cut the gradient into blocks, and the weights too if they have moved."""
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
        """Let go of the gradient, and write back weights that were stepped as a contiguous copy."""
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
    """Blocks of one shape, dtype and device, with their state stacked along a first axis."""

    shape: Shape
    device: torch.device
    scope: str
    members: list[tuple[BlockedParameter, int]]  # each block's parameter, and its number there
    state: dict[str, Tensor]
    failures: list[int]  # each block's run of failed refreshes

    def active_runs(self) -> Iterator[tuple[range, int]]:
        """Yield each run of neighbouring blocks that have a gradient and missed as many steps, with that number."""
        start = 0
        steps_missed = [blocked.steps_missed if blocked.grads else None for blocked, _ in self.members]
        for missed, run in itertools.groupby(steps_missed):
            stop = start + len(list(run))
            if missed is not None:
                yield range(start, stop), missed
            start = stop


def cut_parameters(params: list[Tensor], options: Options, merge: bool) -> list[BlockedParameter]:
    """Cut each parameter into blocks, with `merge` after joining its short axes."""
    max_dim = options.max_preconditioner_dim
    shapes = [merge_axes(p.shape, max_dim, options.keep_matrices) if merge else tuple(p.shape) for p in params]
    return [BlockedParameter(param, shape, max_dim) for param, shape in zip(params, shapes, strict=True)]


def build_stacks(parameters: list[BlockedParameter], preconditioner: Preconditioner, options: Options) -> list[Stack]:
    """Group equal blocks into stacks of bounded size, with new state."""
    alike: dict[tuple[Shape, torch.dtype, torch.device], list[tuple[BlockedParameter, int]]] = defaultdict(list)
    for blocked in parameters:
        for index, cut in enumerate(blocked.slices):
            shape = tuple(piece.stop - piece.start for piece in cut)
            alike[shape, blocked.param.dtype, blocked.param.device].append((blocked, index))
    stacks = []
    for (shape, dtype, device), members in alike.items():
        limit = MAX_STACK_ELEMENTS.get(device.type, MAX_STACK_ELEMENTS_ON_DEVICE)
        height = max(1, limit // largest_tensor(shape, preconditioner.has_refresh)) if options.batch_blocks else 1
        for start in range(0, len(members), height):
            chunk = members[start : start + height]
            stacked = (len(chunk), *shape)
            state = preconditioner.initial_state(stacked, dtype, device)
            if options.betas[0] > 0:
                state["momentum"] = torch.zeros(stacked, dtype=dtype, device=device)
            if options.grafting and options.grafting.type != "sgd":
                state["graft_squares"] = torch.zeros(stacked, dtype=dtype, device=device)
            stacks.append(Stack(shape, device, stack_scope(shape), chunk, state, [0] * len(chunk)))
    return stacks
