"""The learning-rate search. A point of its grid is a rate's logarithm, in quarters of a decade."""

import math
from collections.abc import Iterable
from dataclasses import dataclass

from profiler_suite.commands.race.messages import TrialRequest
from profiler_suite.commands.race.schedule import RaceSchedule, Search, halfway_loss, has_learnt, has_moved
from profiler_suite.results.race import RaceTrial, Stage

DECADE = 4
COARSE_GRID = range(-6 * DECADE, DECADE + 1, DECADE)  # 1e-6 to 10
LOWEST = -20 * DECADE
HIGHEST = 14 * DECADE
TUNING_STRIDE = 2
MAX_WITHOUT_LEARNING = 4  # trials of full length that learn nothing
CLIFF_RATIO = 3
CLIFF_HALVINGS = 2
# How far the steps may be from those at the very best rate, as a logarithm, where the loss has a smooth minimum.
SMOOTH_UNCERTAINTY = 0.03


@dataclass(frozen=True)
class Tuning:
    """The learning rate that a search chose for one optimizer."""

    scale: float  # on the configured rates
    best: RaceTrial  # of full length
    has_learnt: bool  # that trial lowered the loss
    is_tuned: bool
    is_scheduled: bool  # it follows the warm-up and the cool-down
    uncertainty: float = SMOOTH_UNCERTAINTY  # of the steps to a target, as a logarithm


def rate_at(point: float) -> float:
    """Return the rate at a point of the grid."""
    return float(10 ** (point / DECADE))


def tune(schedule: RaceSchedule, reference_rate: float | None, initial_loss: float) -> Search[Tuning]:
    """Search for the best rate, first with short trials a decade apart, and then with trials of full length.

    `reference_rate` is the optimizer's rate as configured, which only says how to scale it to each rate of the grid.
    """
    if reference_rate is None:
        return (yield from _untuned(schedule, initial_loss))
    coarse = _Grid(schedule, "scout", schedule.short_steps, reference_rate, initial_loss)
    yield from coarse.run(COARSE_GRID)
    if coarse.is_flat():
        return (yield from _untuned(schedule, initial_loss))
    yield from coarse.grow(DECADE, max_without_learning=math.inf)
    start = TUNING_STRIDE * round(DECADE * math.log10(reference_rate) / TUNING_STRIDE)
    is_scheduled = True
    if coarse.has_learnt():
        best_short = coarse.best_trial
        (constant,) = yield [TrialRequest(schedule.plan("unscheduled", best_short.plan.scale, schedule.short_steps))]
        start = round(coarse.best)
        is_scheduled = constant.loss != best_short.loss

    grid = _Grid(schedule, "tune", schedule.steps, reference_rate, initial_loss)
    yield from grid.run([start - TUNING_STRIDE, start])  # a short run favours a higher rate than a long one
    yield from grid.grow(TUNING_STRIDE, MAX_WITHOUT_LEARNING)
    if not grid.has_learnt():
        best = grid.best_trial
        return Tuning(best.plan.scale, best, has_learnt=False, is_tuned=True, is_scheduled=is_scheduled)
    yield from grid.refine()
    for _ in range(CLIFF_HALVINGS):
        if gap := grid.gap_to_cliff():
            yield from grid.run([grid.best + gap / 2])
    if gap := grid.gap_to_cliff():  # up to a cliff, the steps may fall in proportion as the rate rises
        rate, uncertainty = rate_at(grid.best), math.log(rate_at(gap))
    else:
        rate, uncertainty = rate_at(grid.vertex()), SMOOTH_UNCERTAINTY
    scale = float(f"{rate:.3g}") / reference_rate
    return Tuning(
        scale, grid.best_trial, has_learnt=True, is_tuned=True, is_scheduled=is_scheduled, uncertainty=uncertainty
    )


def _untuned(schedule: RaceSchedule, initial_loss: float) -> Search[Tuning]:
    (trial,) = yield [TrialRequest(schedule.plan("tune", 1.0, schedule.steps))]
    return Tuning(
        1.0, trial, has_learnt(trial.score, initial_loss), is_tuned=False, is_scheduled=False, uncertainty=0.0
    )


