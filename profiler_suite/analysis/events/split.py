"""An optimizer's step as compute, collectives and waiting."""

import numpy as np

from profiler_suite.analysis.events.calls import NS_PER_MS
from profiler_suite.analysis.events.collectives import Collectives
from profiler_suite.analysis.events.step_windows import turns_on_device
from profiler_suite.results.inspection import StepSplit
from profiler_suite.trace.categories import COMMUNICATION_KERNEL
from profiler_suite.trace.columns import Array
from profiler_suite.trace.event_arrays import enclosing, lookup, merged_by, sum_by
from profiler_suite.trace.intervals import IntervalSet
from profiler_suite.trace.scopes import under
from profiler_suite.trace.tree import Trace


def split_step(trace: Trace, collectives: Collectives, steps: Array, weights: Array) -> StepSplit | None:
    """None if it neither starts a collective nor waits for one."""
    host = trace.host
    device = trace.device
    events = collectives.events

    def amortized(step: Array, ns: Array) -> float:
        return float(weights @ sum_by(step, ns, len(steps))) / NS_PER_MS

    if collectives.on_device:
        step_of = under(trace, steps)
        owner, device_owner = lookup(step_of, collectives.launch), lookup(step_of, trace.launch)
        work = trace.all_device_work
        talks = trace.named(COMMUNICATION_KERNEL.search, work)
        computes = work.timed & ~talks
        own = computes[: len(device)]
        step, start, end = merged_by(device_owner[own], device.start[own], device.end[own])
        compute_ms = amortized(step, end - start)
        working = work.when(work.timed)
        begin, finish = turns_on_device(trace, steps, device_owner, computes)
        idle_from = turns_on_device(trace, steps, device_owner, work.timed)[0]
        hiding, talking = work.when(computes), work.when(talks)
    else:
        begin = host.start[steps]
        finish = host.end[steps]
        hiding = collectives.compute
        owner = enclosing(events.start, begin, finish)
        idle_from = begin
        working = hiding | collectives.when
        compute_ms = amortized(np.arange(len(steps)), hiding.inside(begin, finish))
        talking = collectives.when
    step, start, end = merged_by(owner, events.start, events.end)
    end = np.minimum(end, finish[step])
    others = talking - hiding - IntervalSet.of(start, end)
    split = StepSplit(
        compute_ms=compute_ms,
        collective_ms=amortized(step, end - start),
        hidden_ms=amortized(step, collectives.compute.inside(start, end)),
        earlier_collective_ms=float(weights @ others.inside(begin, finish)) / NS_PER_MS,
        idle_ms=float(weights @ (finish - idle_from - working.inside(idle_from, finish))) / NS_PER_MS,
        collectives=collectives.rows(lookup(weights, owner, 0)),
    )
    return split if split.collectives or split.earlier_collective_ms else None
