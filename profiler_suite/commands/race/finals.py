"""The runs on fresh seeds: the baseline's losses, and the steps that each optimizer needs to reach them.

Every length is a run of its own from the start, since no optimizer's state can be copied safely to branch from.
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
MAX_STRETCH = 0.08  # how far the steps may be read off beyond a run's own length, as a logarithm


@dataclass(frozen=True)
class Finish:
    tuning: Tuning  # at the rate that was used in the end
    steps: dict[int, float]  # by seed; a miss is infinite
    lost: list[RaceTrial]  # those that diverged or crashed


def set_targets(course: RaceSchedule, tuning: Tuning) -> Search[tuple[Tuning, dict[int, float]]]:
    """The baseline's loss on each seed on which it holds up."""
    for _ in range(MAX_BACK_OFFS + 1):
        used = tuning
        trials = yield [TrialRequest(course.plan("final", used.scale, course.steps, seed)) for seed in course.seeds]
        if not (used.is_tuned and any(map(_blew_up, trials))):
            break
        tuning = _backed_off(used)
    return used, {trial.plan.seed: trial.score for trial in trials if not _blew_up(trial)}


def reach_targets(
    course: RaceSchedule, tuning: Tuning, targets: Mapping[int, float], baseline: Tuning
) -> Search[Finish]:
    """A rate that blows up on a fresh seed gives way to a lower one, as the baseline's does."""
    for _ in range(MAX_BACK_OFFS + 1):
        finish = yield from _reach_at_one_rate(course, tuning, targets, _likely_steps(tuning, baseline))
        if not tuning.is_tuned or all(finish.steps[trial.plan.seed] < math.inf for trial in finish.lost):
            break
        tuning = _backed_off(tuning)
    return finish


def _blew_up(trial: RaceTrial) -> bool:
    if trial.loss is None or trial.first_loss is None:
        return True
    return trial.training_losses[-1][1] > trial.first_loss + abs(trial.first_loss)


def _backed_off(tuning: Tuning) -> Tuning:
    return replace(tuning, scale=tuning.scale / BACK_OFF, doubt=math.log(BACK_OFF))


def _likely_steps(tuning: Tuning, baseline: Tuning) -> float:
    """Only where to begin, read off the training curves."""
    wanted = baseline.best.training_losses[-1][1]
    return next((step for step, loss in tuning.best.training_losses if loss <= wanted), tuning.best.plan.steps)


def _reach_at_one_rate(
    course: RaceSchedule, tuning: Tuning, targets: Mapping[int, float], guess: float
) -> Search[Finish]:
    """The first seed leads: the others try its length, and need no other if they end close to their own target."""
    losses: dict[int, dict[int, float]] = {seed: {} for seed in targets}
    steps: dict[int, float] = {}
    lost = []

    def enclose(seeds: Sequence[int], guess: float) -> Search[None]:
        while wanted := [
            TrialRequest(course.plan("final", tuning.scale, length, seed))
            for seed in seeds
            if (length := next_length(course.ladder, losses[seed], targets[seed], guess))
        ]:
            for trial in (yield wanted):
                losses[trial.plan.seed][trial.plan.steps] = math.inf if _blew_up(trial) else trial.score
                lost.extend([trial] * _blew_up(trial))
        steps.update({seed: crossing(losses[seed], targets[seed]) for seed in seeds})

    leader, *others = targets
    yield from enclose([leader], guess)
    if slope := _slope(losses[leader], targets[leader]):
        guess = length = round(steps[leader])
        for trial in (yield [TrialRequest(course.plan("final", tuning.scale, length, seed)) for seed in others]):
            further = (trial.score - targets[trial.plan.seed]) / slope
            if abs(further) <= min(MAX_STRETCH, math.log(course.ladder[-1] / length)):
                steps[trial.plan.seed] = length * math.exp(further)
    yield from enclose([seed for seed in others if seed not in steps], guess)
    return Finish(tuning, {seed: steps[seed] for seed in targets}, lost)


def _slope(losses: Mapping[int, float], target: float) -> float | None:
    """How fast the loss falls with the logarithm of the length, between the two runs that enclose the target."""
    lower, upper = _bracket(losses, target)
    if crossing(losses, target) == math.inf or losses.get(lower, math.inf) == math.inf:
        return None
    return (losses[lower] - losses[int(upper)]) / math.log(upper / lower)


def _bracket(losses: Mapping[int, float], target: float) -> tuple[int, float]:
    """The longest run that fell short, or 0, and the shortest that reached the target or blew up, or infinity."""
    reached = [length for length, loss in losses.items() if loss <= target]
    upper = min(reached or [length for length, loss in losses.items() if loss == math.inf], default=math.inf)
    return max((length for length in losses if length < upper), default=0), upper


def next_length(ladder: Sequence[int], losses: Mapping[int, float], target: float, guess: float) -> int | None:
    """None once two neighbouring lengths enclose the target, or the ladder ends."""
    lower, upper = _bracket(losses, target)
    if not (open_lengths := [length for length in ladder if lower < length < upper]):
        return _beside_the_lowest(ladder, losses) if min(losses.values()) > target else None
    finite = sorted(length for length, loss in losses.items() if loss < math.inf)
    if len(finite) > 1:
        one, other = (lower, int(upper)) if {lower, upper} <= set(finite) else finite[-2:] if lower else finite[:2]
        if losses[other] < losses[one]:
            guess = _interpolated(one, other, losses, target)
        else:  # the loss has stopped falling
            guess = open_lengths[-1 if upper == math.inf else len(open_lengths) // 2]
    return min(open_lengths, key=lambda length: abs(math.log(length / guess)))


def _beside_the_lowest(ladder: Sequence[int], losses: Mapping[int, float]) -> int | None:
    """Before a miss is called. A model that overfits has its lowest loss at some shorter length."""
    lowest = min(losses, key=lambda length: (losses[length], -length))
    if lowest == ladder[-1] or losses[lowest] == math.inf:
        return None
    place = ladder.index(lowest)
    return next((length for length in ladder[max(0, place - 1) : place + 2] if length not in losses), None)


def crossing(losses: Mapping[int, float], target: float) -> float:
    lower, upper = _bracket(losses, target)
    if upper == math.inf or losses[int(upper)] > target:
        return math.inf
    if not lower or losses[lower] == math.inf or losses[int(upper)] == target:
        return upper
    return _interpolated(lower, int(upper), losses, target)


def _interpolated(short: int, long: int, losses: Mapping[int, float], target: float) -> float:
    """Along a power law, which a loss follows better than a straight line."""
    values = losses[short], losses[long], target
    before, after, wanted = map(math.log, values) if min(values) > 0 else values
    share = (before - wanted) / (before - after) if before > after else 1.0
    return float(short * (long / short) ** max(-20.0, min(share, 20.0)))
