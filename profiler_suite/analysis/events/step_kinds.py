"""Tell an optimizer's plain steps from its refresh steps in a trace."""

import itertools
import re
from dataclasses import dataclass, replace

import numpy as np

from profiler_suite.analysis.events.quality import without_kernels
from profiler_suite.analysis.events.step_windows import compilations
from profiler_suite.analysis.ops.kinds import WAITING, is_decomposition
from profiler_suite.analysis.timing.periods import MORE_CALLS_RATIO, ObservedStep, Periods, find_periods
from profiler_suite.analysis.timing.step_times import StepKind, step_weights
from profiler_suite.results.analysis import Schedule
from profiler_suite.text import listed, plural
from profiler_suite.trace.categories import Kind
from profiler_suite.trace.columns import Array, Mask
from profiler_suite.trace.event_arrays import lookup, sum_by
from profiler_suite.trace.metadata import recorded_in
from profiler_suite.trace.scopes import REFRESH, event_phases, under
from profiler_suite.trace.tree import NS_PER_MS, Trace

MIN_STEPS_FOR_ALIKE = 3
INTERRUPTED_RATIO = 2
_USUALLY_REFRESHES = re.compile("shampoo|soap|kron|psgd|kfac", re.I)


@dataclass
class StepKinds:
    """The steady calls of one optimizer, and which refreshes each of them holds."""

    steps: Array
    kinds: list[StepKind]
    schedules: list[Schedule]
    period: int | None
    note: str
    costliest: int = 0  # of the schedules
    turns: Array | None = None  # of each step, where several optimizers of one class step in an iteration
    unprofiled_refresh_ms: float | None = None  # of a refresh that was timed, but that the trace lacks

    @property
    def refresh(self) -> Mask:
        return np.array([bool(kind) for kind in self.kinds], np.bool_)

    @property
    def weights(self) -> Array:
        return np.array(step_weights(self.kinds, self.schedules))


def step_kinds(trace: Trace, name: str, calls: Array) -> StepKinds:
    """Classify the calls of the optimizer whose scope is `name`, leaving out its set-up and compilation."""
    turns = turns_of(trace, calls)
    first = _first_after_compiling(trace, calls, turns)
    calls = calls[turns >= first]
    turns = turns[turns >= first] - first
    steps = _observed_steps(trace, calls, turns)
    periods = find_periods(steps, first_number=first + 1)
    if recorded := _recorded_kinds(trace, calls, periods):
        return recorded
    calls = calls[turns >= periods.first]
    turns = turns[turns >= periods.first] - periods.first
    result = StepKinds(calls, [periods.kinds[turn] for turn in turns], periods.schedules, None, "")
    result.turns = turns if len(calls) > len(periods.kinds) else None
    does_its_work = result.refresh.any() or any(map(is_decomposition, steps[-1].ops)) or _is_diagonal(trace)
    result.period, result.note = _period_and_note(periods, bool(_USUALLY_REFRESHES.search(name)) and not does_its_work)
    return result


def _period_and_note(periods: Periods, lacks_usual_refresh: bool) -> tuple[int | None, str]:
    schedule, *others = periods.schedules
    window = plural(len(periods.kinds), "step")
    unknown = f"this window of {window} cannot tell the period"
    if schedule.period == 1:
        if len(periods.kinds) < MIN_STEPS_FOR_ALIKE or lacks_usual_refresh:
            return None, f"{unknown}; record more steps, or a refresh may be missing"
        return 1, f"all {window} are alike; a longer period would be missed"
    if not schedule.known:
        return None, f"{unknown}: it holds one refresh, which is weighted as it fell; record two or more"
    note = f"{'a' if schedule.regular else 'on average, a'} refresh every {schedule.period} steps, in {window}"
    if others:
        each = [f"one every {other.period}" if other.known else "one that came once" for other in others]
        note += f"; besides, {listed(each)}, each weighted by its own period"
    return schedule.period, note


