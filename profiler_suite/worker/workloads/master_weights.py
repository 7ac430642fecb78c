"""Float32 copies of a half-precision model's weights, which the optimizer steps in their place."""

import functools
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn

from profiler_suite.worker.workloads.modules import trainable
from profiler_suite.worker.workloads.task import Task


def with_master_weights(task: Task) -> tuple[dict[str, Tensor], Task]:
    """The copies by name, and a task whose losses read them and whose backward pass gives them their gradients."""
    weights = trainable(task.module)
    masters: dict[str, Tensor] = {name: nn.Parameter(weight.detach().float()) for name, weight in weights.items()}
    for name, weight in weights.items():
        weight.register_post_accumulate_grad_hook(functools.partial(_move_gradient, masters[name]))

    def on_masters(function: Callable[[], Any]) -> Any:
        with torch.no_grad():
            for name, weight in weights.items():
                weight.copy_(masters[name])
        return function()

    return masters, Task(task.module, *(function and functools.partial(on_masters, function) for function in task[1:]))


def _move_gradient(master: Tensor, weight: Tensor) -> None:
    assert weight.grad is not None
    master.grad = weight.grad.float()
    weight.grad = None
