"""What changed between two traces, or two sets of ranks."""

import math
import statistics
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, TypeVar

from profiler_suite import text
from profiler_suite.analysis.ranks import rank_ranges
from profiler_suite.analysis.trace_result import AnalyzedTrace
from profiler_suite.commands.compare.changes import MIN_TIME_CHANGE, CostKey, Costs, changes, larger_total_ms, summed
from profiler_suite.commands.compare.trace_costs import ComparableCosts, OptimizerCosts, TraceCosts
from profiler_suite.commands.inspect.reading import longest_cycle
from profiler_suite.errors import InputError
from profiler_suite.results.comparison import Change, Comparison, StepChange
from profiler_suite.results.inspection import TraceResult

# How those notes begin that are no warnings.
FUSED_NOTE = "The optimizer work that is fused into the backward pass"
MEAN_NOTE = "Each figure is a mean over"
BASIS_NOTE = "Times are"
MAX_NOTED_WARNINGS = 6
MIN_KERNEL_CHANGE = 0.05  # a kernel's time repeats far better than a CPU op's
MIN_SHOWN_SHARE = 0.0005
MIN_MOVED_SHARE = 0.05

T = TypeVar("T", TraceCosts, OptimizerCosts)


def diff_traces(result: Comparison, base: list[AnalyzedTrace], new: list[AnalyzedTrace]) -> None:
    """Add to `result` what changed, as means over ranks. The traces must have been analyzed with `comparable_costs`."""
    base, new = _pair_ranks(result, base, new)
    on_device = {bool(trace.result.device_total_us) for trace in base + new}
    if len(on_device) > 1:
        raise InputError("only some of the traces have device events; compare CPU traces, or GPU traces")
    has_steps = all(_extracted(trace).per_step for trace in base + new)
    by_shape = all(_extracted(trace).has_shapes for trace in base + new)

    def costs(trace: AnalyzedTrace) -> TraceCosts:
        per_step = _extracted(trace).per_step
        return per_step if has_steps and per_step else _extracted(trace).whole

    before, after = (_mean_over_ranks(list(map(costs, side))) for side in (base, new))
    result.step = _step_change("step" if has_steps else "recording", before, after)
    has_kernels = bool(before.kernels or after.kernels)
    result.step.busy_ms = (before.busy_ms, after.busy_ms) if has_kernels else None
    min_change = MIN_KERNEL_CHANGE if has_kernels else MIN_TIME_CHANGE
    result.ops = _changes_in_time(_keyed(before.ops, by_shape), _keyed(after.ops, by_shape), min_change)
    result.kernels = _changes_in_time(before.kernels, after.kernels, min_change)
    result.optimizer_steps = list(_optimizer_changes(before, after, by_shape, has_kernels))
    pairs = list(zip(base, new, strict=False))
    for change in result.optimizer_steps:
        caveats = (caveat for old, now in pairs for caveat in _caveats(change, old.result, now.result))
        change.caveats = list(dict.fromkeys(caveats))
    if len(base) == len(new) > 1:
        result.ranks = [_step_change(f"rank {old.result.rank}", costs(old), costs(now)) for old, now in pairs]

    if before.fused_ms or after.fused_ms:
        result.notes.append(
            f"{FUSED_NOTE} went from {text.duration(before.fused_ms)} to "
            f"{text.duration(after.fused_ms)} {'a step' if has_steps else 'in all'}, with any gradients it computes."
        )

    base_steps, new_steps = (min(_extracted(trace).steps for trace in side) for side in (base, new))
    result.steps_seen = (base_steps, new_steps) if has_steps else None
    unit = f"per step ({base_steps} and {new_steps} steps)" if has_steps else "for the whole recordings"
    result.notes.append(
        f"{BASIS_NOTE} {'device' if any(on_device) else 'self CPU'} time {unit}, under the profiler. "
        "Two traces say nothing about noise, so there is no verdict."
    )
    for label, side in (("Base", base), ("New", new)):
        warnings = list(dict.fromkeys(warning for trace in side for warning in trace.result.warnings))
        result.notes += [f"{label}: {warning}." for warning in warnings[:MAX_NOTED_WARNINGS]]


