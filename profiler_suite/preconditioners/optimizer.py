"""The one optimizer behind all five preconditioners."""

from collections.abc import Callable, Iterable
from dataclasses import asdict
from typing import Any

import torch
from torch import Tensor

from profiler_suite.errors import ConfigError
from profiler_suite.preconditioners import grafting
from profiler_suite.preconditioners.adagrad import AdaGrad
from profiler_suite.preconditioners.eigendecomposed import EigendecomposedShampoo
from profiler_suite.preconditioners.eigenvalue_corrected import EigenvalueCorrectedShampoo
from profiler_suite.preconditioners.options import OPTION_NAMES, PRECONDITIONERS, Options, choose, resolve_options
from profiler_suite.preconditioners.root_inverse import RootInverseShampoo
from profiler_suite.preconditioners.scope import Scope
from profiler_suite.preconditioners.scratch import Scratch
from profiler_suite.preconditioners.stacks import Blocked, Stack, build_stacks, cut_parameters
from profiler_suite.preconditioners.variant import Batch, Variant

MAX_FAILED_REFRESHES = 3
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
        super().__init__(params, asdict(resolve_options(preconditioner, options)) | {"step": 0})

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
                with Scope(stack.scope):
                    for run in stack.active_runs():
                        self._step_blocks(stack, run, options)
            for blocked in parameters:
                blocked.end_step()
        return loss

    def _step_blocks(self, stack: Stack, run: range, options: Options) -> None:
        variant, graft, step = VARIANTS[self.preconditioner], options.grafting, self.steps_taken
        members = stack.members[run.start : run.stop]
        weights = [blocked.weights[block] for blocked, block in members]
        grads = [blocked.grads[block] for blocked, block in members]
        device, whole = grads[0].device, len(run) == len(stack.members)
        scratch = self._scratch.get(device) or self._scratch.setdefault(device, Scratch(device))
        state = stack.state if whole else {name: tensor[run.start : run.stop] for name, tensor in stack.state.items()}
        batch = Batch(state, options, step, scratch)
        beta1 = options.betas[0] if "momentum" in state else 0
        # Everything downstream is linear in the filtered gradient, so its bias correction waits for the update.
        scale = 1 / (1 - beta1**step) if options.use_bias_correction else 1.0

        if self.preconditioner == "sgd" and graft is None:
            # Nothing here needs the gradients side by side, and gathering them would be a third of the step.
            if beta1:
                with Scope("statistics"):
                    filtered_rows = list(scratch.rows(state["momentum"]))
                    torch._foreach_lerp_(filtered_rows, grads, 1 - beta1)
            directions = filtered_rows if beta1 else grads
        else:
            direction = self._direction(batch, variant, stack, run, grads, beta1, scale)
            directions = [direction[0]] if len(run) == 1 else list(scratch.rows(direction))
        with Scope("update"):
            if options.weight_decay:
                torch._foreach_mul_(weights, 1 - options.lr * options.weight_decay)
            torch._foreach_add_(weights, directions, alpha=-options.lr * scale)
        if not whole:
            scratch.forget_rows()  # runs change from step to step, so their views would pile up

    def _direction(
        self, batch: Batch, variant: Variant, stack: Stack, run: range, grads: list[Tensor], beta1: float, scale: float
    ) -> Tensor:
        options, graft = batch.options, batch.options.grafting
        with Scope("statistics"):
            grad = _gather(grads, batch.scratch)
            variant.accumulate(batch, grad)
            filtered = batch.state["momentum"].lerp_(grad, 1 - beta1) if beta1 else grad
        if variant.has_refresh:
            if options.refreshes_at(batch.step):
                with Scope("refresh"):
                    _count_failures(stack, run, variant.refresh(batch))
            if "squares" in batch.state:
                with Scope("statistics"):
                    variant.accumulate_after_refresh(batch, grad)
        if graft is None or batch.step >= options.start_step:
            with Scope("precondition"):
                direction = batch.scratch.cast("narrowed", variant.precondition(batch, filtered), grad.dtype)
            if graft is None:
                return direction
        with Scope("graft"):
            grafting.accumulate(batch, graft, grad)
            grafted = grafting.graft_direction(batch, graft, filtered)
            return grafted if batch.step < options.start_step else grafting.rescale(batch, direction, grafted, scale)


def _gather(grads: list[Tensor], scratch: Scratch) -> Tensor:
    if len(grads) == 1 and grads[0].is_contiguous():
        return grads[0].unsqueeze(0)
    return torch.stack(grads, out=scratch.get("grad", (len(grads), *grads[0].shape), grads[0].dtype))


def _count_failures(stack: Stack, run: range, failed: set[int]) -> None:
    for offset, index in enumerate(run):
        stack.failures[index] = stack.failures[index] + 1 if offset in failed else 0
        if stack.failures[index] > MAX_FAILED_REFRESHES:
            raise ValueError(
                f"the refresh of a {stack.shape} block failed {stack.failures[index]} times in a row; raise epsilon"
            )
