"""How many steps and rounds to take. Each decision is a plain function of what has been measured so far."""

import itertools
import math
from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import dataclass

from profiler_suite.analysis.timing.step_times import covers, is_plain
from profiler_suite.results.analysis import Sample, Schedule

Clock = Callable[[], float]  # in seconds

USUAL_MIN_ROUNDS = 5
MIN_ROUNDS = 3
SLOW_RUN_FACTOR = 4  # past this many time budgets, MIN_ROUNDS will do
MAX_RETAKES = 8  # rounds more, for optimizers that other work has disturbed
RETAKE_BUDGETS = 1.0

# The plain steps of a turn, by the time that each exceeds. Only short ones are much slower at the start of a turn.
TURN_PLAIN_STEPS = ((150, 2), (5, 3), (0, 5))
MIN_TURN_S = 0.05
MAX_PLAIN_STEPS = 40
MAX_WAITED_PERIODS = 4  # how long to wait for a kind of step that may never come

WINDOW_PLAIN_STEPS = 4
STEADY_STEP_MS = 10  # a longer step varies less within a window than between windows, so two are enough
MANY_TENSORS = 100  # with more, a step has so many events that two steps average them well
LONG_STEP_MS = 30  # and one does, if it is also too long for a single interruption to matter
STANDS_OUT_RATIO = 2.5
FREE_WINDOW_BUDGETS = 1.5  # one optimizer's, for the whole run; beyond these, windows take time from the timed rounds
MAX_LATE_LINE_WINDOWS = 3
MANY_EVENTS = 60_000
TINY_EVENT_MS = 0.025
MAX_MARKED_EVENTS = 15_000  # in a step; with more, telling each line's ops takes too long
MIN_TINY_OPS_STEP_MS = 60  # a shorter step has no time for so many events

# Watching ends at the first of these (steps, seconds) that has passed in both, unless there is reason to go on.
ENOUGH_WATCHED = ((256, 0.0), (32, 1.5), (6, 8.0))
MIN_WATCHED = 6
MAX_WATCHED = 5000
MAX_WATCH_S = 30.0
COMPILING_STEPS = 2  # the slowest steps do not count as time spent watching
REGULAR_REFRESHES = 3
IRREGULAR_REFRESHES = 20
WATCH_EXTENSION = 1.25
LOOK_AHEAD_S = 2.0
MAX_SETTLING_S = 120.0  # at the pace of the first steps; it is far less if they get cheaper


def rounds_are_enough(completed: int, budgets_spent: float, of_them_free: float = 0) -> bool:
    """Return whether timing can end. `of_them_free` are budgets that windows spent, and that do not count."""
    needed = MIN_ROUNDS if budgets_spent > SLOW_RUN_FACTOR else USUAL_MIN_ROUNDS
    return budgets_spent - of_them_free > 1 and completed >= needed


def _plain_ms(samples: Sequence[Sample], schedules: Sequence[Schedule]) -> list[float]:
    return [sample.ms for sample in samples if is_plain(sample.due, schedules)]


def turn_plain_steps(samples: Sequence[Sample], schedules: Sequence[Schedule]) -> int:
    fastest_ms = min(_plain_ms(samples, schedules), default=0)
    return next(steps for least_ms, steps in TURN_PLAIN_STEPS if fastest_ms >= least_ms)


def _has_every_kind(samples: Sequence[Sample], schedules: Sequence[Schedule], plain_wanted: int) -> bool:
    return len(_plain_ms(samples, schedules)) >= plain_wanted and covers((sample.due for sample in samples), schedules)


def _can_be_skipped_to(schedule: Schedule) -> bool:
    return schedule.source == "options" and schedule.period > 1


def _has_waited_too_long(samples: Sequence[Sample], schedules: Sequence[Schedule], plain_wanted: int) -> bool:
    waits = [plain_wanted + 1 if _can_be_skipped_to(schedule) else schedule.period for schedule in schedules]
    return len(samples) >= max(MAX_WAITED_PERIODS * sum(waits), 3 * plain_wanted)


def turn_is_over(samples: Sequence[Sample], schedules: Sequence[Schedule], elapsed_s: float) -> bool:
    """Return whether a turn has its plain steps and each refresh, or has waited long enough for them."""
    plain_wanted = turn_plain_steps(samples, schedules)
    if elapsed_s <= MIN_TURN_S and len(_plain_ms(samples, schedules)) < MAX_PLAIN_STEPS:
        return False
    return _has_every_kind(samples, schedules, plain_wanted) or _has_waited_too_long(samples, schedules, plain_wanted)


