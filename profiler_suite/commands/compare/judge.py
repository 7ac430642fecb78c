"""The verdict on one optimizer, and on a whole run. `compare` and `gate` differ only in how they get the ratio."""

import math
from collections.abc import Iterable
from dataclasses import dataclass

from profiler_suite import text
from profiler_suite.analysis.ratios import Ratio, is_too_wide, pairs_to_tell, time_verdict
from profiler_suite.commands.compare.changes import op_changes, phase_changes
from profiler_suite.errors import InputError
from profiler_suite.results.analysis import OptimizerResult
from profiler_suite.results.common import Memory, Sameness, Timing
from profiler_suite.results.comparison import OptimizerComparison, Verdict

MIN_PAIRS = 4
MEMORY_SLACK_BYTES = 64  # a few wrapped scalars
_WORST_FIRST: tuple[Verdict, ...] = ("regressed", "inconclusive", "improved", "unchanged")


@dataclass(frozen=True)
class Limits:
    time_tolerance: float = 0.10
    memory_tolerance: float = 0.05
    max_step_ms: float | None = None
    max_memory_bytes: int | None = None
    same_results: bool = False

    def __post_init__(self) -> None:
        for name, limit in vars(self).items():
            if limit is not None and math.isnan(limit):  # nothing is above it, so everything would pass
                raise InputError(f"{name} is not a number; give a limit, or leave it out")
        if min(self.time_tolerance, self.memory_tolerance) < 0:
            raise InputError("tolerances must be 0 or more; write 10% as 0.1")


def overall(verdicts: Iterable[Verdict]) -> Verdict:
    return min(verdicts, key=_WORST_FIRST.index, default="inconclusive")


def gate_is_over(verdict: Verdict, pairs: int, budget_spent: float) -> bool:
    return budget_spent > 1 or (pairs >= MIN_PAIRS and verdict != "inconclusive")


def what_would_tell(ratios: list[float], tolerance: float, spent_s: float, threads: int) -> str:
    """For a gate whose budget ran out before its time ratio gave a verdict."""
    ended = f"the budget ended after {len(ratios)} pairs of processes"
    steadier = "a quieter machine or --set measure.threads=1" if threads > 1 else "a quieter machine"
    if (needed := pairs_to_tell(ratios, tolerance)) is None:
        return f"{ended}, and a larger --budget alone would hardly tell; try {steadier}, or another --time-tolerance"
    needed = max(needed, MIN_PAIRS)
    budget_s = 10 * math.ceil(spent_s * needed / len(ratios) / 10)
    return f"{ended}, and about {needed} may tell; try --budget {budget_s}, or {steadier}"


def judge(
    name: str,
    base: OptimizerResult | None,
    new: OptimizerResult | None,
    ratio: Ratio | None,
    limits: Limits,
    new_scale: float = 1.0,
) -> OptimizerComparison:
    """`ratio` is None where time cannot be judged."""
    result = OptimizerComparison(name=name, verdict="inconclusive")
    base_works = base is not None and base.status == "ok"
    if new is None or new.status != "ok" or new.time is None or new.memory is None:
        problem = "is missing from the new run"
        if new is not None:
            problem = f"failed: {new.error}" if new.status == "failed" else f"is {new.status}: {new.error}"
        result.reasons = [f"it {problem}"]
        if base_works or base is None:
            result.verdict = "regressed"
        else:
            result.reasons.append("it did not work in the base either")
        return result
    result.new_ms = new.time.amortized_ms
    result.new_ci_ms = new.time.amortized_ci_ms
    result.new_memory = new.memory
    judged = _budgets(new.time, new.memory, limits)
    if base is None or not base_works or base.time is None or base.memory is None:
        cause = "the base lacks it" if base is None else f"it did not work in the base ({base.error})"
        judged.append(
            ("inconclusive", f"{cause}, so there is nothing to hold it against; measure a base in which it works")
        )
    else:
        result.base_ms = base.time.amortized_ms
        result.base_memory = base.memory
        result.base_ci_ms = base.time.amortized_ci_ms
        judged.append(_time(result, ratio, limits.time_tolerance))
        if all(any(finding.id == "leak" for finding in side.findings) for side in (base, new)):
            judged.append(("inconclusive", "memory grows on both sides, so it cannot be compared"))
        else:
            judged += _memory(result, base.memory, new.memory, limits.memory_tolerance)
        if base.ops and new.ops:
            result.op_calls = sum(op.calls for op in base.ops), sum(op.calls for op in new.ops)
            result.phases, result.ops = phase_changes(base, new, new_scale), op_changes(base, new, new_scale)
    result.verdict = overall(verdict for verdict, _ in judged)
    result.reasons = [reason for _, reason in sorted(judged, key=lambda pair: _WORST_FIRST.index(pair[0])) if reason]
    return result


