"""Rules about a run as a whole: steps that get slower, and compiling that never ends.

Noise raises some steps and spares others, so a rise in the fastest step of each segment of a run is not noise.
"""

import itertools
import statistics
from collections.abc import Sequence
from typing import NamedTuple, TypeVar

from profiler_suite import text
from profiler_suite.analysis.timing.annealing import has_changed
from profiler_suite.analysis.timing.iterations import Activity, IterationGroup, Recompiles
from profiler_suite.results.common import Finding

T = TypeVar("T")

BEYOND_ANY_NOISE = 3  # the growth that no machine's changing speed explains
# For `drift`:
SEGMENTS = 10
MIN_GROWTH = 1.15
MIN_TREND = 0.85
PROBE_MIN_TREND = 0.3
EARLY_SEGMENTS = 8
EARLY_SEGMENT_STEPS = 3
MIN_TREND_FROM_START = 0.78
MIN_FURTHER_GROWTH = 1.1
# For `late_slowdown`:
LATE_SEGMENTS = 40
MIN_GROUPS_IN_SEGMENT = 5
MIN_SEGMENTS_EACH_SIDE = 2
MIN_LATE_GROWTH = 1.5
MIN_SHARE_OF_ITERATION = 0.1
# For `changing_refreshes`:
ANNEALING_SEGMENTS = 5
MIN_ANNEALING_STEPS = 10
_PARTS = {
    Activity.OPTIMIZER: "The optimizer's step",
    Activity.FORWARD: "The forward pass",
    Activity.BACKWARD: "The backward pass",
    Activity.CLIPPING: "Clipping",
    Activity.REST: "The time outside the passes and the optimizer",
}


class TimedStep(NamedTuple):
    """A step's number and its time."""

    step: int
    ms: float
    probe_ms: float = 1.0  # of other work at that moment, which slows with the machine and not with the optimizer


Rise = tuple[TimedStep, TimedStep]


def _trend(values: Sequence[float]) -> float:
    """Return Kendall's tau against time: 1 when every value is above all earlier ones."""
    pairs = itertools.combinations(values, 2)
    return statistics.fmean((later > earlier) - (later < earlier) for earlier, later in pairs)