def parts_to_skip(samples: Sequence[Sample], schedules: Sequence[Schedule], after_steps: int) -> list[int]:
    """Return the built-in parts that should now skip to a refresh: those of the period that was seen least."""
    movable = {index: schedule for index, schedule in enumerate(schedules) if _can_be_skipped_to(schedule)}
    if not movable:
        return []
    # Of equals the shortest, or a rare refresh could be moved onto a frequent one every time, and never seen apart.
    refreshes = Counter(index for sample in samples for index in sample.due)
    chosen = min(movable, key=lambda index: (refreshes[index], movable[index].period))
    # The wait grows, or the skips could fall into step with another refresh, and hide it or the gaps in it.
    wait = after_steps + refreshes[chosen]
    if len(samples) < wait or any(chosen in sample.due for sample in samples[-wait:]):
        return []
    return [schedule.part for schedule in movable.values() if schedule.period == movable[chosen].period]


def window_plain_steps(schedules: Sequence[Schedule], tensors: int, step_ms: float) -> int:
    wanted = WINDOW_PLAIN_STEPS if step_ms < STEADY_STEP_MS else 2
    if tensors > MANY_TENSORS:
        wanted = 1 if step_ms > LONG_STEP_MS else 2
    return min([wanted, *(max(2, schedule.period - 1) for schedule in schedules if schedule.period > 1)])


def window_is_complete(samples: Sequence[Sample], schedules: Sequence[Schedule], plain_wanted: int) -> bool:
    """Return whether a window has its plain steps and each refresh, or has waited long enough for them."""
    if not samples or _has_waited_too_long(samples, schedules, plain_wanted):
        return bool(samples)
    if all(schedule.regular for schedule in schedules):
        return _has_every_kind(samples, schedules, plain_wanted)
    # The profiler slows plain steps, so only a step that stands out from the others here is surely a refresh.
    later = samples[1:]  # the first is slow for being the first
    times = [sample.ms - sample.waited_ms for sample in later]
    refreshed = {index for sample in later for index in sample.due}
    saw_each = all(index in refreshed for index, schedule in enumerate(schedules) if schedule.refresh_share)
    return len(times) > plain_wanted and saw_each and max(times) > STANDS_OUT_RATIO * min(times)


def is_worth_observing(step: int, samples: Sequence[Sample], schedules: Sequence[Schedule], plain_wanted: int) -> bool:
    """Return False for a step that is sure to be one plain step more than is wanted."""
    refreshed = {index for sample in samples for index in sample.due}

    def may_refresh(index: int, schedule: Schedule) -> bool:
        if _can_be_skipped_to(schedule):
            return index not in refreshed
        return not schedule.regular or (schedule.period > 1 and step % schedule.period == schedule.offset)

    return len(_plain_ms(samples, schedules)) < plain_wanted or any(map(may_refresh, itertools.count(), schedules))


@dataclass(frozen=True)
class WindowPlan:
    """How many windows to record: a few in the first rounds, and the rest spread over the same time as the turns."""

    least: int
    least_within_budgets: float
    most: int
    share_of_turns: float
    budgets_for_all: float  # one optimizer's, divided among those that take turns

    def wants_another(self, taken: int, spent_s: float, turns_s: float, budget_s: float, optimizers: int) -> bool:
        if taken < self.least:
            return spent_s < self.least_within_budgets * budget_s
        allowed_s = min(self.share_of_turns * turns_s, self.budgets_for_all * budget_s / optimizers)
        return taken < self.most and spent_s < allowed_s


LIGHT_WINDOWS = WindowPlan(least=2, least_within_budgets=2.0, most=12, share_of_turns=1.0, budgets_for_all=2.0)
LINE_WINDOWS = WindowPlan(least=2, least_within_budgets=1.0, most=6, share_of_turns=0.5, budgets_for_all=1.0)


def has_many_tiny_ops(events: int, ms: float) -> bool:
    """Return whether a step has so many small calls that profiling it fully takes minutes and gigabytes."""
    return events > MANY_EVENTS and ms < TINY_EVENT_MS * events


def seconds_watched(step_seconds: Sequence[float]) -> float:
    """Return the time spent watching, without the slowest steps, which may have compiled."""
    return sum(sorted(step_seconds)[:-COMPILING_STEPS])


def watched_as_usual(steps: int, seconds: float) -> bool:
    """Return whether an optimizer has been watched long enough, unless there is reason to go on."""
    return any(steps >= enough_steps and seconds >= enough_s for enough_steps, enough_s in ENOUGH_WATCHED)


def steps_to_watch(schedules: Sequence[Schedule], watched: int, suspects_more: bool = False) -> int:
    """Return the steps to watch in all: more than `watched` while a refresh is too rare to trust its period."""
    is_unsure = suspects_more or any(
        0 < schedule.refreshes_seen < (REGULAR_REFRESHES if schedule.regular else IRREGULAR_REFRESHES)
        for schedule in schedules
    )
    return math.ceil(WATCH_EXTENSION * watched) if is_unsure and watched < MAX_WATCHED else watched
