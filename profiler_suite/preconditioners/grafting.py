"""Grafting: each block keeps its direction and takes its length from a simpler optimizer."""

import torch
from torch import Tensor

from profiler_suite.preconditioners.adagrad import divide_by_root
from profiler_suite.preconditioners.options import Grafting
from profiler_suite.preconditioners.variant import Batch, accumulate_squares

NORM_EPSILON = 1e-16


def accumulate(batch: Batch, graft: Grafting, grad: Tensor) -> None:
    if graft.type != "sgd":
        accumulate_squares(batch.state["graft_squares"], grad, graft.beta2 if graft.type == "adam" else 1)


def graft_direction(batch: Batch, graft: Grafting, filtered: Tensor) -> Tensor:
    if graft.type == "sgd":
        return filtered
    correction = 1 - graft.beta2**batch.step if graft.type == "adam" else 1
    out = batch.scratch.like("graft", filtered)
    return divide_by_root(filtered, batch.state["graft_squares"], correction, graft.epsilon, out)


def rescale(batch: Batch, direction: Tensor, grafted: Tensor, scale: float) -> Tensor:
    """Both directions are short of the factor `scale`, which the update applies, so the epsilon is too."""
    ratio = _block_norms(grafted).div_(_block_norms(direction).add_(NORM_EPSILON / scale))
    return torch.mul(direction, ratio, out=batch.scratch.like("graft", direction))


def _block_norms(blocks: Tensor) -> Tensor:
    wide = torch.promote_types(blocks.dtype, torch.float32)
    norms: Tensor = torch.linalg.vector_norm(blocks, dim=tuple(range(1, blocks.dim())), keepdim=True, dtype=wide)
    return norms
