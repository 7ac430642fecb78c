"""Counting the bytes of tensors: those that an optimizer keeps, wherever it keeps them, and all that are alive."""

import gc
import inspect
import logging
import math
import sys
import types
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from profiler_suite.preconditioners.scratch import Scratch

Storages = dict[tuple[torch.device, int], int]  # (device, address) to bytes

MAX_OBJECTS = 2_000_000
SUM_ELEMENTS = 2**22
_CPU = torch.device("cpu")
# By name, since a gate loads another tree's copy of the class.
_SCRATCH = f"{Scratch.__module__}.{Scratch.__name__}"
_OUR_HOOKS = "profiler_suite.commands."  # wrappers around its methods lead to them, and they to all of torch
_LEAVES = (types.ModuleType, types.FrameType, type, logging.Logger, str, bytes, int, float, type(None))


def _dense_parts(tensor: Tensor) -> list[Tensor]:
    if hasattr(tensor, "__tensor_flatten__"):  # a wrapper, such as DTensor or a quantized state
        inner = (getattr(tensor, name) for name in tensor.__tensor_flatten__()[0])
        return [part for value in inner if isinstance(value, Tensor) for part in _dense_parts(value)]
    if tensor.is_sparse:
        return [tensor._indices(), tensor._values()]
    return [tensor] if tensor.layout == torch.strided and type(tensor).__name__ != "FakeTensor" else []


def storages(arrays: Iterable[Tensor | np.ndarray], views_only: bool = False, with_meta: bool = False) -> Storages:
    """Return the size of each storage, once. With `views_only`, only the part that each tensor covers."""
    sizes: Storages = {}
    for array in arrays:
        if isinstance(array, np.ndarray):
            whole = array.base if isinstance(array.base, np.ndarray) and not views_only else array
            sizes.setdefault((_CPU, whole.ctypes.data), whole.nbytes)
            continue
        for tensor in _dense_parts(array):
            try:
                storage = tensor.untyped_storage()
                address = tensor.data_ptr() if views_only else storage.data_ptr()
            except RuntimeError:
                continue  # a tracing stand-in, with no memory behind it
            if tensor.is_meta:
                address = id(storage) if with_meta else 0
            if address:
                size = min(tensor.nbytes, storage.nbytes()) if views_only else storage.nbytes()
                key = tensor.device, address
                sizes[key] = max(size, sizes.get(key, 0))
    return sizes


def live_tensors() -> list[Tensor]:
    return [candidate for candidate in gc.get_objects() if issubclass(type(candidate), Tensor)]


def _reachable(roots: list[Any], params: set[int], scratch: dict[int, Scratch] | None = None) -> Iterator[Any]:
    """Yield the tensors and arrays under the roots. Work buffers go to `scratch` instead, if that is given."""
    pending = list(roots)
    visited = set[int]()
    while pending and len(visited) < MAX_OBJECTS:
        item = pending.pop()
        kind = type(item)
        if issubclass(kind, _LEAVES) or id(item) in visited or str(kind.__module__).startswith(_OUR_HOOKS):
            continue
        visited.add(id(item))
        if issubclass(kind, Tensor | np.ndarray):
            yield item
            pending.extend(getattr(item, "__dict__", {}).values())
        elif kind is types.FunctionType:
            pending.extend((*(item.__closure__ or ()), *(item.__defaults__ or ())))
        elif scratch is not None and f"{kind.__module__}.{kind.__name__}" == _SCRATCH:
            scratch[id(item)] = item
        elif issubclass(kind, torch.optim.Optimizer):
            # Hooks and a patched step belong to the script, and lead to its model and data.
            pending.extend(value for key, value in vars(item).items() if key != "step" and not key.endswith("_hooks"))
        elif not (issubclass(kind, torch.nn.Module) and any(id(param) in params for param in item.parameters())):
            pending.extend(gc.get_referents(item))


