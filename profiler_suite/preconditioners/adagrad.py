"""AdaGrad, whose elementwise scaling the grafts and eigenvalue-corrected Shampoo share."""

import math

import torch
from torch import Tensor

from profiler_suite.preconditioners.blocking import Shape
from profiler_suite.preconditioners.variant import Batch, Variant, accumulate_squares

# float16 rounds the square of anything smaller to zero, and a smaller epsilon would then divide by zero.
FLOAT16_MIN_EPSILON = 2.0**-12


def divide_by_root(values: Tensor, squares: Tensor, correction: float, epsilon: float, out: Tensor) -> Tensor:
    """values / (sqrt(squares / correction) + epsilon)"""
    if squares.dtype == torch.float16:
        epsilon = max(epsilon, FLOAT16_MIN_EPSILON)
    torch.sqrt(squares, out=out)
    torch.add(epsilon, out, alpha=1 / math.sqrt(correction), out=out)  # one pass for both
    return torch.div(values, out, out=out)


class AdaGrad(Variant):
    def initial_state(self, shape: Shape, dtype: torch.dtype, device: torch.device) -> dict[str, Tensor]:
        return {"squares": torch.zeros(shape, dtype=dtype, device=device)}

    def accumulate(self, batch: Batch, grad: Tensor) -> None:
        accumulate_squares(batch.state["squares"], grad, 1)

    def precondition(self, batch: Batch, filtered: Tensor) -> Tensor:
        out = batch.scratch.like("direction", filtered)
        return divide_by_root(filtered, batch.state["squares"], 1, batch.options.epsilon, out)
