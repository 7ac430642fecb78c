"""Buffers that every stack reuses, so that a plain step allocates nothing."""

import math
import threading

import torch
from torch import Tensor

from profiler_suite.preconditioners.blocking import Shape

_GROWING = threading.Lock()  # the threads of a refresh share the buffers


class Scratch:
    """Named buffers of one device. They hold nothing between steps, so they count as peak memory, not as state."""

    def __init__(self, device: torch.device) -> None:
        self._device = device
        self._buffers: dict[tuple[str, torch.dtype], Tensor] = {}
        self._views: dict[tuple[str, torch.dtype, Shape], Tensor] = {}
        self._rows: dict[tuple[int, torch.dtype, Shape], tuple[Tensor, ...]] = {}

    @property
    def nbytes(self) -> int:
        return sum(buffer.nbytes for buffer in self._buffers.values())

    def get(self, name: str, shape: Shape, dtype: torch.dtype) -> Tensor:
        """Return the named buffer in this shape. It holds whatever its last user left."""
        view = self._views.get((name, dtype, shape))
        if view is None:
            with _GROWING:
                view = self._views[name, dtype, shape] = self._buffer(name, math.prod(shape), dtype).view(shape)
        return view

    def _buffer(self, name: str, elements: int, dtype: torch.dtype) -> Tensor:
        buffer = self._buffers.get((name, dtype))
        if buffer is None or buffer.numel() < elements:
            buffer = self._buffers[name, dtype] = torch.empty(elements, dtype=dtype, device=self._device)
            self._views.clear()
            self._rows.clear()
        return buffer[:elements]

    def like(self, name: str, tensor: Tensor) -> Tensor:
        return self.get(name, tensor.shape, tensor.dtype)

    def cast(self, name: str, tensor: Tensor, dtype: torch.dtype) -> Tensor:
        """Return the tensor in `dtype`: itself, or a copy in the named buffer."""
        return tensor if tensor.dtype == dtype else self.get(name, tensor.shape, dtype).copy_(tensor)

    def rows(self, stacked: Tensor) -> tuple[Tensor, ...]:
        """Return a long-lived stacked tensor's blocks, cached: making the views costs more than a small update."""
        key = (stacked.data_ptr(), stacked.dtype, stacked.shape)
        if key not in self._rows:
            self._rows[key] = stacked.unbind()
        return self._rows[key]

    def forget_rows(self) -> None:
        self._rows.clear()
