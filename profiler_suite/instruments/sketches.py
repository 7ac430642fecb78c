"""A few numbers that stand for a tensor, so that two processes can compare theirs without exchanging them."""

import numpy as np
import torch
from torch import Tensor

ELEMENTS_AT_ONCE = 2**18


class Sketcher:
    """Sums the elements into buckets, with fixed random signs. That is linear, and keeps lengths on average."""

    def __init__(self, buckets: int, device: torch.device) -> None:
        self._buckets = buckets
        bits = torch.randint(2, (ELEMENTS_AT_ONCE // buckets * buckets,), generator=torch.Generator().manual_seed(0))
        self._signs = (2.0 * bits - 1).to(device, torch.float64)

    def __call__(self, tensor: Tensor) -> np.ndarray:
        sums = self._signs.new_zeros(self._buckets)
        for index, chunk in enumerate(tensor.detach().reshape(-1).split(len(self._signs))):
            signed = torch.nn.functional.pad(chunk * self._signs[: len(chunk)], (0, -len(chunk) % self._buckets))
            # The chunks share their signs, so equal ones must not land in the same buckets.
            sums += signed.view(-1, self._buckets).sum(dim=0).roll(index)
        return sums.cpu().numpy()
