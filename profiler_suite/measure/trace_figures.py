"""What a worker's trace adds to its timings: ops, phases, peak memory and timelines."""

from dataclasses import dataclass, field
from pathlib import Path

import msgspec
import numpy as np

from profiler_suite.analysis.events.allocations import step_temporaries
from profiler_suite.analysis.events.breakdown import break_down_all, break_down_steps
from profiler_suite.analysis.events.line_times import add_lines
from profiler_suite.analysis.events.optimizer_steps import StepKinds, step_kinds, with_whole_calls
from profiler_suite.analysis.events.quality import device_warnings
from profiler_suite.analysis.events.retiming import TYPICAL_COST
from profiler_suite.analysis.events.runtime import runs_tf32
from profiler_suite.analysis.events.timeline import timelines
from profiler_suite.analysis.events.unprofiled import Observations, remainder_warning, without_profiler
from profiler_suite.analysis.timing.step_times import StepTimes
from profiler_suite.errors import TraceError
from profiler_suite.measure.measurement import Measurement
from profiler_suite.results.analysis import OptimizerResult
from profiler_suite.results.common import Breakdown, Timeline
from profiler_suite.trace.reader import read_trace
from profiler_suite.trace.scopes import optimizer_steps, part_scope, under
from profiler_suite.trace.tree import Trace


@dataclass
class Profile:
    """What the trace shows beyond the result's own fields."""

    timelines: list[Timeline] = field(default_factory=list)
    training_step: Breakdown | None = None  # with the forward and backward pass, where there is a model
    parts: list[Breakdown] = field(default_factory=list)


def add_profile(result: OptimizerResult, measurement: Measurement, run: Path | None) -> Profile:
    path = measurement.trace_path
    if path is None:
        return Profile()
    if not measurement.profiled:
        cause = measurement.trace_problem or "the run was interrupted before it was profiled"
        result.warnings.append(f"ops and peak memory are unknown: {cause}")
        return Profile()
    result.trace = path.relative_to(run).as_posix() if run else None
    try:
        trace = read_trace(path)
        found = optimizer_steps(trace)
        if not found or trace.partial:
            raise TraceError("it is cut off" if found else "it holds no optimizer step")
    except TraceError as error:
        result.warnings.append(f"its trace is unreadable, so ops and peak memory are unknown: {error}")
        return Profile()
    name = max(found, key=lambda name: trace.host.duration[found[name]].sum())
    kinds = with_whole_calls(trace, step_kinds(trace, name, found[name]))
    timed_trace = _add_times(result, measurement, trace, kinds)
    _add_memory(result, measurement, trace, kinds)
    result.tf32 = runs_tf32(trace, kinds.steps) or result.tf32  # it may turn TF32 on only while it steps
    return Profile(
        timelines(trace, [kinds]) if run else [],
        None if result.forward_backward_ms is None else break_down_all(trace, len(found[name])),
        _by_part(timed_trace, kinds, len(result.parts)) if len(result.parts) > 1 else [result],
    )


def _by_part(trace: Trace, kinds: StepKinds, parts: int) -> list[Breakdown]:
    step_of = under(trace, kinds.steps)
    breakdowns = []
    for position in range(parts):
        scopes = np.flatnonzero(trace.named(part_scope(position).__eq__) & (step_of >= 0))
        breakdowns.append(
            break_down_steps(trace, scopes, kinds.weights[step_of[scopes]], kinds.refresh[step_of[scopes]])
        )
    return breakdowns


def _add_times(result: OptimizerResult, measurement: Measurement, trace: Trace, kinds: StepKinds) -> Trace:
    """Returns the trace with the times that the ops were given."""
    assert result.time is not None
    timed = StepTimes(measurement.turns, measurement.schedules).by_kind()
    seen = Observations(
        result.time.amortized_ms, timed, TYPICAL_COST, measurement.op_readings, measurement.line_readings
    )
    breakdown, timed_trace = without_profiler(trace, kinds, seen)
    add_lines(breakdown, kinds, seen, measurement.job.tree.folder if measurement.job.tree else Path.cwd())
    for name, value in msgspec.structs.asdict(breakdown).items():
        setattr(result, name, value)
    result.warnings += trace.warnings + device_warnings(trace) + remainder_warning(breakdown)
    if measurement.has_many_tiny_ops:
        result.warnings.append(
            "its steps make so many small calls that their shapes were not recorded, so rates are unknown; "
            "use fewer tensors to see them. TensorBoard gets so large a trace only from 'profsuite report'"
        )
    result.profiler_overhead = breakdown.profiled_ms / result.time.amortized_ms
    if result.period != 1 and not kinds.refresh.any():
        result.warnings.append("no refresh fell in the profiled window, so ops and phases cover plain steps only")
        result.profiler_overhead = breakdown.profiled_ms / result.time.plain_ms
    on_cuda = measurement.job.workload_info.environment.device != "cpu"
    if breakdown.device_busy_ms is not None:
        # The profiler slows the host and not the kernels, so the unprofiled step is the honest base.
        result.gpu_utilization = min(1.0, breakdown.device_busy_ms / result.time.amortized_ms)
    elif on_cuda:
        result.warnings.append("the profiler recorded no kernels (is CUPTI available?), so ops are ranked by host time")
    return timed_trace


def _add_memory(result: OptimizerResult, measurement: Measurement, trace: Trace, kinds: StepKinds) -> None:
    assert measurement.final_state and result.memory
    rises, allocations = step_temporaries(trace, kinds.steps, measurement.job.workload_info.environment.device != "cpu")
    result.memory.peak_bytes = result.memory.state_bytes + measurement.final_state.scratch_bytes + int(rises.max())
    result.memory.allocations = float(kinds.weights @ allocations)
