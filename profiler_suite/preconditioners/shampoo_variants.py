"""The three Shampoos, which differ in what a refresh stores."""

import torch
from torch import Tensor

from profiler_suite.preconditioners.base import BlockBatch, accumulate_squares, divide_by_root
from profiler_suite.preconditioners.blocking import Shape
from profiler_suite.preconditioners.matrix_functions import (
    eigh,
    inverse_root_by_eigh,
    inverse_root_by_newton,
    inverse_root_of_eigenvalues,
    refine_basis_by_qr,
)
from profiler_suite.preconditioners.shampoo import Shampoo, factor_dtype, identities, multiply_axes, per_axis


class RootInverseShampoo(Shampoo):
    """A refresh stores each factor's inverse root."""

    def initial_state(self, shape: Shape, dtype: torch.dtype, device: torch.device) -> dict[str, Tensor]:
        roots = {f"root_{axis}": identities(shape[0], length, dtype, device) for axis, length in enumerate(shape[1:])}
        return super().initial_state(shape, dtype, device) | roots

    def decompose(self, batch: BlockBatch, axis: int, matrices: Tensor, blocks: slice) -> dict[str, Tensor]:
        root = 2 * len(per_axis(batch, "factor"))
        if batch.options.method == "coupled_newton":
            return {"root": inverse_root_by_newton(matrices, root)}
        return {"root": inverse_root_by_eigh(matrices, root, batch.options.epsilon)}

    def precondition(self, batch: BlockBatch, filtered: Tensor) -> Tensor:
        # The roots are symmetric, so they need no transposing.
        return multiply_axes(filtered, per_axis(batch, "root"), batch.scratch, "direction")


class EigendecomposedShampoo(Shampoo):
    """A refresh stores eigenpairs, and every step rebuilds the inverse roots."""

    def initial_state(self, shape: Shape, dtype: torch.dtype, device: torch.device) -> dict[str, Tensor]:
        state = super().initial_state(shape, dtype, device)
        for axis, length in enumerate(shape[1:]):
            state[f"basis_{axis}"] = identities(shape[0], length, dtype, device)
            state[f"eigenvalues_{axis}"] = torch.ones(shape[0], length, dtype=factor_dtype(dtype), device=device)
        return state

    def decompose(self, batch: BlockBatch, axis: int, matrices: Tensor, blocks: slice) -> dict[str, Tensor]:
        values, vectors = eigh(matrices)
        return {"eigenvalues": values, "basis": vectors}

    def precondition(self, batch: BlockBatch, filtered: Tensor) -> Tensor:
        bases = per_axis(batch, "basis")
        scratch = batch.scratch
        roots = []
        for axis, (basis, values) in enumerate(zip(bases, per_axis(batch, "eigenvalues"), strict=True)):
            powers = inverse_root_of_eigenvalues(values, 2 * len(bases), batch.options.epsilon)
            scaled = torch.mul(basis, powers.unsqueeze(1), out=scratch.like("regularised", basis))
            roots.append(torch.bmm(scaled, basis.transpose(1, 2), out=scratch.like(f"root_{axis}", basis)))
        return multiply_axes(filtered, roots, scratch, "direction")


class EigenvalueCorrectedShampoo(Shampoo):
    """Adam in the factors' eigenbasis, which a refresh stores. With `qr` this is SOAP."""

    def initial_state(self, shape: Shape, dtype: torch.dtype, device: torch.device) -> dict[str, Tensor]:
        # By columns, as the decompositions return them.
        bases = {f"basis_{axis}": identities(shape[0], n, dtype, device).mT for axis, n in enumerate(shape[1:])}
        squares = torch.zeros(shape, dtype=factor_dtype(dtype), device=device)
        return super().initial_state(shape, dtype, device) | bases | {"squares": squares}

    def decompose(self, batch: BlockBatch, axis: int, matrices: Tensor, blocks: slice) -> dict[str, Tensor]:
        if batch.options.method == "qr":
            bases = batch.state[f"basis_{axis}"]
            buffers = [batch.scratch.like(name, bases)[blocks] for name in ("partial_0", "partial_1", "product")]
            return {"basis": refine_basis_by_qr(matrices, bases[blocks], buffers)}
        return {"basis": eigh(matrices)[1]}

    def refresh(self, batch: BlockBatch) -> set[int]:
        if not (batch.beta1 and _filters_in_eigenbasis(batch)):
            return super().refresh(batch)
        momentum = batch.state["momentum"]
        unrotated = _rotate_back(batch, momentum)
        try:
            return super().refresh(batch)
        finally:  # a refresh that raises may have changed some of the bases
            momentum.copy_(_rotate(batch, unrotated, "regularised"))

    def filter(self, batch: BlockBatch, grad: Tensor) -> Tensor:
        rotated = _rotate(batch, grad)
        accumulate_squares(batch.state["squares"], rotated, batch.options.betas[1])
        return super().filter(batch, rotated if _filters_in_eigenbasis(batch) else grad)

    def precondition(self, batch: BlockBatch, filtered: Tensor) -> Tensor:
        squares = batch.state["squares"]
        scratch = batch.scratch
        is_rotated = _filters_in_eigenbasis(batch)
        rotated = scratch.cast("widened", filtered, squares.dtype) if is_rotated else _rotate(batch, filtered)
        scaled = scratch.like("regularised", rotated)
        divide_by_root(rotated, squares, batch.bias_correction, batch.options.epsilon, scaled)
        return _rotate_back(batch, scaled)


def _filters_in_eigenbasis(batch: BlockBatch) -> bool:
    """Tell whether momentum is kept in the eigenbasis, which saves one rotation in three."""
    # Averaging commutes with rotating, but a graft needs the unrotated average.
    return batch.options.grafting is None


def _rotate(batch: BlockBatch, blocks: Tensor, out_name: str = "direction") -> Tensor:
    return multiply_axes(blocks, per_axis(batch, "basis"), batch.scratch, out_name)


def _rotate_back(batch: BlockBatch, blocks: Tensor) -> Tensor:
    transposed = [basis.transpose(1, 2) for basis in per_axis(batch, "basis")]
    return multiply_axes(blocks, transposed, batch.scratch, "direction")
