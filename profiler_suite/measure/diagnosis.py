"""Giving the rules what a worker measured."""

import functools
import itertools
from collections import Counter

from profiler_suite.analysis.attribution import parameter_costs
from profiler_suite.analysis.findings import guards
from profiler_suite.analysis.findings.diagnose import by_saving, diagnose_optimizer, outside_optimizer, worth_reporting
from profiler_suite.analysis.findings.drift import TimedStep, drift
from profiler_suite.analysis.findings.evidence import Evidence
from profiler_suite.analysis.findings.settings import Cause, CurrentSettings
from profiler_suite.analysis.roofline import add_rates
from profiler_suite.analysis.timing.weights import is_plain
from profiler_suite.config.schema import ITEM_BYTES
from profiler_suite.measure.measurement import Measurement
from profiler_suite.measure.part_results import parameters_of
from profiler_suite.measure.trace_figures import Profile
from profiler_suite.preconditioners.blocking import Shape
from profiler_suite.results.analysis import OptimizerResult, ParameterCost
from profiler_suite.results.common import Breakdown, Finding


def add_findings(result: OptimizerResult, measurement: Measurement, profile: Profile) -> None:
    assert measurement.warm_up and measurement.final_state
    job = measurement.job
    ceilings = measurement.job.workload_info.ceilings
    ceilings = ceilings.with_tf32() if result.tf32 else ceilings
    unused = set(measurement.final_state.without_gradient)
    dtypes = {parameter.dtype for parameter in job.workload_info.parameters}
    list_dtype = dtypes.pop() if len(dtypes) == 1 else None
    add_rates(result, ceilings, list_dtype)
    result.parameters = _parameter_costs(measurement, profile)
    evidence = Evidence(
        step=result,
        timing=result.time,
        period=result.period,
        ceilings=ceilings,
        list_dtype=list_dtype,
        torch_version=job.workload_info.environment.torch,
        settings_for_cause=functools.partial(settings_for_cause, result, measurement),
        parameters=_of_costliest_part(result),
        parameter_bytes=sum(
            one.elements * ITEM_BYTES.get(one.dtype, 1)
            for one in job.workload_info.parameters
            if one.name not in unused
        ),
        optimizer=measurement.warm_up.parts[_costliest_part(result)].optimizer,
    )
    findings = diagnose_optimizer(evidence) + _guard_findings(result, measurement)
    if profile.training_step is not None:
        everything = Evidence(profile.training_step, ceilings=ceilings, whole="the training step")
        findings += outside_optimizer(everything, [result])
    result.findings = by_saving(findings)


def _costliest_part(result: OptimizerResult) -> int:
    times = [part.time.amortized_ms if part.time else 0 for part in result.parts] or [0]
    return times.index(max(times))


def _of_costliest_part(result: OptimizerResult) -> list[ParameterCost]:
    """Beside the vectors of another part, every matrix would seem oversized."""
    if len(result.parts) < 2:
        return result.parameters
    names = set(result.parts[_costliest_part(result)].parameters)
    return [cost for cost in result.parameters if cost.name in names]


def _parameter_costs(measurement: Measurement, profile: Profile) -> list[ParameterCost]:
    assert measurement.warm_up and measurement.final_state
    job = measurement.job
    costs = dict[str, ParameterCost]()
    by_tensor = measurement.final_state.by_tensor
    unused = set(measurement.final_state.without_gradient)
    for part, step in itertools.zip_longest(measurement.warm_up.parts, profile.parts):
        options = job.assignments[part.share].spec.built_in_options()
        own = parameters_of(part, measurement)
        stepped = [one for one in own if one.name not in unused]
        for cost in parameter_costs(stepped, by_tensor, step or Breakdown(), options):
            costs.setdefault(cost.name, cost)
    for one in job.workload_info.parameters:
        cost = costs.setdefault(one.name, ParameterCost(name=one.name, shape=one.shape, count=one.count))
        if one.name in unused:
            cost.ms = 0
            cost.state_bytes = by_tensor[one.name]
    return sorted(costs.values(), key=lambda cost: (-(cost.ms or 0), -(cost.state_bytes or 0)))


def _guard_findings(result: OptimizerResult, measurement: Measurement) -> list[Finding]:
    assert result.time and measurement.warm_up
    job = measurement.job
    turns = measurement.turns
    step_ms = result.time.amortized_ms
    plain = [
        TimedStep(sample.step, sample.ms, turn.probe_ms)
        for turn in turns
        for sample in turn.samples
        if is_plain(sample.due, measurement.schedules)
    ]
    steady_from = max(schedule.steady_from for schedule in measurement.schedules)
    watched = [TimedStep(step, ms) for step, ms in enumerate(measurement.warm_up.step_ms, 1) if step > steady_from]
    memory = [
        guards.MemoryReading(turn.samples[-1].step, turn.live_bytes, turn.resident_bytes, timed_steps)
        for turn, timed_steps in zip(turns, itertools.accumulate(len(turn.samples) for turn in turns), strict=True)
    ]
    found = (
        drift(plain, step_ms, watched),
        guards.leak(memory),
        guards.noisy(
            result.time, guards.how_to_quieten(job.config.measure, job.workload_info.environment.threads, len(turns))
        ),
        guards.profiler_distortion(result.profiler_overhead, result.adds_up),
    )
    return worth_reporting(found, step_ms)


def settings_for_cause(result: OptimizerResult, measurement: Measurement, cause: Cause | None) -> CurrentSettings:
    """Of the part that a cause lies in: the one that refreshes, or else the costliest."""
    assert result.schedule is not None
    is_about_refresh = cause == "refresh" and result.schedule.refresh_share
    return settings_of_part(measurement, result.schedule.part if is_about_refresh else _costliest_part(result))


def settings_of_part(measurement: Measurement, position: int) -> CurrentSettings:
    assert measurement.warm_up is not None
    part = measurement.warm_up.parts[position]
    is_one_of_several = len(measurement.warm_up.parts) > 1
    share = measurement.job.assignments[part.share]
    shapes = Counter[Shape]()
    for parameter in share.parameters:
        shapes[parameter.shape] += parameter.count
    name = part.name if is_one_of_several else None
    return CurrentSettings(part.remedy_settings, share.spec.preconditioner, dict(shapes), name, part.share)
