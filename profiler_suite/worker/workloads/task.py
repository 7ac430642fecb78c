"""A module with its loss functions: checking those that a `target` gives, and adding master weights."""

import contextlib
import functools
import inspect
import numbers
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from profiler_suite import text
from profiler_suite.config.schema import Config
from profiler_suite.errors import ConfigError
from profiler_suite.live_objects import unwrapped
from profiler_suite.worker.workloads.modules import trainable
from profiler_suite.worker.workloads.targets import call_target

Function = Callable[..., Any]

LOSS_FUNCTION = "give one that takes nothing or the module, and returns a scalar tensor"
VALIDATION_FUNCTION = "give one that takes nothing or the module, and returns one number"


class Task(NamedTuple):
    """A module, and the functions that give its training and validation loss."""

    module: nn.Module
    loss: Callable[[], Tensor] | None
    validation_loss: Callable[[], float] | None = None

    def wrapped(self, decorator: Callable[[Function], Function]) -> "Task":
        """Return the task with a decorator around each of its functions."""
        return Task(
            self.module, self.loss and decorator(self.loss), self.validation_loss and decorator(self.validation_loss)
        )


def call_task(config: Config, device: torch.device) -> tuple[nn.Module, Function | None, Function | None]:
    """Call a workload's `target`, and return its module, loss function and validation loss function."""
    path = config.workload.target
    assert path is not None
    built = unwrapped(path)
    if not isinstance(built, nn.Module | tuple):
        with device:
            built = call_target(path, options=config.workload.options)
    elif config.workload.options:
        raise ConfigError("workload.options: a module that is already built takes none; remove them")
    items = built if isinstance(built, tuple | list) and len(built) in (2, 3) else [built]
    module, loss, validation_loss = [*items, None, None][:3]
    if not isinstance(module, nn.Module):
        is_tensors = isinstance(built, tuple | list) and any(isinstance(item, Tensor) for item in built)
        problem = "it is a list of tensors; give" if is_tensors else f"{path} returned {type(built).__name__}; return"
        raise ConfigError(f"workload.target: {problem} a module, or (module, loss function)")
    for function, what, remedy in (
        (loss, "loss", LOSS_FUNCTION),
        (validation_loss, "validation loss", VALIDATION_FUNCTION),
    ):
        if function is not None and not callable(function):
            raise ConfigError(f"workload.target: the {what} is a {type(function).__name__}, not a function; {remedy}")
    return module, loss, validation_loss


def build_task(config: Config, device: torch.device) -> Task:
    """Return a `target`'s task on the device and in the config's dtype, with functions that check their results."""
    module, loss, validation_loss = call_task(config, device)
    if not any(param.is_meta for param in module.parameters()):
        module.to(device)
    if config.model_dtype:
        module.to(getattr(torch, config.model_dtype))

    def bound(function: Function, check: Function, what: str, remedy: str) -> Function:
        required = _required_arguments(function)

        def on_device() -> Any:
            if len(required) > 1:
                raise ConfigError(f"workload.target: the {what} function needs {' and '.join(required)}; {remedy}")
            # The context slows every call a little, and the CPU does not need it.
            with contextlib.nullcontext() if device.type == "cpu" else device:
                value = function(module) if required else function()
            if (checked := check(value)) is None:
                kind = f"{text.shape(value.shape)} values" if isinstance(value, Tensor) else f"a {type(value).__name__}"
                raise ConfigError(f"workload.target: the {what} function returned {kind}; {remedy}")
            return checked

        return on_device

    return Task(
        module,
        None if loss is None else bound(loss, _as_loss, "loss", LOSS_FUNCTION),
        None if validation_loss is None else bound(validation_loss, _as_number, "validation", VALIDATION_FUNCTION),
    )


def _required_arguments(function: Function) -> list[str]:
    arguments = inspect.signature(function.forward if isinstance(function, nn.Module) else function).parameters
    return [name for name, arg in arguments.items() if arg.default is arg.empty and arg.kind < arg.VAR_POSITIONAL]


def _as_loss(value: Any) -> Any | None:
    is_scalar = value.numel() == 1 if isinstance(value, Tensor) else hasattr(value, "backward")
    return value if is_scalar else None


def _as_number(value: Any) -> float | None:
    if isinstance(value, Tensor):
        return float(value.item()) if value.numel() == 1 else None
    return float(value) if isinstance(value, numbers.Real) else None


def with_master_weights(task: Task) -> tuple[dict[str, Tensor], Task]:
    """Return float32 copies of the weights by name, and a task that reads those and gives them its gradients."""
    weights = trainable(task.module)
    masters: dict[str, Tensor] = {name: nn.Parameter(weight.detach().float()) for name, weight in weights.items()}
    for name, weight in weights.items():
        weight.register_post_accumulate_grad_hook(functools.partial(_move_gradient, masters[name]))

    def on_masters(function: Function) -> Any:
        with torch.no_grad():
            for name, weight in weights.items():
                weight.copy_(masters[name])
        return function()

    return masters, task.wrapped(lambda function: functools.partial(on_masters, function))


def _move_gradient(master: Tensor, weight: Tensor) -> None:
    assert weight.grad is not None
    master.grad = weight.grad.float()
    weight.grad = None
