"""Blocks of equal shape, stacked across parameters, and their views in `optimizer.state`, which users may change."""

import itertools
from collections import defaultdict
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from profiler_suite.errors import ConfigError
from profiler_suite.preconditioners.base import Preconditioner
from profiler_suite.preconditioners.blocking import Shape, block_slices, largest_tensor, merge_axes, stack_scope
from profiler_suite.preconditioners.options import METHODS, OPTION_NAMES, Options

# Bounds one stacked tensor, and so every temporary, whatever the model's size.
# A GPU needs larger batches to fill it; a CPU gains from staying near its cache.
MAX_STACK_ELEMENTS = {"cpu": 2**21}
MAX_STACK_ELEMENTS_ON_DEVICE = 2**25
MAX_STACK_HEIGHT = 2**14  # cuSOLVER's batched `eigh` refuses more than about 32,000 matrices
_BLOCK = "block_"
_OPTIONAL = (".momentum", ".graft_squares")  # a scheduler may have switched these off


class BlockedParameter:
    """One parameter, with its weights and its gradient cut into blocks."""

    def __init__(self, param: Tensor, options: Options, merge: bool) -> None:
        max_dim = options.max_preconditioner_dim
        self.param = param
        self.merged = merge_axes(param.shape, max_dim, options.keep_matrices) if merge else tuple(param.shape)
        self.slices = block_slices(self.merged, max_dim)
        self._is_one_block = len(self.slices) == 1 and self.merged == param.shape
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


def stack_height(max_elements: int, block_elements: int) -> int:
    """Return how many blocks a full stack holds."""
    return max(1, min(MAX_STACK_HEIGHT, max_elements // block_elements))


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
        height = stack_height(limit, largest_tensor(shape, preconditioner.has_refresh)) if options.batch_blocks else 1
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


def addresses(state: Mapping[Tensor, Mapping[str, Any]]) -> list[int]:
    """List the state tensors' addresses, which change when one is replaced, removed, or given other `data`."""
    values = [*itertools.chain.from_iterable(entry.values() for entry in state.values())]
    try:
        return list(map(Tensor.data_ptr, values))  # a loop in Python would be a tenth of a step on small tensors
    except TypeError:  # its owner keeps something else there too
        return [value.data_ptr() for value in values if isinstance(value, Tensor)]


def move_into_stacks(state: dict[Tensor, Any], stacks: list[Stack], preconditioner: str) -> set[BlockedParameter]:
    """Copy what `state` holds into the stacks, and point it at them. Return the parameters that start afresh."""
    views: dict[BlockedParameter, dict[str, Tensor]] = defaultdict(dict)
    for stack in stacks:
        for name, stacked in stack.state.items():
            for (blocked, block), view in zip(stack.members, stacked.unbind(), strict=True):
                views[blocked][f"{_BLOCK}{block}.{name}"] = view
    held = {blocked: state.get(blocked.param, {}) for stack in stacks for blocked, _ in stack.members}
    for blocked, saved in held.items():
        if saved and (problem := _mismatch(saved, views.get(blocked, {}))):
            raise ConfigError(
                f"the state {problem}, so it is not that of {preconditioner} on these parameters; "
                "load it into the optimizer that saved it"
            )
    fresh = {blocked for blocked in views if not held[blocked]}
    for blocked, block_views in views.items():
        saved = state.setdefault(blocked.param, {})
        saved.update({key: view.copy_(saved[key]) if saved else view for key, view in block_views.items()})
    return fresh


def _mismatch(saved: Mapping[str, Any], views: dict[str, Tensor]) -> str | None:
    for key, view in views.items():
        if getattr(saved.get(key), "shape", None) != view.shape:
            return f"has no fitting {key}"
    extra = (key for key in map(str, saved) if key.startswith(_BLOCK) and key not in views)
    return next((f"holds {key}" for key in extra if not key.endswith(_OPTIONAL)), None)


def check_origin(state_dict: Mapping[str, Any], preconditioner: str) -> None:
    """Refuse a state_dict whose groups are another optimizer's. `move_into_stacks` checks its tensors."""
    if not {"state", "param_groups"} <= state_dict.keys():
        raise ConfigError("this is not an optimizer's state_dict: it lacks state or param_groups; pass that part alone")
    for group in state_dict["param_groups"]:
        if missing := [name for name in (*OPTION_NAMES, "step") if name not in (*group, "keep_matrices")]:
            problem = f"its groups have no {missing[0]}"
        elif group["method"] not in (METHODS[preconditioner] or (None,)):
            problem = f"its method is {group['method']}"
        elif preconditioner == "adagrad" and group["step"] and not (state_dict["state"] or group["betas"][0]):
            problem = "it has taken steps and kept no state, as sgd does"
        else:
            continue
        raise ConfigError(
            f"the state_dict is not {preconditioner}'s: {problem}; load it into the optimizer that saved it"
        )