def with_later_turn(trace: Trace, kinds: StepKinds, later: Array) -> StepKinds | None:
    """Add the calls of a later iteration to steps that are all alike; or return None if its ops are like theirs."""
    turns = np.arange(len(kinds.steps)) if kinds.turns is None else kinds.turns
    calls, turns = np.append(kinds.steps, later), np.append(turns, np.full(len(later), turns[-1] + 1))
    *window, last = steps = _observed_steps(trace, calls, turns)
    usual = sorted(window, key=lambda step: step.calls)[len(window) // 2]
    light, heavy = sorted((usual, last), key=lambda step: (step.calls, len(step.names)))
    ops = heavy.names - light.names
    if not ops and heavy.calls <= MORE_CALLS_RATIO * light.calls:
        return None
    refresh = [bool(step.names & ops) if ops else 2 * step.calls > light.calls + heavy.calls for step in steps]
    share = sum(refresh) / len(refresh)
    schedule = Schedule(period=max(2, round(1 / share)), refresh_share=share, regular=False, known=False)
    schedule.ops = sorted(ops)
    note = "a refresh whose period is unknown, weighted as it fell among the profiled steps"
    by_call: list[StepKind] = [(0,) if refresh[turn] else () for turn in turns]
    return StepKinds(calls, by_call, [schedule], None, note, turns=None if len(calls) == len(steps) else turns)


def with_whole_calls(trace: Trace, kinds: StepKinds) -> StepKinds:
    """Drop the calls that lack kernels, from each kind of step that has others."""
    if len(lost := without_kernels(trace)) == 0:
        return kinds
    is_whole = sum_by(under(trace, kinds.steps)[lost], np.ones(len(lost)), len(kinds.steps)) == 0
    whole_kinds = set(itertools.compress(kinds.kinds, is_whole))
    kept = is_whole | np.array([kind not in whole_kinds for kind in kinds.kinds])
    turns = None if kinds.turns is None else kinds.turns[kept]
    return replace(kinds, steps=kinds.steps[kept], kinds=list(itertools.compress(kinds.kinds, kept)), turns=turns)


def turns_of(trace: Trace, calls: Array) -> Array:
    """Number each call by its iteration. Optimizers of one class share a scope, and would otherwise look periodic."""
    if not recorded_in(trace).marks_iterations:
        return np.arange(len(calls))
    iteration = np.searchsorted(trace.host.start[trace.step_markers], trace.host.start[calls], side="right")
    return np.unique(iteration, return_inverse=True)[1]


def _first_after_compiling(trace: Trace, calls: Array, turns: Array) -> int:
    """Return the first iteration after compiling, which runs ops of its own; 0 if too few would be left."""
    events = compilations(trace)
    compiling = lookup(turns, under(trace, calls)[events]) if len(events) else events
    first = int(compiling.max(initial=-1)) + 1
    return first if turns[-1] - first + 1 >= MIN_STEPS_FOR_ALIKE and not recorded_in(trace).schedules else 0


def _is_diagonal(trace: Trace) -> bool:
    """Whether no matrices are multiplied. Distributed Shampoo keeps its name when it is set up as SGD or AdaGrad."""
    return not {"aten::mm", "aten::bmm", "aten::addmm", "aten::addmm_", "aten::baddbmm_"} & set(trace.names)


def _recorded_kinds(trace: Trace, calls: Array, periods: Periods) -> StepKinds | None:
    """Classify the calls by the schedules that our own worker stored in the trace, if it did."""
    recorded = recorded_in(trace)
    if not recorded.schedules:
        return None
    kinds = recorded.kinds
    odd = [False] * periods.first + [bool(kind) for kind in periods.kinds]
    if kinds is None or len(kinds) != len(calls):
        kinds = [(0,) if is_odd else () for is_odd in odd]
    elif irregular := {index for index, schedule in enumerate(recorded.schedules) if not schedule.regular}:
        # The worker told these by time, which the profiler distorts. Here the ops tell.
        regular = [tuple(index for index in kind if index not in irregular) for kind in kinds]
        kinds = [kind or ((min(irregular),) if is_odd else ()) for kind, is_odd in zip(regular, odd, strict=True)]
    # Among so few steps, one that the machine interrupted would outweigh the rest.
    ns = trace.host.duration[calls]
    usual_ns = {kind: np.median(ns[[other == kind for other in kinds]]) for kind in set(kinds)}
    kept = [index for index, kind in enumerate(kinds) if ns[index] <= INTERRUPTED_RATIO * usual_ns[kind]]
    period = recorded.schedules[recorded.costliest].period
    note = "weighted by the recorded schedule"
    return StepKinds(
        calls[kept], [kinds[index] for index in kept], recorded.schedules, period, note, recorded.costliest
    )


def _observed_steps(trace: Trace, calls: Array, turns: Array) -> list[ObservedStep]:
    step_of = lookup(turns, under(trace, calls))
    count = int(turns[-1]) + 1
    ops = np.flatnonzero((step_of >= 0) & (trace.host.kind == Kind.OP) & ~trace.named(WAITING.__eq__))
    grid = count, len(trace.names)
    cells, counts = np.unique(np.ravel_multi_index((step_of[ops], trace.host.name[ops]), grid), return_counts=True)
    by_step: list[dict[str, int]] = [{} for _ in range(count)]
    for step, name, calls_of_op in zip(*np.unravel_index(cells, grid), counts.tolist(), strict=True):
        by_step[step][trace.names[name]] = calls_of_op
    marked = sum_by(step_of, event_phases(trace) == REFRESH, count) > 0
    # On a device, a refresh may take the host no longer than a plain step.
    ns = np.maximum(trace.host.duration[calls], trace.total_device_ns[calls] if len(trace.device) else 0)
    ms = sum_by(turns, ns, count) / NS_PER_MS
    return [ObservedStep(*step) for step in zip(by_step, ms.tolist(), marked.tolist(), strict=True)]
