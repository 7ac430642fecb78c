"""Optimizers and models that each have one fault planted. Configs name them as `planted.Name`."""

import os
import random
import signal
import time
from pathlib import Path

import torch

HOARD = []


class Healthy(torch.optim.Optimizer):
    def __init__(self, params, lr=0.01, **settings):
        super().__init__(params, {"lr": lr})
        self.settings = settings
        self.calls = 0

    @torch.no_grad()
    def step(self, closure=None):
        self.calls += 1
        self.before_step()
        for group in self.param_groups:
            for param in group["params"]:
                self.update(param, group["lr"])

    def before_step(self):
        pass

    def update(self, param, lr):
        param.add_(param.grad, alpha=-lr)


class NoOp(Healthy):
    def update(self, param, lr):
        param.grad.mul(lr)


class NotANumber(Healthy):
    def update(self, param, lr):
        param.add_(param.grad, alpha=float("nan") if self.calls > 3 else -lr)


class ConsumesGradients(Healthy):
    def update(self, param, lr):
        assert param.grad.abs().sum() > 0
        param.add_(param.grad, alpha=-lr)
        param.grad.zero_()
        param.grad = None


class Raises(Healthy):
    def before_step(self):
        print("chatter on stdout")
        if self.calls == 3:
            raise RuntimeError("planted failure")


class Killed(Healthy):
    def before_step(self):
        if self.calls == 3:
            os.kill(os.getpid(), signal.SIGKILL)


class Hangs(Healthy):
    def before_step(self):
        if self.calls == 3:
            time.sleep(600)


class Signals(Healthy):
    def before_step(self):
        if self.calls == 500:
            Path("well-under-way").touch()


class Leaks(Healthy):
    def before_step(self):
        HOARD.append(torch.ones(10_000))


class LeaksBytes(Healthy):
    def before_step(self):
        HOARD.append(bytes(500_000))


class Periodic(Healthy):
    """Refreshes every `every` steps or, with `chance`, at random."""

    def update(self, param, lr):
        every, chance = self.settings.get("every"), self.settings.get("chance")
        if random.random() < chance if chance else self.calls % every == self.settings.get("offset", 0):
            self.state[param]["basis"] = torch.linalg.eigh(param.grad @ param.grad.T)[1]
        super().update(param, lr)


class HidesState(Healthy):
    """Three tensors the size of the parameters, none of them in `state`, and one of them twice."""

    def __init__(self, params):
        super().__init__(params)
        size = sum(param.numel() for param in params)
        self.flat, captured = torch.zeros(size), torch.zeros(size)
        self.views = self.flat.chunk(2)
        self.read = lambda: captured
        HOARD.append(torch.zeros(size))


class Copies(Healthy):
    def update(self, param, lr):
        order = torch.arange(len(param) - 1, -1, -1)
        param.add_(param.grad.double()[order].T.contiguous().T.float()[order], alpha=-lr)


class Products(Healthy):
    def update(self, param, lr):
        grad = param.grad.to(getattr(torch, self.settings.get("dtype", "float32")))
        param.add_(grad @ grad.T @ grad, alpha=-lr)


class _SlowGradient(torch.autograd.Function):
    @staticmethod
    def forward(context, x):
        return x * 2

    @staticmethod
    def backward(context, grad):
        time.sleep(0.01)
        return grad * 2


def slow_backward_model():
    model, inputs = torch.nn.Linear(16, 16), torch.randn(4, 16)
    return model, lambda: _SlowGradient.apply(model(inputs)).sum()


def tied_and_frozen_model():
    model = torch.nn.ModuleDict({name: torch.nn.Linear(8, 8, bias=False) for name in ("first", "tied", "frozen")})
    model["tied"].weight = model["first"].weight
    model["frozen"].requires_grad_(False)
    return model


class Nested(Healthy):
    def __init__(self, params, inner):
        super().__init__(params, lr=float(inner["rate"]))


class Wrapper:
    """Not a torch.optim.Optimizer, so torch gives its step no scope."""

    def __init__(self, params):
        self.params = params

    @torch.no_grad()
    def step(self):
        torch._foreach_mul_(self.params, 0.5)


def model_that_makes_its_batch():
    model = torch.nn.Linear(4, 4)
    return model, lambda: model(torch.randn(2, 4)).sum()


class Experts(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.up = torch.nn.Parameter(torch.randn(3, 8, 6))
        self.up_bias = torch.nn.Parameter(torch.zeros(3, 6))


class Mixed(torch.nn.Module):
    """A table tied to the head, a channels-last kernel, fused experts and a plain layer."""

    def __init__(self):
        super().__init__()
        self.table = torch.nn.Embedding(20, 8)
        self.conv = torch.nn.Conv2d(2, 4, 3).to(memory_format=torch.channels_last)
        self.experts = Experts()
        self.layer = torch.nn.Linear(8, 8)
        self.last = torch.nn.Linear(8, 20, bias=False)
        self.last.weight = self.table.weight


def by_hand(model, lr=0.01):
    matrices = [module.weight for module in model.modules() if isinstance(module, torch.nn.Linear)][:1]
    others = [param for param in model.parameters() if all(param is not matrix for matrix in matrices)]
    return [torch.optim.Muon(matrices, lr=lr), torch.optim.AdamW(others)]


def everything_in(model):
    return torch.optim.Adagrad(model.parameters())


def biases_only(named):
    return [torch.optim.AdamW([param for name, param in named if name.endswith("bias")])]


class MatricesOnly(Healthy):
    """It finds out at its third step."""

    def update(self, param, lr):
        if self.calls == 3:
            _rows, _columns = param.shape
        super().update(param, lr)


def sparse_model():
    model = torch.nn.Sequential(torch.nn.Embedding(9, 4, sparse=True), torch.nn.Linear(4, 2))
    return model, lambda: model(torch.tensor([1, 2])).sum()


def compiled_sgd(params):
    optimizer = torch.optim.SGD(params)
    optimizer.step = torch.compile(optimizer.step, backend="eager")
    return optimizer
