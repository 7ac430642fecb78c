"""The one optimizer behind all five preconditioners."""

from collections.abc import Callable, Iterable
from typing import Any

import msgspec
import torch
from torch import Tensor

from profiler_suite.declared import choose
from profiler_suite.errors import ConfigError
from profiler_suite.preconditioners.adagrad import AdaGrad
from profiler_suite.preconditioners.eigendecomposed import EigendecomposedShampoo
from profiler_suite.preconditioners.eigenvalue_corrected import EigenvalueCorrectedShampoo
from profiler_suite.preconditioners.options import OPTION_NAMES, PRECONDITIONERS, Options, resolve_options
from profiler_suite.preconditioners.root_inverse import RootInverseShampoo
from profiler_suite.preconditioners.scratch import Scratch
from profiler_suite.preconditioners.stacks import Blocked, Stack, build_stacks, cut_parameters
from profiler_suite.preconditioners.step import step_stack
from profiler_suite.preconditioners.variant import Variant

VARIANTS: dict[str, Variant] = {
    "sgd": Variant(),
    "adagrad": AdaGrad(),
    "root_inverse_shampoo": RootInverseShampoo(),
    "eigendecomposed_shampoo": EigendecomposedShampoo(),
    "eigenvalue_corrected_shampoo": EigenvalueCorrectedShampoo(),
}


def build_optimizer(preconditioner: str, params: Iterable[Any], **options: Any) -> torch.optim.Optimizer:
    """One of the five built-in optimizers, for parameters or parameter groups."""
    return BlockedOptimizer(choose("preconditioner", preconditioner, PRECONDITIONERS), params, options)


class BlockedOptimizer(torch.optim.Optimizer):
    """State lives in stacks. `self.state` holds each block's view of them, so saved state ignores `batch_blocks`."""

    merges_axes = True

    def __init__(self, preconditioner: str, params: Iterable[Any], options: dict[str, Any]) -> None:
        self.preconditioner = preconditioner
        self._forget_layout()
        super().__init__(params, msgspec.to_builtins(resolve_options(preconditioner, options)) | {"step": 0})

    def _forget_layout(self) -> None:
        self._layouts: dict[int, tuple[list[Blocked], list[Stack]]] = {}
        self._resolved: dict[int, tuple[list[Any], Options]] = {}
        self._scratch: dict[torch.device, Scratch] = {}

    def add_param_group(self, param_group: dict[str, Any]) -> None:
        super().add_param_group(param_group)
        self.group_options(len(self.param_groups) - 1)
        if any(param.is_complex() for param in self.param_groups[-1]["params"]):
            raise ConfigError("complex parameters are not supported; pass torch.view_as_real of them")

    def group_options(self, index: int) -> Options:
        """Schedulers write to the groups, so they are read at every step and checked when they change."""
        group = self.param_groups[index]
        values = [float(group["lr"]), *(group[name] for name in OPTION_NAMES[1:])]
        if index not in self._resolved or self._resolved[index][0] != values:
            given = dict(zip(OPTION_NAMES, values, strict=True))
            self._resolved[index] = values, resolve_options(self.preconditioner, given)
        return self._resolved[index][1]

    @property
    def steps_taken(self) -> int:
        return int(self.param_groups[0]["step"])

    @steps_taken.setter
    def steps_taken(self, step: int) -> None:
        for group in self.param_groups:
            group["step"] = step

    def __getstate__(self) -> dict[str, Any]:
        return super().__getstate__() | {"preconditioner": self.preconditioner}

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__(state)
        self._forget_layout()

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        super().load_state_dict(state_dict)
        # torch has cast the state to each parameter's dtype, which would round float32 factors of half weights.
        for group, saved_group in zip(self.param_groups, state_dict["param_groups"], strict=True):
            for param, key in zip(group["params"], saved_group["params"], strict=True):
                if key in state_dict["state"]:
                    self.state[param] = dict(state_dict["state"][key])
        for index in range(len(self.param_groups)):
            self._layout(index)

    def _layout(self, index: int) -> tuple[list[Blocked], list[Stack]]:
        if index not in self._layouts:
            options = self.group_options(index)
            parameters = cut_parameters(self._trainable(index), options, self.merges_axes)
            stacks = build_stacks(parameters, VARIANTS[self.preconditioner], options)
            self._publish_state(stacks)
            self._layouts[index] = parameters, stacks
        return self._layouts[index]

    def _trainable(self, index: int) -> list[Tensor]:
        params = self.param_groups[index]["params"]
        return [p for p in params if (p.requires_grad or p.grad is not None or p in self.state) and p.numel()]

    def _publish_state(self, stacks: list[Stack]) -> None:
        """Point `self.state` at the stacks, after copying in whatever it held."""
        earlier = {b.param: self.state.pop(b.param, {}) for b in {b for stack in stacks for b, _ in stack.members}}
        for stack in stacks:
            for name, stacked in stack.state.items():
                for (blocked, block), view in zip(stack.members, stacked.unbind(), strict=True):
                    key, saved = f"block_{block}.{name}", earlier[blocked.param]
                    if saved and (key not in saved or saved[key].shape != view.shape):
                        raise ConfigError(f"the saved state has no fitting {key}; load it into the same preconditioner")
                    self.state[blocked.param][key] = view.copy_(saved[key]) if saved else view

    @torch.no_grad()
    def step(self, closure: Callable[[], Any] | None = None) -> Any:
        loss = None
        if closure is not None:
            with torch.enable_grad():
                loss = closure()
        self.steps_taken += 1
        for index, group in enumerate(self.param_groups):
            parameters, stacks = self._layout(index)
            if len(parameters) < len(group["params"]) and len(parameters) < len(self._trainable(index)):
                self._forget_layout()  # a parameter was unfrozen
                parameters, stacks = self._layout(index)
            options = self.group_options(index)
            for blocked in parameters:
                blocked.begin_step()
            for stack in stacks:
                if stack.device not in self._scratch:
                    self._scratch[stack.device] = Scratch(stack.device)
                step_stack(stack, VARIANTS[self.preconditioner], options, self.steps_taken, self._scratch[stack.device])
            for blocked in parameters:
                blocked.end_step()
        return loss
