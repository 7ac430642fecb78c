"""How much slower one side is than the other, with an interval. All arithmetic is on logarithms."""

import math
import statistics
from collections.abc import Sequence
from dataclasses import dataclass

from profiler_suite.results.common import Timing
from profiler_suite.results.comparison import Verdict

# A gate looks at its interval after every pair of processes, so each look must be stricter than 95%.
GATE_CONFIDENCE = 0.99
# A few pairs can agree by luck; processes running equal code differ by at least this much.
MIN_PAIR_DEVIATION = 0.01
# On a shared machine, 24 runs of equal work spread 1.21 times after the probe's correction. For the ratio of two
# runs that is a deviation of 7%, and this margin at 95%.
RUN_TO_RUN_MARGIN = 0.14
# The probe is a matrix product and the optimizer is not, so this share of its correction is in doubt.
PROBE_DOUBT = 0.75


@dataclass(frozen=True)
class Ratio:
    value: float
    low: float
    high: float

    @classmethod
    def around(cls, log_value: float, margin: float) -> "Ratio":
        return cls(math.exp(log_value), math.exp(log_value - margin), math.exp(log_value + margin))


def paired_ratio(ratios: Sequence[float], confidence: float = GATE_CONFIDENCE) -> Ratio:
    """Student's interval over at least two independent ratios."""
    from scipy.special import stdtrit

    logs = [math.log(ratio) for ratio in ratios]
    deviation = max(statistics.stdev(logs), MIN_PAIR_DEVIATION)
    quantile = float(stdtrit(len(logs) - 1, (1 + confidence) / 2))
    return Ratio.around(statistics.fmean(logs), quantile * deviation / math.sqrt(len(logs)))


def stored_ratio(base: Timing, new: Timing, base_probe_ms: float, new_probe_ms: float) -> Ratio:
    correction = math.log(new_probe_ms / base_probe_ms)
    within = [
        math.log(t.amortized_ci_ms[1] / max(t.amortized_ci_ms[0], 1e-3 * t.amortized_ms)) / 2 for t in (base, new)
    ]
    margin = math.hypot(*within, RUN_TO_RUN_MARGIN, PROBE_DOUBT * correction)
    return Ratio.around(math.log(new.amortized_ms / base.amortized_ms) - correction, margin)


def time_verdict(ratio: Ratio, tolerance: float) -> Verdict:
    if ratio.low > 1 + tolerance:
        return "regressed"
    if ratio.high > 1 + tolerance:
        return "inconclusive"
    if ratio.value >= 1 - tolerance:
        return "unchanged"
    return "improved" if ratio.high < 1 else "inconclusive"


def lower_quartile(values: Sequence[float]) -> float:
    """Other work on the machine only ever adds time, so the fast steps say most about the code."""
    return sorted(values)[len(values) // 4]
