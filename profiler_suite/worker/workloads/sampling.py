"""Letting torch's data loading draw its indices on the CPU, while a `target` has a GPU as its default device."""

import functools
from collections.abc import Iterator
from typing import Any

import torch
from torch.utils.data import DataLoader, dataset

_END = object()


@functools.cache
def sample_on_generators_device() -> None:
    """Make samplers and `random_split` ignore the default device, which their generators refuse (pytorch#61457).

    A loader's worker processes are started without it too, since CUDA cannot be used after a fork.
    """
    iterate = DataLoader.__iter__

    @functools.wraps(iterate)
    def iterate_on_generators_device(loader: DataLoader[Any]) -> Any:
        with (device := _device_of(loader.generator or getattr(loader.sampler, "generator", None))):
            batches = iterate(loader)
        if hasattr(batches, "_sampler_iter"):  # a private name; samplers draw only when they are asked for an index
            batches._sampler_iter = _drawn_on(device, batches._sampler_iter)
        return batches

    DataLoader.__iter__ = iterate_on_generators_device  # type: ignore[method-assign]
    vars(dataset)["randperm"] = _permutation  # in `random_split`, which scripts have imported by name


def _device_of(generator: object) -> torch.device:
    return generator.device if isinstance(generator, torch.Generator) else torch.device("cpu")


def _drawn_on(device: torch.device, indices: Iterator[Any]) -> Iterator[Any]:
    while True:
        with device:
            index = next(indices, _END)
        if index is _END:
            return
        yield index


def _permutation(length: int, generator: torch.Generator | None = None) -> torch.Tensor:
    return torch.randperm(length, generator=generator, device=_device_of(generator))
