"""From a config's workload to its parameters and gradients."""

import contextlib
import inspect
import numbers
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from profiler_suite import text
from profiler_suite.config.schema import ITEM_BYTES, Config, ShapeCount
from profiler_suite.errors import ConfigError
from profiler_suite.live import unwrapped
from profiler_suite.results.analysis import Parameter
from profiler_suite.workloads import huggingface
from profiler_suite.workloads.checkpoint import describe_checkpoint
from profiler_suite.workloads.corpus import Corpus
from profiler_suite.workloads.description import Description
from profiler_suite.workloads.models import Transformer, build_model
from profiler_suite.workloads.modules import describe_module, dtype_name, materialize, trainable
from profiler_suite.workloads.roles import Named
from profiler_suite.workloads.targets import call_target
from profiler_suite.workloads.workload import ModelGradients, RandomGradients, Workload

Function = Callable[..., Any]

LOSS_FUNCTION = "give one that takes nothing or the module, and returns a scalar tensor"
VALIDATION_FUNCTION = "give one that takes nothing or the module, and returns one number"


def describe(config: Config, device: torch.device) -> Description:
    """The trainable parameters. Only a `target` can allocate anything here."""
    source, dtype = config.workload, config.dtype or "float32"
    if source.shapes is not None:
        found = Description([_bare(index, entry, dtype) for index, entry in enumerate(source.shapes)], "shapes")
    elif source.checkpoint is not None:
        found = describe_checkpoint(Path(source.checkpoint), dtype)
    elif source.huggingface is not None:
        found = huggingface.describe_architecture(source.huggingface, source.options, dtype)
    elif source.model is not None:
        with torch.device("meta"):
            found = Description(describe_module(build_model(source.model, source.options)), "modules")
        found.use_dtype(dtype, own=())
        found.text = Corpus(source.text, source.options, torch.device("cpu")).facts() if source.text else None
    else:
        found = _describe_target(config, device)
    if not found.parameters:
        raise ConfigError(" ".join(["workload: it has no trainable parameters; give it at least one.", *found.notes]))
    return found


def _bare(index: int, entry: ShapeCount, dtype: str) -> Parameter:
    named = Named(f"shapes.{index}", entry.shape)
    return Parameter(
        name=named.name,
        shape=entry.shape,
        count=entry.count,
        dtype=dtype,
        role="hidden" if named.is_matrix else "other",
        is_stack=named.is_stack,
    )


def _describe_target(config: Config, device: torch.device) -> Description:
    module = _call_target(config, device)[0]
    found = Description(describe_module(module), "modules")
    for parameter in found.parameters:
        if parameter.dtype not in ITEM_BYTES and not config.dtype:
            raise ConfigError(
                f"workload.target: {parameter.name} is {parameter.dtype}; use one of: {', '.join(ITEM_BYTES)}"
            )
    if config.dtype:
        found.use_dtype(config.dtype, own=map(dtype_name, trainable(module).values()))
    return found


def build_workload(
    config: Config, parameters: list[Parameter], device: torch.device, with_module: bool = False
) -> Workload:
    """`with_module` asks for the module even where only its parameters' shapes are needed otherwise."""
    source, generator = config.workload, torch.Generator(device).manual_seed(config.seed)
    torch.manual_seed(config.seed)
    module = None
    if source.model is not None:
        model = build_model(source.model, source.options).to(device, getattr(torch, config.dtype or "float32"))
        if source.text and isinstance(model, Transformer):
            return _on_text(model, Corpus(source.text, source.options, device), generator)
        return ModelGradients(trainable(model), model, lambda: model(generator))
    if source.target is not None:
        module, loss, validation_loss = _build_target(config, device)
        named = trainable(module)
        if not any(param.is_meta for param in named.values()):
            if loss is None:
                return RandomGradients(named, module, generator)
            return ModelGradients(
                named,
                module,
                _checked_loss(_bound(loss, module, device, "loss", LOSS_FUNCTION)),
                validation_loss
                and _checked_number(_bound(validation_loss, module, device, "validation", VALIDATION_FUNCTION)),
            )
    elif source.huggingface is not None and with_module:
        module = huggingface.build_on_meta(source.huggingface, source.options)[0]

    def fresh(parameter: Parameter) -> Tensor:
        values = torch.empty(parameter.shape, dtype=getattr(torch, parameter.dtype), device=device)
        return nn.Parameter(values.normal_(std=0.02, generator=generator))

    named = {name: fresh(parameter) for parameter in parameters for name in parameter.tensor_names()}
    if module is not None:
        materialize(module, named)
    return RandomGradients(named, module, generator)


def _on_text(model: Transformer, corpus: Corpus, generator: torch.Generator) -> Workload:
    def validation_loss() -> float:
        batches = corpus.held_out()
        return sum(len(batch) * model.loss_on(batch).item() for batch in batches) / sum(map(len, batches))

    return ModelGradients(trainable(model), model, lambda: model.loss_on(corpus.batch(generator)), validation_loss)


def _call_target(config: Config, device: torch.device) -> tuple[nn.Module, Function | None, Function | None]:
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


def _build_target(config: Config, device: torch.device) -> tuple[nn.Module, Function | None, Function | None]:
    module, loss, validation_loss = _call_target(config, device)
    if not any(param.is_meta for param in module.parameters()):
        module.to(device)
    if config.dtype:
        module.to(getattr(torch, config.dtype))
    return module, loss, validation_loss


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
