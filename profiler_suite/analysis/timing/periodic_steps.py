"""Find the steps that recur with a strict period, from how often an op is called or how long each step takes.

There are two searches in times, since each fails at the other's job. `period_in_times` tries every period on a few
hundred steps, and so finds spikes that are smaller than the machine's pauses. `rare_period` tries only the distances
from the largest spikes: its run may have 100,000 steps, and every period would let in those that skip untimed steps.
"""

from collections.abc import Sequence

import numpy as np

PeriodicSteps = frozenset[int]  # their positions

MAX_PERIODS_IN_CALLS = 6  # of one op; more would fit any series
MIN_AMONG_SEVERAL = 3  # two steps make a period only if they are all there is
MIN_SHARE_OF_MEAN_STEP = 0.04  # what periodic work must add, to matter
SPIKE_RATIO = 1.5
MIN_SPIKES = 4
SPIKES_BEYOND_CHANCE = 12  # so many periodic ones need only stand above the other steps' median
RARE_SPIKE_RATIO = 3
RARE_ANCHORS = 5  # how many of the largest spikes are tried
RARE_PERIODS = 100  # and how many distances from each


def periods_in_calls(calls: Sequence[int]) -> list[PeriodicSteps]:
    """Return the periods that together explain every call beyond the usual number; empty if none do."""
    excess = (np.array(calls) - min(calls[len(calls) // 2 :])).clip(min=0)
    at = np.flatnonzero(excess)
    if len(at) < 2 or len(at) == len(calls) - at[0]:  # more calls from some step on are a new phase
        return []
    # The number of calls may depend on the data, as an iteration's does. Then only the steps must be explained.
    if periods := _explain(excess, exactly=True) or _explain(excess, exactly=False):
        return periods
    # The first refresh often has a rule of its own.
    excess[at[0]] = 0
    later = _explain(excess, exactly=False)
    return [later[0] | {int(at[0])}] if len(later) == 1 and len(later[0]) >= MIN_AMONG_SEVERAL else []


def _explain(excess: np.ndarray, exactly: bool) -> list[PeriodicSteps]:
    """Cover the steps that have excess calls with periods. With `exactly`, their calls must add up too."""
    left = excess.copy()
    allowed = left if exactly else excess
    periods = list[PeriodicSteps]()
    while left.any():
        first = int(np.flatnonzero(left)[0])
        distances = (step - first for step in np.flatnonzero(allowed).tolist() if step > first + 1)
        period = next((distance for distance in distances if allowed[first::distance].all()), None)
        if period is None or len(periods) == MAX_PERIODS_IN_CALLS:
            return []
        left[first::period] = left[first::period] - left[first::period].min() if exactly else 0
        periods.append(frozenset(range(first, len(excess), period)))
    return periods if len(periods) == 1 or all(len(steps) >= MIN_AMONG_SEVERAL for steps in periods) else []


def slowest_offset(ms: np.ndarray, period: int) -> int:
    """Return the offset, within the period, at which even the fastest step is slowest."""
    padded = np.pad(ms, (0, -len(ms) % period), constant_values=np.inf)
    return int(padded.reshape(-1, period).min(axis=0)[: len(ms)].argmax())


def period_in_times(
    times: Sequence[float],
    expected: Sequence[float],
    ratio: float = SPIKE_RATIO,
    min_spikes: int = MIN_SPIKES,
    only_period: int | None = None,
) -> PeriodicSteps | None:
    """Return the steps of the shortest period at which steps take far longer than `expected`. Noise has no period."""
    ms = np.array(times)
    usual_ms = np.array(expected).clip(min=1e-9)
    slowdown = ms / usual_ms
    extra_ms = ms - usual_ms
    for period in range(2, len(ms) // min_spikes + 1):
        if only_period not in (None, period):
            continue
        is_due = np.arange(len(ms)) % period == slowest_offset(extra_ms, period)
        if extra_ms[is_due].min() <= 0:
            continue
        others = np.quantile(slowdown[~is_due], 0.5 if is_due.sum() >= SPIKES_BEYOND_CHANCE else 0.75, method="lower")
        limit = ratio * others
        # Work that falls on another refresh adds as much time as ever, but a smaller share of it.
        if extra_ms[is_due].min() > (limit - 1) * usual_ms.min() and (slowdown[is_due] > limit).sum() >= min_spikes:
            return frozenset(np.flatnonzero(is_due).tolist())
    return None


def rare_period(ms: np.ndarray, known_at: int | None = None) -> range | None:
    """Return the periodic spikes of a long run, whose untimed steps are NaN. The ops may show one, `known_at`."""
    if np.isnan(ms).all():
        return None
    usual_ms = np.nanmedian(ms)
    extra_ms = ms - usual_ms
    spikes = np.flatnonzero(ms > RARE_SPIKE_RATIO * usual_ms)
    largest = spikes[np.argsort(-ms[spikes], kind="stable")]
    for anchor in largest[:RARE_ANCHORS].tolist() if known_at is None else [known_at]:
        for period in np.unique(np.abs(spikes - anchor))[:RARE_PERIODS].tolist():
            due = range(anchor % period, len(ms), period) if period > 1 else range(0)
            timed = np.flatnonzero(~np.isnan(ms[due])) * due.step + due.start
            if not len(timed) or not np.isin(timed, spikes).all():
                continue
            # A few spikes are periodic by chance, unless no other step comes near them.
            stands_alone = extra_ms[timed].min() > RARE_SPIKE_RATIO * np.nanmax(np.delete(extra_ms, due), initial=0)
            enough = MIN_AMONG_SEVERAL if stands_alone else MIN_SPIKES + 1
            if known_at is not None:
                enough -= 2
            if len(timed) >= enough and extra_ms[timed].min() > MIN_SHARE_OF_MEAN_STEP * usual_ms * period:
                return due
    return None
