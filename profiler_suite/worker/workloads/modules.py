"""What a module says about its parameters, and replacing or hiding some of them."""

import contextlib
from collections.abc import Iterator, Mapping

import torch
from torch import Tensor, nn

from profiler_suite.measure.parameters import FrozenTensor
from profiler_suite.results.analysis import Parameter
from profiler_suite.worker.workloads.description import Owner, TensorName, find_roles

_CONVOLUTIONS = (nn.Conv1d, nn.Conv2d, nn.Conv3d, nn.ConvTranspose1d, nn.ConvTranspose2d, nn.ConvTranspose3d)


def trainable(module: nn.Module) -> dict[str, Tensor]:
    return {name: param for name, param in module.named_parameters() if param.requires_grad and param.numel()}


def dtype_name(param: Tensor) -> str:
    return str(param.dtype).removeprefix("torch.")


def describe_module(module: nn.Module) -> list[Parameter]:
    """Describe the trainable parameters. Tied ones count once, and frozen ones only help to tell the roles."""
    declared = getattr(module, "get_output_embeddings", None)  # Hugging Face's models name their head
    head = declared() if callable(declared) else None
    names: dict[int, list[TensorName]] = {}
    for name, param in module.named_parameters(remove_duplicate=False):
        holder = module.get_submodule(name.rpartition(".")[0])
        owner = "head" if holder is head else _owner(holder)
        names.setdefault(id(param), []).append(TensorName(name, tuple(param.shape), owner))
    roles = dict(zip(names, find_roles(list(names.values()), from_modules=True), strict=True))
    return [
        Parameter(
            name=name,
            shape=tuple(param.shape),
            dtype=dtype_name(param),
            role=roles[id(param)],
            tied_names=[named.name for named in names[id(param)][1:]],
            is_stack=names[id(param)][0].is_stack,
        )
        for name, param in trainable(module).items()
    ]


def frozen_tensors(module: nn.Module) -> list[FrozenTensor]:
    """Describe the frozen parameters, the buffers, and the tensors that are kept as plain attributes, each once."""
    frozen: dict[int, FrozenTensor] = {}
    for name, _, _, tensor in held_tensors(module):
        is_parameter = isinstance(tensor, nn.Parameter)
        if not (is_parameter and tensor.requires_grad):
            values = (
                tensor if tensor.layout == torch.strided else tensor._values() if tensor.is_sparse else tensor.values()
            )
            n_bytes = values.numel() * values.element_size()
            frozen.setdefault(id(tensor), FrozenTensor(name, tuple(tensor.shape), n_bytes, is_buffer=not is_parameter))
    return list(frozen.values())


def held_tensors(module: nn.Module) -> list[tuple[str, nn.Module, str, Tensor]]:
    """List each tensor in a module with its full name, the submodule that holds it, and its attribute there."""
    return [
        (f"{prefix}.{key}".lstrip("."), holder, key, value)
        for prefix, holder in module.named_modules()
        for key, value in (  # a subclass may override these methods without their options
            *nn.Module.named_parameters(holder, recurse=False, remove_duplicate=False),
            *nn.Module.named_buffers(holder, recurse=False, remove_duplicate=False),
            *vars(holder).items(),
        )
        if isinstance(value, Tensor)
    ]


def _owner(holder: nn.Module) -> Owner:
    if isinstance(holder, nn.Embedding | nn.EmbeddingBag):
        return "embedding"
    if isinstance(holder, nn.Linear):
        return "linear"
    if isinstance(holder, _CONVOLUTIONS):
        return "convolution"
    return "norm" if isinstance(holder, nn.LayerNorm | nn.RMSNorm) else "unknown"


def count_hooks(module: nn.Module | None) -> int:
    """Count the hooks on a module's passes, to which an optimizer such as K-FAC adds."""
    layers = module.modules() if module else ()
    return sum(
        len(layer._forward_hooks) + len(layer._forward_pre_hooks) + len(layer._backward_hooks) for layer in layers
    )


def _set_parameters(module: nn.Module, values: Mapping[int, Tensor | None]) -> list[tuple[nn.Module, str, Tensor]]:
    """Replace parameters by their ids, under all their names, and return what was replaced."""
    slots = [(holder, key, param) for _, holder, key, param in held_tensors(module) if id(param) in values]
    for holder, key, param in slots:
        setattr(holder, key, values[id(param)])
    return slots


def materialize(module: nn.Module, named: dict[str, Tensor]) -> None:
    """Give a module these parameters in place of its own, keeping its ties."""
    _set_parameters(module, {id(param): named[name] for name, param in trainable(module).items() if name in named})


def showing_only(module: nn.Module, params: list[Tensor]) -> contextlib.AbstractContextManager[None]:
    """Set the module's other trainable parameters to None for a while, so that `parameters()` does not list them."""
    others = set(map(id, trainable(module).values())) - set(map(id, params))
    return replacing_parameters(module, dict.fromkeys(others))


@contextlib.contextmanager
def replacing_parameters(module: nn.Module, values: Mapping[int, Tensor | None]) -> Iterator[None]:
    """Replace a module's parameters, by their ids, for a while."""
    slots = _set_parameters(module, values)
    try:
        yield
    finally:
        for holder, key, param in slots:
            setattr(holder, key, param)
