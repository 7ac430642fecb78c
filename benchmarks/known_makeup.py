"""Optimizers made of pieces whose cost is known, because each piece is timed inside the step."""

import inspect
import json
import os
import sys
import time
from collections.abc import Callable

import torch

SIZE, PRODUCTS, TINY_CALLS, MEDIUM_CALLS, PYTHON_TURNS = 512, 6, 9000, 900, 200_000
GROWTH_STEPS = 10  # a growing step gains one small product this often


class MadeOf(torch.optim.Optimizer):
    """`pieces` maps each to its period. The steps that no instrument sees append their pieces' times to `log`."""

    def __init__(self, params, pieces: dict[str, int], log: str = os.devnull) -> None:
        super().__init__(params, {})
        self.pieces, self.calls, self.log = pieces, 0, os.open(log, os.O_WRONLY | os.O_CREAT | os.O_APPEND)
        self.matrix, self.out, self.large = torch.randn(SIZE, SIZE), torch.empty(SIZE, SIZE), torch.rand(4_000_000)
        self.factor = self.matrix[:256] @ self.matrix[:256].T
        self.half, self.hoard = torch.ones(256, 256, dtype=torch.float16), []
        self.small = [torch.zeros(4) for _ in range(TINY_CALLS)]
        self.medium = [torch.ones(128, 128) for _ in range(MEDIUM_CALLS)]

    def products(self) -> None:
        for _ in range(PRODUCTS):
            torch.mm(self.matrix, self.matrix, out=self.out)

    def decomposition(self) -> None:
        for _ in range(10):
            torch.linalg.eigh(self.factor)

    def long_pass(self) -> None:
        for _ in range(10):
            self.large.abs_()

    def medium_calls(self) -> None:
        for tensor in self.medium:
            tensor.sqrt_()

    def tiny_calls(self) -> None:
        for tensor in self.small:
            tensor.neg_()

    def python(self) -> None:
        total = 0
        for turn in range(PYTHON_TURNS):
            total += turn * turn

    def copies(self) -> None:
        for _ in range(5):
            self.matrix.double().T.contiguous().float()

    def slow_products(self) -> None:
        with torch.backends.mkldnn.flags(enabled=False):  # with it, a CPU that has float16 instructions is fast
            torch.mm(self.half, self.half)

    def sorting(self) -> None:
        self.matrix.sort()

    def growth(self) -> None:
        for _ in range(1 + self.calls // GROWTH_STEPS):
            torch.mm(self.factor, self.factor)

    def hoarding(self) -> None:
        self.hoard.append(torch.ones(10_000))

    @torch.no_grad()
    def step(self, closure: Callable[[], float] | None = None) -> None:
        self.calls += 1
        spent = {}
        for name, period in self.pieces.items():
            if self.calls % period == 0:
                began = time.perf_counter()
                getattr(self, name)()
                spent[name] = 1000 * (time.perf_counter() - began) / period
        self.param_groups[0]["params"][0].add_(1e-3)
        if not (torch._C._autograd._profiler_enabled() or sys.gettrace()):
            os.write(self.log, json.dumps(spent).encode() + b"\n")


def lines_of(piece: str) -> range:
    source, first = inspect.getsourcelines(getattr(MadeOf, piece))
    return range(first, first + len(source))
