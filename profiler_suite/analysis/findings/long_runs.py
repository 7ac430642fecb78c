"""Rules about a training run as a whole: compiling that never ends, and a slowdown that starts late."""

import statistics
from collections.abc import Sequence

from profiler_suite import text
from profiler_suite.analysis.findings.drift import BEYOND_ANY_NOISE, equal_parts
from profiler_suite.analysis.timing.iterations import Activity, IterationGroup, Recompiles
from profiler_suite.results.common import Finding

GROUPS, MIN_GROUP_STRETCHES = 40, 5
MIN_GROUPS_EACH_SIDE = 2
MIN_GROWTH = 1.5
MIN_SHARE_OF_ITERATION = 0.1
_PARTS = {
    Activity.OPTIMIZER: "The optimizer's step",
    Activity.FORWARD: "The forward pass",
    Activity.BACKWARD: "The backward pass",
    Activity.CLIPPING: "Clipping",
    Activity.REST: "The time outside the passes and the optimizer",
}


def recompiles(seen: Recompiles) -> Finding | None:
    if not seen.steps:
        return None
    return Finding(
        id="recompiles",
        message=f"`torch.compile` compiles again after start-up, in {seen.steps:,} of "
        f"{text.plural(seen.of_steps, 'step')}, for {text.duration(seen.ms)} in all. "
        "At its limit of recompilations it stops compiling that function.",
        remedy="Run with `TORCH_LOGS=recompiles` to see what changes. Make a learning rate or a beta that a schedule "
        "sets a tensor, and pad inputs to a few shapes or compile with `dynamic=True`.",
        saving_ms=seen.ms / seen.of_steps,
        changes_results=False,
        evidence={"steps": seen.steps, "of_steps": seen.of_steps, "total_ms": seen.ms},
    )


def late_slowdown(stretches: Sequence[IterationGroup]) -> Finding | None:
    """A part whose fastest iterations become slower and stay so. The other parts tell if the machine did."""
    count = min(GROUPS, len(stretches) // MIN_GROUP_STRETCHES)
    if count < 4 * MIN_GROUPS_EACH_SIDE:
        return None
    groups = equal_parts(stretches, count)
    levels = {part: [min(one.fastest_ms[part] for one in group) for group in groups] for part in _PARTS}
    found = (_slowdown(part, levels, [group[0].step for group in groups]) for part in _PARTS)
    return max(filter(None, found), key=lambda finding: finding.saving_ms or 0, default=None)


def _slowdown(part: Activity, levels: dict[Activity, list[float]], steps: list[int]) -> Finding | None:
    own = levels[part]
    least = MIN_GROUPS_EACH_SIDE
    onsets = range(least, len(own) - least + 1)
    onset = next((n for n in onsets if min(own[n:]) > MIN_GROWTH * statistics.median(own[:n]) > 0), None)
    if onset is None:
        return None
    before = {name: statistics.median(ms[:onset]) for name, ms in levels.items()}
    after = {name: min(ms[-least:]) for name, ms in levels.items()}
    growth = after[part] / before[part]
    added_ms = after[part] - before[part]
    machine = max([1.0, *(after[name] / ms for name, ms in before.items() if ms and name != part)])
    if growth < min(BEYOND_ANY_NOISE, MIN_GROWTH * machine) or added_ms < MIN_SHARE_OF_ITERATION * sum(before.values()):
        return None
    return Finding(
        id="drift",
        message=f"{_PARTS[part]} slows down from about step {steps[onset]:,}: from {text.duration(before[part])} "
        f"to {text.duration(after[part])} at the end.",
        remedy=f"Profile the slow steps with `--skip {steps[-least]}`. Look for work that starts late, for something "
        "that grows with every step, or on a CPU for denormal numbers.",
        saving_ms=added_ms,
        evidence={
            "from_step": steps[onset],
            "growth": growth,
            "ms_per_step": added_ms / (steps[-1] - steps[onset - 1]),
        },
        outside_optimizer=part != Activity.OPTIMIZER,
    )