def judge_results(result: OptimizerComparison, found: Sameness, limits: Limits) -> None:
    result.take_sameness(found)
    if limits.same_results and not found.same_results:
        changed = found.same_results is False
        result.verdict = overall([result.verdict, "regressed" if changed else "inconclusive"])
        result.reasons.append(f"the same results are required, and {'they changed' if changed else 'did not show'}")


def _time(result: OptimizerComparison, ratio: Ratio | None, tolerance: float) -> tuple[Verdict, str]:
    if ratio is None:
        return "inconclusive", "time was not judged"
    result.time_ratio = ratio.value
    result.time_ratio_ci = (ratio.low, ratio.high)
    verdict = time_verdict(ratio, tolerance)
    if is_too_wide(ratio.low, ratio.high):  # then only its nearer end says anything
        return verdict, {
            "regressed": f"a step takes at least {text.times(ratio.low)} as long",
            "improved": f"a step takes at most {text.times(ratio.high)} as long",
            "inconclusive": "the times vary too much, so it cannot tell which side is slower",
        }.get(verdict, "")
    if verdict == "inconclusive":
        return verdict, f"the time ratio may be anywhere from {ratio.low:.2f} to {ratio.high:.2f}"
    return verdict, f"a step takes {text.times(ratio.value)} as long" * (verdict != "unchanged")


def _memory(result: OptimizerComparison, base: Memory, new: Memory, tolerance: float) -> list[tuple[Verdict, str]]:
    judged: list[tuple[Verdict, str]] = []
    ratios: list[float | None] = []
    for what, before, after in (
        ("state", base.state_bytes, new.state_bytes),
        ("peak", base.peak_bytes, new.peak_bytes),
    ):
        if before is None or after is None:
            continue
        ratios.append(after / before if before else None if after > MEMORY_SLACK_BYTES else 1.0)
        change = f"{what} memory went from {text.size(before)} to {text.size(after)}"
        if after - before > max(tolerance * before, MEMORY_SLACK_BYTES):
            judged.append(("regressed", change))
        elif before - after > max(tolerance * before, MEMORY_SLACK_BYTES):
            judged.append(("improved", change))
    if known := [ratio for ratio in ratios if ratio is not None]:
        result.memory_ratio = max(known) if max(known) > 1 else min(known)
    return judged


def _budgets(time: Timing, memory: Memory, limits: Limits) -> list[tuple[Verdict, str]]:
    judged: list[tuple[Verdict, str]] = []
    if limits.max_step_ms is not None and time.amortized_ci_ms[1] > limits.max_step_ms:
        is_over = time.amortized_ci_ms[0] > limits.max_step_ms
        reason = f"a step of {text.duration(time.amortized_ms)} {'is' if is_over else 'may be'} over the budget"
        judged.append(("regressed" if is_over else "inconclusive", f"{reason} of {text.duration(limits.max_step_ms)}"))
    used = max(memory.state_bytes, memory.peak_bytes or 0)
    if limits.max_memory_bytes is not None and used > limits.max_memory_bytes:
        judged.append(
            ("regressed", f"{text.size(used)} is over the memory budget of {text.size(limits.max_memory_bytes)}")
        )
    return judged
