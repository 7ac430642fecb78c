"""When an optimizer refreshes in a whole training run. Turns count from 1, and an untimed one's time is NaN.

Profiled turns tell a refresh by its ops, and what it costs. The times of all others then confirm or refute a period.
"""

import math
import statistics
from collections.abc import Collection, Mapping
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from profiler_suite.analysis.timing.iterations import STARTUP_STEPS
from profiler_suite.analysis.timing.periods import MIN_AMONG_SEVERAL, RARE_SPIKE_RATIO, rare_period
from profiler_suite.results.analysis import Schedule

MIN_EXTRA_RATIO = 2  # a refresh that adds fewer plain steps' time cannot be told from noise
MAX_MISSED_SHARE = 0.25  # of a period's turns
MIN_EXPLAINED_SHARE = 0.6  # of all spikes, by a period
MIN_SPIKE_MS = 1
MIN_SPIKES_SHARE = 0.15  # of the optimizer's time, to be worth a profile
MIN_TIMED = 8
MIN_FAST_SHARE = 0.2
RECENT_TURNS = 50
SEARCH_TURNS = 20


class ProfiledTurn(NamedTuple):
    """A turn's time under the profiler, and whether its ops show a refresh."""

    ms: float
    is_refresh: bool


class RunTimes(NamedTuple):
    """The times of an optimizer's turns."""

    ms: np.ndarray
    observed_ms: Mapping[int, float]  # of those that were profiled or traced instead
    first_ms: float


@dataclass(frozen=True)
class RunSchedule:
    """A refresh's schedule. Where it is irregular, the turns that take longer than `limit_ms` hold one."""

    schedule: Schedule
    limit_ms: float = math.inf


def extra_ms(profiled: Collection[ProfiledTurn]) -> float | None:
    """Return what a refresh adds to a profiled turn, if both kinds were profiled."""
    plain, refresh = ([turn.ms for turn in profiled if turn.is_refresh == kind] for kind in (False, True))
    return max(0.0, statistics.median(refresh) - statistics.median(plain)) if plain and refresh else None


def schedule_in_run(
    window: Schedule, profiled: Mapping[int, ProfiledTurn], times: RunTimes, stated: Collection[int]
) -> RunSchedule:
    """Correct the window's schedule. `stated` are the periods that the optimizer's options suggest."""
    ms = _after_start_up(times.ms)
    timed = ms[~np.isnan(ms)]
    if not len(timed):
        return RunSchedule(window)
    if (added_ms := extra_ms(profiled.values())) is None:
        due = rare_period(ms)
        is_found = due and _explains(due, ms, math.sqrt(np.median(timed) * np.nanmin(ms[due])))
        return RunSchedule(_regular(due) if due and is_found else window)
    plain_ms = min(float(np.quantile(timed, 0.1)), *(turn.ms for turn in profiled.values() if not turn.is_refresh))
    if added_ms <= MIN_EXTRA_RATIO * plain_ms:
        return RunSchedule(window)
    limit_ms = math.sqrt(plain_ms * (plain_ms + added_ms))
    seen = [number for number, turn in profiled.items() if turn.is_refresh]
    if window.period > 1 and window.known and window.regular:
        if _keeps_its_period(window, ms, min(profiled), math.sqrt(plain_ms * limit_ms), limit_ms):
            return RunSchedule(window)
    elif len(seen) == 1 and (due := _period_through(seen[0], ms, limit_ms, times.first_ms, stated)):
        return RunSchedule(_regular(due))
    usual_ms = statistics.median(turn.ms for turn in profiled.values() if not turn.is_refresh)
    others = [
        slowed_ms > usual_ms + added_ms / 3 for turn, slowed_ms in times.observed_ms.items() if turn not in profiled
    ]
    count = len(seen) + sum(others) + int((timed > limit_ms).sum())
    watched = len(profiled) + len(others) + len(timed)
    share = count / watched
    irregular = Schedule(
        period=max(2, round(1 / share)),
        refresh_share=share,
        regular=False,
        known=count >= MIN_AMONG_SEVERAL,
        refreshes_seen=count,
        watched_steps=watched,
        ops=window.ops,
    )
    return RunSchedule(irregular, limit_ms)


def _after_start_up(ms: np.ndarray) -> np.ndarray:
    return np.where(np.arange(len(ms)) < STARTUP_STEPS, np.nan, ms)


