"""Where `torch.compile` was at work during a recording."""

import re

import numpy as np

from profiler_suite.analysis.timing.iterations import STARTUP_STEPS, Recompiles
from profiler_suite.trace.columns import Array
from profiler_suite.trace.event_arrays import outermost
from profiler_suite.trace.scopes import OPTIMIZER_STEP, ZERO_GRAD, under, working_steps
from profiler_suite.trace.tree import NS_PER_MS, Trace, step_number

_COMPILING = re.compile(r"entire_frame_compile|_compile(\.(<locals>\.)?compile_inner)? \(dynamo_timed\)")


def compilations(trace: Trace) -> Array:
    """Return the outermost host events in which a frame is compiled."""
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
    first, ends = _steps(trace)
    compiling = np.unique(np.searchsorted(ends, host.start[events]))
    if first + compiling.max() < STARTUP_STEPS:
        return Recompiles()
    ms = float(host.duration[events].sum()) / NS_PER_MS
    return Recompiles(steps=len(compiling), of_steps=max(len(ends), len(compiling)), ms=ms)


def _steps(trace: Trace) -> tuple[int, Array]:
    """Return the first step's number, and when each ends. A compiled step has no scope, but its zero_grad has."""
    if len(markers := working_steps(trace)):
        return step_number(trace.names[trace.host.name[markers[0]]]), trace.host.end[markers]
    name = next((name for start in (OPTIMIZER_STEP, ZERO_GRAD) for name in trace.names if name.startswith(start)), None)
    return 0, np.sort(trace.host.end[outermost(trace.parent, trace.named(lambda other: other == name))])
