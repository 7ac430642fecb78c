"""Giving the rules what a worker measured."""

from profiler_suite.diagnose import guards
from profiler_suite.diagnose.attribution import parameter_costs
from profiler_suite.diagnose.evidence import Evidence
from profiler_suite.diagnose.findings import by_saving, diagnose, outside_optimizer, worth_reporting
from profiler_suite.diagnose.roofline import add_rates
from profiler_suite.diagnose.settings import Knobs
from profiler_suite.experiments.profile import Profile
from profiler_suite.planner.plan import Measurement
from profiler_suite.preconditioners.blocking import count_blocks
from profiler_suite.results.analysis import OptimizerResult
from profiler_suite.results.common import Finding
from profiler_suite.timing.weights import is_plain


def add_findings(result: OptimizerResult, measurement: Measurement, profile: Profile) -> None:
    assert measurement.footprint is not None
    job, ceilings = measurement.job, measurement.job.survey.ceilings
    dtypes = {parameter.dtype for parameter in job.survey.parameters}
    list_dtype = dtypes.pop() if len(dtypes) == 1 else None
    add_rates(result, ceilings, list_dtype)
    options = job.optimizer.built_in_options()
    costs = parameter_costs(job.survey.parameters, measurement.footprint.by_tensor, result, options)
    result.parameters = sorted(costs, key=lambda cost: (-(cost.ms or 0), -(cost.state_bytes or 0)))
    evidence = Evidence(
        step=result,
        timing=result.time,
        period=result.period,
        ceilings=ceilings,
        list_dtype=list_dtype,
        knobs=knobs_of(measurement),
        parameters=result.parameters,
    )
    findings = diagnose(evidence) + _guard_findings(result, measurement)
    if profile.training_step is not None:
        everything = Evidence(profile.training_step, ceilings=ceilings, whole="the training step")
        findings += outside_optimizer(everything, [result])
    result.findings = by_saving(findings)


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


def knobs_of(measurement: Measurement) -> Knobs:
    assert measurement.warm_up is not None
    part = measurement.warm_up.parts[0]
    share = measurement.job.shares[part.share]
    shapes = [parameter.shape for parameter in share.parameters]
    if options := share.spec.built_in_options():
        shapes = [block for shape in shapes for block in count_blocks(shape, options.max_preconditioner_dim)]
    longest_axis = max(length for shape in shapes for length in (1, *shape))
    return Knobs(part.remedy_settings, share.spec.preconditioner, longest_axis)
