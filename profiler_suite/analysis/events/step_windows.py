"""Find when each step of a loop or call of an optimizer ran, on the host and the device, and which steps compiled."""

import re
from dataclasses import dataclass

import numpy as np

from profiler_suite.analysis.timing.iterations import STARTUP_STEPS, Recompiles
from profiler_suite.trace.columns import Array, Mask
from profiler_suite.trace.event_arrays import lookup, nearest, outermost
from profiler_suite.trace.intervals import IntervalSet, enclosing
from profiler_suite.trace.scopes import OPTIMIZER_STEP, ZERO_GRAD, backward_nodes, optimizer_steps, under, working_steps
from profiler_suite.trace.tree import NS_PER_MS, Trace, step_number

_COMPILING = re.compile(r"entire_frame_compile|_compile(\.(<locals>\.)?compile_inner)? \(dynamo_timed\)")


@dataclass(frozen=True)
class Steps:
    """The iterations of a loop. Each lasts until both the host and the device have done its work."""

    numbers: list[int]
    host_start: Array
    host_end: Array
    start: Array
    end: Array

    def __len__(self) -> int:
        return len(self.start)

    def of_host_events(self, trace: Trace) -> Array:
        """Return each host event's step, or -1. It goes by time, since backward threads are nested in no step."""
        return enclosing(trace.host.start, self.host_start, self.host_end)

    def of_device_events(self, trace: Trace) -> Array:
        """Return each device event's step, or -1: that of its launch, or with none, the one that it ran in."""
        launched_in = enclosing(lookup(trace.host.start, trace.launch), self.host_start, self.host_end)
        return np.where(trace.launch >= 0, launched_in, enclosing(trace.device.start, self.start, self.end))

    def weights(self, trace: Trace) -> tuple[Array, Array]:
        """Return what each host and each device event adds to a mean step."""
        return (self.of_host_events(trace) >= 0) / len(self), (self.of_device_events(trace) >= 0) / len(self)

    def times(self, trace: Trace) -> IntervalSet:
        """Return when the steps run, within the scope that the trace may be restricted to."""
        times = IntervalSet.of(self.start, self.end)
        return times & trace.window if trace.window else times


def steps_in(trace: Trace) -> Steps:
    """Find the steps by their markers. With none, each runs from the end of one optimizer call to that of the next."""
    host = trace.host
    markers = working_steps(trace)
    if len(markers):
        numbers = [step_number(trace.names[name]) for name in host.name[markers]]
        host_start, host_end = host.start[markers], host.end[markers]
    else:
        calls = max(_calls_of_loop(trace), key=lambda calls: (len(calls), host.end[calls[-1]]), default=markers)
        host_start = host.end[calls[:-1]]
        host_end = host.end[calls[1:]]
        numbers = list(range(len(host_end)))
    owner = np.where(trace.launch >= 0, enclosing(lookup(host.start, trace.launch), host_start, host_end), -1)
    first, done = _first_and_done(trace, owner, host_end)
    done = np.maximum.accumulate(done)
    start = host_start.copy()
    if len(done):
        backlog = trace.device.end[(owner < 0) & (trace.device.start < first[0])].max(initial=start[0])
        start = np.maximum(start, np.append(min(backlog, first[0]), done[:-1]))
    return Steps(numbers, host_start, host_end, start, done)


def _calls_of_loop(trace: Trace) -> list[Array]:
    """Return the calls of each optimizer but those that gradient hooks step, once for each parameter."""
    optimizers = list(optimizer_steps(trace).values())
    node = nearest(trace.parent, backward_nodes(trace)) if optimizers else trace.step_markers
    return [calls for calls in optimizers if (node[calls] < 0).all()]


def _first_and_done(trace: Trace, owner: Array, host_end: Array) -> tuple[Array, Array]:
    """Return when each step's first kernel starts and when its work is done. `owner` is each device event's step."""
    device = trace.device
    is_owned = (owner >= 0) & trace.device.timed
    done = host_end.copy()
    np.maximum.at(done, owner[is_owned], device.end[is_owned])
    first = done.copy()
    np.minimum.at(first, owner[is_owned], device.start[is_owned])
    return first, done


def calls_on_device(trace: Trace, calls: Array, owner: Array, ahead: Mask) -> tuple[Array, Array]:
    """Return when each of an optimizer's calls begins and ends on the device.

    It begins once the last of the kernels `ahead` of its own has started, and ends when its work is done. `ahead`
    selects from all the device's work, and `owner` is each device event's call.
    """
    first, done = _first_and_done(trace, owner, trace.host.end[calls])
    starts = np.sort(trace.all_device_work.start[ahead])
    return np.maximum(trace.host.start[calls], lookup(starts, np.searchsorted(starts, first) - 1, 0)), done


def compilations(trace: Trace) -> Array:
    return outermost(trace.parent, trace.named(_COMPILING.fullmatch))


def is_mostly_compiling(trace: Trace, steps: Array) -> bool:
    """Whether compiling fills most of these steps, so that their ops mislead. With no steps, of the recording."""
    events = compilations(trace)
    duration = trace.host.duration
    if len(steps) == 0:
        return bool(2 * duration[events].sum() > trace.span_ns)
    return bool(2 * duration[events[under(trace, steps)[events] >= 0]].sum() > duration[steps].sum())


def recompiles_in(trace: Trace) -> Recompiles:
    """Count the steps that compile, and their time; empty if only a script's first steps do."""
    host = trace.host
    events = compilations(trace)
    if len(events) == 0:
        return Recompiles()
    first, ends = _step_ends(trace)
    compiling = np.unique(np.searchsorted(ends, host.start[events]))
    if first + compiling.max() < STARTUP_STEPS:
        return Recompiles()
    ms = float(host.duration[events].sum()) / NS_PER_MS
    return Recompiles(steps=len(compiling), of_steps=max(len(ends), len(compiling)), ms=ms)


def _step_ends(trace: Trace) -> tuple[int, Array]:
    """Return the first step's number, and when each ends. A compiled step has no scope, but its zero_grad has."""
    if len(markers := working_steps(trace)):
        return step_number(trace.host_name(markers[0])), trace.host.end[markers]
    name = next((name for start in (OPTIMIZER_STEP, ZERO_GRAD) for name in trace.names if name.startswith(start)), None)
    return 0, np.sort(trace.host.end[outermost(trace.parent, trace.named(lambda other: other == name))])
