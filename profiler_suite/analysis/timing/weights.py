"""The weight of each kind of step in the amortized step.

A step's kind is the schedules that refresh in it. A few steps of each kind are enough, since the weights come from the
schedules and not from how often a kind was sampled. Refreshes that fall together are taken to add up.
"""

import functools
from collections import Counter
from collections.abc import Iterable, Sequence

import numpy as np

from profiler_suite.results.analysis import Schedule

StepKind = tuple[int, ...]

_ROUND_OFF = 1e-9


def is_plain(kind: StepKind, schedules: Sequence[Schedule]) -> bool:
    """Whether this kind of step holds no refresh. Work that is done at every step is none."""
    return all(schedules[index].period == 1 for index in kind)


def kind_weights(kinds: Iterable[StepKind], schedules: Sequence[Schedule]) -> dict[StepKind, float]:
    """Return weights that add up to 1, and to each refresh's share over the kinds that hold it, if any do."""
    return _solve(frozenset(kinds), tuple(schedule.refresh_share for schedule in schedules))[0]


def step_weights(kinds: Sequence[StepKind], schedules: Sequence[Schedule]) -> list[float]:
    """Return each step's weight: its kind's, divided among the steps of that kind."""
    weights = kind_weights(kinds, schedules)
    steps = Counter(kinds)
    return [weights[kind] / steps[kind] for kind in kinds]


def covers(kinds: Iterable[StepKind], schedules: Sequence[Schedule]) -> bool:
    """Whether these kinds hold every refresh, in enough combinations to give each its share."""
    distinct = frozenset(kinds)
    shares = tuple(schedule.refresh_share for schedule in schedules)
    held = {index for kind in distinct for index in kind}
    return all(index in held for index, share in enumerate(shares) if share) and _solve(distinct, shares)[1]


@functools.lru_cache(maxsize=256)
def _solve(distinct: frozenset[StepKind], shares: tuple[float, ...]) -> tuple[dict[StepKind, float], bool]:
    """Return the weights nearest to chance that give every refresh its share, and whether they do so exactly."""
    kinds = sorted(distinct)
    conditions = {(tuple(index in kind for kind in kinds), shares[index]) for kind in kinds for index in kind}
    rows = [((True,) * len(kinds), 1.0), *sorted(conditions)]
    holds = np.array([row for row, _ in rows], float)
    wanted = np.array([share for _, share in rows])
    by_chance = np.where(holds, wanted[:, None], 1 - wanted[:, None]).clip(min=_ROUND_OFF).prod(axis=0)
    scale = np.sqrt(by_chance)
    weights = scale * np.linalg.lstsq(holds * scale, wanted, rcond=None)[0]
    is_exact = bool(np.abs(holds @ weights - wanted).max() < _ROUND_OFF and weights.min() > -_ROUND_OFF)
    weights = weights.clip(min=0)
    return dict(zip(kinds, (weights / weights.sum()).tolist(), strict=True)), is_exact
