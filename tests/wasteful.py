"""Optimizers that make a large temporary, or whose compiled code falls back to eager."""

import inspect

import torch


class Applies(torch.optim.Optimizer):
    """Steps each tensor by what the function named `update` makes of its gradient."""

    def __init__(self, params, update):
        super().__init__(params, {})
        self.update = globals()[update]

    @torch.no_grad()
    def step(self):
        for param in self.param_groups[0]["params"]:
            param.sub_(self.update(param.grad).reshape_as(param), alpha=1e-6)


def line_of(update):
    """The location of a function's last line."""
    lines, first = inspect.getsourcelines(globals()[update])
    return f"wasteful.py:{first + len(lines) - 1}"


def einsum(grad):
    left, right = (torch.eye(length, device=grad.device) for length in grad.shape)
    return torch.einsum("ai,bj->abij", left, right).flatten(2) @ grad.flatten()


def kron(grad):
    left, right = (torch.eye(length, device=grad.device) for length in grad.shape)
    return torch.kron(left, right) @ grad.flatten()


def outer(grad):
    flat = grad.flatten()
    return torch.outer(flat, flat) @ flat


def matmul(grad):
    column = grad.reshape(-1, 1)
    return column @ column.T @ column


def sub(grad):
    flat = grad.flatten()
    return (flat[:, None] - flat).abs().mean(1)


def diag(grad):
    flat = grad.flatten()
    return torch.diag(flat.abs()) @ flat


def beyond_any_memory(grad):
    return torch.empty(2**60, dtype=torch.uint8)


def _sign(grad):
    return 0.5 * grad.sign()


def _looks_at_values(grad):
    for _ in range(2):
        if grad.sum().item():
            grad = 0.5 * grad
    return grad.sign()


def _fails(graph, inputs):
    raise ValueError("no compiler here")


class Compiled(Applies):
    """Compiles its update, in one of several ways."""

    def __init__(self, params, way):
        super().__init__(params, "_looks_at_values" if way == "break" else "_sign")
        backend = _fails if way == "error" else "eager"
        self.update = torch.compile(self.update, backend=backend, dynamic=way == "dynamic")
