"""Giving the rules what a worker measured."""

import functools
import itertools

from profiler_suite.diagnose import guards
from profiler_suite.diagnose.attribution import parameter_costs
from profiler_suite.diagnose.evidence import Evidence
from profiler_suite.diagnose.findings import by_saving, diagnose, outside_optimizer, worth_reporting
from profiler_suite.diagnose.roofline import add_rates
from profiler_suite.diagnose.settings import Knobs
from profiler_suite.experiments.parts import parameters_of
from profiler_suite.experiments.profile import Profile
from profiler_suite.planner.plan import Measurement
from profiler_suite.preconditioners.blocking import count_blocks
from profiler_suite.results.analysis import OptimizerResult, ParameterCost
from profiler_suite.results.common import Breakdown, Finding
from profiler_suite.timing.weights import is_plain


def add_findings(result: OptimizerResult, measurement: Measurement, profile: Profile) -> None:
    job, ceilings = measurement.job, measurement.job.survey.ceilings
    dtypes = {parameter.dtype for parameter in job.survey.parameters}
    list_dtype = dtypes.pop() if len(dtypes) == 1 else None
    add_rates(result, ceilings, list_dtype)
    result.parameters = _parameter_costs(measurement, profile)
    evidence = Evidence(
        step=result,
        timing=result.time,
        period=result.period,
        ceilings=ceilings,
        list_dtype=list_dtype,
        knobs_for=functools.partial(knobs_for, result, measurement),
        parameters=_of_costliest_part(result),
    )
    findings = diagnose(evidence) + _guard_findings(result, measurement)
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
    assert measurement.warm_up and measurement.footprint
    job, costs = measurement.job, dict[str, ParameterCost]()
    by_tensor, unused = measurement.footprint.by_tensor, set(measurement.footprint.without_gradient)
    for part, step in itertools.zip_longest(measurement.warm_up.parts, profile.parts):
        options, own = job.shares[part.share].spec.built_in_options(), parameters_of(part, measurement)
        stepped = [one for one in own if one.name not in unused]
        for cost in parameter_costs(stepped, by_tensor, step or Breakdown(), options):
            costs.setdefault(cost.name, cost)
    for one in job.survey.parameters:
        cost = costs.setdefault(one.name, ParameterCost(name=one.name, shape=one.shape, count=one.count))
        if one.name in unused:
            cost.ms, cost.state_bytes = 0, by_tensor[one.name]
    return sorted(costs.values(), key=lambda cost: (-(cost.ms or 0), -(cost.state_bytes or 0)))


def _guard_findings(result: OptimizerResult, measurement: Measurement) -> list[Finding]:
    assert result.time is not None
    turns, step_ms = measurement.turns, result.time.amortized_ms
    plain = [
        guards.TimedStep(sample.step, sample.ms, turn.probe_ms)
        for turn in turns
        for sample in turn.samples
        if is_plain(sample.due, measurement.schedules)
    ]
    memory = [guards.MemoryReading(turn.samples[-1].step, turn.live_bytes, turn.resident_bytes) for turn in turns]
    found = (
        guards.drift(plain, step_ms),
        guards.leak(memory),
        guards.noisy(result.time),
        guards.profiler_distortion(result.profiler_overhead),
    )
    return worth_reporting(found, step_ms)


def knobs_for(result: OptimizerResult, measurement: Measurement, finding: str) -> Knobs:
    """Of the part that a finding is about: the one that refreshes, or else the costliest."""
    assert measurement.warm_up and result.schedule
    is_about_refresh = finding == "refresh_dominates" and result.schedule.refresh_share
    part = measurement.warm_up.parts[result.schedule.part if is_about_refresh else _costliest_part(result)]
    share = measurement.job.shares[part.share]
    shapes = [parameter.shape for parameter in share.parameters]
    if options := share.spec.built_in_options():
        shapes = [block for shape in shapes for block in count_blocks(shape, options.max_preconditioner_dim)]
    longest_axis = max(length for shape in shapes for length in (1, *shape))
    return Knobs(
        part.remedy_settings,
        share.spec.preconditioner,
        longest_axis,
        part.name if len(result.parts) > 1 else None,
        part.share,
    )
