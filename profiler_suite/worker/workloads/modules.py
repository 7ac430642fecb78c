"""What a module says about its parameters, and lending it other parameters or only some of its own."""

import contextlib
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor, nn

from profiler_suite.measure.layers import FrozenTensor
from profiler_suite.results.analysis import Parameter
from profiler_suite.worker.workloads.roles import Named, Owner, find_roles

_CONVOLUTIONS = (nn.Conv1d, nn.Conv2d, nn.Conv3d, nn.ConvTranspose1d, nn.ConvTranspose2d, nn.ConvTranspose3d)


def trainable(module: nn.Module) -> dict[str, Tensor]:
    return {name: param for name, param in module.named_parameters() if param.requires_grad and param.numel()}


def dtype_name(param: Tensor) -> str:
    return str(param.dtype).removeprefix("torch.")


def describe_module(module: nn.Module) -> list[Parameter]:
    """Tied weights count once, under their first name. Frozen ones are left out, but help to tell the roles."""
    declared = getattr(module, "get_output_embeddings", None)  # Hugging Face's models name their head
    head = declared() if callable(declared) else None
    names: dict[int, list[Named]] = {}
    for name, param in module.named_parameters(remove_duplicate=False):
        holder = module.get_submodule(name.rpartition(".")[0])
        owner = "head" if holder is head else _owner(holder)
        names.setdefault(id(param), []).append(Named(name, tuple(param.shape), owner))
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
    """Its frozen parameters, its buffers, and the tensors that it keeps as plain attributes, each once."""
    found: dict[int, FrozenTensor] = {}
    for name, _, _, tensor in held_tensors(module):
        is_parameter = isinstance(tensor, nn.Parameter)
        if not (is_parameter and tensor.requires_grad):
            n_bytes = (
                tensor.numel() * tensor.element_size() if tensor.layout == torch.strided else tensor._values().nbytes
            )
            found.setdefault(id(tensor), FrozenTensor(name, tuple(tensor.shape), n_bytes, not is_parameter))
    return list(found.values())


def held_tensors(module: nn.Module) -> Iterator[tuple[str, dict[str, Any], str, Tensor]]:
    """Each tensor in the module with its full name, and the mapping and key under which it is kept."""
    for prefix, holder in module.named_modules():
        for mapping in (holder._parameters, holder._buffers, vars(holder)):
            for key, value in list(mapping.items()):
                if isinstance(value, Tensor):
                    yield f"{prefix}.{key}".lstrip("."), mapping, key, value


def _owner(holder: nn.Module) -> Owner:
    if isinstance(holder, nn.Embedding | nn.EmbeddingBag):
        return "embedding"
    if isinstance(holder, nn.Linear):
        return "linear"
    if isinstance(holder, _CONVOLUTIONS):
        return "convolution"
    return "norm" if isinstance(holder, nn.LayerNorm | nn.RMSNorm) else "unknown"


def count_hooks(module: nn.Module | None) -> int:
    layers = module.modules() if module else ()
    return sum(len(one._forward_hooks) + len(one._forward_pre_hooks) + len(one._backward_hooks) for one in layers)


def _slots(module: nn.Module) -> list[tuple[nn.Module, str, nn.Parameter]]:
    return [
        (holder, name, param)
        for holder in module.modules()
        for name, param in holder.named_parameters(recurse=False, remove_duplicate=False)
    ]


def materialize(module: nn.Module, named: dict[str, Tensor]) -> None:
    """Give a module these parameters in place of its own, keeping its ties."""
    real = {id(param): named[name] for name, param in trainable(module).items() if name in named}
    for holder, name, param in _slots(module):
        setattr(holder, name, real.get(id(param), param))


@contextlib.contextmanager
def showing_only(module: nn.Module, params: list[Tensor]) -> Iterator[None]:
    """Meanwhile, the module's other trainable parameters are None, so that `parameters()` does not list them."""
    shown = set(map(id, params))
    others = [slot for slot in _slots(module) if slot[2].requires_grad and slot[2].numel() and id(slot[2]) not in shown]
    for holder, name, _ in others:
        setattr(holder, name, None)
    try:
        yield
    finally:
        for holder, name, param in others:
            setattr(holder, name, param)
