"""What every preconditioner offers to the optimizer's step."""

from dataclasses import dataclass

import torch
from torch import Tensor

from profiler_suite.preconditioners.blocking import Shape
from profiler_suite.preconditioners.options import Options
from profiler_suite.preconditioners.scratch import Scratch


@dataclass
class Batch:
    """Equal blocks at one step. Every state tensor has the block as its first axis."""

    state: dict[str, Tensor]
    options: Options
    step: int
    scratch: Scratch

    @property
    def beta1(self) -> float:
        return self.options.betas[0] if "momentum" in self.state else 0

    @property
    def bias_correction(self) -> float:
        beta2 = self.options.betas[1]
        return 1 - beta2**self.step if self.options.use_bias_correction and beta2 < 1 else 1.0


class Variant:
    """The identity preconditioner, which is SGD. The others override what they add."""

    has_refresh = False

    def initial_state(self, shape: Shape, dtype: torch.dtype, device: torch.device) -> dict[str, Tensor]:
        """State for stacked blocks of `shape`, whose first axis counts the blocks."""
        return {}

    def accumulate(self, batch: Batch, grad: Tensor) -> None:
        """Add the raw gradient to the statistics."""

    def refresh(self, batch: Batch) -> set[int]:
        """Do the periodic work, and return the blocks for which it failed."""
        return set()

    def filter(self, batch: Batch, grad: Tensor) -> Tensor:
        """The gradient's moving average. It is called after any refresh."""
        if not batch.beta1:
            return grad
        momentum = batch.state["momentum"]
        return momentum.lerp_(batch.scratch.cast("narrowed", grad, momentum.dtype), 1 - batch.beta1)

    def precondition(self, batch: Batch, filtered: Tensor) -> Tensor:
        """The direction, linear in `filtered`. That belongs to the caller and is never written to."""
        return filtered


def accumulate_squares(total: Tensor, values: Tensor, beta: float) -> None:
    if beta == 1:
        total.addcmul_(values, values)
    else:
        total.mul_(beta).addcmul_(values, values, value=1 - beta)
