"""The figures of a loop's mean step, which count nothing from before, between or after its steps."""

import numpy as np

from profiler_suite.analysis.events.communication import collectives_in
from profiler_suite.analysis.events.idle_time import DeviceIdleTime
from profiler_suite.analysis.events.step_windows import Steps
from profiler_suite.analysis.ops.kinds import WAITING
from profiler_suite.results.common import Breakdown
from profiler_suite.results.inspection import Cost, MeanStep
from profiler_suite.trace.categories import Kind
from profiler_suite.trace.columns import Mask
from profiler_suite.trace.intervals import IntervalSet
from profiler_suite.trace.tree import Trace


def mean_step(trace: Trace, steps: Steps, breakdown: Breakdown, idle: DeviceIdleTime | None) -> MeanStep:
    """Average a trace over its steps. `breakdown` is that of the same steps."""
    window = steps.times(trace)
    in_steps = steps.of_device_events(trace) >= 0
    collectives = collectives_in(trace)

    def mean_us(times: list[IntervalSet]) -> float:
        return sum(int(each.inside(window.start, window.end).sum()) for each in times) / len(steps) / 1000

    devices = list(trace.events_by_device.values())
    step_us = mean_us([window])
    busy_us = mean_us([trace.device.when(events) for events in devices])
    kinds = collectives.by_kind(window.holds(collectives.events.start).astype(float))
    op = next((op for op in breakdown.ops if op.name != WAITING), None)
    return MeanStep(
        steps=len(steps),
        us=step_us,
        device_busy_us=busy_us,
        device_idle_us=max(0.0, step_us * len(devices) - busy_us),
        device_total_us=int(trace.device.duration[in_steps].sum()) / len(steps) / 1000,
        unattributed_device_us=mean_us([trace.device.when(rows[trace.launching_op[rows] < 0]) for rows in devices]),
        communication_us=mean_us(list(collectives.running_by_device.values())),
        exposed_communication_us=mean_us(list(collectives.exposed_by_device.values())),
        idle_causes=idle.causes(trace, window, len(steps)) if idle else [],
        collective=kinds[0].name if kinds else None,
        kernel=_costliest_kernel(trace, in_steps, len(steps)),
        op=Cost(name=op.name, calls=op.calls, us=op.self_ms * 1000) if op and op.self_ms else None,
    )


def _costliest_kernel(trace: Trace, in_steps: Mask, steps: int) -> Cost | None:
    kernels = trace.device.take(in_steps & (trace.device.kind == Kind.KERNEL))
    if len(kernels) == 0:
        return None
    ns = np.bincount(kernels.name, kernels.duration)
    name = int(ns.argmax())
    calls = int((kernels.name == name).sum())
    return Cost(name=trace.names[name], calls=calls / steps, us=float(ns[name]) / steps / 1000)
