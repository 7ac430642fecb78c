"""What a workload's `target` gives: a module and its loss functions, with their mistakes named."""

import contextlib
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
from profiler_suite.worker.workloads.targets import call_target

Function = Callable[..., Any]

LOSS_FUNCTION = "give one that takes nothing or the module, and returns a scalar tensor"
VALIDATION_FUNCTION = "give one that takes nothing or the module, and returns one number"


class Task(NamedTuple):
    module: nn.Module
    loss: Callable[[], Tensor] | None
    validation_loss: Callable[[], float] | None


def call_task(config: Config, device: torch.device) -> tuple[nn.Module, Function | None, Function | None]:
    """The module, its loss function and its validation loss function."""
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
    module, loss, validation_loss = call_task(config, device)
    if not any(param.is_meta for param in module.parameters()):
        module.to(device)
    if config.model_dtype:
        module.to(getattr(torch, config.model_dtype))
    return Task(
        module,
        None if loss is None else _checked_loss(_bound(loss, module, device, "loss", LOSS_FUNCTION)),
        validation_loss and _checked_number(_bound(validation_loss, module, device, "validation", VALIDATION_FUNCTION)),
    )


def _bound(function: Function, module: nn.Module, device: torch.device, what: str, remedy: str) -> Callable[[], Any]:
    arguments = inspect.signature(function.forward if isinstance(function, nn.Module) else function).parameters
    required = [name for name, one in arguments.items() if one.default is one.empty and one.kind < one.VAR_POSITIONAL]

    def on_device() -> Any:
        if len(required) > 1:
            raise ConfigError(f"workload.target: the {what} function needs {' and '.join(required)}; {remedy}")
        # The context slows every call a little, and the CPU does not need it.
        with contextlib.nullcontext() if device.type == "cpu" else device:
            return function(module) if required else function()

    return on_device


def _checked_loss(function: Callable[[], Any]) -> Callable[[], Tensor]:
    def loss() -> Tensor:
        value: Tensor = function()
        if not hasattr(value, "backward") or (isinstance(value, Tensor) and value.numel() != 1):
            raise ConfigError(f"workload.target: the loss function returned {_described(value)}; {LOSS_FUNCTION}")
        return value

    return loss


def _checked_number(function: Callable[[], Any]) -> Callable[[], float]:
    def validation_loss() -> float:
        value = function()
        if not (value.numel() == 1 if isinstance(value, Tensor) else isinstance(value, numbers.Real)):
            found = _described(value)
            raise ConfigError(f"workload.target: the validation function returned {found}; {VALIDATION_FUNCTION}")
        return float(value.item() if isinstance(value, Tensor) else value)

    return validation_loss


def _described(value: object) -> str:
    return f"{text.shape(value.shape)} values" if isinstance(value, Tensor) else f"a {type(value).__name__}"
