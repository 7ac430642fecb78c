"""Counting the collectives that a piece of work calls, with the tensors that it passes to them."""

import weakref
from collections import Counter
from typing import Any

import torch
from torch import Tensor
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from profiler_suite.analysis.events.messages import collective_kind

_NAMESPACES = "c10d", "_c10d_functional"


def is_collective(op: Any) -> bool:
    return op.namespace in _NAMESPACES


def is_for_dtensor(types: Any) -> bool:
    """Tell whether an op should be left to DTensor, which then calls the ops on local tensors and the collectives."""
    return any(kind.__name__ == "DTensor" for kind in types)


class Collectives:
    """The calls of each kind of collective, and the bytes that went in."""

    def __init__(self) -> None:
        self.calls = Counter[str]()
        self.bytes = Counter[str]()
        self.buffers = weakref.WeakSet[torch.UntypedStorage]()  # of all their tensors, while those last

    def add(self, op: Any, args: tuple[Any, ...]) -> None:
        if not (is_collective(op) and (kind := collective_kind(op.overloadpacket.__name__))):
            return
        self.calls[kind] += 1
        for argument, value in zip(op._schema.arguments, args, strict=False):
            for tensor in (leaf for leaf in tree_leaves(value) if isinstance(leaf, Tensor)):
                self.buffers.add(tensor.untyped_storage())
                self.bytes[kind] += 0 if argument.name.startswith("out") else tensor.nbytes


class CollectiveCounter(TorchDispatchMode):
    """Counts collectives, and runs every op as usual."""

    def __init__(self) -> None:
        super().__init__()
        self.collectives = Collectives()

    def __torch_dispatch__(self, op: Any, types: Any, args: tuple[Any, ...] = (), kwargs: Any = None) -> Any:
        if is_for_dtensor(types):
            return NotImplemented
        self.collectives.add(op, args)
        return op(*args, **(kwargs or {}))
