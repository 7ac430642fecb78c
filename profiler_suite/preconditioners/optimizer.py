"""The one optimizer behind all five preconditioners."""

from collections.abc import Callable, Iterable
from dataclasses import dataclass
from typing import Any

import msgspec
import torch
from torch import Tensor

from profiler_suite.declared import choose, plain_numbers
from profiler_suite.errors import ConfigError
from profiler_suite.preconditioners.base import AdaGrad, Preconditioner
from profiler_suite.preconditioners.matrix_functions import fill_upper
from profiler_suite.preconditioners.options import OPTION_NAMES, PRECONDITIONERS, Options, resolve_options
from profiler_suite.preconditioners.scratch import Scratch
from profiler_suite.preconditioners.shampoo import (
    EigendecomposedShampoo,
    EigenvalueCorrectedShampoo,
    RootInverseShampoo,
)
from profiler_suite.preconditioners.stacks import (
    BlockedParameter,
    Stack,
    addresses,
    build_stacks,
    check_origin,
    move_into_stacks,
)
from profiler_suite.preconditioners.step import step_stack

# Experts that are first routed to within so many steps keep their group's step count, and so stay batched. It barely
# changes their bias correction.
GRACE_STEPS = 10
_BY_NAME: dict[str, Preconditioner] = {
    "sgd": Preconditioner(),
    "adagrad": AdaGrad(),
    "root_inverse_shampoo": RootInverseShampoo(),
    "eigendecomposed_shampoo": EigendecomposedShampoo(),
    "eigenvalue_corrected_shampoo": EigenvalueCorrectedShampoo(),
}


def build_optimizer(preconditioner: str, params: Iterable[Any], **options: Any) -> torch.optim.Optimizer:
    """Build one of the five built-in optimizers, for parameters or parameter groups."""
    return BlockedOptimizer(choose("preconditioner", preconditioner, PRECONDITIONERS), params, options)


@dataclass
class _Layout:
    """One group's parameters, cut into blocks and stacked."""

    parameters: list[BlockedParameter]
    stacks: list[Stack]
    waiting: list[BlockedParameter]  # for their first gradient