def _extracted(trace: AnalyzedTrace) -> ComparableCosts:
    assert isinstance(trace.extracted, ComparableCosts)
    return trace.extracted


def _pair_ranks(
    result: Comparison, base: list[AnalyzedTrace], new: list[AnalyzedTrace]
) -> tuple[list[AnalyzedTrace], list[AnalyzedTrace]]:
    """Return the traces to compare: of one cycle, and of the ranks that both sides have, or of two whole jobs."""
    (base, base_note), (new, new_note) = longest_cycle(base), longest_cycle(new)
    result.notes += [f"{label}: {note}." for label, note in (("Base", base_note), ("New", new_note)) if note]
    if len(base) == len(new) == 1:
        return base, new
    before, after = _by_rank(base, result.base), _by_rank(new, result.new)
    if len(before) != len(after) and all(side[0].result.world_size == len(side) for side in (base, new)):
        result.notes.append(f"The jobs have {len(base):,} and {len(new):,} ranks. Each figure is a mean over ranks.")
        return base, new
    shared = sorted(before.keys() & after.keys())
    if not shared:
        raise InputError(f"{result.base} and {result.new} have no rank in common; name one trace of each")
    if len(shared) > 1:
        result.notes.append(f"{MEAN_NOTE} {len(shared):,} ranks.")
    if unpaired := before.keys() ^ after.keys():
        result.notes.append(f"Ranks that only one side has are left out: {rank_ranges(unpaired)}.")
    return [before[rank] for rank in shared], [after[rank] for rank in shared]


def _by_rank(side: list[AnalyzedTrace], name: str) -> dict[int, AnalyzedTrace]:
    ranks = {trace.result.rank: trace for trace in side if trace.result.rank is not None}
    if len(ranks) < len(side):
        problem = "several traces that are not the ranks of one job" if len(side) > 1 else "a trace with no rank"
        raise InputError(f"{name} holds {problem}; name one trace on each side")
    return ranks


def _mean_over_ranks(ranks: Sequence[TraceCosts]) -> TraceCosts:
    mean = _field_means(ranks)
    for name in dict.fromkeys(name for rank in ranks for name in rank.optimizers):
        mean.optimizers[name] = _field_means([rank.optimizers[name] for rank in ranks if name in rank.optimizers])
    return mean


def _field_means(ranks: Sequence[T]) -> T:
    means: dict[str, Any] = {}
    for name in vars(ranks[0]).keys() - {"optimizers"}:
        values = [getattr(rank, name) for rank in ranks]
        if isinstance(values[0], dict):
            means[name] = summed((item for costs in values for item in costs.items()), 1 / len(ranks))
        else:
            means[name] = statistics.fmean(values)
    return type(ranks[0])(**means)


def _keyed(costs: Costs, by_shape: bool) -> Costs:
    """Return the costs as they are, or else summed over their shapes."""
    return costs if by_shape else summed(((name, None), cost) for (name, _), cost in costs.items())


def _step_change(name: str, base: T, new: T) -> StepChange:
    return StepChange(
        name=name,
        base_ms=base.ms,
        new_ms=new.ms,
        communication_ms=(base.communication_ms, new.communication_ms),
        exposed_communication_ms=(base.exposed_ms, new.exposed_ms),
    )


def _changes_in_time(base: Costs, new: Costs, min_change: float) -> list[Change]:
    """List the changes that are large enough to show. They grew or shrank in time, whatever their calls did."""
    floor_ms = MIN_SHOWN_SHARE * larger_total_ms(base, new)
    shown = [change for change in changes(base, new, min_change) if abs(change.new_ms - change.base_ms) > floor_ms]
    for change in shown:
        if change.change in ("grew", "shrank"):
            change.change = "grew" if change.new_ms > change.base_ms else "shrank"
    return shown