def _regular(due: range) -> Schedule:
    return Schedule(period=due.step, offset=(due.start + 1) % due.step, refresh_share=1 / due.step, source="time")


def _explains(due: range, ms: np.ndarray, limit_ms: float) -> bool:
    """Whether a period holds most of the spikes. Among many random ones, a few lie evenly by chance."""
    return bool((ms[due] > limit_ms).sum() >= MIN_EXPLAINED_SHARE * (ms > limit_ms).sum())


def _keeps_its_period(schedule: Schedule, ms: np.ndarray, since: int, missed_ms: float, limit_ms: float) -> bool:
    turns = np.arange(1, len(ms) + 1)
    due_ms = ms[(turns % schedule.period == schedule.offset) & (turns >= since) & ~np.isnan(ms)]
    if len(due_ms):
        return bool((due_ms < missed_ms).mean() <= MAX_MISSED_SHARE)
    return bool((ms[since:] > limit_ms).sum() < MIN_AMONG_SEVERAL)


def _period_through(
    turn: int, ms: np.ndarray, limit_ms: float, first_ms: float, stated: Collection[int]
) -> range | None:
    """Return the positions of a period that a profiled refresh lies on. It needs three refreshes, or an option."""
    padded = np.pad(ms, (0, max(0, turn - len(ms))), constant_values=np.nan)
    found = rare_period(padded, turn - 1)
    for period in (*stated, *([found.step] if found else ())):
        due = range((turn - 1) % period, len(ms), period)
        refreshes = 1 + int((ms[due] > limit_ms).sum()) + (due.start == 0 and first_ms > limit_ms)
        is_stated = period in stated and turn % period <= 1
        if (is_stated or refreshes >= MIN_AMONG_SEVERAL) and not (ms[due] <= limit_ms).any():
            return due if is_stated or _explains(due, ms, limit_ms) else None
    return None


class Search(NamedTuple):
    """Turns that are worth profiling, for a refresh that adds `extra_ms`, or a plain step that takes `under_ms`."""

    turns: range
    extra_ms: float = math.inf
    under_ms: float = 0.0


def next_search(ms: np.ndarray, now: int, window_end: int) -> Search | None:
    """Return where a kind of step that the window lacks may come next, after turn `now`."""
    ms = _after_start_up(ms)
    timed = ms[~np.isnan(ms)]
    if len(timed) < MIN_TIMED:
        return None
    soon = range(now + 1, now + 1 + SEARCH_TURNS)
    early_ms = float(np.median(timed[max(0, (~np.isnan(ms[:window_end])).sum() - MIN_TIMED) :][: 2 * MIN_TIMED]))
    fast_ms = float(np.quantile(timed[-RECENT_TURNS:], MIN_FAST_SHARE))
    if early_ms > max(RARE_SPIKE_RATIO * fast_ms, MIN_SPIKE_MS):
        return Search(soon, under_ms=(early_ms + fast_ms) / 2)
    usual_ms = float(np.median(timed))
    least_ms = max(RARE_SPIKE_RATIO * usual_ms, usual_ms + MIN_SPIKE_MS)
    spikes = np.flatnonzero(ms > max(least_ms, timed.max() / RARE_SPIKE_RATIO))
    if (ms[spikes] - usual_ms).sum() <= MIN_SPIKES_SHARE * timed.sum():
        return None
    added_ms = float(np.median(ms[spikes])) - usual_ms
    turns = (spikes + 1).tolist()
    if len(turns) == 1:  # the first step counts as step 0 or as step 1
        return Search(_next_multiple(turns[0], turns[0] - 1, now, length=2), added_ms)
    period = math.gcd(*np.diff(turns[-MIN_AMONG_SEVERAL:]).tolist())
    is_periodic = period > 1 and not (ms[spikes[-1] % period :: period][-MIN_AMONG_SEVERAL:] < least_ms).any()
    return Search(_next_multiple(turns[-1], period, now, length=1) if is_periodic else soon, added_ms)


def stated_search(period: int, window_end: int, profiled_ms: float) -> Search:
    """Return where the first refresh after the window falls, if an option that suggests this period is one."""
    return Search(_next_multiple(0, period, window_end, length=2), max(2 * MIN_SPIKE_MS, profiled_ms))


def _next_multiple(turn: int, period: int, now: int, length: int) -> range:
    first = turn + period * ((now - turn) // period + 1)
    return range(first, first + length)
