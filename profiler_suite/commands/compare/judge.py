"""The verdict on one optimizer, and on a whole run. `compare` and `gate` differ only in how they get the ratio."""

import math
from collections import Counter
from collections.abc import Iterable
from dataclasses import dataclass

from profiler_suite import text
from profiler_suite.analysis.ratios import Ratio, is_too_wide, time_verdict
from profiler_suite.commands.compare.changes import line_changes, op_changes, phase_changes
from profiler_suite.errors import InputError
from profiler_suite.results.analysis import OptimizerResult, Parameter
from profiler_suite.results.common import Memory, Timing
from profiler_suite.results.comparison import OptimizerComparison, Verdict

SAME_RESULTS_REQUIRED = "the same results are required"
WIDE_INTERVAL = ("the time ratio may be anywhere", "the times vary too much")  # how such reasons begin
MEMORY_SLACK_BYTES = 64  # a few wrapped scalars
_WORST_FIRST: tuple[Verdict, ...] = ("regressed", "inconclusive", "improved", "unchanged")

_Judgement = tuple[Verdict, str]  # with its reason


@dataclass(frozen=True)
class Limits:
    """The tolerances, as fractions, and the budgets that a new run is held to."""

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
    """Return the worst of the verdicts."""
    return min(verdicts, key=_WORST_FIRST.index, default="inconclusive")


def workload_difference(base: list[Parameter], new: list[Parameter]) -> str | None:
    """Describe how the tensors that the two sides stepped differ. Return None if they do not."""
    before, after = _tensor_counts(base), _tensor_counts(new)
    base_dtypes, new_dtypes = (" and ".join(sorted({dtype for _, dtype in counts})) for counts in (before, after))
    if base_dtypes != new_dtypes:
        return f"dtype is {base_dtypes} in the base and {new_dtypes} in the new one"
    differing = sorted(key for key in before | after if before[key] != after[key])
    counted = [f"{text.shape(key[0])}: {before[key]} against {after[key]}" for key in differing[:3]]
    return f"their shapes differ (tensors of {'; '.join(counted)})" if differing else None


def _tensor_counts(parameters: list[Parameter]) -> Counter[tuple[tuple[int, ...], str]]:
    counts = Counter[tuple[tuple[int, ...], str]]()
    for parameter in parameters:
        counts[parameter.shape, parameter.dtype] += parameter.count
    return counts


def judge(
    name: str,
    base: OptimizerResult | None,
    new: OptimizerResult | None,
    ratio: Ratio | None,
    limits: Limits,
    new_scale: float = 1.0,
) -> OptimizerComparison:
    """Judge an optimizer's time and memory, and list the phases and ops that changed.

    `ratio` is None where time cannot be judged. `new_scale` corrects the new side's op times for the machine's speed.
    """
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
    result.waited_share = max(side.time.waited_share for side in (base, new) if side and side.time)
    result.new_ms = new.time.amortized_ms
    result.new_ci_ms = new.time.amortized_ci_ms
    result.new_memory = new.memory
    judged = _judge_budgets(new.time, new.memory, limits)
    if base is None or not base_works or base.time is None or base.memory is None:
        cause = "the base lacks it" if base is None else f"it did not work in the base ({base.error})"
        judged.append(
            ("inconclusive", f"{cause}, so there is nothing to hold it against; measure a base in which it works")
        )
    else:
        result.base_ms = base.time.amortized_ms
        result.base_memory = base.memory
        result.base_ci_ms = base.time.amortized_ci_ms
        judged.append(_judge_time(result, ratio, limits.time_tolerance))
        if all(any(finding.id == "leak" for finding in side.findings) for side in (base, new)):
            judged.append(("inconclusive", "memory grows on both sides, so it cannot be compared"))
        else:
            judged += _judge_memory(result, base.memory, new.memory, limits.memory_tolerance)
        if base.ops and new.ops:
            result.op_calls = sum(op.calls for op in base.ops), sum(op.calls for op in new.ops)
            result.phases, result.ops = phase_changes(base, new, new_scale), op_changes(base, new, new_scale)
            result.lines = line_changes(base, new, new_scale)
    result.verdict = overall(verdict for verdict, _ in judged)
    result.reasons = [reason for _, reason in sorted(judged, key=lambda pair: _WORST_FIRST.index(pair[0])) if reason]
    return result


def _judge_time(result: OptimizerComparison, ratio: Ratio | None, tolerance: float) -> _Judgement:
    if ratio is None:
        return "inconclusive", "time was not judged"
    result.time_ratio = ratio.value
    result.time_ratio_ci = (ratio.low, ratio.high)
    verdict = time_verdict(ratio, tolerance)
    if is_too_wide(ratio.low, ratio.high):  # then only its nearer end says anything
        return verdict, {
            "regressed": f"a step takes at least {text.times(ratio.low)} as long",
            "improved": f"a step takes at most {text.times(ratio.high)} as long",
            "inconclusive": f"{WIDE_INTERVAL[1]}, so it cannot tell which side is slower",
        }.get(verdict, "")
    if verdict == "inconclusive":
        return verdict, f"{WIDE_INTERVAL[0]} from {ratio.low:.2f} to {ratio.high:.2f}"
    return verdict, "" if verdict == "unchanged" else f"a step takes {text.times(ratio.value)} as long"


def _judge_memory(result: OptimizerComparison, base: Memory, new: Memory, tolerance: float) -> list[_Judgement]:
    judged: list[_Judgement] = []
    ratios = []
    for what, before, after in (
        ("state", base.state_bytes, new.state_bytes),
        ("peak", base.peak_bytes, new.peak_bytes),
    ):
        if before is None or after is None:
            continue
        ratios.append(after / before if before else 1.0 if after <= MEMORY_SLACK_BYTES else math.inf)
        change = f"{what} memory went from {text.size(before)} to {text.size(after)}"
        if abs(after - before) > max(tolerance * before, MEMORY_SLACK_BYTES):
            judged.append(("regressed" if after > before else "improved", change))
    if ratios and math.inf not in ratios:  # growth from nothing has no ratio
        result.memory_ratio = max(ratios) if max(ratios) > 1 else min(ratios)
    return judged


def _judge_budgets(time: Timing, memory: Memory, limits: Limits) -> list[_Judgement]:
    judged: list[_Judgement] = []
    if limits.max_step_ms is not None and time.amortized_ci_ms[1] > limits.max_step_ms:
        is_over = time.amortized_ci_ms[0] > limits.max_step_ms and not time.is_busy
        reason = f"a step of {text.duration(time.amortized_ms)} {'is' if is_over else 'may be'} over the budget"
        judged.append(("regressed" if is_over else "inconclusive", f"{reason} of {text.duration(limits.max_step_ms)}"))
    used = max(memory.state_bytes, memory.peak_bytes or 0)
    if limits.max_memory_bytes is not None and used > limits.max_memory_bytes:
        judged.append(
            ("regressed", f"{text.size(used)} is over the memory budget of {text.size(limits.max_memory_bytes)}")
        )
    return judged
