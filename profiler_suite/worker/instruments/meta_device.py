"""Running an optimizer on the meta device, where tensors have shapes and no values."""

import contextlib
import math
import sys
from collections.abc import Iterator
from functools import cache
from pathlib import Path
from typing import Any
from unittest import mock

import torch
from torch import Tensor

from profiler_suite.preconditioners import stacks
from profiler_suite.worker.instruments.tally import tensors_in

MAX_REAL_ELEMENTS = 4096  # counters and small tables keep their values
_NOT_THE_CALLER = (str(Path(__file__).parent), str(Path(torch.__file__).parent / "_"))


class RecordedValues:
    """What `.item()` and the like gave at each place in the code, when the optimizer stepped small real tensors."""

    def __init__(self) -> None:
        self.step = 0
        self._values: dict[object, Any] = {}

    def record(self, op: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        result = op(*args, **kwargs)
        if _reads_values(op):
            self._values[_caller(), self.step] = self._values[_caller()] = result
        return result

    def recall(self) -> Any:
        place = _caller()
        return self._values[(place, self.step) if (place, self.step) in self._values else place]


def _caller() -> object:
    frame = sys._getframe()
    while frame.f_back and frame.f_code.co_filename.startswith(_NOT_THE_CALLER):
        frame = frame.f_back
    return frame.f_code, frame.f_lasti


@cache
def _reads_values(op: Any) -> bool:
    return torch.Tag.data_dependent_output in op.tags


@cache
def _is_in_place(op: Any) -> bool:
    name = op.overloadpacket.__name__
    return name.endswith("_") and torch.Tag.inplace_view not in op.tags and not name.startswith(("resize", "set_"))


class OnMeta:
    """Most meta kernels are written in Python, so each is run once for its shapes, and in-place ones not at all."""

    def __init__(self, answers: RecordedValues) -> None:
        self._answers = answers
        self._results: dict[object, Any] = {}

    def run(self, op: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        inputs = list(tensors_in([*args, *kwargs.values()]))
        if not any(tensor.is_meta for tensor in inputs):
            is_large = not inputs and "device" in kwargs and _elements_made(op, args) > MAX_REAL_ELEMENTS
            return op(*args, **(kwargs | {"device": torch.device("meta")} if is_large else kwargs))
        if _reads_values(op):
            return self._answers.recall()
        if _is_in_place(op):
            return args[0] if op._schema.returns else None
        if op.is_view or op._schema.is_mutable or op is torch.ops.aten._unsafe_view.default:
            return op(*args, **kwargs)
        key = op, signature(args), signature(list(kwargs.items()))
        if key not in self._results:
            self._results[key] = blank_like(op(*map(_moved, args), **kwargs))
        return blank_like(self._results[key])


def _elements_made(op: Any, args: tuple[Any, ...]) -> int:
    if op.overloadpacket is torch.ops.aten.eye:
        return int(args[0] * args[-1])
    return next((math.prod(size) for size in args if isinstance(size, list | tuple)), 0)


def signature(value: Any) -> object:
    """As much of an op's arguments as decides the shapes of its results."""
    if isinstance(value, Tensor):
        return value.shape, value.stride(), value.dtype
    if isinstance(value, list | tuple):
        return tuple(map(signature, value))
    return float if isinstance(value, float) else value


def _moved(value: Any) -> Any:
    if isinstance(value, list):
        return list(map(_moved, value))
    return value.to("meta") if isinstance(value, Tensor) and value.ndim else value


def blank_like(like: Any, device: str | None = None) -> Any:
    """New, empty tensors with the layout of an op's results."""
    if isinstance(like, list | tuple):
        return type(like)(blank_like(item, device) for item in like)
    if isinstance(like, Tensor):
        return torch.empty_strided(like.shape, like.stride(), dtype=like.dtype, device=device or like.device)
    return like


@contextlib.contextmanager
def choosing_as_on(device_type: str) -> Iterator[None]:
    """Whatever device the tensors are on, torch's optimizers and ours choose their paths as on this kind."""
    anywhere = ["cpu", "cuda", "meta"]
    is_gpu = device_type == "cuda"
    limit = stacks.MAX_STACK_ELEMENTS.get(device_type, stacks.MAX_STACK_ELEMENTS_ON_DEVICE)
    with (
        torch.compiler.set_stance("force_eager"),
        mock.patch.dict(stacks.MAX_STACK_ELEMENTS, dict.fromkeys(anywhere, limit)),
        mock.patch.multiple(
            sys.modules["torch.optim.optimizer"],
            _get_foreach_kernels_supported_devices=lambda: anywhere * is_gpu,
            _get_fused_kernels_supported_devices=lambda: anywhere,
        ),
    ):
        yield
