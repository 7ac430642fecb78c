"""Timing a script's forward and backward passes from outside."""

import contextlib
import functools
import time
import warnings
from collections.abc import Iterator
from typing import Any

import torch
from torch.nn.modules import module as modules

from profiler_suite.instruments.device import synchronize


class PassClock:
    """Adds up the outermost module calls and the calls of `backward`, while `running` is set."""

    def __init__(self) -> None:
        self.running = False
        self.devices: set[torch.device] = set()
        self.totals_ms = {"forward": 0.0, "backward": 0.0}
        self._depth = 0  # a forward pass inside backward, as checkpointing makes, belongs to backward
        self._began_ms: float | None = None

    def wait(self) -> None:
        for device in self.devices:
            if device.type != "cuda" or not torch.cuda.is_current_stream_capturing():
                synchronize(device)

    def now_ms(self) -> float:
        if self.running:
            self.wait()
        return time.perf_counter() * 1000

    def _enter(self) -> None:
        self._depth += 1
        if self._depth == 1:
            self._began_ms = self.now_ms() if self.running else None

    def _leave(self, name: str) -> None:
        self._depth = max(0, self._depth - 1)
        if self._depth == 0 and self._began_ms is not None:
            self.totals_ms[name] += self.now_ms() - self._began_ms
            self._began_ms = None

    @contextlib.contextmanager
    def installed(self) -> Iterator[None]:
        def before_forward(*_: Any) -> None:
            if not torch.compiler.is_compiling():
                self._enter()

        def after_forward(*_: Any) -> None:
            if not torch.compiler.is_compiling():
                self._leave("forward")

        # torch.compile warns that these hooks fire once more; nested calls are not counted anyway.
        warnings.filterwarnings("ignore", message=".*when there are global hooks on modules")
        original = torch.autograd.backward

        @functools.wraps(original)
        def backward(*args: Any, **kwargs: Any) -> None:
            self._enter()
            try:
                original(*args, **kwargs)
            finally:
                self._leave("backward")

        with (
            modules.register_module_forward_pre_hook(before_forward),
            modules.register_module_forward_hook(after_forward, always_call=True),
        ):
            torch.autograd.backward = backward
            try:
                yield
            finally:
                torch.autograd.backward = original
