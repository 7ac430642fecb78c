"""Noting the tensor lists of foreach and fused ops. The profiler drops their dtypes, and the shapes of over 30."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch.overrides import TorchFunctionMode

from profiler_suite.analysis.ops.kinds import takes_lists
from profiler_suite.analysis.timing.readings import ListCall


class ListCalls(TorchFunctionMode):
    """Adds each such call to `calls`. It slows every call on the host, so use it only where kernels give the times."""

    def __init__(self, calls: list[ListCall]) -> None:
        super().__init__()
        self._calls = calls

    def __torch_function__(
        self, func: Callable[..., Any], types: Any, args: Sequence[Any] = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        kwargs = kwargs or {}
        if takes_lists(op := f"aten::{getattr(func, '__name__', '')}"):
            lists = [value for value in (*args, *kwargs.values()) if _is_tensor_list(value)]
            if any(lists):
                self._calls.append(_call_on(op, lists))
        return func(*args, **kwargs)


def _is_tensor_list(value: Any) -> bool:
    return isinstance(value, list | tuple) and all(isinstance(item, torch.Tensor) for item in value)


def _call_on(op: str, lists: list[Sequence[torch.Tensor]]) -> ListCall:
    tensors = [tensor for each in lists for tensor in each]
    dtypes = {tensor.dtype for tensor in tensors if tensor.dim()} or {tensors[0].dtype}  # counters have their own
    is_plain = all(type(tensor) in (torch.Tensor, torch.nn.Parameter) for tensor in tensors)  # a DTensor is a shard
    dtype = str(*dtypes).removeprefix("torch.") if is_plain and len(dtypes) == 1 else None
    return ListCall(op, tuple(tuple(tuple(tensor.shape) for tensor in each) for each in lists), dtype)
