"""The searches: for each optimizer's best learning rate, and for the steps that it then needs to reach the target.

Every length is a trial of its own from the start, since no optimizer's state can be copied safely to branch from.
"""

import math
from collections.abc import Generator, Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import TypeVar

from profiler_suite.commands.race.schedule import RaceSchedule, TrialRequest, halfway_loss, has_learnt, has_moved
from profiler_suite.results.race import RaceTrial, Stage

T = TypeVar("T")
# A search yields lists of trials that may run together, is sent their results, and returns what it found.
Search = Generator[list[TrialRequest], list[RaceTrial], T]

DECADE = 4  # a point of the rate grid is a rate's logarithm, in quarters of a decade
COARSE_GRID = range(-6 * DECADE, DECADE + 1, DECADE)  # 1e-6 to 10
LOWEST = -20 * DECADE
HIGHEST = 14 * DECADE
TUNING_STRIDE = 2
MAX_WITHOUT_LEARNING = 4  # trials of full length that learn nothing
CLIFF_RATIO = 3
CLIFF_HALVINGS = 2
# How far the steps may be from those at the very best rate, as a logarithm, where the loss has a smooth minimum.
SMOOTH_UNCERTAINTY = 0.03

MAX_BACK_OFFS = 2
BACK_OFF = 10 ** (1 / DECADE)
MAX_EXTRAPOLATION = 0.08  # how far the steps may be read off beyond a run's own length, as a logarithm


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
    return float(10 ** (point / DECADE))


def tune(schedule: RaceSchedule, reference_rate: float | None, initial_loss: float) -> Search[Tuning]:
    """Search with short trials, and then with full ones. `reference_rate` only turns the grid's rates into scales."""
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


@dataclass
class _Grid:
    """The trials of one length, by their points on the grid."""

    schedule: RaceSchedule
    stage: Stage
    steps: int
    reference_rate: float
    initial_loss: float
    trials: dict[float, RaceTrial] = field(default_factory=dict)

    def _loss(self, point: float) -> float:
        return self.trials[point].score

    @property
    def best(self) -> float:
        return min(sorted(self.trials), key=self._loss)

    @property
    def best_trial(self) -> RaceTrial:
        return self.trials[self.best]

    def has_learnt(self) -> bool:
        return has_learnt(self.best_trial.score, self.initial_loss)

    def run(self, points: Iterable[float]) -> Search[None]:
        points = list(points)
        best_curve = []
        best = self.best_trial if self.stage == "tune" and self.trials else None
        # Where the best trial overfits, one that is far behind in training may be ahead in validation.
        if best and has_learnt(best.score, min(self.initial_loss, halfway_loss(best))):
            best_curve = [loss for _, loss in best.training_losses]
        plans = (self.schedule.plan(self.stage, rate_at(point) / self.reference_rate, self.steps) for point in points)
        self.trials |= zip(points, (yield [TrialRequest(plan, best_curve) for plan in plans]), strict=True)

    def is_flat(self) -> bool:
        """Return whether the optimizer learns, and its rate makes no difference."""
        return len(set(map(self._loss, self.trials))) == 1 and self.has_learnt()

    def grow(self, stride: int, max_without_learning: float) -> Search[None]:
        """Extend the grid while its best rate is at an edge, or even the highest is too low to do anything."""
        while self.has_learnt() or len(self.trials) < max_without_learning:
            low, high = min(self.trials), max(self.trials)
            if (self.best == high or not has_moved(self._loss(high), self.initial_loss)) and high < HIGHEST:
                yield from self.run([high + stride])
            elif (
                self.best == low and has_moved(self._loss(low), self.initial_loss) and not self._is_lower_pointless(low)
            ):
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
        """Return the minimum of the parabola through the best point and its neighbours, wherever the grid falls."""
        below, above = self._around_best()
        if not below or not above:
            return self.best
        left = self.best - below[-1]
        right = above[0] - self.best
        fall, rise = (self._loss(point) - self._loss(self.best) for point in (below[-1], above[0]))
        if not 0 < fall + rise < math.inf:
            return self.best
        return self.best + (fall * right**2 - rise * left**2) / (2 * (fall * right + rise * left))


@dataclass(frozen=True)
class StepsToTarget:
    """What one optimizer's final trials found."""

    tuning: Tuning  # at the rate that was used in the end
    steps: dict[int, float]  # by seed; a miss is infinite
    diverged: list[RaceTrial]  # those that diverged or crashed


def set_targets(schedule: RaceSchedule, tuning: Tuning) -> Search[tuple[Tuning, dict[int, float]]]:
    """Train the baseline, and return its tuning and its loss on each seed on which it does not diverge."""
    for _ in range(MAX_BACK_OFFS + 1):
        used = tuning
        trials = yield [
            TrialRequest(schedule.plan("final", used.scale, schedule.steps, seed)) for seed in schedule.seeds
        ]
        if not (used.is_tuned and any(map(_has_diverged, trials))):
            break
        tuning = _backed_off(used)
    return used, {trial.plan.seed: trial.score for trial in trials if not _has_diverged(trial)}


def reach_targets(
    schedule: RaceSchedule, tuning: Tuning, targets: Mapping[int, float], baseline: Tuning
) -> Search[StepsToTarget]:
    """Find the steps to each seed's target. A rate that diverges is lowered, as the baseline's is."""
    for _ in range(MAX_BACK_OFFS + 1):
        final = yield from _reach_at_one_rate(schedule, tuning, targets, _first_guess(tuning, baseline))
        if not tuning.is_tuned or all(final.steps[trial.plan.seed] < math.inf for trial in final.diverged):
            break
        tuning = _backed_off(tuning)
    return final


