"""How much each kind of step weighs in the amortized step.

A step's kind is the schedules that refresh in it. A few steps of each kind are enough, since the weights come from
the schedules and not from how often a kind was sampled. Refreshes that fall together are taken to add up.
"""

import functools
from collections import Counter
from collections.abc import Iterable, Sequence

import numpy as np

from profiler_suite.results.analysis import Schedule

StepKind = tuple[int, ...]

_ROUND_OFF = 1e-9


def is_plain(kind: StepKind, schedules: Sequence[Schedule]) -> bool:
    """What is done at every step is no refresh."""
    return all(schedules[index].period == 1 for index in kind)


def kind_weights(kinds: Iterable[StepKind], schedules: Sequence[Schedule]) -> dict[StepKind, float]:
    """They add up to 1, and those of the kinds that hold a refresh add up to its share. An unseen one is left out."""
    return _solve(frozenset(kinds), tuple(schedule.refresh_share for schedule in schedules))[0]


def step_weights(kinds: Sequence[StepKind], schedules: Sequence[Schedule]) -> list[float]:
    """A kind's weight is divided among its steps."""
    weights = kind_weights(kinds, schedules)
    steps = Counter(kinds)
    return [weights[kind] / steps[kind] for kind in kinds]


def covers(kinds: Iterable[StepKind], schedules: Sequence[Schedule]) -> bool:
    """Whether these kinds hold every refresh, in enough combinations to give each its share."""
    distinct = frozenset(kinds)
    shares = tuple(schedule.refresh_share for schedule in schedules)
    seen = {index for kind in distinct for index in kind}
    return all(index in seen for index, share in enumerate(shares) if share) and _solve(distinct, shares)[1]


@functools.lru_cache(maxsize=256)
def _solve(distinct: frozenset[StepKind], shares: tuple[float, ...]) -> tuple[dict[StepKind, float], bool]:
    """Of the weights that give every share, those nearest to how often the kinds would fall by chance."""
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
