"""The trials on fresh seeds: the baseline's losses, and the steps that each optimizer needs to reach them.

Every length is a trial of its own from the start, since no optimizer's state can be copied safely to branch from.
"""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace

from profiler_suite.commands.race.messages import TrialRequest
from profiler_suite.commands.race.schedule import RaceSchedule, Search
from profiler_suite.commands.race.tuning import Tuning, rate_at
from profiler_suite.results.race import RaceTrial

MAX_BACK_OFFS = 2
BACK_OFF = rate_at(1)
MAX_EXTRAPOLATION = 0.08  # how far the steps may be read off beyond a run's own length, as a logarithm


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
        final = yield from _reach_at_one_rate(schedule, tuning, targets, _likely_steps(tuning, baseline))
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


def _likely_steps(tuning: Tuning, baseline: Tuning) -> float:
    """Guess the steps to the target from the training curves, as the first length to try."""
    wanted = baseline.best.training_losses[-1][1]
    return next((step for step, loss in tuning.best.training_losses if loss <= wanted), tuning.best.plan.steps)


def _reach_at_one_rate(
    schedule: RaceSchedule, tuning: Tuning, targets: Mapping[int, float], guess: float
) -> Search[StepsToTarget]:
    """Find the steps to each seed's target at the tuning's rate.

    The first seed searches. The others try its length, and need no other if they end close to their own target.
    """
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
    """Return an untried length beside the one with the lowest loss, before a miss is declared.

    A model that overfits has its lowest loss at some shorter length.
    """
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
