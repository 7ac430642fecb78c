"""Accumulating only the panels on and below the diagonal of a factor, which is symmetric. It pays on the CPU."""

from torch import Tensor, bmm

from profiler_suite.preconditioners.blocking import even_cuts
from profiler_suite.preconditioners.scratch import Scratch

PANELS = 4  # five eighths of the product
# Below these, the extra calls and the extra pass cost more than they save.
MIN_LENGTH = 256
MIN_DEPTH = 64


def gains_from_panels(rows: Tensor) -> bool:
    return rows.is_cpu and rows.shape[1] >= MIN_LENGTH and rows.shape[2] >= MIN_DEPTH


def accumulate_lower(factor: Tensor, rows: Tensor, columns: Tensor, beta: float, scratch: Scratch) -> None:
    """Average `rows @ columns` into the lower panels, or with a `beta` of 1 add it."""
    for start, stop in reversed(even_cuts(factor.shape[1], PANELS)):  # the largest first, so that the buffer grows once
        panel = factor[:, start:stop, :stop]
        product = bmm(rows[:, start:stop], columns[:, :, :stop], out=scratch.like("direction", panel))
        if beta == 1:
            panel.add_(product)
        else:
            panel.lerp_(product, 1 - beta)


def fill_upper(factor: Tensor) -> None:
    """Mirror the lower panels into the upper ones, on any device: the state may have come from the CPU."""
    if (length := factor.shape[1]) >= MIN_LENGTH:
        for start, stop in even_cuts(length, PANELS)[1:]:
            factor[:, :start, start:stop].copy_(factor[:, start:stop, :start].mT)
