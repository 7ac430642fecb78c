"""One step of one stack: statistics, any refresh, the direction, the graft and the update."""

import torch
from torch import Tensor

from profiler_suite.preconditioners.base import BlockBatch, Preconditioner, accumulate_squares, divide_by_root
from profiler_suite.preconditioners.options import Grafting, Options
from profiler_suite.preconditioners.scope import Scope
from profiler_suite.preconditioners.scratch import Scratch
from profiler_suite.preconditioners.stacks import Stack

MAX_FAILED_REFRESHES = 3
GRAFT_NORM_EPSILON = 1e-16


def step_stack(stack: Stack, preconditioner: Preconditioner, options: Options, step: int, scratch: Scratch) -> None:
    """Step every block of the stack that has a gradient. `step` is the count of its group."""
    with Scope(stack.scope):
        for run, missed in stack.active_runs():
            is_whole = len(run) == len(stack.members)
            state = stack.state if is_whole else {name: t[run.start : run.stop] for name, t in stack.state.items()}
            _step_run(BlockBatch(state, options, step - missed, scratch), preconditioner, stack, run)
            if not is_whole:
                scratch.forget_rows()  # runs change from step to step, so their views would pile up


def _step_run(batch: BlockBatch, preconditioner: Preconditioner, stack: Stack, run: range) -> None:
    options = batch.options
    members = stack.members[run.start : run.stop]
    weights = [blocked.weights[block] for blocked, block in members]
    grads = [blocked.grads[block] for blocked, block in members]
    # Everything downstream is linear in the filtered gradient, so its bias correction waits for the update.
    scale = 1 / (1 - batch.beta1**batch.step) if options.use_bias_correction else 1.0
    if type(preconditioner) is Preconditioner and options.grafting is None:
        directions = _filter_in_place(batch, grads)
    else:
        direction = _direction(batch, preconditioner, stack, run, grads, scale)
        directions = [direction[0]] if len(run) == 1 else list(batch.scratch.rows(direction))
    with Scope("update"):
        if options.weight_decay:
            torch._foreach_mul_(weights, 1 - options.lr * options.weight_decay)
        torch._foreach_add_(weights, directions, alpha=-options.lr * scale)


def _filter_in_place(batch: BlockBatch, grads: list[Tensor]) -> list[Tensor]:
    """Return plain SGD's directions without stacking the gradients, which would be a third of its step."""
    if not batch.beta1:
        return grads
    with Scope("statistics"):
        averages = list(batch.scratch.rows(batch.state["momentum"]))
        torch._foreach_lerp_(averages, grads, 1 - batch.beta1)
    return averages


def _direction(
    batch: BlockBatch, preconditioner: Preconditioner, stack: Stack, run: range, grads: list[Tensor], scale: float
) -> Tensor:
    """Update the statistics, refresh if it is due, and return the stacked directions."""
    options = batch.options
    graft = batch.options.grafting
    refreshes = preconditioner.has_refresh and options.refreshes_at(batch.step)
    with Scope("statistics"):
        grad = _gather(grads, batch.scratch)
        preconditioner.accumulate(batch, grad)
        if not refreshes:
            filtered = preconditioner.filter(batch, grad)
    if refreshes:
        with Scope("refresh"):
            _count_failures(stack, run, preconditioner.refresh(batch))
        with Scope("statistics"):
            filtered = preconditioner.filter(batch, grad)
    if graft is None or batch.step >= options.start_step:
        with Scope("precondition"):
            direction = batch.scratch.cast("narrowed", preconditioner.precondition(batch, filtered), grad.dtype)
        if graft is None:
            return direction
    with Scope("graft"):
        grafted = _graft_direction(batch, graft, grad, filtered)
        return grafted if batch.step < options.start_step else _rescale(batch, direction, grafted, scale)


def _graft_direction(batch: BlockBatch, graft: Grafting, grad: Tensor, filtered: Tensor) -> Tensor:
    """Update the graft's statistics, and return the direction of that simpler optimizer."""
    if graft.type == "sgd":
        return filtered
    squares = batch.state["graft_squares"]
    accumulate_squares(squares, grad, graft.beta2 if graft.type == "adam" else 1)
    correction = 1 - graft.beta2**batch.step if graft.type == "adam" else 1
    return divide_by_root(filtered, squares, correction, graft.epsilon, batch.scratch.like("graft", filtered))


def _rescale(batch: BlockBatch, direction: Tensor, grafted: Tensor, scale: float) -> Tensor:
    """Give each block of `direction` the length that it has in `grafted`."""
    # Both directions are short of the factor `scale`, which the update applies, so the epsilon is too.
    ratio = _block_norms(grafted).div_(_block_norms(direction).add_(GRAFT_NORM_EPSILON / scale))
    return torch.mul(direction, ratio, out=batch.scratch.like("graft", direction))


def _block_norms(blocks: Tensor) -> Tensor:
    wide = torch.promote_types(blocks.dtype, torch.float32)
    norms: Tensor = torch.linalg.vector_norm(blocks, dim=tuple(range(1, blocks.dim())), keepdim=True, dtype=wide)
    return norms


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
