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
        # By columns, as the decompositions return them.
        bases = {f"basis_{axis}": identities(shape[0], n, dtype, device).mT for axis, n in enumerate(shape[1:])}
        squares = torch.zeros(shape, dtype=factor_dtype(dtype), device=device)
        return super().initial_state(shape, dtype, device) | bases | {"squares": squares}

    def decompose(self, batch: Batch, axis: int, matrices: Tensor, blocks: slice) -> dict[str, Tensor]:
        if batch.options.method == "qr":
            bases = batch.state[f"basis_{axis}"]
            buffers = [batch.scratch.like(name, bases)[blocks] for name in ("partial_0", "partial_1", "product")]
            return {"basis": refine_basis_by_qr(matrices, bases[blocks], buffers)}
        return {"basis": eigh(matrices)[1]}

    def refresh(self, batch: Batch) -> set[int]:
        if not (batch.beta1 and _filters_in_eigenbasis(batch)):
            return super().refresh(batch)
        momentum = batch.state["momentum"]
        unrotated = _rotate_back(batch, momentum)
        try:
            return super().refresh(batch)
        finally:  # a refresh that raises may have changed some of the bases
            momentum.copy_(_rotate(batch, unrotated, "regularised"))

    def filter(self, batch: Batch, grad: Tensor) -> Tensor:
        rotated = _rotate(batch, grad)
        accumulate_squares(batch.state["squares"], rotated, batch.options.betas[1])
        return super().filter(batch, rotated if _filters_in_eigenbasis(batch) else grad)

    def precondition(self, batch: Batch, filtered: Tensor) -> Tensor:
        squares = batch.state["squares"]
        scratch = batch.scratch
        is_rotated = _filters_in_eigenbasis(batch)
        rotated = scratch.cast("widened", filtered, squares.dtype) if is_rotated else _rotate(batch, filtered)
        scaled = scratch.like("regularised", rotated)
        divide_by_root(rotated, squares, batch.bias_correction, batch.options.epsilon, scaled)
        return _rotate_back(batch, scaled)


def _filters_in_eigenbasis(batch: Batch) -> bool:
    """Averaging commutes with rotating, so this saves one rotation in three. A graft needs the unrotated average."""
    return batch.options.grafting is None


def _rotate(batch: Batch, blocks: Tensor, out_name: str = "direction") -> Tensor:
    return multiply_axes(blocks, per_axis(batch, "basis"), batch.scratch, out_name)


def _rotate_back(batch: Batch, blocks: Tensor) -> Tensor:
    return multiply_axes(
        blocks, [basis.transpose(1, 2) for basis in per_axis(batch, "basis")], batch.scratch, "direction"
    )
