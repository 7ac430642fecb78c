"""One step of one stack: statistics, any refresh, the direction, the graft and the update."""

import torch
from torch import Tensor

from profiler_suite.preconditioners import grafting
from profiler_suite.preconditioners.options import Options
from profiler_suite.preconditioners.scope import Scope
from profiler_suite.preconditioners.scratch import Scratch
from profiler_suite.preconditioners.stacks import Stack
from profiler_suite.preconditioners.variant import Batch, Variant

MAX_FAILED_REFRESHES = 3


def step_stack(stack: Stack, variant: Variant, options: Options, step: int, scratch: Scratch) -> None:
    with Scope(stack.scope):
        for run, missed in stack.active_runs():
            if len(run) == len(stack.members):
                _step_run(Batch(stack.state, options, step - missed, scratch), variant, stack, run)
            else:
                state = {name: tensor[run.start : run.stop] for name, tensor in stack.state.items()}
                _step_run(Batch(state, options, step - missed, scratch), variant, stack, run)
                scratch.forget_rows()  # runs change from step to step, so their views would pile up


def _step_run(batch: Batch, variant: Variant, stack: Stack, run: range) -> None:
    options = batch.options
    members = stack.members[run.start : run.stop]
    weights = [blocked.weights[block] for blocked, block in members]
    grads = [blocked.grads[block] for blocked, block in members]
    # Everything downstream is linear in the filtered gradient, so its bias correction waits for the update.
    scale = 1 / (1 - batch.beta1**batch.step) if options.use_bias_correction else 1.0
    if type(variant) is Variant and options.grafting is None:
        directions = _filter_in_place(batch, grads)
    else:
        direction = _direction(batch, variant, stack, run, grads, scale)
        directions = [direction[0]] if len(run) == 1 else list(batch.scratch.rows(direction))
    with Scope("update"):
        if options.weight_decay:
            torch._foreach_mul_(weights, 1 - options.lr * options.weight_decay)
        torch._foreach_add_(weights, directions, alpha=-options.lr * scale)


def _filter_in_place(batch: Batch, grads: list[Tensor]) -> list[Tensor]:
    """Plain SGD does not need the gradients side by side, and gathering them would be a third of its step."""
    if not batch.beta1:
        return grads
    with Scope("statistics"):
        averages = list(batch.scratch.rows(batch.state["momentum"]))
        torch._foreach_lerp_(averages, grads, 1 - batch.beta1)
    return averages


def _direction(batch: Batch, variant: Variant, stack: Stack, run: range, grads: list[Tensor], scale: float) -> Tensor:
    options = batch.options
    graft = batch.options.grafting
    refreshes = variant.has_refresh and options.refreshes_at(batch.step)
    with Scope("statistics"):
        grad = _gather(grads, batch.scratch)
        variant.accumulate(batch, grad)
        if not refreshes:
            filtered = variant.filter(batch, grad)
    if refreshes:
        with Scope("refresh"):
            _count_failures(stack, run, variant.refresh(batch))
        with Scope("statistics"):
            filtered = variant.filter(batch, grad)
    if graft is None or batch.step >= options.start_step:
        with Scope("precondition"):
            direction = batch.scratch.cast("narrowed", variant.precondition(batch, filtered), grad.dtype)
        if graft is None:
            return direction
    with Scope("graft"):
        grafting.accumulate(batch, graft, grad)
        grafted = grafting.graft_direction(batch, graft, filtered)
        return grafted if batch.step < options.start_step else grafting.rescale(batch, direction, grafted, scale)


def _gather(grads: list[Tensor], scratch: Scratch) -> Tensor:
    if len(grads) == 1 and grads[0].is_contiguous():
        return grads[0].unsqueeze(0)
    return torch.stack(grads, out=scratch.get("grad", (len(grads), *grads[0].shape), grads[0].dtype))


def _count_failures(stack: Stack, run: range, failed: set[int]) -> None:
    for offset, index in enumerate(run):
        stack.failures[index] = stack.failures[index] + 1 if offset in failed else 0
        if stack.failures[index] > MAX_FAILED_REFRESHES:
            raise ValueError(
                f"the refresh of a {stack.shape} block failed {stack.failures[index]} times in a row; raise epsilon"
            )
