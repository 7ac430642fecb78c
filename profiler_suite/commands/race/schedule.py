"""What is the same for every optimizer: seeds, lengths, the schedule, and when a trial is given up."""

import math
import statistics
from collections.abc import Generator, Sequence
from dataclasses import dataclass
from typing import TypeVar

from profiler_suite.commands.race.messages import TrialRequest
from profiler_suite.measure.protocol import derive_seed
from profiler_suite.results.race import RaceTrial, Stage, TrialPlan

WARM_UP_SHARE = 1 / 15
COOL_DOWN_SHARE = 1 / 5
SCOUT_SHARE = 1 / 10
MIN_SCOUT_STEPS = 5
MAX_MULTIPLE = 3  # of the baseline's steps
RUNGS_UP, RUNGS_DOWN = 5, 15  # so that neighbouring lengths are a quarter apart
CURVE_POINTS, VALIDATIONS = 30, 10
STAND_IN_BATCHES = 32  # of the training loss, where there is no validation loss
UNMOVED = 1e-4  # of the initial loss

JUDGED_FROM, JUDGED_UNTIL = 0.3, 0.7  # of a trial; later, the cool-down is about to decide
JUDGED_POINTS = 3
HOPELESS_GAP = 0.1  # of all that the best trial gained


T = TypeVar("T")
Search = Generator[
    list[TrialRequest], list[RaceTrial], T
]  # asks for trials that may run together, and is sent their results


@dataclass(frozen=True)
class RaceSchedule:
    steps: int
    seed: int  # for tuning
    fresh_seeds: int

    @property
    def seeds(self) -> list[int]:
        """Hashed, so that races with neighbouring seeds share none."""
        return [derive_seed(self.seed, "final", index) for index in range(self.fresh_seeds)]

    @property
    def scout_steps(self) -> int:
        return max(MIN_SCOUT_STEPS, round(SCOUT_SHARE * self.steps))

    @property
    def ladder(self) -> list[int]:
        """The lengths that a final trial may have."""
        rungs = range(-RUNGS_DOWN, RUNGS_UP + 1)
        return sorted({max(1, round(self.steps * MAX_MULTIPLE ** (rung / RUNGS_UP))) for rung in rungs})

    def plan(self, stage: Stage, scale: float, steps: int, seed: int | None = None) -> TrialPlan:
        validate_every = math.ceil(steps / 2) if stage == "tune" else None
        if stage == "final" and seed == self.seeds[0]:  # the plots show it
            validate_every = max(1, self.steps // VALIDATIONS)
        return TrialPlan(
            stage=stage,
            scale=scale,
            seed=self.seed if seed is None else seed,
            steps=steps,
            warm_up=min(round(WARM_UP_SHARE * self.steps), steps // 3),
            validate_every=validate_every,
        )


def rate_share(plan: TrialPlan, step: int) -> float:
    """Of the full rate, at a step that counts from 1. It is never zero."""
    if plan.stage == "unscheduled":
        return 1.0
    cool_down = round(COOL_DOWN_SHARE * plan.steps)
    return min(1.0, step / max(1, plan.warm_up), (plan.steps + 1 - step) / (cool_down + 1))


def curve_steps(steps: int) -> list[int]:
    return sorted({math.ceil(steps * point / CURVE_POINTS) for point in range(1, CURVE_POINTS + 1)})


def is_hopeless(curve: Sequence[float], to_beat: Sequence[float]) -> bool:
    """Well behind the best trial, and behind even where that was after half as many steps."""
    seen = len(curve)
    if not JUDGED_FROM * len(to_beat) <= seen <= JUDGED_UNTIL * len(to_beat) or seen < 2 * JUDGED_POINTS:
        return False

    def before(losses: Sequence[float], end: int) -> float:
        return statistics.fmean(losses[end - JUDGED_POINTS : end])

    gap = HOPELESS_GAP * abs(to_beat[0] - to_beat[-1])
    return before(curve, seen) > max(before(to_beat, seen // 2), before(to_beat, seen) + gap)


def halfway_loss(trial: RaceTrial) -> float:
    """The validation loss of a tuning trial."""
    return trial.validation_losses[0][1] if trial.validation_losses else math.inf


def has_moved(loss: float, initial: float) -> bool:
    return abs(loss - initial) > UNMOVED * abs(initial)


def has_learnt(loss: float, initial: float) -> bool:
    return loss < initial and has_moved(loss, initial)
