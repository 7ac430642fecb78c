"""95% intervals of times and ratios that were measured over a few rounds."""

import math
import statistics
from collections.abc import Sequence

import numpy as np

CONFIDENCE = 0.95
# All deviations are of logarithms. Few rounds can agree by luck, so they are pooled with some of a usual spread.
USUAL_DEVIATION = 0.08
USUAL_ROUNDS = 3
OUTLIER_DEVIATIONS = 3  # a median hardly moves with a round that lies further out, so that one counts as this far
MAD_TO_DEVIATION = 1.48
MEDIAN_VARIANCE = math.pi / 2  # over that of a mean
# What all the rounds of one run share, and so cannot show: its place in memory, and that minute's clock speed.
RUN_DEVIATION = 0.04
LASTING_SHARE = 0.5  # what changes from round to round also changes more slowly, by this share of that deviation
# Short times depend on caches and on waking threads, and so change far more with the machine's other users.
SHORT_MS = 1.5
SHORT_MARGIN = 0.6
MIN_ROUNDS_FOR_ORDER = 6  # the range of fewer holds their median less often than wanted


def _margin(values: Sequence[float], between_runs: bool) -> float:
    """Return the factor within which the median stays of another run's, or else of this run's true one."""
    from scipy.special import stdtrit  # slow to import, and `inspect` never needs it

    distances = np.log(np.maximum(values, 1e-9))
    distances = np.abs(distances - np.median(distances))
    limit = OUTLIER_DEVIATIONS * max(USUAL_DEVIATION, MAD_TO_DEVIATION * float(np.median(distances)))
    freedom = USUAL_ROUNDS + len(values) - 1
    variance = (USUAL_ROUNDS * USUAL_DEVIATION**2 + float((distances.clip(max=limit) ** 2).sum())) / freedom
    error = MEDIAN_VARIANCE * variance / len(values)
    if between_runs:
        error = 2 * (error + LASTING_SHARE**2 * variance + RUN_DEVIATION**2)
    return math.exp(float(stdtrit(freedom, (1 + CONFIDENCE) / 2)) * math.sqrt(error))


def short_margin(ms: float) -> float:
    """Return the part of a time's margin, as a logarithm, that it has only for being short."""
    return SHORT_MARGIN / math.hypot(1, ms / SHORT_MS)


def next_run_interval(ms: float, by_round: Sequence[float]) -> tuple[float, float]:
    """Return the interval in which another run would find a time that this one put at `ms`."""
    margin = math.exp(math.hypot(math.log(_margin(by_round, between_runs=True)), short_margin(ms)))
    return ms / margin, ms * margin


def median_interval(ratios: Sequence[float]) -> tuple[float, float]:
    """Return the interval of the median ratio: from order statistics, which suit any noise, where there are enough."""
    from scipy.special import bdtr

    ordered = sorted(ratios)
    if len(ordered) < MIN_ROUNDS_FOR_ORDER:
        margin = _margin(ordered, between_runs=False)
        median = statistics.median(ordered)
        return min(ordered[0], median / margin), max(ordered[-1], median * margin)
    at_most_below = bdtr(np.arange(1, len(ordered) // 2 + 1), len(ordered), 0.5)
    dropped = int(np.count_nonzero(at_most_below <= (1 - CONFIDENCE) / 2))
    return ordered[dropped], ordered[-1 - dropped]