def _segments(steps: Sequence[T], count: int) -> list[Sequence[T]]:
    edges = [len(steps) * number // count for number in range(count + 1)]
    return [steps[start:stop] for start, stop in itertools.pairwise(edges)]


def _fastest(steps: Sequence[TimedStep], count: int) -> list[TimedStep]:
    return [min(segment, key=lambda step: step.ms) for segment in _segments(steps, count)]


def _machine_slowdown(plain: Sequence[TimedStep]) -> float:
    """Return by how much the machine slowed, if it did so steadily. Only that can explain a steady rise."""
    probes = [statistics.median(step.probe_ms for step in segment) for segment in _segments(plain, SEGMENTS)]
    return max(1.0, min(probes[-2:]) / min(probes[:2])) if _trend(probes) > PROBE_MIN_TREND else 1.0


def _rise_while_timed(plain: Sequence[TimedStep]) -> Rise | None:
    fastest = _fastest(plain, SEGMENTS)
    has_grown = fastest[-1].ms >= MIN_GROWTH * _machine_slowdown(plain) * fastest[0].ms
    return (fastest[0], fastest[-1]) if has_grown and _trend([step.ms for step in fastest]) >= MIN_TREND else None


def _rise_from_the_start(warm_up: Sequence[TimedStep], plain: Sequence[TimedStep]) -> Rise | None:
    """Look for a rise since the warm-up. Once a step has grown long, its further growth may be lost in noise."""
    if len(warm_up) < EARLY_SEGMENTS * EARLY_SEGMENT_STEPS:
        return None
    early, late = _fastest(warm_up, EARLY_SEGMENTS), _fastest(plain, EARLY_SEGMENTS)
    last = min(late[-2:], key=lambda step: step.ms)
    growth = last.ms / early[0].ms
    early_ms = [step.ms for step in early]
    late_ms = [step.ms for step in late]
    if _trend(early_ms) < MIN_TREND_FROM_START or last.ms < MIN_FURTHER_GROWTH * statistics.median(early_ms[-3:]):
        return None
    is_steady = _trend(early_ms + late_ms) >= MIN_TREND_FROM_START and _trend(late_ms) > 0
    has_grown = growth >= MIN_GROWTH * _machine_slowdown(plain)
    return (early[0], last) if growth >= BEYOND_ANY_NOISE or (is_steady and has_grown) else None


def drift(
    plain: Sequence[TimedStep], step_ms: float | None = None, warm_up: Sequence[TimedStep] = ()
) -> Finding | None:
    """Detect steps that get steadily slower. `warm_up` are the steady steps before the timed, `plain` ones."""
    rise = (_rise_while_timed(plain) or _rise_from_the_start(warm_up, plain)) if len(plain) >= SEGMENTS else None
    if rise is None:
        return None
    first, last = rise
    per_step = (last.ms - first.ms) / (last.step - first.step)
    return Finding(
        id="drift",
        message=f"Steps get slower by {text.duration(per_step)} each: from {text.duration(first.ms)} at step "
        f"{first.step} to {text.duration(last.ms)} at step {last.step}. The figures hold only for these steps.",
        remedy="Look for a list, a cache or an autograd graph that grows with every step.",
        saving_ms=min(last.ms, step_ms or statistics.fmean(step.ms for step in plain)) * (1 - first.ms / last.ms),
        changes_results=False,
        evidence={"ms_per_step": per_step, "growth": last.ms / first.ms},
    )


def late_slowdown(groups: Sequence[IterationGroup]) -> Finding | None:
    """Detect a part of the iteration that becomes slower and stays so. The other parts tell if the machine did."""
    count = min(LATE_SEGMENTS, len(groups) // MIN_GROUPS_IN_SEGMENT)
    if count < 4 * MIN_SEGMENTS_EACH_SIDE:
        return None
    segments = _segments(groups, count)
    levels = {part: [min(group.fastest_ms[part] for group in segment) for segment in segments] for part in _PARTS}
    by_part = (_slowdown(part, levels, [segment[0].step for segment in segments]) for part in _PARTS)
    return max(filter(None, by_part), key=lambda finding: finding.saving_ms or 0, default=None)


def _slowdown(part: Activity, levels: dict[Activity, list[float]], steps: list[int]) -> Finding | None:
    """Judge one part. `levels` are each part's fastest times in the segments that begin at `steps`."""
    times = levels[part]
    margin = MIN_SEGMENTS_EACH_SIDE
    onsets = range(margin, len(times) - margin + 1)
    onset = next((n for n in onsets if min(times[n:]) > MIN_LATE_GROWTH * statistics.median(times[:n]) > 0), None)
    if onset is None:
        return None
    before = {name: statistics.median(ms[:onset]) for name, ms in levels.items()}
    after = {name: min(ms[-margin:]) for name, ms in levels.items()}
    growth = after[part] / before[part]
    added_ms = after[part] - before[part]
    machine = max([1.0, *(after[name] / ms for name, ms in before.items() if ms and name != part)])
    is_large = added_ms >= MIN_SHARE_OF_ITERATION * sum(before.values())
    if not is_large or growth < min(BEYOND_ANY_NOISE, MIN_LATE_GROWTH * machine):
        return None
    return Finding(
        id="drift",
        message=f"{_PARTS[part]} slows down from about step {steps[onset]:,}: from {text.duration(before[part])} "
        f"to {text.duration(after[part])} at the end.",
        remedy=f"To profile the slow steps, skip the first {steps[-margin]}. Look for work that starts late, for "
        "something that grows with every step, or on a CPU for denormal numbers.",
        saving_ms=sum(ms - before[part] for ms in times[onset:]) / len(times),  # over the whole run, as its means are
        evidence={
            "from_step": steps[onset],
            "growth": growth,
            "ms_per_step": added_ms / (steps[-1] - steps[onset - 1]),
        },
        outside_optimizer=part != Activity.OPTIMIZER,
    )


def changing_refreshes(turns: Sequence[TimedStep], limit_ms: float) -> Finding | None:
    """Detect irregular refreshes that become rarer or more frequent. They are the `turns` that take over `limit_ms`."""
    if len(turns) < ANNEALING_SEGMENTS * MIN_ANNEALING_STEPS:
        return None
    early, *_, late = _segments(turns, ANNEALING_SEGMENTS)
    if not has_changed(*([(int(turn.ms > limit_ms), 0) for turn in segment] for segment in (early, late))):
        return None
    early_share, late_share = (statistics.fmean(turn.ms > limit_ms for turn in segment) for segment in (early, late))
    early_ms, late_ms = (statistics.fmean(turn.ms for turn in segment) for segment in (early, late))
    return Finding(
        id="drift",
        message=f"Its refreshes become {'rarer' if late_share < early_share else 'more frequent'} as it goes on. "
        f"Up to step {early[-1].step:,}, {text.percent(early_share)} of the steps hold one, and a step takes "
        f"{text.duration(early_ms)}; from step {late[0].step:,}, {text.percent(late_share)} and "
        f"{text.duration(late_ms)}. The other figures are means over the whole run.",
        remedy="In a longer run, expect the later cost.",
        evidence={"early_ms": early_ms, "late_ms": late_ms, "growth": late_ms / early_ms},
    )


def recompiles(compiled: Recompiles) -> Finding | None:
    """Detect `torch.compile` compiling again after start-up."""
    if not compiled.steps:
        return None
    return Finding(
        id="recompiles",
        message=f"`torch.compile` compiles again after start-up, in {compiled.steps:,} of "
        f"{text.plural(compiled.of_steps, 'step')}, for {text.duration(compiled.ms)} in all. "
        "At its limit of recompilations it stops compiling that function.",
        remedy="Run with `TORCH_LOGS=recompiles` to see what changes. Make a learning rate or a beta that a schedule "
        "sets a tensor, and pad inputs to a few shapes or compile with `dynamic=True`.",
        changes_results=False,
        evidence={"steps": compiled.steps, "of_steps": compiled.of_steps, "total_ms": compiled.ms},
    )
