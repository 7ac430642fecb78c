"""Named parameters, and the two ways that they get a gradient before each step."""

import abc
from collections.abc import Callable

import torch
from torch import Tensor, nn
from torch.profiler import record_function


class BuiltWorkload(abc.ABC):
    """The parameters that the optimizers step, and the source of their gradients."""

    has_passes = False

    def __init__(self, named: dict[str, Tensor], module: nn.Module | None) -> None:
        self.named = named
        self.params = list(named.values())
        self.module = module
        self.without_gradient = list(named) if self.has_passes else []

    @abc.abstractmethod
    def refill(self) -> None:
        """Prepare for the next step. This is neither timed nor profiled."""

    def drop_gradients(self) -> None:
        for param in self.params:
            param.grad = None

    def note_gradients(self) -> None:
        """Update which parameters have never had a gradient. Call it after the passes, outside their time."""
        self.without_gradient = [name for name in self.without_gradient if self.named[name].grad is None]

    def forward_backward(self) -> None:  # noqa: B027
        """Run the model's passes, if there are any."""


class RandomGradients(BuiltWorkload):
    """Seeded noise. It is new at every step, since decompositions run faster on repeated or zero gradients."""

    def __init__(self, named: dict[str, Tensor], module: nn.Module | None, generator: torch.Generator) -> None:
        super().__init__(named, module)
        self._generator = generator
        self._buffers = [torch.empty_like(param) for param in self.params]

    @torch.no_grad()
    def refill(self) -> None:
        # The optimizer may have dropped, overwritten or replaced the last ones.
        for index, param in enumerate(self.params):
            buffer = self._buffers[index]
            if buffer.shape != param.shape or buffer.dtype != param.dtype:
                buffer = self._buffers[index] = torch.empty_like(param)
            param.grad = buffer.normal_(generator=self._generator)


class ModelGradients(BuiltWorkload):
    """Gradients from a real forward and backward pass, always from the initial weights.

    Every optimizer then sees the same gradients, and an untuned learning rate cannot make the model diverge.
    """

    has_passes = True

    def __init__(
        self,
        named: dict[str, Tensor],
        module: nn.Module,
        loss: Callable[[], Tensor],
        validation_loss: Callable[[], float] | None = None,
    ) -> None:
        super().__init__(named, module)
        self.loss = loss
        self.validation_loss = validation_loss
        self._initial = [param.detach().clone() for param in self.params]

    @torch.no_grad()
    def refill(self) -> None:
        for param, initial in zip(self.params, self._initial, strict=True):
            param.copy_(initial)
            param.grad = None

    def forward_backward(self) -> None:
        with record_function("forward"):
            loss = self.loss()
        with record_function("backward"):
            loss.backward()
