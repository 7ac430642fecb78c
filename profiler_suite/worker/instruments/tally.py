"""Counting the memory and the work of every op that runs, on real tensors or on the meta device alike."""

import math
import re
import weakref
from collections import Counter
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from functools import cache
from typing import Any

import torch
from torch import Tensor
from torch.utils._python_dispatch import TorchDispatchMode

Run = Callable[[Any, tuple[Any, ...], dict[str, Any]], Any]

_PRODUCT = re.compile(r"(add|badd)?b?m[mv]_?|_scaled_mm")
_DECOMPOSITION = re.compile(r"_?linalg_(?!vector_norm|check_errors|cross).*|cholesky.*|triangular_solve|geqrf|ormqr")
_ORDERING = re.compile(r"sort|topk|kthvalue|(nan)?median|_fft_.*")
DECOMPOSITION_FLOPS = 30  # times m·n·min(m, n): about as long as a product of so many would take
# LAPACK's workspace, which no op returns, in squares of the shorter side.
WORKSPACE_SQUARES = {"_linalg_eigh": 2, "_linalg_svd": 4}


def tensors_in(value: Any) -> Iterator[Tensor]:
    if isinstance(value, Tensor):
        yield value
    elif isinstance(value, list | tuple):
        for item in value:
            yield from tensors_in(item)


def run_as_usual(op: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    return op(*args, **kwargs)


@dataclass
class StepWork:
    ops: int = 0
    moved_bytes: int = 0  # read and written
    flops: Counter[str] = field(default_factory=Counter)  # by dtype, of products and decompositions
    names: set[str] = field(default_factory=set)
    mixes_rows: bool = False  # an op needed more of a matrix than some rows and their sums


@cache
def _kind(op: Any) -> tuple[str, str]:
    name = op.overloadpacket.__name__
    kinds = {"product": _PRODUCT, "decomposition": _DECOMPOSITION, "ordering": _ORDERING}
    return name, "view" if op.is_view else next((kind for kind, names in kinds.items() if names.fullmatch(name)), "")


class OpCounter(TorchDispatchMode):
    def __init__(self, run: Run = run_as_usual, limit_bytes: float = math.inf) -> None:
        super().__init__()
        self._run = run
        self._limit_bytes = limit_bytes
        self._held: dict[int, int] = {}
        self.live_bytes = self.peak_bytes = 0
        self.work = StepWork()

    def __torch_dispatch__(self, op: Any, types: Any, args: tuple[Any, ...] = (), kwargs: Any = None) -> Any:
        result = self._run(op, args, kwargs or {})
        for tensor in (outputs := list(tensors_in(result))):
            if tensor.layout == torch.strided and not hasattr(tensor, "__tensor_flatten__"):
                self._hold(tensor.untyped_storage())
        self.peak_bytes = max(self.peak_bytes, self.live_bytes + self._count(op, list(tensors_in(args)), outputs))
        if self.peak_bytes > self._limit_bytes:
            raise MemoryError
        return result

    def _hold(self, storage: torch.UntypedStorage) -> None:
        key = id(storage)
        size = storage.nbytes()
        if key not in self._held:
            weakref.finalize(storage, self._release, key).atexit = False
        self.live_bytes += size - self._held.get(key, 0)
        self._held[key] = size

    def _release(self, key: int) -> None:
        self.live_bytes -= self._held.pop(key)

    def _count(self, op: Any, inputs: list[Tensor], outputs: list[Tensor]) -> int:
        """Returns the bytes of its workspace."""
        (name, kind) = _kind(op)
        work = self.work
        work.ops += 1
        work.names.add(name)
        if kind == "view" or not inputs:
            return 0
        work.moved_bytes += sum(tensor.numel() * tensor.element_size() for tensor in inputs + outputs)
        last = inputs[-1]
        dtype = str(inputs[-1].dtype).removeprefix("torch.")
        if kind == "product":
            left = inputs[-2]
            work.flops[dtype] += 2 * left.numel() * (last.shape[-1] if last.ndim > 1 else 1)
            # An outer product, as Adafactor's, sums over nothing.
            work.mixes_rows |= left.shape[-1] > 1
        elif kind == "decomposition" and inputs[0].ndim > 1:
            side = min(inputs[0].shape[-2:])
            work.flops[dtype] += DECOMPOSITION_FLOPS * inputs[0].numel() * side
            work.mixes_rows = True
            return WORKSPACE_SQUARES.get(name, 0) * side**2 * last.element_size()
        work.mixes_rows |= kind == "ordering"
        return 0
