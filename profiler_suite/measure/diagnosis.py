"""Giving the rules what a worker measured."""

import functools
import itertools
from collections import Counter

from profiler_suite.analysis.findings import guards
from profiler_suite.analysis.findings.diagnose import (
    assemble_findings,
    worth_reporting,
)
from profiler_suite.analysis.findings.evidence import Evidence
from profiler_suite.analysis.findings.long_runs import TimedStep, drift
from profiler_suite.analysis.findings.settings import Cause, CurrentSettings
from profiler_suite.analysis.timing.weights import is_plain
from profiler_suite.measure.block_counts import weight_bytes
from profiler_suite.measure.measurement import Measurement
from profiler_suite.measure.protocol import Job
from profiler_suite.preconditioners.blocking import Shape
from profiler_suite.results.analysis import OptimizerResult, ParameterCost
from profiler_suite.results.common import Breakdown, Ceilings, Finding


def findings_of(
    result: OptimizerResult,
    measurement: Measurement,
    ceilings: Ceilings | None = None,
    training_step: Breakdown | None = None,
) -> list[Finding]:
    """Diagnose a measured optimizer. `ceilings` are its profile's; without a profile, only the guards apply."""
    assert measurement.warm_up and measurement.final_state
    if ceilings is None:
        return assemble_findings([], _guard_findings(result, measurement))
    workload = measurement.job.workload_info
    unused = set(measurement.final_state.without_gradient)
    evidence = Evidence(
        step=result,
        timing=result.time,
        period=result.period,
        ceilings=ceilings,
        list_dtype=common_dtype(measurement.job),
        torch_version=workload.environment.torch,
        settings_for_cause=functools.partial(settings_for_cause, result, measurement),
        parameters=_of_costliest_part(result),
        parameter_bytes=weight_bytes([parameter for parameter in workload.parameters if parameter.name not in unused]),
        optimizer=measurement.warm_up.parts[_costliest_part(result)].optimizer,
    )
    around = Evidence(training_step, ceilings=ceilings, whole="the training step") if training_step else None
    return assemble_findings([evidence], _guard_findings(result, measurement), around, [result])


def common_dtype(job: Job) -> str | None:
    """Return the dtype that all the parameters have, if there is one. A trace does not record that of a list."""
    dtypes = {parameter.dtype for parameter in job.workload_info.parameters}
    return dtypes.pop() if len(dtypes) == 1 else None


def _costliest_part(result: OptimizerResult) -> int:
    times = [part.time.amortized_ms if part.time else 0 for part in result.parts] or [0]
    return times.index(max(times))


def _of_costliest_part(result: OptimizerResult) -> list[ParameterCost]:
    """Beside the vectors of another part, every matrix would seem oversized."""
    if len(result.parts) < 2:
        return result.parameters
    names = set(result.parts[_costliest_part(result)].parameters)
    return [cost for cost in result.parameters if cost.name in names]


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
