"""An optimizer's hooks on its parameters' gradients, moved from the backward pass into its step."""

from collections.abc import Callable, Iterable
from typing import Any

import torch
from torch import Tensor

# torch keeps a tensor's hooks in these private attributes, and runs them in this order.
_AFTER_ACCUMULATING = "_post_accumulate_grad_hooks"
TENSOR_HOOKS = "_backward_hooks", _AFTER_ACCUMULATING


class GradientHooks:
    """Make this before building an optimizer, and call `take_over` afterwards.

    The hooks then cost what they did, but count as the optimizer's, and also run where gradients come from no pass.
    """

    def __init__(self, params: Iterable[Tensor]) -> None:
        self._earlier = [
            (param, kind, set(getattr(param, kind, None) or ())) for param in params for kind in TENSOR_HOOKS
        ]
        self._hooks: list[tuple[Tensor, str, Callable[[Tensor], Any]]] = []

    def take_over(self) -> "GradientHooks | None":
        """Take the new hooks off their parameters. Return None if there are none."""
        for param, kind, earlier in self._earlier:
            hooks = getattr(param, kind, None) or {}
            self._hooks += [(param, kind, hooks.pop(key)) for key in list(hooks) if key not in earlier]
        return self if self._hooks else None

    @torch.no_grad()  # as in a backward pass
    def run(self) -> None:
        for param, kind, hook in self._hooks:
            if param.grad is None:
                continue
            if kind == _AFTER_ACCUMULATING:
                hook(param)
            elif (gradient := hook(param.grad)) is not None and param.grad is not None:
                param.grad = gradient
