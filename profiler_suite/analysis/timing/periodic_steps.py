"""Finding strict beats in a series: in how often an op is called at each step, or in how long each step takes."""

from collections.abc import Sequence

import numpy as np

PeriodicSteps = frozenset[int]  # the positions on it

MAX_BEATS = 6  # in one op's calls; more would fit any series
MIN_AMONG_SEVERAL = 3  # two positions are a beat only if they are all there is
SPIKE_RATIO = 1.5
MIN_SPIKES = 4
SPIKES_BEYOND_CHANCE = 12  # so many on a beat need only stand above the others' median
RARE_SPIKE_RATIO = 3
RARE_MIN_SHARE = 0.04  # what a beat must add to the mean step
RARE_ANCHORS, RARE_PERIODS = 5, 100  # how many spikes, and distances from each, are tried


def periods_in_calls(calls: Sequence[int]) -> list[PeriodicSteps]:
    """Beats that together explain every call beyond the usual number, or none."""
    excess = (np.array(calls) - min(calls[len(calls) // 2 :])).clip(min=0)
    at = np.flatnonzero(excess)
    if len(at) < 2 or len(at) == len(calls) - at[0]:  # more calls from some step on are a new phase
        return []
    # The number of calls may depend on the data, as an iteration's does. Then only the steps must be explained.
    for exactly in (True, False):
        if beats := _explain(excess, exactly):
            return beats
    # The first refresh often has a rule of its own.
    later = _explain(
        np.where(np.arange(len(excess)) > at[0], excess, 0), exactly=False, lone_at_least=MIN_AMONG_SEVERAL
    )
    return [later[0] | {int(at[0])}] if len(later) == 1 else []


def _explain(excess: np.ndarray, exactly: bool, lone_at_least: int = 2) -> list[PeriodicSteps]:
    left = excess.copy()
    beats = list[range]()
    while left.any():
        first, *later = np.flatnonzero(left).tolist()
        allowed = left if exactly else excess
        periods = (step - first for step in (later if exactly else np.flatnonzero(excess).tolist()) if step > first + 1)
        period = next((period for period in periods if allowed[first::period].all()), None)
        if period is None or len(beats) == MAX_BEATS:
            return []
        left[first::period] = left[first::period] - left[first::period].min() if exactly else 0
        beats.append(range(first, len(excess), period))
    at_least = lone_at_least if len(beats) == 1 else MIN_AMONG_SEVERAL
    return [frozenset(beat) for beat in beats] if all(len(beat) >= at_least for beat in beats) else []


def period_in_times(
    times: Sequence[float],
    expected: Sequence[float],
    ratio: float = SPIKE_RATIO,
    min_spikes: int = MIN_SPIKES,
    only_period: int | None = None,
) -> PeriodicSteps | None:
    """The shortest beat on which steps take far longer than `expected`. Noise does not keep a strict beat."""
    ms = np.array(times)
    usual_ms = np.array(expected).clip(min=1e-9)
    slowdown = ms / usual_ms
    extra_ms = ms - usual_ms
    for period in range(2, len(ms) // min_spikes + 1):
        if only_period not in (None, period):
            continue
        padded = np.pad(extra_ms, (0, -len(ms) % period), constant_values=np.inf)
        offset = int(padded.reshape(-1, period).min(axis=0).argmax())
        on_beat = np.arange(len(ms)) % period == offset
        if extra_ms[on_beat].min() <= 0:
            continue
        others = np.quantile(slowdown[~on_beat], 0.5 if on_beat.sum() >= SPIKES_BEYOND_CHANCE else 0.75, method="lower")
        limit = ratio * others
        # Work that falls on another refresh adds as much time as ever, but a smaller share of it.
        if extra_ms[on_beat].min() > (limit - 1) * usual_ms.min() and (slowdown[on_beat] > limit).sum() >= min_spikes:
            return frozenset(np.flatnonzero(on_beat).tolist())
    return None


def rare_period(ms: np.ndarray, known_at: int | None = None) -> range | None:
    """A beat of spikes in a long run, whose untimed steps are NaN. One is `known_at` a position from its ops."""
    if np.isnan(ms).all():
        return None
    extra_ms = ms - (usual_ms := np.nanmedian(ms))
    spikes = np.flatnonzero(ms > RARE_SPIKE_RATIO * usual_ms)
    largest = spikes[np.argsort(-ms[spikes], kind="stable")]
    for anchor in largest[:RARE_ANCHORS].tolist() if known_at is None else [known_at]:
        for period in np.unique(np.abs(spikes - anchor))[:RARE_PERIODS].tolist():
            beat = range(anchor % period, len(ms), period) if period > 1 else range(0)
            timed = np.flatnonzero(~np.isnan(ms[beat])) * beat.step + beat.start
            if not len(timed) or not np.isin(timed, spikes).all():
                continue
            # A few spikes keep a beat by chance, unless no other step comes near them.
            stands_alone = extra_ms[timed].min() > RARE_SPIKE_RATIO * np.nanmax(np.delete(extra_ms, beat), initial=0)
            enough = (MIN_AMONG_SEVERAL if stands_alone else MIN_SPIKES + 1) - 2 * (known_at is not None)
            if len(timed) >= enough and extra_ms[timed].min() > RARE_MIN_SHARE * usual_ms * period:
                return beat
    return None