def _has_diverged(trial: RaceTrial) -> bool:
    if trial.loss is None or trial.first_loss is None:
        return True
    return trial.training_losses[-1][1] > trial.first_loss + abs(trial.first_loss)


def _backed_off(tuning: Tuning) -> Tuning:
    return replace(tuning, scale=tuning.scale / BACK_OFF, uncertainty=math.log(BACK_OFF))


def _first_guess(tuning: Tuning, baseline: Tuning) -> float:
    wanted = baseline.best.training_losses[-1][1]
    return next((step for step, loss in tuning.best.training_losses if loss <= wanted), tuning.best.plan.steps)


def _reach_at_one_rate(
    schedule: RaceSchedule, tuning: Tuning, targets: Mapping[int, float], guess: float
) -> Search[StepsToTarget]:
    """Search on the first seed. The others try its length, and search only if they end far from their target."""
    losses: dict[int, dict[int, float]] = {seed: {} for seed in targets}
    steps: dict[int, float] = {}
    diverged = []

    def bracket_targets(seeds: Sequence[int], guess: float) -> Search[None]:
        while wanted := [
            TrialRequest(schedule.plan("final", tuning.scale, length, seed))
            for seed in seeds
            if (length := next_length(schedule.lengths, losses[seed], targets[seed], guess))
        ]:
            for trial in (yield wanted):
                losses[trial.plan.seed][trial.plan.steps] = math.inf if _has_diverged(trial) else trial.score
                if _has_diverged(trial):
                    diverged.append(trial)
        steps.update({seed: steps_to_reach(losses[seed], targets[seed]) for seed in seeds})

    first_seed, *others = targets
    yield from bracket_targets([first_seed], guess)
    if slope := _slope(losses[first_seed], targets[first_seed]):
        guess = length = round(steps[first_seed])
        for trial in (yield [TrialRequest(schedule.plan("final", tuning.scale, length, seed)) for seed in others]):
            further = (trial.score - targets[trial.plan.seed]) / slope
            if abs(further) <= min(MAX_EXTRAPOLATION, math.log(schedule.lengths[-1] / length)):
                steps[trial.plan.seed] = length * math.exp(further)
    yield from bracket_targets([seed for seed in others if seed not in steps], guess)
    return StepsToTarget(tuning, {seed: steps[seed] for seed in targets}, diverged)


def _slope(losses: Mapping[int, float], target: float) -> float | None:
    """Return how fast the loss falls with the log of the length, between the trials that bracket the target."""
    lower, upper = _bracket(losses, target)
    if steps_to_reach(losses, target) == math.inf or losses.get(lower, math.inf) == math.inf:
        return None
    return (losses[lower] - losses[int(upper)]) / math.log(upper / lower)


def _bracket(losses: Mapping[int, float], target: float) -> tuple[int, float]:
    """Return the longest trial that fell short, or 0, and the shortest that got there or diverged, or infinity."""
    reached = [length for length, loss in losses.items() if loss <= target]
    upper = min(reached or [length for length, loss in losses.items() if loss == math.inf], default=math.inf)
    return max((length for length in losses if length < upper), default=0), upper


def next_length(lengths: Sequence[int], losses: Mapping[int, float], target: float, guess: float) -> int | None:
    """Return the length to try next, or None once two neighbours bracket the target or no length is left."""
    lower, upper = _bracket(losses, target)
    if not (open_lengths := [length for length in lengths if lower < length < upper]):
        return _length_near_lowest_loss(lengths, losses) if min(losses.values()) > target else None
    finite = sorted(length for length, loss in losses.items() if loss < math.inf)
    if len(finite) > 1:
        if {lower, upper} <= set(finite):
            short, long = lower, int(upper)
        else:
            short, long = finite[-2:] if lower else finite[:2]
        if losses[long] < losses[short]:
            guess = _interpolated(short, long, losses, target)
        else:  # the loss has stopped falling
            guess = open_lengths[-1 if upper == math.inf else len(open_lengths) // 2]
    return min(open_lengths, key=lambda length: abs(math.log(length / guess)))


def _length_near_lowest_loss(lengths: Sequence[int], losses: Mapping[int, float]) -> int | None:
    """Return an untried length beside the lowest loss, which is at a short length if the model overfits."""
    lowest = min(losses, key=lambda length: (losses[length], -length))
    if lowest == lengths[-1] or losses[lowest] == math.inf:
        return None
    index = lengths.index(lowest)
    return next((length for length in lengths[max(0, index - 1) : index + 2] if length not in losses), None)


def steps_to_reach(losses: Mapping[int, float], target: float) -> float:
    """Return the steps at which the losses, by length, cross the target; infinity for a miss."""
    lower, upper = _bracket(losses, target)
    if upper == math.inf or losses[int(upper)] > target:
        return math.inf
    if not lower or losses[lower] == math.inf or losses[int(upper)] == target:
        return upper
    return _interpolated(lower, int(upper), losses, target)


def _interpolated(short: int, long: int, losses: Mapping[int, float], target: float) -> float:
    """Return where a power law through two trials meets the target. A loss follows that better than a line."""
    values = losses[short], losses[long], target
    before, after, wanted = map(math.log, values) if min(values) > 0 else values
    share = (before - wanted) / (before - after) if before > after else 1.0
    return float(short * (long / short) ** max(-20.0, min(share, 20.0)))
