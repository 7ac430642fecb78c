"""Root-inverse Shampoo: a refresh stores each factor's inverse root."""

import torch
from torch import Tensor

from profiler_suite.preconditioners.blocking import Shape
from profiler_suite.preconditioners.matrix_functions import inverse_root_by_eigh, inverse_root_by_newton
from profiler_suite.preconditioners.shampoo import Shampoo, identities, multiply_axes, per_axis
from profiler_suite.preconditioners.variant import Batch


class RootInverseShampoo(Shampoo):
    def initial_state(self, shape: Shape, dtype: torch.dtype, device: torch.device) -> dict[str, Tensor]:
        roots = {f"root_{axis}": identities(shape[0], length, dtype, device) for axis, length in enumerate(shape[1:])}
        return super().initial_state(shape, dtype, device) | roots

    def decompose(self, batch: Batch, axis: int, matrices: Tensor, blocks: slice) -> dict[str, Tensor]:
        root = 2 * len(per_axis(batch, "factor"))
        if batch.options.method == "coupled_newton":
            return {"root": inverse_root_by_newton(matrices, root)}
        return {"root": inverse_root_by_eigh(matrices, root, batch.options.epsilon)}

    def precondition(self, batch: Batch, filtered: Tensor) -> Tensor:
        # The roots are symmetric, so they need no transposing.
        return multiply_axes(filtered, per_axis(batch, "root"), batch.scratch, "direction")