def _optimizer_changes(base: TraceCosts, new: TraceCosts, by_shape: bool, has_kernels: bool) -> Iterator[StepChange]:
    for base_name, name in _pair_optimizers(base.optimizers, new.optimizers):
        old, now = base.optimizers.get(base_name), new.optimizers.get(name)
        if not (old and now):
            yield StepChange(name=name or base_name, base_ms=old.ms if old else None, new_ms=now.ms if now else None)
            continue
        change = _step_change(name, old, now)
        change.base_name = None if base_name == name else base_name
        change.calls = (old.calls, now.calls)
        change.host_ms = (old.host_ms, now.host_ms) if has_kernels else None
        if old.calls and abs(old.calls - now.calls) <= 1e-6:
            moved = _moved_out(*(_keyed(work, by_shape) for work in (old.inside, now.inside, old.outside, now.outside)))
            if abs(ms := sum(moved.values()) / old.calls) > MIN_MOVED_SHARE * max(old.ms, now.ms):
                change.moved_out_ms = ms
                change.moved = sorted((op for op in moved if moved[op] * ms > 0), key=lambda op: -abs(moved[op]))
        yield change


def _pair_optimizers(base: Mapping[str, object], new: Mapping[str, object]) -> list[tuple[str, str]]:
    """Pair optimizers by name, with "" for none. If just one went and one came, they are taken to do the same job."""
    gone, come = [name for name in base if name not in new], [name for name in new if name not in base]
    kept = [(name, name) for name in new if name in base]
    if len(gone) == len(come) == 1:
        return [*kept, (gone[0], come[0])]
    return kept + [(name, "") for name in gone] + [("", name) for name in come]


def _moved_out(was_inside: Costs, is_inside: Costs, was_outside: Costs, is_outside: Costs) -> dict[str, float]:
    """Return the time that moved out of an optimizer's step, by op. It is negative where it moved in.

    Work has moved as far as the step lost calls of it and the rest gained them, or the other way round.
    """
    moved: dict[str, float] = {}
    for key in sorted(was_inside.keys() | is_inside.keys(), key=repr):
        lost = _calls(was_inside, key) - _calls(is_inside, key)
        gained = _calls(is_outside, key) - _calls(was_outside, key)
        if lost * gained > 1e-9:
            source, sign = (was_inside, 1) if lost > 0 else (is_inside, -1)
            ms = min(abs(lost), abs(gained)) * source[key][0] / _calls(source, key)
            # Unrelated work may share a kernel's name, so it must also take about as long where it arrived.
            arrived_ms = sign * (is_outside.get(key, (0.0,))[0] - was_outside.get(key, (0.0,))[0])
            moved[key[0]] = moved.get(key[0], 0) + sign * (ms if arrived_ms > ms / 2 else max(0.0, arrived_ms))
    return moved


def _calls(costs: Costs, key: CostKey) -> float:
    return costs.get(key, (0.0, 0.0))[1] or 0.0


def _caveats(change: StepChange, base: TraceResult, new: TraceResult) -> Iterator[str]:
    """Yield the reasons why an optimizer's two figures may not be comparable."""
    steps = [step for step in base.optimizer_steps if step.name == (change.base_name or change.name)]
    steps += [step for step in new.optimizer_steps if step.name == change.name]
    if len(steps) < 2:
        return
    for side, step in zip(("base", "new"), steps, strict=True):
        if step.is_lower_bound:
            yield f"the {side} trace lacks some of its kernels, so its time there is too low"
    if any(step.period is None and step.refresh_ms is not None for step in steps):
        yield "a window cannot tell its period, so its refresh is weighted as it fell"
    if (steps[0].refresh_ms is None) != (steps[1].refresh_ms is None):
        yield "only one window holds a refresh, and the other may have missed it"
    if change.calls and not math.isclose(*change.calls, rel_tol=0.01):
        each = " and ".join(map(text.count, change.calls))
        yield f"a step holds {each} of its calls, so the two traces' steps may not be the same thing"
