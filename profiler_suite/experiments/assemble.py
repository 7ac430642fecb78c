"""From what a worker measured and traced to one optimizer's result."""

import statistics
from pathlib import Path

import msgspec

from profiler_suite.diagnose.attribution import parameter_costs
from profiler_suite.diagnose.evidence import Evidence
from profiler_suite.diagnose.findings import VALIDITY_RULES, apply_rules, by_saving, diagnose, outside_optimizer
from profiler_suite.diagnose.guards import non_finite_finding
from profiler_suite.diagnose.roofline import add_rates
from profiler_suite.diagnose.settings import Knobs
from profiler_suite.errors import TraceError
from profiler_suite.planner.plan import Measurement
from profiler_suite.preconditioners.blocking import count_blocks
from profiler_suite.results.analysis import OptimizerResult
from profiler_suite.results.common import Breakdown, Memory, Timeline
from profiler_suite.results.estimate import OptimizerEstimate
from profiler_suite.timing.summary import summarize
from profiler_suite.trace.breakdown import break_down_all, break_down_steps, step_weights
from profiler_suite.trace.memory import step_temporaries
from profiler_suite.trace.optimizers import step_kinds
from profiler_suite.trace.reader import read_trace
from profiler_suite.trace.scopes import optimizer_steps
from profiler_suite.trace.timeline import timelines

NOT_MEASURED = "interrupted before it was measured"
MIN_TURNS = 2


def assemble(measurement: Measurement, folder: Path | None = None) -> tuple[OptimizerResult, list[Timeline]]:
    """`folder` is the run that keeps the trace. Without one there is no report, and so no timeline."""
    job, schedule, turns = measurement.job, measurement.schedule, measurement.turns
    failure, footprint, options = measurement.failure, measurement.footprint, job.optimizer.built_in_options()
    result = OptimizerResult(name=job.optimizer.name, status="ok", turns=turns)
    invalid = apply_rules(Evidence(turns=turns), VALIDITY_RULES)
    if failure and failure.non_finite:
        invalid = [non_finite_finding(f"NaN or infinity appeared ({failure.message})")]
    if invalid:
        result.status, result.error, result.findings = "invalid", invalid[0].message, invalid[:1]
        return result, []
    if failure or footprint is None or measurement.warm_up is None or len(turns) < MIN_TURNS:
        result.status, result.error = "failed", failure.message if failure else NOT_MEASURED
        return result, []

    result.schedule, result.period, result.warnings = schedule, schedule.period, list(measurement.warm_up.warnings)
    result.batch_blocks = options.batch_blocks if options else None
    result.time = summarize(turns, schedule, measurement.warm_up.step_ms)
    result.memory = Memory(state_bytes=footprint.state_bytes)
    if schedule.period > 1 and result.time.refresh_ms is None:
        result.warnings.append("no refresh could be told among the timed steps, so the time may lack it; state period:")
    passes = [s.forward_backward_ms for turn in turns for s in turn.samples if s.forward_backward_ms is not None]
    if passes:
        result.forward_backward_ms = statistics.median(passes)
        result.training_step_share = result.time.amortized_ms / (result.time.amortized_ms + result.forward_backward_ms)

    step_timelines, whole = list[Timeline](), None
    if measurement.profiled:
        try:
            step_timelines, whole = _add_profile(result, measurement, with_timelines=folder is not None)
        except TraceError as error:
            result.warnings.append(f"its trace is unreadable, so ops and peak memory are unknown: {error}")
        if folder and measurement.trace_path:
            result.trace = measurement.trace_path.relative_to(folder).as_posix()
    elif measurement.trace_path:
        cause = measurement.trace_problem or "the run was interrupted before it was profiled"
        result.warnings.append(f"ops and peak memory are unknown: {cause}")

    dtypes, ceilings = {parameter.dtype for parameter in job.machine.parameters}, job.machine.ceilings
    list_dtype = dtypes.pop() if len(dtypes) == 1 else None
    add_rates(result, ceilings, list_dtype)
    result.parameters = parameter_costs(job.machine.parameters, footprint.by_parameter, result, options)
    result.findings = diagnose(
        Evidence(
            step=result,
            timing=result.time,
            period=result.period,
            ceilings=ceilings,
            list_dtype=list_dtype,
            knobs=knobs_of(measurement),
            parameters=result.parameters,
            turns=turns,
            profiler_overhead=result.profiler_overhead,
        )
    )
    if whole is not None:
        everything = Evidence(whole, ceilings=ceilings, whole="the training step")
        result.findings = by_saving(result.findings + outside_optimizer(everything, [result]))
    return result, step_timelines


def _add_profile(
    result: OptimizerResult, measurement: Measurement, with_timelines: bool
) -> tuple[list[Timeline], Breakdown | None]:
    """Returns the timelines and, for a model, the breakdown of the whole training step."""
    assert measurement.trace_path and measurement.footprint and result.time and result.memory
    trace = read_trace(measurement.trace_path, parts=1)
    found = optimizer_steps(trace)
    if not found or trace.partial:
        raise TraceError("it is cut off" if found else "it holds no optimizer step")
    # A wrapper's step encloses those of the optimizers inside it.
    name = max(found, key=lambda name: trace.host.duration[found[name]].sum())
    kinds = step_kinds(trace, name, found[name])
    breakdown = break_down_steps(trace, kinds.steps, kinds.refresh, kinds.refresh_share)
    for field, value in msgspec.structs.asdict(breakdown).items():
        setattr(result, field, value)
    result.warnings += trace.warnings
    result.profiler_overhead = breakdown.profiled_ms / result.time.amortized_ms
    if measurement.schedule.period > 1 and not kinds.refresh.any():
        result.warnings.append("no refresh fell in the profiled window, so ops and phases cover plain steps only")
        result.profiler_overhead = breakdown.profiled_ms / result.time.plain_ms
    on_cuda = measurement.job.machine.environment.device != "cpu"
    if breakdown.device_busy_ms is not None:
        # The profiler slows the host and not the kernels, so the unprofiled step is the honest base.
        result.gpu_utilization = min(1.0, breakdown.device_busy_ms / result.time.amortized_ms)
    elif on_cuda:
        result.warnings.append("the profiler recorded no kernels (is CUPTI available?), so ops are ranked by host time")
    rises, allocations = step_temporaries(trace, kinds.steps, on_cuda)
    result.memory.peak_bytes = result.memory.state_bytes + measurement.footprint.scratch_bytes + int(rises.max())
    result.memory.allocations = float(step_weights(kinds.refresh, kinds.refresh_share) @ allocations)
    whole = break_down_all(trace, len(found[name])) if result.forward_backward_ms is not None else None
    return timelines(trace, [kinds]) if with_timelines else [], whole


def costliest_first(result: OptimizerResult | OptimizerEstimate) -> float:
    return -result.time.amortized_ms if result.time else 0


def knobs_of(measurement: Measurement) -> Knobs:
    spec, parameters = measurement.job.optimizer, measurement.job.machine.parameters
    if options := spec.built_in_options():
        shapes = [block for p in parameters for block in count_blocks(p.shape, options.max_preconditioner_dim)]
        values = msgspec.structs.asdict(options) if options.method else {"batch_blocks": options.batch_blocks}
    else:
        shapes, values = [p.shape for p in parameters], measurement.warm_up.settings if measurement.warm_up else {}
    return Knobs(values, spec.preconditioner, max(length for shape in shapes for length in (1, *shape)))