def _shared_namespaces(optimizer: object) -> list[Any]:
    """Return the class attributes and module globals of an optimizer, where state can hide as well."""
    classes = [cls for cls in type(optimizer).__mro__ if cls.__module__.partition(".")[0] not in ("torch", "builtins")]
    spaces = [*map(vars, classes), *(getattr(sys.modules.get(cls.__module__), "__dict__", {}) for cls in classes)]
    # A class from a notebook arrives without its module, and its methods carry the globals that they use.
    methods = [inspect.unwrap(method) for cls in classes for method in vars(cls).values() if inspect.isfunction(method)]
    spaces += [getattr(method, "__globals__", {}) for method in methods if method.__module__ == "__main__"]
    return [value for space in spaces for name, value in space.items() if not name.startswith("__")]


class StateCounter:
    """Counts the bytes of optimizers' state. A storage counts once, for the first optimizer that holds it.

    `earlier` lists the tensors that existed before the optimizers. Without it, globals are not searched.
    """

    def __init__(self, params: list[Tensor], earlier: list[Tensor] | None = None, with_meta: bool = False) -> None:
        self._ids = {id(param) for param in params}
        self._searches_globals = earlier is not None
        not_state = [*params, *(param.grad for param in params if param.grad is not None), *(earlier or ())]
        self._not_state = storages(not_state, with_meta=with_meta)
        self._with_meta = with_meta
        self.by_elements: Counter[int] = Counter()  # the bytes counted so far, by the size of their tensors
        self._counted = set(self._not_state)
        self._scratch: dict[int, Scratch] = {}
        self.buffer_bytes = 0

    @property
    def scratch_bytes(self) -> int:
        """The bytes of the work buffers met so far, which are not state."""
        return sum(buffers.nbytes for buffers in self._scratch.values())

    def by_optimizer(self, optimizers: Sequence[Any], buffers: Iterable[torch.UntypedStorage] = ()) -> list[int]:
        """Return each one's state. The `buffers` of collectives go to `buffer_bytes`, unless they are in a `state`."""
        # Every `state` is counted first, since optimizers may refer to one another.
        totals = [self._count([getattr(optimizer, "state", None)]) for optimizer in optimizers]
        for storage in buffers:
            key = storage.device, id(storage) if storage.device.type == "meta" else storage.data_ptr()
            self.buffer_bytes += 0 if key in self._counted else storage.nbytes()
            self._counted.add(key)
        for index, optimizer in enumerate(optimizers):
            shared = _shared_namespaces(optimizer) if self._searches_globals else []
            totals[index] += self._count([optimizer, *shared])
        return totals

    def of_hooks(self, hooks: list[Any]) -> int:
        """Return the bytes that hooks have captured, beyond what was counted before."""
        return self._count(hooks)

    def _count(self, roots: list[Any]) -> int:
        before = self.by_elements.total()
        for array in _reachable(roots, self._ids, self._scratch):
            if not (sizes := storages([array], with_meta=self._with_meta)):
                continue  # a tracing stand-in, whose shape may be symbolic
            self.by_elements[math.prod(array.shape)] += sum(sizes[key] for key in sizes if key not in self._counted)
            self._counted.update(sizes)
        return self.by_elements.total() - before

    def of_tensor(self, entries: list[Any]) -> int:
        """Return the bytes that one parameter's entries in `state` cover, even as views of a larger tensor."""
        sizes = storages(_reachable(entries, self._ids), views_only=True)
        return sum(size for key, size in sizes.items() if key not in self._not_state)


def fingerprint(params: Iterable[Tensor]) -> list[float]:
    """Return sums that change when a parameter does, and are finite only if all parameters are."""
    with torch.no_grad():
        return [_total(part) for param in params for part in _dense_parts(param)]


def _total(tensor: Tensor) -> float:
    """Sum a tensor in pieces, since summing in float64 makes a float64 copy. Not every device has that dtype."""
    real = torch.view_as_real(tensor) if tensor.is_complex() else tensor
    pieces = real.reshape(-1).split(SUM_ELEMENTS) if real.numel() > SUM_ELEMENTS else [real]
    return sum(float((piece if piece.is_cuda else piece.cpu()).sum(dtype=torch.float64)) for piece in pieces)
