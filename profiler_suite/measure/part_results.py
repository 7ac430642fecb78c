"""An optimizer's figures, part by part and parameter by parameter."""

import math

import msgspec
import numpy as np

from profiler_suite.analysis.events.breakdown import break_down_steps
from profiler_suite.analysis.ops.attribution import parameter_costs
from profiler_suite.analysis.optimizer_profile import OptimizerProfile
from profiler_suite.analysis.timing.step_times import StepTimes, of_parts
from profiler_suite.measure.measurement import Measurement
from profiler_suite.measure.protocol import PartInfo
from profiler_suite.results.analysis import Parameter, ParameterCost, Refresh
from profiler_suite.results.common import Breakdown, PartResult, Timing
from profiler_suite.trace.scopes import part_scope, under


def is_split(measurement: Measurement) -> bool:
    """Tell whether the optimizer has several parts, or steps only some parameters."""
    assert measurement.warm_up is not None
    return measurement.job.optimizer.parameters is not None or len(measurement.warm_up.parts) > 1


def _parameters_of(part: PartInfo, measurement: Measurement) -> list[Parameter]:
    """Return a part's parameters. Where equal tensors are divided among parts, they go with the first of them."""
    held = set(part.tensors or ())
    return [parameter for parameter in measurement.job.workload_info.parameters if parameter.tensor_names()[0] in held]


def _times_of(position: int, measurement: Measurement) -> StepTimes:
    return StepTimes(of_parts(measurement.turns, measurement.schedules, {position: 1}), measurement.schedules)


def part_results(measurement: Measurement, whole: Timing) -> list[PartResult]:
    """Return each part's figures, with times that add up to `whole`."""
    assert measurement.warm_up and measurement.final_state
    parameters = measurement.job.workload_info.parameters
    elements = {name: math.prod(parameter.shape) for parameter in parameters for name in parameter.tensor_names()}
    parts = []
    for position, part in enumerate(measurement.warm_up.parts):
        times = _times_of(position, measurement)
        held = part.tensors
        costliest = times.costliest_refresh()
        parts.append(
            PartResult(
                name=part.name,
                tensors=None if held is None else len(held),
                state_bytes=measurement.final_state.by_part[position],
                optimizer=part.optimizer,
                parameter_count=None if held is None else sum(elements[name] for name in held),
                parameters=[parameter.name for parameter in _parameters_of(part, measurement)],
                period=1 if costliest is None else measurement.schedules[costliest].period,
                time=times.timing(),
                settings=part.settings,
            )
        )
    fit_to_whole(parts, whole)
    return parts


def fit_to_whole(parts: list[PartResult], whole: Timing) -> None:
    """Scale the parts' times alike until they add up to the whole, as their medians do not quite."""
    scale = whole.amortized_ms / sum(part.time.amortized_ms for part in parts if part.time)
    for part in parts:
        if time := part.time:
            part.time = msgspec.structs.replace(
                time,
                plain_ms=scale * time.plain_ms,
                refresh_ms=time.refresh_ms and scale * time.refresh_ms,
                amortized_ms=scale * time.amortized_ms,
                amortized_ci_ms=(scale * time.amortized_ci_ms[0], scale * time.amortized_ci_ms[1]),
            )


def refreshes_of(measurement: Measurement) -> list[Refresh]:
    """Return the refreshes, costliest first by what each adds to the amortized step."""
    assert measurement.warm_up is not None
    refreshes = [
        Refresh(
            period=measurement.schedules[index].period,
            extra_ms=ms,
            regular=measurement.schedules[index].regular,
            part=part.name if is_split(measurement) else None,
        )
        for position, part in enumerate(measurement.warm_up.parts)
        for index, ms in _times_of(position, measurement).extra_ms().items()
        if ms > 0
    ]
    return sorted(refreshes, key=lambda refresh: -refresh.extra_ms / refresh.period)


def parameter_costs_of(measurement: Measurement, profile: OptimizerProfile | None) -> list[ParameterCost]:
    """Return each parameter's state and, where there is a profile, its time. The costliest come first."""
    assert measurement.warm_up and measurement.final_state
    job = measurement.job
    state_bytes = measurement.final_state.by_tensor
    unused = set(measurement.final_state.without_gradient)
    costs: dict[str, ParameterCost] = {}
    for position, part in enumerate(measurement.warm_up.parts):
        step: Breakdown = profile.step if profile else Breakdown()
        if profile and len(measurement.warm_up.parts) > 1:
            step = _break_down_part(profile, position)
        stepped = [parameter for parameter in _parameters_of(part, measurement) if parameter.name not in unused]
        for cost in parameter_costs(
            stepped, state_bytes, step, job.assignments[part.assignment_index].spec.built_in_options()
        ):
            costs.setdefault(cost.name, cost)
    for parameter in job.workload_info.parameters:
        name = parameter.name
        cost = costs.setdefault(name, ParameterCost(name=name, shape=parameter.shape, count=parameter.count))
        if name in unused:
            cost.ms = 0
            cost.state_bytes = state_bytes[name]
    return sorted(costs.values(), key=lambda cost: (-(cost.ms or 0), -(cost.state_bytes or 0)))


def _break_down_part(profile: OptimizerProfile, position: int) -> Breakdown:
    trace, kinds = profile.timed_trace, profile.kinds
    step_of = under(trace, kinds.steps)
    scopes = np.flatnonzero(trace.named(part_scope(position).__eq__) & (step_of >= 0))
    return break_down_steps(trace, scopes, kinds.weights[step_of[scopes]], kinds.refresh[step_of[scopes]])
