"""The rule for steps that get slower and slower.

Noise raises some steps and spares others, so a steady rise in the fastest step of each stretch is not noise.
"""

import itertools
import statistics
from collections.abc import Sequence
from typing import NamedTuple, TypeVar

from profiler_suite import text
from profiler_suite.results.common import Finding

T = TypeVar("T")

STRETCHES = 10
MIN_GROWTH = 1.15
MIN_TREND = 0.85
PROBE_MIN_TREND = 0.3
EARLY_STRETCHES, EARLY_STRETCH_STEPS = 8, 3
MIN_TREND_FROM_START = 0.78
BEYOND_ANY_NOISE = 3  # the growth that no machine's changing speed explains
MIN_FURTHER_GROWTH = 1.1


class TimedStep(NamedTuple):
    step: int
    ms: float
    probe_ms: float = 1.0  # of other work at that moment, which slows with the machine and not with the optimizer


Rise = tuple[TimedStep, TimedStep]


def trend(values: Sequence[float]) -> float:
    """Kendall's tau against time: 1 when every value is above all earlier ones."""
    return statistics.fmean(
        (later > earlier) - (later < earlier) for earlier, later in itertools.combinations(values, 2)
    )


def equal_parts(steps: Sequence[T], count: int) -> list[Sequence[T]]:
    edges = [len(steps) * number // count for number in range(count + 1)]
    return [steps[start:stop] for start, stop in itertools.pairwise(edges)]


def _fastest(steps: Sequence[TimedStep], count: int) -> list[TimedStep]:
    return [min(stretch, key=lambda step: step.ms) for stretch in equal_parts(steps, count)]


def _machine_slowdown(plain: Sequence[TimedStep]) -> float:
    """Only a machine that itself slowed steadily can explain a steady rise."""
    probes = [statistics.median(step.probe_ms for step in stretch) for stretch in equal_parts(plain, STRETCHES)]
    return max(1.0, min(probes[-2:]) / min(probes[:2])) if trend(probes) > PROBE_MIN_TREND else 1.0


def _rise_while_timed(plain: Sequence[TimedStep]) -> Rise | None:
    fastest = _fastest(plain, STRETCHES)
    has_grown = fastest[-1].ms >= MIN_GROWTH * _machine_slowdown(plain) * fastest[0].ms
    return (fastest[0], fastest[-1]) if has_grown and trend([step.ms for step in fastest]) >= MIN_TREND else None


def _rise_from_the_start(watched: Sequence[TimedStep], plain: Sequence[TimedStep]) -> Rise | None:
    """By the time that it is timed, a step has grown so long that its further growth may be lost in the noise."""
    if len(watched) < EARLY_STRETCHES * EARLY_STRETCH_STEPS:
        return None
    early, late = _fastest(watched, EARLY_STRETCHES), _fastest(plain, EARLY_STRETCHES)
    last = min(late[-2:], key=lambda step: step.ms)
    growth = last.ms / early[0].ms
    early_ms = [s.ms for s in early]
    late_ms = [s.ms for s in late]
    if trend(early_ms) < MIN_TREND_FROM_START or last.ms < MIN_FURTHER_GROWTH * statistics.median(early_ms[-3:]):
        return None
    is_steady = trend(early_ms + late_ms) >= MIN_TREND_FROM_START and trend(late_ms) > 0
    has_grown = growth >= MIN_GROWTH * _machine_slowdown(plain)
    return (early[0], last) if growth >= BEYOND_ANY_NOISE or (is_steady and has_grown) else None


def drift(
    plain: Sequence[TimedStep], step_ms: float | None = None, watched: Sequence[TimedStep] = ()
) -> Finding | None:
    """`watched` are the steady steps before the timed ones."""
    rise = (_rise_while_timed(plain) or _rise_from_the_start(watched, plain)) if len(plain) >= STRETCHES else None
    if rise is None:
        return None
    first, last = rise
    per_step = (last.ms - first.ms) / (last.step - first.step)
    return Finding(
        id="drift",
        message=f"Steps get slower by {text.duration(per_step)} each: from {text.duration(first.ms)} at step "
        f"{first.step} to {text.duration(last.ms)} at step {last.step}. The figures hold only for these steps.",
        remedy="Look for a list, a cache or an autograd graph that grows with every step.",
        saving_ms=min(last.ms - first.ms, step_ms or last.ms),
        changes_results=False,
        evidence={"ms_per_step": per_step, "growth": last.ms / first.ms},
    )
