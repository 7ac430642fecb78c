"""Find the op and the line that make the largest tensor of a dry run."""

import contextlib
import sys
import traceback
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from torch.overrides import TorchFunctionMode

from profiler_suite.analysis.events.temporaries import Temporary
from profiler_suite.results.common import OUTSIDE_OPS
from profiler_suite.worker.instruments.optimizer_code import OptimizerCode, location_in
from profiler_suite.worker.memory.op_counter import OpCounter


class TemporaryFinder(TorchFunctionMode):
    """Follows the functions that an optimizer calls. An `OpCounter` alone sees `einsum` only as the ops inside it."""

    def __init__(self) -> None:
        super().__init__()
        self.largest = Temporary(OUTSIDE_OPS, 0, None)

    @contextlib.contextmanager
    def watching(self, optimizer: Any, counter: OpCounter) -> Iterator[None]:
        self._own_code = OptimizerCode(optimizer, Path.cwd())
        self._counter = counter
        with self:
            yield

    def __torch_function__(self, func: Any, types: Any, args: tuple[Any, ...] = (), kwargs: Any = None) -> Any:
        self._counter.largest_new_bytes = 0
        result = func(*args, **(kwargs or {}))
        if (n_bytes := self._counter.largest_new_bytes) > self.largest.n_bytes:
            places = ((frame.f_code.co_filename, line) for frame, line in traceback.walk_stack(sys._getframe()))
            place = next((place for place in places if self._own_code.contains(place[0])), None)
            name = getattr(func, "overloadpacket", func).__name__
            op = f"aten::{name.strip('_') if name.startswith('__') else name}"
            self.largest = Temporary(op, n_bytes, None, location_in(Path.cwd(), *place) if place else None)
        return result
