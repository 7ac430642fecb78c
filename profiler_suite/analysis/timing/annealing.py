"""Tell whether an optimizer's refreshes become rarer or more frequent as it goes on."""

from collections.abc import Mapping
from dataclasses import dataclass

import numpy as np

from profiler_suite.analysis.ops.kinds import OpKind, is_linear_algebra, op_kind

SETTLED_STEP = 5000  # PSGD's default schedule reaches its floor at step 4,000
STRETCH_STARTS = (0, 1000, 2000, SETTLED_STEP)
STRETCH_STEPS = 250
MIN_CHANGE = 1.3
STANDARD_ERRORS = 4

WorkByStep = list[tuple[int, int]]


@dataclass(frozen=True)
class Annealing:
    """A change in how often an optimizer refreshes, which a tiny copy of it showed."""

    is_falling: bool
    by_step: int
    early_ms: float | None = None  # of its first steps. None: the real one could not be taken as far


def matrix_work(ops: Mapping[str, int]) -> tuple[int, int]:
    """Return a step's calls of linear-algebra routines, and of matrix products."""
    return (
        sum(calls for op, calls in ops.items() if is_linear_algebra(op)),
        sum(calls for op, calls in ops.items() if op_kind(op) is OpKind.PRODUCT),
    )


def has_changed(early: WorkByStep, late: WorkByStep) -> bool:
    """Whether two stretches of steps differ in their work by more than random refreshes would."""
    means = np.array([np.mean(stretch, axis=0) for stretch in (early, late)])
    error = np.sqrt(sum(np.var(stretch, axis=0) / len(stretch) for stretch in (early, late)))
    high, low = means.max(axis=0), means.min(axis=0)
    return bool(((high > MIN_CHANGE * low) & (high - low > STANDARD_ERRORS * error)).any())