class _Grid:
    """The trials of one length, by their points on the grid."""

    def __init__(
        self, schedule: RaceSchedule, stage: Stage, steps: int, reference_rate: float, initial_loss: float
    ) -> None:
        self._schedule = schedule
        self._stage = stage
        self._steps = steps
        self._reference_rate = reference_rate
        self._initial = initial_loss
        self.trials: dict[float, RaceTrial] = {}

    def _loss(self, point: float) -> float:
        return self.trials[point].score

    @property
    def best(self) -> float:
        return min(sorted(self.trials), key=self._loss)

    @property
    def best_trial(self) -> RaceTrial:
        return self.trials[self.best]

    def has_learnt(self) -> bool:
        return has_learnt(self.best_trial.score, self._initial)

    def run(self, points: Iterable[float]) -> Search[None]:
        points = list(points)
        best_curve = []
        best = self.best_trial if self._stage == "tune" and self.trials else None
        # Where the best trial overfits, one that is far behind in training may be ahead in validation.
        if best and has_learnt(best.score, min(self._initial, halfway_loss(best))):
            best_curve = [loss for _, loss in best.training_losses]
        plans = (
            self._schedule.plan(self._stage, rate_at(point) / self._reference_rate, self._steps) for point in points
        )
        self.trials |= zip(points, (yield [TrialRequest(plan, best_curve) for plan in plans]), strict=True)

    def is_flat(self) -> bool:
        """Return whether the optimizer learns, and its rate makes no difference."""
        return len(set(map(self._loss, self.trials))) == 1 and self.has_learnt()

    def grow(self, stride: int, max_without_learning: float) -> Search[None]:
        """Extend the grid while its best rate is at an edge, or even the highest is too low to do anything."""
        while self.has_learnt() or len(self.trials) < max_without_learning:
            low, high = min(self.trials), max(self.trials)
            if (self.best == high or not has_moved(self._loss(high), self._initial)) and high < HIGHEST:
                yield from self.run([high + stride])
            elif self.best == low and has_moved(self._loss(low), self._initial) and not self._is_lower_pointless(low):
                yield from self.run([low - stride])
            else:
                return

    def refine(self) -> Search[None]:
        """Try halfway to each neighbour, the better first. If that wins, the other side need not be tried."""
        centre = self.best
        losses = {point: trial.score for point, trial in self.trials.items()}
        for side in sorted((-1, 1), key=lambda side: losses.get(centre + side * TUNING_STRIDE, math.inf)):
            if self.best == centre:
                yield from self.run([centre + side])

    def _is_lower_pointless(self, low: float) -> bool:
        """Return whether no lower rate would help, as after the same crash over many decades."""
        errors = {(trial.outcome, trial.error) for trial in self.trials.values()}
        return low <= LOWEST or (low < 2 * COARSE_GRID[0] and errors == {("crashed", self.trials[low].error)})

    def _around_best(self) -> tuple[list[float], list[float]]:
        points = sorted(self.trials)
        index = points.index(self.best)
        return points[:index], points[index + 1 :]

    def gap_to_cliff(self) -> float | None:
        """Return the gap to the next higher rate, if that is far worse than the lower ones suggest."""
        below, above = self._around_best()
        if not below or not above:
            return None
        reference = max((point for point in below if point <= self.best - TUNING_STRIDE), default=below[0])
        rise, fall = (self._loss(point) - self._loss(self.best) for point in (above[0], reference))
        return above[0] - self.best if rise == math.inf or rise > CLIFF_RATIO * fall else None

    def vertex(self) -> float:
        """Return the minimum of the parabola through the best point and its neighbours.

        It then matters little where the grid happens to fall.
        """
        below, above = self._around_best()
        if not below or not above:
            return self.best
        left = self.best - below[-1]
        right = above[0] - self.best
        fall, rise = (self._loss(point) - self._loss(self.best) for point in (below[-1], above[0]))
        if not 0 < fall + rise < math.inf:
            return self.best
        return self.best + (fall * right**2 - rise * left**2) / (2 * (fall * right + rise * left))
