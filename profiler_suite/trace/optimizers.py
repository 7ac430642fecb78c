"""Each optimizer in a trace: its share of the step, and its plain and refresh steps."""

import re
from dataclasses import dataclass

import msgspec
import numpy as np

from profiler_suite.results.analysis import Schedule
from profiler_suite.results.inspection import OptimizerStep
from profiler_suite.text import plural
from profiler_suite.timing.periods import StepOps, classify_steps, is_decomposition, schedule_of
from profiler_suite.trace.breakdown import NS_PER_MS, break_down_steps
from profiler_suite.trace.columns import Array, Kind, Mask
from profiler_suite.trace.intervals import enclosing, lookup, sum_by
from profiler_suite.trace.scopes import REFRESH, event_phases, under
from profiler_suite.trace.tree import Trace

MIN_STEPS_FOR_ALIKE = 3
INTERRUPTED_RATIO = 2
_USUALLY_REFRESHES = re.compile("shampoo|soap|kron|psgd|kfac", re.I)


@dataclass
class StepKinds:
    """The steady calls of one optimizer."""

    steps: Array
    refresh: Mask
    refresh_share: float
    period: int | None
    note: str


def step_kinds(trace: Trace, name: str, calls: Array) -> StepKinds:
    step_of = under(trace, calls)
    refresh = sum_by(step_of, event_phases(trace) == REFRESH, len(calls)) > 0
    first, decomposes = 0, False
    if not refresh.any():
        steps = _step_ops(trace, calls, step_of)
        first, flags = classify_steps(steps)
        refresh, decomposes = np.array(flags), any(is_decomposition(op) for op in steps[-1].names)
        # A window may open on a refresh; other odd steps at its start are the optimizer's set-up.
        recurring = {step.names for step in steps[first:]}
        while first and (steps[first - 1].names in recurring or any(map(is_decomposition, steps[first - 1].names))):
            first -= 1
    if known := _recorded_kinds(trace, calls, refresh):
        return known
    calls, refresh = calls[first:], refresh[first:]
    schedule, window = schedule_of(refresh.tolist()), plural(len(calls), "step")
    unknown = f"this window of {window} cannot tell the period"
    if refresh.all() or not refresh.any():
        suspect = _USUALLY_REFRESHES.search(name) and not (refresh.any() or decomposes or _is_diagonal(trace))
        if len(calls) < MIN_STEPS_FOR_ALIKE or suspect:
            return StepKinds(calls, refresh, 0, None, f"{unknown}; record more steps, or a refresh may be missing")
        return StepKinds(calls, refresh, 0, 1, f"all {window} are alike; a longer period would be missed")
    if not schedule.known:
        note = f"{unknown}: it holds one refresh, which is weighted as it fell; record two or more"
        return StepKinds(calls, refresh, schedule.refresh_share, None, note)
    note = f"{'a' if schedule.regular else 'on average, a'} refresh every {schedule.period} steps, in {window}"
    return StepKinds(calls, refresh, schedule.refresh_share, schedule.period, note)


def _is_diagonal(trace: Trace) -> bool:
    """Distributed Shampoo keeps its name when it is configured as SGD or AdaGrad, which multiply no matrices."""
    return not {"aten::mm", "aten::bmm", "aten::addmm", "aten::addmm_", "aten::baddbmm_"} & set(trace.names)


def _recorded_kinds(trace: Trace, calls: Array, seen: Mask) -> StepKinds | None:
    """`analyze` records only a few steps of each kind, and notes the real schedule in the trace."""
    try:
        schedule = msgspec.convert(trace.own_metadata["schedule"], Schedule)
        stated = msgspec.convert(trace.own_metadata.get("refresh"), list[bool] | None)
    except (KeyError, msgspec.ValidationError):
        return None
    if not 0 <= schedule.refresh_share <= 1:
        return None
    refresh = np.array(stated) if stated is not None and len(stated) == len(calls) else seen
    # Among so few steps, one that the machine interrupted would outweigh the rest.
    ns = trace.host.duration[calls]
    kept = refresh | (ns <= INTERRUPTED_RATIO * np.median(ns[~refresh] if not refresh.all() else ns))
    return StepKinds(
        calls[kept], refresh[kept], schedule.refresh_share, schedule.period, "weighted by the recorded schedule"
    )


def _step_ops(trace: Trace, calls: Array, step_of: Array) -> list[StepOps]:
    rows = np.flatnonzero((step_of >= 0) & (trace.host.kind == Kind.OP))
    names: list[set[str]] = [set() for _ in calls]
    for pair in np.unique(step_of[rows].astype(np.int64) * len(trace.names) + trace.host.name[rows]).tolist():
        names[pair // len(trace.names)].add(trace.names[pair % len(trace.names)])
    counts, ms = np.bincount(step_of[rows], minlength=len(calls)), trace.host.duration[calls] / NS_PER_MS
    return [StepOps(frozenset(n), int(c), float(t)) for n, c, t in zip(names, counts, ms, strict=True)]


def summarize_optimizer(trace: Trace, name: str, calls: Array, kinds: StepKinds) -> OptimizerStep:
    host, markers = trace.host, trace.step_markers
    breakdown = break_down_steps(trace, kinds.steps, kinds.refresh, kinds.refresh_share)
    cpu_ns = host.duration[calls]
    device_ns = trace.total_device_ns[calls] if len(trace.device) else np.zeros(len(calls))
    result = OptimizerStep(
        **msgspec.structs.asdict(breakdown),
        name=name,
        calls=len(calls),
        total_cpu_us=float(cpu_ns.sum()) / 1000,
        device_us=float(device_ns.sum()) / 1000,
        period=kinds.period,
        period_note=kinds.note,
    )
    marker = enclosing(host.start[calls], host.start[markers], host.end[markers])
    if (marker >= 0).any():
        result.step_share = float(cpu_ns[marker >= 0].sum() / max(1, host.duration[markers].sum()))
    elif trace.span_ns:
        result.step_share = float(cpu_ns.sum() / trace.span_ns)
    # Kernels launched before the recording began belong to a step that it does not hold.
    if launched_ns := trace.device.duration[trace.launch >= 0].sum():
        result.device_share = float(device_ns.sum() / launched_ns)
    cost = trace.total_device_ns if breakdown.ranked_by == "device" else host.duration
    ms = lookup(cost, kinds.steps) / NS_PER_MS
    result.plain_ms = float(ms[~kinds.refresh].mean()) if not kinds.refresh.all() else None
    result.refresh_ms = float(ms[kinds.refresh].mean()) if kinds.refresh.any() else None
    return result
