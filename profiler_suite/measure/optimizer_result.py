"""From what a worker measured to one optimizer's result."""

import statistics
from pathlib import Path

from profiler_suite import text
from profiler_suite.analysis.findings import guards
from profiler_suite.analysis.timing.step_times import StepTimes
from profiler_suite.analysis.timing.weights import covers
from profiler_suite.measure.diagnosis import add_findings
from profiler_suite.measure.measurement import Measurement
from profiler_suite.measure.part_results import is_split, part_results, refreshes_of
from profiler_suite.measure.protocol import NonFinite
from profiler_suite.measure.trace_figures import add_profile
from profiler_suite.results.analysis import OptimizerResult
from profiler_suite.results.common import Finding, Memory, Timeline
from profiler_suite.results.estimate import OptimizerEstimate

NOT_MEASURED = "interrupted before it was measured"
MIN_TURNS = 2


def full_result(measurement: Measurement, run: Path | None = None) -> tuple[OptimizerResult, list[Timeline]]:
    """With its profile and findings. `run` is the folder that keeps the trace; without one there is no timeline."""
    result = timed_result(measurement)
    if result.status != "ok":
        return result, []
    profile = add_profile(result, measurement, run)
    add_findings(result, measurement, profile)
    return result, profile.timelines


def timed_result(measurement: Measurement) -> OptimizerResult:
    turns, failure = measurement.turns, measurement.failure
    final_state, warm_up = measurement.final_state, measurement.warm_up
    result = OptimizerResult(name=measurement.job.optimizer.name, status="ok", turns=turns)
    if invalid := _why_invalid(measurement):
        result.status = "invalid"
        result.error = invalid.message
        result.findings = [invalid]
        return result
    if failure or final_state is None or warm_up is None or len(turns) < MIN_TURNS:
        result.status = "failed"
        result.error = str(failure or NOT_MEASURED)
        return result

    times = StepTimes(turns, measurement.schedules)
    result.schedule = measurement.schedules[times.costliest_refresh() or 0]
    result.period = result.schedule.period
    result.time = times.timing(warm_up.step_ms)
    result.memory = Memory(state_bytes=sum(final_state.by_part))
    result.warnings = list(warm_up.warnings)
    built_ins = filter(None, (share.spec.built_in_options() for share in measurement.job.assignments))
    result.batch_blocks = next((options.batch_blocks for options in built_ins), None)
    result.refreshes = refreshes_of(measurement)
    result.parts = part_results(measurement, result.time) if is_split(measurement) else []
    if sum(schedule.period > 1 for schedule in measurement.schedules) > len(times.extra_ms()):
        result.warnings.append("no refresh could be told among the timed steps, so the time may lack it; state period:")
    elif not covers((sample.due for turn in turns for sample in turn.samples), measurement.schedules):
        result.warnings.append("plain steps and each refresh were not all seen apart, so their weights are approximate")
    result.tf32, result.refresh_retries = final_state.tf32, final_state.refresh_retries
    if result.refresh_retries:
        result.warnings.append(
            f"a decomposition failed and was redone {text.plural(result.refresh_retries, 'time')}, a matrix at a time "
            "or in float64, and the refresh's time includes that; raise epsilon"
        )
    if unused := [text.code(name) for name in final_state.without_gradient]:
        result.warnings.append(f"the loss gave no gradient to {text.listed(unused)}; use or freeze them")
    passes = [s.forward_backward_ms for turn in turns for s in turn.samples if s.forward_backward_ms is not None]
    if passes:
        result.forward_backward_ms = statistics.median(passes)
        result.training_step_share = result.time.amortized_ms / (result.time.amortized_ms + result.forward_backward_ms)
    return result


def _why_invalid(measurement: Measurement) -> Finding | None:
    turns = measurement.turns
    if isinstance(measurement.failure, NonFinite):
        return guards.non_finite(f"NaN or infinity appeared ({measurement.failure})")
    if diverged := next((turn for turn in turns if not turn.finite), None):
        return guards.non_finite_by(diverged.samples[-1].step)
    still = [turn for turn in turns if not turn.moved]
    if still and (not turns[-1].moved or 2 * len(still) >= len(turns)):
        return guards.no_op_step(sum(len(turn.samples) for turn in still))
    return None


def costliest_first(result: OptimizerResult | OptimizerEstimate) -> float:
    return -result.time.amortized_ms if result.time else 0
