"""Kernels and fused experts as matrices that share their memory, since torch's Muon takes matrices only."""

from collections.abc import Sequence

import torch
from torch import Tensor

from profiler_suite.results.analysis import Parameter


class MatrixViews:
    """Matrix views of the parameters that have more than two axes."""

    def __init__(self, tensors: Sequence[tuple[Tensor, Parameter]]) -> None:
        self._viewed = [
            (param, described, _as_matrices(param.detach(), param, described))
            for param, described in tensors
            if param.ndim > 2
        ]
        self._views = {id(param): views for param, _, views in self._viewed}

    def of(self, param: Tensor) -> list[Tensor]:
        """Return a parameter's views, or the parameter itself if it needs none."""
        return self._views.get(id(param), [param])

    def attach_gradients(self) -> None:
        """Give each view the matching view of its parameter's gradient."""
        for param, described, views in self._viewed:
            if param.grad is not None:
                for view, grad in zip(views, _as_matrices(param.grad, param, described), strict=True):
                    view.grad = grad

    def drop_gradients(self) -> None:
        """Drop the views' gradients, which would keep the last step's alive beside the next's."""
        for views in self._views.values():
            for view in views:
                view.grad = None


def _as_matrices(tensor: Tensor, param: Tensor, described: Parameter) -> list[Tensor]:
    if described.is_stack:
        matrices = [tensor]
        while matrices[0].ndim > 2:
            matrices = [inner for stack in matrices for inner in torch.unbind(stack)]
        return matrices
    # A channels-last kernel can be viewed flat only in the order of its memory. The order of columns is immaterial.
    columns = sorted(range(1, param.ndim), key=param.stride().__getitem__, reverse=True)
    return [tensor.permute(0, *columns).flatten(1)]
