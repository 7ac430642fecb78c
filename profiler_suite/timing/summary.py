"""From timed steps to a step time with an interval. Rounds are the samples: steps of one turn are not independent."""

import math
import statistics
from collections.abc import Callable, Sequence

from profiler_suite.results.analysis import Sample, Schedule, Turn
from profiler_suite.results.common import Timing

CONFIDENCE = 0.95
STARTUP_MIN_MS = 100
STARTUP_RATIO = 5

Cost = Callable[[Sample], float]
Typical = Callable[[list[float]], float]


def amortize(plain_ms: float, refresh_ms: float | None, refresh_share: float) -> float:
    return plain_ms if refresh_ms is None else (1 - refresh_share) * plain_ms + refresh_share * refresh_ms


def median_interval(values: Sequence[float]) -> tuple[float, float]:
    """From order statistics, which assume nothing about the noise. Below six values it is the whole range."""
    ordered, n, dropped = sorted(values), len(values), 0
    while 2 * sum(math.comb(n, k) for k in range(dropped + 2)) / 2**n <= 1 - CONFIDENCE:
        dropped += 1
    return ordered[dropped], ordered[-1 - dropped]


def _by_round(
    turns: Sequence[Turn], schedule: Schedule, cost: Cost, typical: Typical
) -> tuple[float, float | None, list[float]]:
    """The plain and refresh time over all rounds, and each round's amortized time."""
    # Irregular refreshes may be of several sizes, and a median would drop the rare large ones.
    of_refreshes = typical if schedule.regular else statistics.fmean
    plain_samples = [[cost(s) for s in turn.samples if not s.refresh] for turn in turns]
    refresh_samples = [[cost(s) for s in turn.samples if s.refresh] for turn in turns]
    plain = [typical(values) if values else None for values in plain_samples]
    refresh = [of_refreshes(values) if values else None for values in refresh_samples]
    plain_seen, refresh_seen = [ms for ms in plain if ms is not None], [ms for ms in refresh if ms is not None]
    refresh_ms = statistics.median(refresh_seen) if refresh_seen else None
    if refresh_seen and not schedule.regular:
        refresh_ms = statistics.fmean(ms for values in refresh_samples for ms in values)
    plain_ms = statistics.median(plain_seen or refresh_seen)
    rounds = [
        amortize(plain_ms if p is None else p, refresh_ms if r is None else r, schedule.refresh_share)
        for p, r in zip(plain, refresh, strict=True)
    ]
    return plain_ms, refresh_ms, rounds


def round_times(turns: Sequence[Turn], schedule: Schedule, typical: Typical = statistics.median) -> list[float]:
    return _by_round(turns, schedule, lambda sample: sample.ms, typical)[2]


def summarize(
    turns: Sequence[Turn], schedule: Schedule, warm_up_ms: Sequence[float] = (), cost: Cost = lambda sample: sample.ms
) -> Timing:
    plain_ms, refresh_ms, rounds = _by_round(turns, schedule, cost, statistics.median)
    share = schedule.refresh_share
    amortized = amortize(plain_ms, refresh_ms, share)
    low, high = median_interval(rounds)
    doubt = 0.0
    if not schedule.regular and refresh_ms is not None:  # the frequency is an estimate too
        doubt = 2 * share * math.sqrt((1 - share) / schedule.refreshes_seen) * abs(refresh_ms - plain_ms)
    steady_limit = max(STARTUP_MIN_MS, STARTUP_RATIO * max(plain_ms, refresh_ms or 0))
    return Timing(
        plain_ms=plain_ms,
        refresh_ms=refresh_ms,
        amortized_ms=amortized,
        amortized_ci_ms=(max(0.0, min(low, amortized) - doubt), max(high, amortized) + doubt),
        total_s=sum(sample.ms for turn in turns for sample in turn.samples) / 1000,
        first_step_ms=warm_up_ms[0] if warm_up_ms else None,
        startup_ms=sum(ms for ms in warm_up_ms if ms > steady_limit) if warm_up_ms else None,
    )
