"""Find the time in which a rank waits for another rank's profiler, and take it out of its trace.

Starting, pausing and exporting a recording can take seconds, which the other ranks spend in a collective. Ranks in
lock-step have steps of equal length. So where one's step is longer by just such a wait, and the other was not recording
before its own began, the wait is the profiler's. This needs no common clock.
"""

import statistics
from collections.abc import Mapping
from dataclasses import dataclass, replace

import numpy as np

from profiler_suite.analysis.events.communication import collectives_in
from profiler_suite.analysis.events.step_windows import Steps, steps_in
from profiler_suite.trace.columns import Array
from profiler_suite.trace.intervals import EMPTY, IntervalSet, any_inside
from profiler_suite.trace.tree import Events, Trace

MIN_SHARE_OF_STEP = 0.2
MIN_SHARE_OF_STEPS = 0.02  # a shorter wait changes no mean enough to read a trace again
NO_STEP = -1  # the number of a whole recording that has no steps
_LONG_NS = 2**62


@dataclass(frozen=True)
class StepTime:
    """One rank's step, as far as it tells of pauses."""

    ns: int
    exposed_ns: int
    unrecorded_ns: int  # just before it


def _windows(trace: Trace, steps: Steps) -> dict[int, tuple[int, int]]:
    edges = zip(steps.start.tolist(), steps.end.tolist(), strict=True)
    return dict(zip(steps.numbers, edges, strict=True)) or {NO_STEP: trace.extent}


def step_times(trace: Trace, steps: Steps) -> dict[int, StepTime]:
    """Describe each step of a whole trace, by its number. It is empty where no step could wait or be told apart."""
    windows = _windows(trace, steps)
    if len(windows) < len(steps) or not collectives_in(trace).rows_by_device:
        return {}
    start, end = np.array(list(windows.values())).T
    gap_ns = steps.host_start[1:] - steps.host_end[:-1]
    if not trace.paused_ns and (long := np.flatnonzero(gap_ns > MIN_SHARE_OF_STEPS * (end - start)[1:])).size:
        # In another's trace, a gap that holds events is the script's own work.
        gap_ns[long[any_inside(trace.host.start, steps.host_end[long], steps.host_start[long + 1])]] = 0
    begins_recording = bool(len(trace.step_markers)) or not len(steps)
    unrecorded_ns = [_LONG_NS if begins_recording else 0, *gap_ns.tolist()]
    columns = (end - start).tolist(), collectives_in(trace).exposed.inside(start, end).tolist(), unrecorded_ns
    return {number: StepTime(*row) for number, *row in zip(windows, *columns, strict=True)}


def waits_for_profilers(ours: Mapping[int, StepTime], others: list[Mapping[int, StepTime]]) -> dict[int, int]:
    """Return how long a rank waited for the other ranks' profilers, in each step in which that matters."""
    others = [other for other in others if ours.keys() & other.keys()]
    if not others:
        return {}
    least_ns = max(
        MIN_SHARE_OF_STEP * min(step.ns for step in ours.values()),
        MIN_SHARE_OF_STEPS * sum(step.ns for step in ours.values()),
    )
    late_ns: dict[int, int] = {}
    for other in others:
        # Just outside its recording, a rank starts or exports its profile, for no one knows how long.
        late = dict.fromkeys(ours.keys() & {min(other) - 1, max(other) + 1}, _LONG_NS)
        late |= {n: min(ours[n].ns - other[n].ns, other[n].unrecorded_ns) for n in ours.keys() & other.keys()}
        late_ns |= {n: ns for n, ns in late.items() if ns > max(least_ns, late_ns.get(n, 0))}
    usual = [step.exposed_ns for n, step in ours.items() if n not in late_ns]
    waits = {}
    for n, ns in late_ns.items():
        usual_ns = statistics.median(usual or [other[n].exposed_ns for other in others if n in other] or [_LONG_NS])
        waits[n] = min(ns, ours[n].exposed_ns - int(usual_ns))
    return {n: ns for n, ns in sorted(waits.items()) if ns > least_ns}


def without_waits(trace: Trace, waits_ns: Mapping[int, int]) -> tuple[Trace, IntervalSet]:
    """Shorten the longest wait of each of these steps. Also return what was cut, on the trace's former clock."""
    if not waits_ns:
        return trace, EMPTY
    windows = _windows(trace, steps_in(trace))
    # A host may run ahead of a device that waits. Its work stays, since only time in which nothing begins is cut.
    begins = np.concatenate([trace.host.start, trace.device.start])
    quiet = collectives_in(trace).exposed - IntervalSet.of(begins, begins + 1)
    cut = EMPTY
    for number, ns in waits_ns.items():
        first, last = windows[number]
        waits = quiet & IntervalSet.of([first], [last])
        if len(waits.start) and (length := waits.end - waits.start).max() > ns / 2:
            end = int(waits.end[length.argmax()])
            cut |= IntervalSet.of([end - min(ns, int(length.max()))], [end])

    def moved(events: Events) -> Events:
        return replace(events, start=events.start - cut.before(events.start), end=events.end - cut.before(events.end))

    memory = replace(trace.memory, start=trace.memory.start - cut.before(trace.memory.start))
    host, device, auxiliary = map(moved, (trace.host, trace.device, trace.auxiliary))
    return replace(trace, host=host, device=device, auxiliary=auxiliary, memory=memory), cut


def former_times(times: Array, cut: IntervalSet) -> Array:
    """Put the ends of collectives back on the clock that the other ranks share."""
    so_far = np.append(0, (cut.end - cut.start).cumsum())
    return np.asarray(times + so_far[np.searchsorted(cut.start - so_far[:-1], times, side="right")])
