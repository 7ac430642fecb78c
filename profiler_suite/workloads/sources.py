"""From a config's workload to its parameters and gradients."""

import contextlib
import inspect
from collections.abc import Callable
from pathlib import Path

import torch
from torch import Tensor, nn

from profiler_suite.config.schema import ITEM_BYTES, Config
from profiler_suite.errors import ConfigError
from profiler_suite.results.analysis import Parameter
from profiler_suite.workloads.checkpoint import checkpoint_shapes
from profiler_suite.workloads.huggingface import build_on_meta
from profiler_suite.workloads.models import build_model
from profiler_suite.workloads.targets import call_target
from profiler_suite.workloads.workload import ModelGradients, RandomGradients, Workload


def describe(config: Config, device: torch.device) -> list[Parameter]:
    """The trainable parameters. Only a `target` can allocate anything here."""
    source, dtype = config.workload, config.dtype or "float32"
    if source.shapes is not None:
        found = [
            Parameter(name=f"shapes.{index}", shape=entry.shape, count=entry.count, dtype=dtype)
            for index, entry in enumerate(source.shapes)
        ]
    elif source.checkpoint is not None:
        shapes = checkpoint_shapes(Path(source.checkpoint))
        found = [Parameter(name=name, shape=shape, dtype=dtype) for name, shape in shapes.items()]
    else:
        if source.model is not None:
            with torch.device("meta"):
                module = build_model(source.model, source.options)
        elif source.huggingface is not None:
            module = build_on_meta(source.huggingface, source.options)
        else:
            module = _build_target(config, device)[0]
        found = [
            Parameter(name=name, shape=tuple(param.shape), dtype=_dtype_name(name, param) if source.target else dtype)
            for name, param in _trainable(module).items()
        ]
    if not found:
        raise ConfigError("workload: it has no trainable parameters; give it at least one")
    return found


def build_workload(config: Config, parameters: list[Parameter], device: torch.device) -> Workload:
    source, generator = config.workload, torch.Generator(device).manual_seed(config.seed)
    torch.manual_seed(config.seed)
    if source.model is not None:
        model = build_model(source.model, source.options).to(device, getattr(torch, config.dtype or "float32"))
        return ModelGradients(_trainable(model), lambda: model(generator))
    if source.target is not None:
        module, loss = _build_target(config, device)
        named = _trainable(module)
        if not any(param.is_meta for param in named.values()):
            return ModelGradients(named, loss) if loss else RandomGradients(named, generator)

    def fresh(parameter: Parameter) -> Tensor:
        values = torch.empty(parameter.shape, dtype=getattr(torch, parameter.dtype), device=device)
        return nn.Parameter(values.normal_(std=0.02, generator=generator))

    return RandomGradients({name: fresh(one) for one in parameters for name in one.tensor_names()}, generator)


def _trainable(module: nn.Module) -> dict[str, Tensor]:
    return {name: param for name, param in module.named_parameters() if param.requires_grad and param.numel()}


def _dtype_name(name: str, param: Tensor) -> str:
    dtype = str(param.dtype).removeprefix("torch.")
    if dtype not in ITEM_BYTES:
        raise ConfigError(f"workload.target: {name} is {dtype}; use one of: {', '.join(ITEM_BYTES)}")
    return dtype


def _build_target(config: Config, device: torch.device) -> tuple[nn.Module, Callable[[], Tensor] | None]:
    path = config.workload.target
    assert path is not None
    with device:
        built = call_target(path, options=config.workload.options)
    module, loss = built if isinstance(built, tuple | list) and len(built) == 2 else (built, None)
    if not isinstance(module, nn.Module) or not (loss is None or callable(loss)):
        raise ConfigError(
            f"workload.target: {path} returned {type(built).__name__}; return a module, or (module, loss function)"
        )
    if not any(param.is_meta for param in module.parameters()):
        module.to(device)
    if config.dtype:
        module.to(getattr(torch, config.dtype))
    if loss is None:
        return module, None
    arguments = inspect.signature(loss).parameters.values()
    takes_module = any(p.default is p.empty and p.kind < p.VAR_POSITIONAL for p in arguments)

    def loss_on_device() -> Tensor:
        # The context slows every call a little, and the CPU does not need it.
        with contextlib.nullcontext() if device.type == "cpu" else device:
            value: Tensor = loss(module) if takes_module else loss()
        return value

    return module, loss_on_device
