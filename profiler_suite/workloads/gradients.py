"""The two ways that parameters get a gradient before each step."""

from collections.abc import Callable

import torch
from torch import Tensor
from torch.profiler import record_function


class RandomGradients:
    """New values at every step, since decompositions run faster on repeated or zero gradients."""

    def __init__(self, params: list[Tensor], generator: torch.Generator) -> None:
        self.params = params
        self._generator = generator
        self._buffers = [torch.empty_like(param) for param in params]

    @torch.no_grad()
    def refill(self) -> None:
        # The optimizer may have dropped, overwritten or replaced the last ones.
        for index, param in enumerate(self.params):
            buffer = self._buffers[index]
            if buffer.shape != param.shape or buffer.dtype != param.dtype:
                buffer = self._buffers[index] = torch.empty_like(param)
            param.grad = buffer.normal_(generator=self._generator)


class ModelGradients:
    """A real forward and backward pass, always from the initial weights.

    Every optimizer then sees the same gradients, and an untuned learning rate cannot make the model diverge.
    """

    def __init__(self, params: list[Tensor], loss: Callable[[], Tensor]) -> None:
        self.params = params
        self._loss = loss
        self._initial = [param.detach().clone() for param in params]

    @torch.no_grad()
    def refill(self) -> None:
        for param, initial in zip(self.params, self._initial, strict=True):
            param.copy_(initial)
            param.grad = None

    def forward_backward(self) -> None:
        with record_function("forward"):
            loss = self._loss()
        with record_function("backward"):
            loss.backward()


Workload = RandomGradients | ModelGradients
