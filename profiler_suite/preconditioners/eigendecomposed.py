"""Eigendecomposed Shampoo: a refresh stores eigenpairs, and every step rebuilds the inverse roots."""

import torch
from torch import Tensor

from profiler_suite.preconditioners.blocking import Shape
from profiler_suite.preconditioners.matrix_functions import eigh, inverse_root_of_eigenvalues
from profiler_suite.preconditioners.shampoo import Shampoo, factor_dtype, identities, multiply_axes, per_axis
from profiler_suite.preconditioners.variant import Batch


class EigendecomposedShampoo(Shampoo):
    def initial_state(self, shape: Shape, dtype: torch.dtype, device: torch.device) -> dict[str, Tensor]:
        state = super().initial_state(shape, dtype, device)
        for axis, length in enumerate(shape[1:]):
            state[f"basis_{axis}"] = identities(shape[0], length, dtype, device)
            state[f"eigenvalues_{axis}"] = torch.ones(shape[0], length, dtype=factor_dtype(dtype), device=device)
        return state

    def decompose(self, batch: Batch, axis: int, matrices: Tensor, blocks: slice) -> dict[str, Tensor]:
        values, vectors = eigh(matrices)
        return {"eigenvalues": values, "basis": vectors}

    def precondition(self, batch: Batch, filtered: Tensor) -> Tensor:
        bases = per_axis(batch, "basis")
        scratch = batch.scratch
        roots = []
        for axis, (basis, values) in enumerate(zip(bases, per_axis(batch, "eigenvalues"), strict=True)):
            powers = inverse_root_of_eigenvalues(values, 2 * len(bases), batch.options.epsilon)
            scaled = torch.mul(basis, powers.unsqueeze(1), out=scratch.like("regularised", basis))
            roots.append(torch.bmm(scaled, basis.transpose(1, 2), out=scratch.like(f"root_{axis}", basis)))
        return multiply_axes(filtered, roots, scratch, "direction")
