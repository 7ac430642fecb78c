"""Optimizers that divide their work among ranks in their own ways, or that break on one rank."""

import os
import signal
import time

import torch
import torch.distributed as dist


def orthogonalized(grad):
    x = grad if grad.shape[0] <= grad.shape[1] else grad.T
    x = x / (x.norm() + 1e-7)
    for _ in range(5):
        x = torch.addmm(x, x @ x.T, x, beta=1.5, alpha=-0.5)
    return x if x.shape == grad.shape else x.T


class Ortho(torch.optim.Optimizer):
    def __init__(self, params):
        super().__init__(params, {})
        self.params = self.param_groups[0]["params"]

    @torch.no_grad()
    def step(self):
        for param in (param for param in self.params if param.grad is not None):
            param.add_(orthogonalized(param.grad), alpha=-0.01)


class Dealt(Ortho):
    """Deals its matrices out in turn, keeps a momentum for its own, and sends each through one buffer."""

    def __init__(self, params, shares=True):
        super().__init__(params)
        self.shares = shares
        self.buffer = self.params[0].new_zeros(max(param.numel() for param in self.params))

    @torch.no_grad()
    def step(self):
        owned = [(index % dist.get_world_size(), it) for index, it in enumerate(self.params) if it.grad is not None]
        for owner, param in owned:
            if owner == dist.get_rank():
                momentum = self.state[param].setdefault("momentum", torch.zeros_like(param)).lerp_(param.grad, 0.5)
                param.add_(orthogonalized(momentum), alpha=-0.01)
        for owner, param in owned:
            dist.broadcast(sent := self.buffer[: param.numel()].view_as(param).copy_(param), owner)
            if self.shares:
                param.copy_(sent)


class GathersAll(Ortho):
    """Under FSDP, every rank gathers every gradient, and orthogonalizes it."""

    @torch.no_grad()
    def step(self):
        for param in self.params:
            rows = orthogonalized(param.grad.full_tensor()).chunk(dist.get_world_size())[dist.get_rank()]
            param.to_local().add_(rows, alpha=-0.01)


class Breaks(Ortho):
    def __init__(self, params, how):
        super().__init__(params)
        self.how, self.calls = how, 0

    def step(self):
        self.calls += 1
        if dist.get_rank() == 1 and self.calls == 3:
            if self.how == "raises":
                raise ValueError("no such factor")
            if self.how == "hangs":
                time.sleep(1000)
            os.kill(os.getpid(), {"dies": signal.SIGKILL, "freezes": signal.SIGSTOP}[self.how])
        super().step()
        dist.all_reduce(torch.ones(1))


class RefreshesOnOneRank(torch.optim.SGD):
    """Only the rank with a square matrix ever refreshes."""

    calls = 0

    def step(self):
        self.calls += 1
        for param in self.param_groups[0]["params"] if self.calls % 4 == 0 else ():
            if param.shape[0] == param.shape[1]:
                torch.linalg.eigh(param.grad @ param.grad.T)
        super().step()


def weights_after(session, steps):
    """Runs in a worker."""
    for _ in range(steps):
        session.built.step()
    return [param.tolist() for param in session.built.workload.params]
