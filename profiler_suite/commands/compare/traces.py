"""`compare` on traces: two files, or two folders or archives of ranks."""

import math
from collections.abc import Iterator

from profiler_suite import text
from profiler_suite.analysis.trace_result import AnalyzedTrace
from profiler_suite.commands.compare.trace_changes import TraceCosts, add_trace_changes, mean_costs
from profiler_suite.commands.compare.trace_costs import ComparableCosts
from profiler_suite.commands.inspect.cycles import longest_cycle
from profiler_suite.errors import InputError
from profiler_suite.results.comparison import Comparison, StepChange
from profiler_suite.results.inspection import TraceResult

MAX_NOTED_WARNINGS = 6


def diff_traces(result: Comparison, base: list[AnalyzedTrace], new: list[AnalyzedTrace]) -> None:
    (base, base_choice), (new, new_choice) = longest_cycle(base), longest_cycle(new)
    result.notes += [f"{side}: {choice}." for side, choice in (("Base", base_choice), ("New", new_choice)) if choice]
    base, new = _paired(result, base, new)
    both = [*base, *new]
    on_device = {bool(one.result.device_total_us) for one in both}
    if len(on_device) > 1:
        raise InputError("only some of the traces have device events; compare CPU traces, or GPU traces")
    has_steps = all(_comparable(one).per_step for one in both)

    def costs(one: AnalyzedTrace) -> TraceCosts:
        return (has_steps and _comparable(one).per_step) or _comparable(one).whole

    by_shape = all(_comparable(one).has_shapes for one in both)
    add_trace_changes(result, mean_costs(list(map(costs, base))), mean_costs(list(map(costs, new))), by_shape)
    assert result.step is not None
    steps = [min(_comparable(one).steps for one in side) for side in (base, new)]
    result.steps_seen, result.step.name = ((steps[0], steps[1]), "step") if has_steps else (None, "recording")
    for change in result.optimizer_steps:
        pairs = zip(base, new, strict=False)
        change.caveats = list(dict.fromkeys(one for a, b in pairs for one in _caveats(change, a.result, b.result)))
    if len(base) == len(new) > 1:
        result.ranks = [
            StepChange(
                name=f"rank {before.result.rank}",
                base_ms=costs(before).ms,
                new_ms=costs(after).ms,
                communication_ms=(costs(before).communication_ms, costs(after).communication_ms),
                exposed_communication_ms=(costs(before).exposed_ms, costs(after).exposed_ms),
            )
            for before, after in zip(base, new, strict=True)
        ]
    unit = f"per step ({steps[0]} and {steps[1]} steps)" if has_steps else "for the whole recordings"
    result.notes.append(
        f"Times are {'device' if any(on_device) else 'self CPU'} time {unit}, under the profiler. "
        "Two traces say nothing about noise, so there is no verdict."
    )
    for label, side in (("Base", base), ("New", new)):
        doubts = [warning for one in side for warning in one.result.warnings]
        result.notes += [f"{label}: {doubt}." for doubt in list(dict.fromkeys(doubts))[:MAX_NOTED_WARNINGS]]


def _caveats(change: StepChange, base: TraceResult, new: TraceResult) -> Iterator[str]:
    names = change.base_name or change.name, change.name
    steps = [
        step
        for trace, name in zip((base, new), names, strict=True)
        for step in trace.optimizer_steps
        if step.name == name
    ]
    if len(steps) < 2:
        return
    for side, step in zip(("base", "new"), steps, strict=True):
        if step.is_lower_bound:
            yield f"the {side} trace lacks some of its kernels, so its time there is too low"
        if step.period is None and step.refresh_ms is not None:
            yield f"the {side} window cannot tell its period, so its refresh is weighted as it fell"
    if (steps[0].refresh_ms is None) != (steps[1].refresh_ms is None):
        yield "only one window holds a refresh, and the other may have missed it"
    if change.calls and not math.isclose(*change.calls, rel_tol=0.01):
        each = " and ".join(map(text.count, change.calls))
        yield f"a step holds {each} of its calls, so the two traces' steps may not be the same thing"


def _comparable(one: AnalyzedTrace) -> ComparableCosts:
    assert isinstance(one.extracted, ComparableCosts)
    return one.extracted


def _paired(
    result: Comparison, base: list[AnalyzedTrace], new: list[AnalyzedTrace]
) -> tuple[list[AnalyzedTrace], list[AnalyzedTrace]]:
    if len(base) == len(new) == 1:
        return base, new
    before, after = _by_rank(base, result.base), _by_rank(new, result.new)
    if len(before) != len(after) and all(side[0].result.world_size == len(side) for side in (base, new)):
        result.notes.append(f"The jobs have {len(base):,} and {len(new):,} ranks. Each figure is a mean over ranks.")
        return base, new
    shared = sorted(before.keys() & after.keys())
    if not shared:
        raise InputError(f"{result.base} and {result.new} have no rank in common; name one trace of each")
    alone = list(map(str, sorted(before.keys() ^ after.keys())))
    result.notes += [f"Each figure is a mean over {len(shared):,} ranks."] * (len(shared) > 1)
    result.notes += [f"Ranks that only one side has are left out: {text.listed(alone, 8)}."] * bool(alone)
    return [before[rank] for rank in shared], [after[rank] for rank in shared]


def _by_rank(side: list[AnalyzedTrace], name: str) -> dict[int, AnalyzedTrace]:
    ranks = {one.result.rank: one for one in side if one.result.rank is not None}
    if len(ranks) < len(side):
        problem = "several traces that are not the ranks of one job" if len(side) > 1 else "a trace with no rank"
        raise InputError(f"{name} holds {problem}; name one trace on each side")
    return ranks
