"""Eigenvalue-corrected Shampoo (SOAP, with `qr`): Adam in the factors' eigenbasis."""

import torch
from torch import Tensor

from profiler_suite.preconditioners.adagrad import divide_by_root
from profiler_suite.preconditioners.blocking import Shape
from profiler_suite.preconditioners.matrix_functions import eigh, refine_basis_by_qr
from profiler_suite.preconditioners.shampoo import Shampoo, factor_dtype, identities, multiply_axes, per_axis
from profiler_suite.preconditioners.variant import Batch, accumulate_squares


class EigenvalueCorrectedShampoo(Shampoo):
    def initial_state(self, shape: Shape, dtype: torch.dtype, device: torch.device) -> dict[str, Tensor]:
        bases = {f"basis_{axis}": identities(shape[0], length, dtype, device) for axis, length in enumerate(shape[1:])}
        squares = torch.zeros(shape, dtype=factor_dtype(dtype), device=device)
        return super().initial_state(shape, dtype, device) | bases | {"squares": squares}

    def decompose(self, batch: Batch, axis: int, matrices: Tensor, blocks: slice) -> dict[str, Tensor]:
        if batch.options.method == "qr":
            return {"basis": refine_basis_by_qr(matrices, batch.state[f"basis_{axis}"][blocks])}
        return {"basis": eigh(matrices)[1]}

    def accumulate_after_refresh(self, batch: Batch, grad: Tensor) -> None:
        rotated = multiply_axes(grad, per_axis(batch, "basis"), batch.scratch, "direction")
        accumulate_squares(batch.state["squares"], rotated, batch.options.betas[1])

    def precondition(self, batch: Batch, filtered: Tensor) -> Tensor:
        bases, scratch = per_axis(batch, "basis"), batch.scratch
        rotated = multiply_axes(filtered, bases, scratch, "direction")
        scaled = scratch.like("regularised", rotated)
        divide_by_root(rotated, batch.state["squares"], batch.bias_correction, batch.options.epsilon, scaled)
        return multiply_axes(scaled, [basis.transpose(1, 2) for basis in bases], scratch, "direction")
