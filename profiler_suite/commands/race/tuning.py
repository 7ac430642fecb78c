"""The learning-rate search. A rate's place on the grid is its logarithm, in quarters of a decade."""

import math
from collections.abc import Iterable
from dataclasses import dataclass

from profiler_suite.commands.race.messages import TrialRequest
from profiler_suite.commands.race.schedule import RaceSchedule, Search, halfway_loss, has_learnt, has_moved
from profiler_suite.results.race import RaceTrial, Stage

DECADE = 4
FIRST_SCOUTS = range(-6 * DECADE, DECADE + 1, DECADE)  # 1e-6 to 10
LOWEST = -20 * DECADE
HIGHEST = 14 * DECADE
TUNING_STRIDE = 2
MAX_FRUITLESS = 4  # trials of full length that learn nothing
CLIFF_RATIO = 3
CLIFF_HALVINGS = 2
# How far the steps may be from those at the very best rate, as a logarithm, where the loss has a smooth minimum.
SMOOTH_DOUBT = 0.03


@dataclass(frozen=True)
class Tuning:
    scale: float
    best: RaceTrial  # of full length
    is_tuned: bool
    is_scheduled: bool  # it follows the warm-up and the cool-down
    doubt: float = SMOOTH_DOUBT


def rate_at(place: float) -> float:
    return float(10 ** (place / DECADE))


def tune(course: RaceSchedule, anchor: float | None, initial_loss: float) -> Search[Tuning]:
    """`anchor` is the optimizer's rate as configured, which only says how to reach each rate of the grid."""
    if anchor is None:
        return (yield from _untuned(course))
    scouts = _Grid(course, "scout", course.scout_steps, anchor, initial_loss)
    yield from scouts.run(FIRST_SCOUTS)
    if scouts.is_flat():
        return (yield from _untuned(course))
    yield from scouts.grow(DECADE, max_fruitless=math.inf)
    start = TUNING_STRIDE * round(DECADE * math.log10(anchor) / TUNING_STRIDE)
    is_scheduled = True
    if has_learnt((scout := scouts.trials[scouts.best]).score, initial_loss):
        (constant,) = yield [TrialRequest(course.plan("unscheduled", scout.plan.scale, course.scout_steps))]
        start = round(scouts.best)
        is_scheduled = constant.loss != scout.loss

    grid = _Grid(course, "tune", course.steps, anchor, initial_loss)
    yield from grid.run([start - TUNING_STRIDE, start])  # a short run favours a higher rate than a long one
    yield from grid.grow(TUNING_STRIDE, MAX_FRUITLESS)
    if not has_learnt(grid.trials[grid.best].score, initial_loss):
        return Tuning(grid.trials[grid.best].plan.scale, grid.trials[grid.best], True, is_scheduled)
    yield from grid.refine()
    for _ in range(CLIFF_HALVINGS):
        if gap := grid.gap_to_cliff():
            yield from grid.run([grid.best + gap / 2])
    # Up to a cliff, the steps may fall in proportion as the rate rises.
    gap = grid.gap_to_cliff()
    place, doubt = (grid.best, math.log(rate_at(gap))) if gap else (grid.vertex(), SMOOTH_DOUBT)
    return Tuning(float(f"{rate_at(place):.3g}") / anchor, grid.trials[grid.best], True, is_scheduled, doubt)


def _untuned(course: RaceSchedule) -> Search[Tuning]:
    (trial,) = yield [TrialRequest(course.plan("tune", 1.0, course.steps))]
    return Tuning(1.0, trial, is_tuned=False, is_scheduled=False, doubt=0.0)


class _Grid:
    def __init__(self, course: RaceSchedule, stage: Stage, steps: int, anchor: float, initial_loss: float) -> None:
        self._course = course
        self._stage = stage
        self._steps = steps
        self._anchor = anchor
        self._initial = initial_loss
        self.trials: dict[float, RaceTrial] = {}

    def _loss(self, place: float) -> float:
        return self.trials[place].score

    @property
    def best(self) -> float:
        return min(sorted(self.trials), key=self._loss)

    def run(self, places: Iterable[float]) -> Search[None]:
        places = list(places)
        to_beat = []
        best = self.trials[self.best] if self._stage == "tune" and self.trials else None
        # Where the best trial overfits, one that is far behind in training may be ahead in validation.
        if best and has_learnt(best.score, min(self._initial, halfway_loss(best))):
            to_beat = [loss for _, loss in best.training_losses]
        plans = (self._course.plan(self._stage, rate_at(place) / self._anchor, self._steps) for place in places)
        self.trials |= zip(places, (yield [TrialRequest(plan, to_beat) for plan in plans]), strict=True)

    def is_flat(self) -> bool:
        """It learns, and its rate makes no difference."""
        return len(set(map(self._loss, self.trials))) == 1 and has_learnt(self._loss(self.best), self._initial)

    def grow(self, stride: int, max_fruitless: float) -> Search[None]:
        """While an edge wins, or even the highest rate is too low to do anything."""
        while has_learnt(self._loss(self.best), self._initial) or len(self.trials) < max_fruitless:
            low, high = min(self.trials), max(self.trials)
            if (self.best == high or not has_moved(self._loss(high), self._initial)) and high < HIGHEST:
                yield from self.run([high + stride])
            elif self.best == low and has_moved(self._loss(low), self._initial) and not self._is_broken(low):
                yield from self.run([low - stride])
            else:
                return

    def refine(self) -> Search[None]:
        """Halfway to each neighbour, the better one first. If that wins, the best rate is not on the other side."""
        centre = self.best
        losses = {place: trial.score for place, trial in self.trials.items()}
        for side in sorted((-1, 1), key=lambda side: losses.get(centre + side * TUNING_STRIDE, math.inf)):
            if self.best == centre:
                yield from self.run([centre + side])

    def _is_broken(self, low: float) -> bool:
        """No lower rate would help. Crashes that are all alike, over many decades, are not the rate's doing."""
        errors = {(trial.outcome, trial.error) for trial in self.trials.values()}
        return low <= LOWEST or (low < 2 * FIRST_SCOUTS[0] and errors == {("crashed", self.trials[low].error)})

    def _around_best(self) -> tuple[list[float], list[float]]:
        return sorted(p for p in self.trials if p < self.best), sorted(p for p in self.trials if p > self.best)

    def gap_to_cliff(self) -> float | None:
        """To the next higher rate, if that is far worse than a parabola through the lower ones allows."""
        below, above = self._around_best()
        if not below or not above:
            return None
        reference = max((place for place in below if place <= self.best - TUNING_STRIDE), default=below[0])
        rise, fall = (self._loss(place) - self._loss(self.best) for place in (above[0], reference))
        return above[0] - self.best if rise == math.inf or rise > CLIFF_RATIO * fall else None

    def vertex(self) -> float:
        """Of the parabola through the best rate and its neighbours, so that it matters little where the grid falls."""
        below, above = self._around_best()
        if not below or not above:
            return self.best
        left = self.best - below[-1]
        right = above[0] - self.best
        fall, rise = (self._loss(place) - self._loss(self.best) for place in (below[-1], above[0]))
        if not 0 < fall + rise < math.inf:
            return self.best
        return self.best + (fall * right**2 - rise * left**2) / (2 * (fall * right + rise * left))
