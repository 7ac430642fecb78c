"""A training loop's mean iteration, from its totals and from what the window shows of the rest."""

from profiler_suite.analysis.timing.iterations import Activity
from profiler_suite.commands.run.other_time import OtherTime
from profiler_suite.commands.run.recorder import Recorder
from profiler_suite.commands.run.stopwatch import optimizer_ms
from profiler_suite.results.inspection import OptimizerStep
from profiler_suite.results.training import NamedTime, OwnWork, TrainingTimes
from profiler_suite.trace.scopes import OWN_WORK

_TIMED_REST = (Activity.DATA, Activity.ZERO_GRAD, Activity.COMPILED)


def training_times(recorder: Recorder, rest: OtherTime | None, optimizers: list[OptimizerStep]) -> TrainingTimes:
    """Return the mean iteration. Also set `step_share` of each optimizer whose ops are free of the profiler's cost."""
    timing = recorder.reported_totals
    groups, mean_ms = timing.steady()
    times = TrainingTimes(
        steps_seen=recorder.steps,
        steps_timed=sum(group.count for group in groups),
        steps_profiled=recorder.window.profiled,
        steps_disturbed=(recorder.times_before_window or recorder.totals).count - timing.count,
        first_step_ms=sum(recorder.totals.first_ms.values()) if recorder.skip else None,
        is_first_step_compiled=recorder.totals.is_first_compiled,
        state_bytes=recorder.state_samples[-1].live_bytes if recorder.state_samples else None,
        optimizer_samples_ms=[group.optimizer_ms / group.count for group in groups],
        sample_steps=[group.step for group in groups],
    )
    slowest = (
        steps.first_calls.slowest(steps.own_code.contains, recorder.plan.started_in)
        for steps in recorder.steps_by_scope.values()
    )
    times.first_step_call = max(filter(None, slowest), key=lambda call: call.ms, default=None)
    if not groups:
        return times
    before_backward_ms = mean_ms.get(Activity.BEFORE_BACKWARD, 0.0)
    loss_ms = before_backward_ms * rest.loss_share if rest else 0.0
    forward_ms = mean_ms.get(Activity.FORWARD, 0.0) + loss_ms
    backward_ms = mean_ms.get(Activity.BACKWARD, 0.0)
    # With no module or no call of backward, there was nothing to hook.
    times.forward_ms = forward_ms or None
    times.backward_ms = backward_ms or None
    times.clipping_ms = mean_ms.get(Activity.CLIPPING, 0.0)
    times.evaluation_ms = recorder.totals.evaluation_ms() / recorder.steps
    calls = {scope: timing.calls[scope] / timing.count for scope in recorder.steps_by_scope}
    by_scope_ms = {}
    for scope, steps in recorder.steps_by_scope.items():
        by_scope_ms[scope] = (steps.mean_call_ms(timing) or 0.0) * calls[scope] or optimizer_ms(mean_ms, scope)
        times.optimizer_work += [
            OwnWork(name=work.removeprefix(OWN_WORK), ms=ms * calls[scope], inside=inside)
            for work, inside in steps.other_work.items()
            if (ms := steps.mean_call_ms(timing, work))
        ]
    times.optimizer_work.sort(key=lambda work: -work.ms)
    times.optimizer_ms = sum(by_scope_ms.values())
    unnamed_ms = mean_ms.get(Activity.REST, 0.0) + before_backward_ms - loss_ms
    parts_ms = {str(name): mean_ms.get(name, 0.0) for name in _TIMED_REST}
    times.other_ms = unnamed_ms + sum(parts_ms.values())
    times.iteration_ms = forward_ms + backward_ms + times.optimizer_ms + times.clipping_ms + times.other_ms
    for step in optimizers:
        if step.ranked_by == "cpu" and step.remainder_ms is not None and times.iteration_ms:
            step.step_share = by_scope_ms[step.name] / times.iteration_ms
    if rest:
        # The profiler slows what it shows, which cannot be more than was timed.
        scale = unnamed_ms / max(unnamed_ms, sum(rest.parts_ms.values()), 1e-9)
        parts_ms |= {name: ms * scale for name, ms in rest.parts_ms.items()}
        times.backward_wait_share = rest.backward_wait_share or None
    parts = (NamedTime(name=name, ms=ms) for name, ms in parts_ms.items() if ms)
    times.other_parts = sorted(parts, key=lambda part: -part.ms)
    return times