class BlockedOptimizer(torch.optim.Optimizer):
    """Cuts parameters into blocks, and steps the blocks of equal shape together as a stack.

    State lives in the stacks. `self.state` holds each block's view of them, so saved state ignores `batch_blocks`.
    Each group counts its steps. Where a parameter began later, the group's `steps_missed` says by how many.
    """

    merges_axes = True
    counts_from_first_gradient = True

    def __init__(self, preconditioner: str, params: Iterable[Any], options: dict[str, Any]) -> None:
        self.preconditioner = preconditioner
        self._forget_layout()
        defaults = msgspec.to_builtins(resolve_options(preconditioner, options)) | {"step": 0}
        if not defaults["keep_matrices"]:  # torch's distributed checkpoints refuse a saved group that lacks a key
            del defaults["keep_matrices"]
        if isinstance(options.get("lr"), Tensor):  # its owner may change it in place
            defaults["lr"] = options["lr"]
        super().__init__(params, defaults)

    def _forget_layout(self) -> None:
        self._layouts: dict[int, _Layout] = {}
        self._resolved: dict[int, tuple[list[Any], Options]] = {}
        self._scratch: dict[torch.device, Scratch] = {}
        self._addresses: list[int] = []

    def add_param_group(self, param_group: dict[str, Any]) -> None:
        super().add_param_group(param_group)
        try:
            self.group_options(len(self.param_groups) - 1)
            if any(param.is_complex() for param in self.param_groups[-1]["params"]):
                raise ConfigError("complex parameters are not supported; pass torch.view_as_real of them")
        except ConfigError:
            self.param_groups.pop()
            raise

    def group_options(self, index: int) -> Options:
        """Return a group's options. Schedulers write to it, so it is read at every step and checked when it changes."""
        group = self.param_groups[index]
        values = [plain_numbers(group.get(name)) for name in OPTION_NAMES]
        if index not in self._resolved or self._resolved[index][0] != values:
            given = dict(zip(OPTION_NAMES, values, strict=True))
            self._resolved[index] = values, resolve_options(self.preconditioner, given)
        return self._resolved[index][1]

    @property
    def steps_taken(self) -> int:
        return int(self.param_groups[0]["step"])

    @steps_taken.setter
    def steps_taken(self, step: int) -> None:
        skipped = step - self.steps_taken
        for group in self.param_groups:
            group["step"] += skipped

    def __getstate__(self) -> dict[str, Any]:
        return super().__getstate__() | {"preconditioner": self.preconditioner}

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__(state)
        self._forget_layout()

    def state_dict(self) -> dict[str, Any]:
        for entry in self.state.values():
            for key in (key for key in entry if ".factor_" in str(key)):
                fill_upper(entry[key].unsqueeze(0))
        return super().state_dict()

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        """Load state and options. A state_dict that is refused changes nothing."""
        earlier = {"state": self.state, "param_groups": self.param_groups}
        saved_states: list[Any] = []  # of each parameter, in the groups' order

        def withhold_state(_: object, given: dict[str, Any]) -> dict[str, Any]:
            # torch would cast the state to each parameter's dtype, and so round the float32 factors of half weights.
            check_origin(given, self.preconditioner)
            rest = dict(given["state"])
            saved_states.extend(rest.pop(key, None) for group in given["param_groups"] for key in group["params"])
            return given | {"state": rest}

        def restore_state(_: object) -> None:
            params = (param for group in self.param_groups for param in group["params"])
            for param, saved in zip(params, saved_states, strict=True):
                if saved is not None:
                    self.state[param] = dict(saved)
            try:
                self._lay_out()
            except ConfigError:
                self.__setstate__(earlier)
                raise

        # These run inside any hooks of the user's, which so see the whole state.
        with (
            self.register_load_state_dict_pre_hook(withhold_state),
            self.register_load_state_dict_post_hook(restore_state, prepend=True),
        ):
            super().load_state_dict(state_dict if isinstance(state_dict, dict) else {})

    def _lay_out(self) -> None:
        """Build each group's stacks if it has none, if its state was replaced, or if a parameter was unfrozen."""
        was_unfrozen = any(map(self._lacks_a_parameter, self._layouts))
        if was_unfrozen or self._addresses != addresses(self.state):
            self._forget_layout()
        if missing := [index for index in range(len(self.param_groups)) if index not in self._layouts]:
            self._layouts |= {index: self._new_layout(index, was_unfrozen) for index in missing}
            self._addresses = addresses(self.state)

    def _lacks_a_parameter(self, index: int) -> bool:
        if index >= len(self.param_groups):
            return True
        held = len(self._layouts[index].parameters)
        group = self.param_groups[index]
        return held < len(group["params"]) and held < len(self._trainable(group))

    def _trainable(self, group: dict[str, Any]) -> list[Tensor]:
        return [p for p in group["params"] if (p.requires_grad or p.grad is not None or p in self.state) and p.numel()]

    def _new_layout(self, index: int, was_unfrozen: bool) -> _Layout:
        group = self.param_groups[index]
        options = self.group_options(index)
        parameters = [BlockedParameter(param, options, self.merges_axes) for param in self._trainable(group)]
        stacks = build_stacks(parameters, _BY_NAME[self.preconditioner], options)
        missed = dict(zip(group["params"], group.get("steps_missed", ()), strict=False))
        fresh = move_into_stacks(self.state, stacks, self.preconditioner)
        step = group["step"]
        for blocked in parameters:
            blocked.steps_missed = step if blocked in fresh else min(missed.get(blocked.param, 0), step)
        _note_steps_missed(group, parameters)
        cleared = fresh if step and not was_unfrozen else set()
        waiting = [blocked for blocked in parameters if blocked.steps_missed == step and blocked not in cleared]
        return _Layout(parameters, stacks, waiting if self.counts_from_first_gradient else [])

    @torch.no_grad()
    def step(self, closure: Callable[[], Any] | None = None) -> Any:
        loss = None
        if closure is not None:
            with torch.enable_grad():
                loss = closure()
        self._lay_out()
        for index, group in enumerate(self.param_groups):
            layout = self._layouts[index]
            options = self.group_options(index)
            for blocked in layout.parameters:
                blocked.begin_step()
            _count_step(group, layout)
            for stack in layout.stacks:
                if stack.device not in self._scratch:
                    self._scratch[stack.device] = Scratch(stack.device)
                step_stack(stack, _BY_NAME[self.preconditioner], options, group["step"], self._scratch[stack.device])
            for blocked in layout.parameters:
                blocked.end_step()
        return loss


def _count_step(group: dict[str, Any], layout: _Layout) -> None:
    group["step"] += 1
    if not layout.waiting:
        return
    for blocked in layout.waiting:
        if not blocked.grads:
            blocked.steps_missed = group["step"]
        elif blocked.steps_missed <= GRACE_STEPS:
            blocked.steps_missed = 0
    layout.waiting = [blocked for blocked in layout.waiting if not blocked.grads]
    _note_steps_missed(group, layout.parameters)


def _note_steps_missed(group: dict[str, Any], parameters: list[BlockedParameter]) -> None:
    """Store in the group how many steps each parameter missed, if any did."""
    # torch's distributed checkpoints refuse a saved group that lacks a key, so it is not always there.
    if missed := {id(blocked.param): blocked.steps_missed for blocked in parameters if blocked.steps_missed}:
        group["steps_missed"] = [missed.get(id(param), 0) for param in group["params"]]
    else:
        group.pop("steps_missed", None)
