"""What every preconditioner offers to the step, and the two that need no factors: SGD and AdaGrad."""

import math
from dataclasses import dataclass

import torch
from torch import Tensor

from profiler_suite.preconditioners.blocking import Shape
from profiler_suite.preconditioners.options import Options
from profiler_suite.preconditioners.scratch import Scratch

# float16 rounds the square of anything smaller to zero, and a smaller epsilon would then divide by zero.
FLOAT16_MIN_EPSILON = 2.0**-12


@dataclass
class BlockBatch:
    """The blocks of one stack that take a step together. Every state tensor has the block as its first axis."""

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


class Preconditioner:
    """The identity preconditioner, which is SGD. The others override what they add."""

    has_refresh = False

    def initial_state(self, shape: Shape, dtype: torch.dtype, device: torch.device) -> dict[str, Tensor]:
        """Return the state for stacked blocks of `shape`, whose first axis counts the blocks."""
        return {}

    def accumulate(self, batch: BlockBatch, grad: Tensor) -> None:
        """Add the raw gradient to the statistics."""

    def refresh(self, batch: BlockBatch) -> set[int]:
        """Do the periodic work, and return the blocks for which it failed."""
        return set()

    def filter(self, batch: BlockBatch, grad: Tensor) -> Tensor:
        """Update and return the gradient's moving average. This is called after any refresh."""
        if not batch.beta1:
            return grad
        momentum = batch.state["momentum"]
        return momentum.lerp_(batch.scratch.cast("narrowed", grad, momentum.dtype), 1 - batch.beta1)

    def precondition(self, batch: BlockBatch, filtered: Tensor) -> Tensor:
        """Return the direction, linear in `filtered`. That belongs to the caller and is never written to."""
        return filtered


def accumulate_squares(total: Tensor, values: Tensor, beta: float) -> None:
    """Add the squares of `values` to a moving average, or with a `beta` of 1 to a plain sum."""
    if beta == 1:
        total.addcmul_(values, values)
    else:
        total.mul_(beta).addcmul_(values, values, value=1 - beta)


def divide_by_root(values: Tensor, squares: Tensor, correction: float, epsilon: float, out: Tensor) -> Tensor:
    """Compute values / (sqrt(squares / correction) + epsilon) in `out`."""
    if squares.dtype == torch.float16:
        epsilon = max(epsilon, FLOAT16_MIN_EPSILON)
    torch.sqrt(squares, out=out)
    torch.add(epsilon, out, alpha=1 / math.sqrt(correction), out=out)  # one pass for both
    return torch.div(values, out, out=out)


class AdaGrad(Preconditioner):
    """Divides each element by the root of its summed squared gradients."""

    def initial_state(self, shape: Shape, dtype: torch.dtype, device: torch.device) -> dict[str, Tensor]:
        return {"squares": torch.zeros(shape, dtype=dtype, device=device)}

    def accumulate(self, batch: BlockBatch, grad: Tensor) -> None:
        accumulate_squares(batch.state["squares"], grad, 1)

    def precondition(self, batch: BlockBatch, filtered: Tensor) -> Tensor:
        out = batch.scratch.like("direction", filtered)
        return divide_by_root(filtered, batch.state["squares"], 1, batch.options.epsilon, out)
