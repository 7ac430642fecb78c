"""From what was recorded of a training loop to its result."""

import contextlib
import functools
import math
import statistics

import torch

from profiler_suite import text
from profiler_suite.analysis.events.communication import with_waits_as_ops
from profiler_suite.analysis.events.pauses import step_times, without_waits
from profiler_suite.analysis.events.step_kinds import StepKinds
from profiler_suite.analysis.events.step_windows import steps_in
from profiler_suite.analysis.events.unprofiled import (
    TYPICAL_COST,
    EventCost,
    Observations,
    OpReading,
    remainder_warning,
)
from profiler_suite.analysis.findings import guards
from profiler_suite.analysis.findings.diagnose import assemble_findings
from profiler_suite.analysis.findings.long_runs import (
    SEGMENTS,
    TimedStep,
    changing_refreshes,
    drift,
    late_slowdown,
    recompiles,
)
from profiler_suite.analysis.timing.iterations import Activity
from profiler_suite.analysis.trace_result import AnalyzedTrace, TraceOptions, analyze_trace, scale_savings_to_timed
from profiler_suite.commands.run.other_time import OtherTime, other_time_in
from profiler_suite.commands.run.recorder import Recorder
from profiler_suite.commands.run.step_probes import MIN_EARLY_TURNS
from profiler_suite.commands.run.training_times import training_times
from profiler_suite.errors import TraceError
from profiler_suite.results import store
from profiler_suite.results.common import BUSY_SHARE, Ceilings, Finding
from profiler_suite.results.inspection import OptimizerStep, ScriptRun, TraceResult
from profiler_suite.results.training import TrainingTimes
from profiler_suite.trace.reader import read_trace
from profiler_suite.trace.scopes import OPTIMIZER_STEP, optimizer_steps
from profiler_suite.trace.tree import NS_PER_MS, Trace
from profiler_suite.worker.instruments.ceilings import machine_ceilings
from profiler_suite.worker.instruments.device import describe_environment
from profiler_suite.worker.instruments.event_cost import measure_event_cost
from profiler_suite.worker.instruments.fallbacks import compile_fallbacks
from profiler_suite.worker.instruments.profiler import is_profiling

MIN_RECOMPILING_STEPS = 2  # one may be the first evaluation, or a smaller last batch
SLOW_WINDOW_RATIO = 1.3
_LONGER_WINDOW = "profile more steps if some do work that the window missed"


def summarize_script(recorder: Recorder, ending: str | None, is_hurried: bool) -> tuple[ScriptRun, store.Timelines]:
    """Build the run's result. In a hurry nothing more is measured, and times that a device still owes are left out."""
    path = recorder.plan.trace.as_posix()
    warnings = list(recorder.warnings)
    recorder.activities.stopwatch.flush(wait=not is_hurried)
    recorder.waits.note_rivals()
    recorder.revise_refreshes()
    recorder.sample_state()
    analyzed = AnalyzedTrace(TraceResult(path=""))
    other_time = None
    try:
        if recorder.window.trace.size and recorder.window.profiled:
            analyzed, other_time = _analyze_window(recorder, path, may_measure=not is_hurried and not is_profiling())
    except Exception as error:  # the times are still worth having
        warnings.append(f"the window could not be analyzed: {text.one_line(error)}")
    result = analyzed.result
    result.rank = recorder.plan.rank
    result.partial = result.partial or recorder.window.profiled < recorder.window.steps_wanted
    result.notes = _profiler_notes(recorder)  # in place of those on how to record a trace
    times = result.training = training_times(recorder, other_time, result.optimizer_steps)
    scale_savings_to_timed(result)
    times.profiler_overhead = _profiler_overhead(recorder, result)
    result.warnings += warnings + _window_warnings(recorder, ending) + _quality_warnings(recorder, result, times)
    findings = assemble_findings([], _with_whole_run(recorder, result, times))
    if busy := _busy_machine(recorder, result, times):
        findings = guards.without_causes(busy, findings)
        if not result.device_total_us:
            _withhold_rankings(analyzed)
    else:
        result.warnings += _remainder_warnings(result)
    result.findings = _invalid_findings(recorder) + findings
    return ScriptRun(created=store.now(), traces=[result], top_k=recorder.plan.top_k), {path: analyzed.timelines}


def _analyze_window(recorder: Recorder, path: str, may_measure: bool) -> tuple[AnalyzedTrace, OtherTime]:
    trace = _without_our_delays(read_trace(recorder.window.trace.path, parts=1), recorder.rank_pauses.in_window)
    cost = TYPICAL_COST
    if may_measure and recorder.device.type == "cpu":
        with contextlib.suppress(TraceError, RuntimeError):
            cost = measure_event_cost(full=True)
    classes = [steps.optimizer_class for steps in recorder.steps_by_scope.values()]
    options = TraceOptions(
        observe=functools.partial(_observe, recorder, cost),
        ceilings=_ceilings(recorder) if may_measure else None,
        current_settings={name: steps.current_settings for name, steps in recorder.steps_by_scope.items()},
        torch_version=torch.__version__,
        held_bytes=recorder.held_bytes,
        fallbacks=compile_fallbacks(classes, recorder.plan.started_in),
        with_timelines=True,
    )
    return analyze_trace(trace, path, options), other_time_in(with_waits_as_ops(trace))


def _without_our_delays(trace: Trace, delayed: list[int]) -> Trace:
    """Cut the communication of the iterations in which a rank's profiler paused down to that of the others."""
    exposed_ns = {n: step.exposed_ns for n, step in step_times(trace, steps_in(trace)).items()} if delayed else {}
    usual = [ns for n, ns in exposed_ns.items() if n not in delayed] or [min(exposed_ns.values(), default=0)]
    usual_ns = int(statistics.median(usual))
    return without_waits(trace, {n: exposed_ns[n] - usual_ns for n in delayed if exposed_ns.get(n, 0) > usual_ns})[0]


def _busy_machine(recorder: Recorder, result: TraceResult, times: TrainingTimes) -> Finding | None:
    """Detect other work that lengthened the reported times. Where the job's own did, only add a warning."""
    waits = recorder.waits
    timed_share = 0.0 if times.steps_disturbed else waits.timed_share
    window_share = 0.0 if result.device_total_us else waits.window_share  # a busy host does not slow kernels
    if (share := timed_share if timed_share > BUSY_SHARE else window_share) <= BUSY_SHARE:
        return None
    if waits.is_jobs_own:
        result.warnings.append(
            f"threads waited for a core for {text.percent(share)} of the time, while the job's own ranks or workers "
            "used the cores; that is part of its cost, and of its ops' times, so give it more cores or fewer threads"
        )
        return None
    times.waited_share = timed_share if timed_share > BUSY_SHARE else None
    return guards.busy_machine(share, torch.get_num_threads(), times_hold=times.waited_share is None)


def _withhold_rankings(analyzed: AnalyzedTrace) -> None:
    """Drop all that divides the disturbed profile's time. The iteration's parts were timed without it."""
    result = analyzed.result
    result.optimizer_steps, result.ops, result.scopes, result.collectives = [], [], [], []
    result.mean_step = None
    result.communication_us = result.exposed_communication_us = 0.0
    analyzed.timelines = []


def _ceilings(recorder: Recorder) -> Ceilings | None:
    if recorder.plan.rank is not None or recorder.device.type not in ("cpu", "cuda"):
        return None  # other ranks are using the machine
    try:
        with torch.random.fork_rng(
            [recorder.device] if recorder.device.type == "cuda" else []
        ):  # the caller may train on
            return machine_ceilings(recorder.device, describe_environment(recorder.device))
    except RuntimeError:
        return None  # the model may have left too little memory


def _observe(
    recorder: Recorder, cost: EventCost, trace: Trace, name: str, kinds: StepKinds
) -> tuple[StepKinds, Observations]:
    """Return what the whole run showed of an optimizer's steps, beyond the window's trace."""
    observations = Observations(None, {}, cost, why_no_lines="it was not watched")
    if steps := recorder.steps_by_scope.get(name):
        call_ms = recorder.undisturbed(recorder.totals).call_ms.get(name, ())
        kinds = steps.refreshes.step_kinds(trace, optimizer_steps(trace)[name], call_ms)
        observations = steps.observations(recorder.reported_totals, kinds, cost)
        observations.ops = _where_window_is_slow(observations.ops, trace, kinds)
        observations.folder = recorder.plan.started_in
    if recorder.device.type != "cpu" and not len(trace.device):
        observations = Observations(None, {}, cost, why_no_lines="no kernels were recorded, so lines have no cost")
    return kinds, observations


def _where_window_is_slow(light: list[OpReading], trace: Trace, kinds: StepKinds) -> list[OpReading]:
    """Keep the light profile's readings only where the window is slow. Elsewhere it is the better sample."""
    kept = []
    for kind in {reading.kind for reading in light} & set(kinds.kinds):
        readings = [reading for reading in light if reading.kind == kind]
        light_ms = statistics.median(sum(reading.shown_ms.values()) for reading in readings)
        window_ms = trace.host.duration[kinds.steps[[other == kind for other in kinds.kinds]]].mean() / NS_PER_MS
        if window_ms > SLOW_WINDOW_RATIO * light_ms:
            kept += readings
    return kept


def _profiler_notes(recorder: Recorder) -> list[str]:
    if not (recorder.profiler_slows_later_work and recorder.window.profiled):
        return []
    if recorder.times_before_window:
        has_refresh = any(steps.refreshes.has_refresh for steps in recorder.steps_by_scope.values())
        rare = f" A refresh that came fewer than {MIN_EARLY_TURNS} times by then is timed later." * has_refresh
        return [f"The times are those before the window, since the profiler slows every later launch on CUDA.{rare}"]
    return [
        "Most timed iterations came after the window, where the profiler still slows each launch, by a reported "
        "10 to 20%. To time them before it, skip more steps."
    ]


def _lacks_kernels(recorder: Recorder, result: TraceResult) -> bool:
    return recorder.device.type != "cpu" and not result.device_total_us


def _profiler_overhead(recorder: Recorder, result: TraceResult) -> float | None:
    if len(result.optimizer_steps) != 1 or _lacks_kernels(recorder, result):
        return None
    (step,) = result.optimizer_steps
    if step.remainder_ms is None or step.ranked_ms + step.remainder_ms <= 0 or _lacks_its_refresh(step):
        return None
    return step.profiled_ms / (step.ranked_ms + step.remainder_ms)


def _lacks_its_refresh(step: OptimizerStep) -> bool:
    return (step.period or 1) > 1 and not any(phase.name == "refresh" for phase in step.phases)


def _window_warnings(recorder: Recorder, ending: str | None) -> list[str]:
    window = recorder.window
    steps = text.plural(recorder.steps, "step")
    profiled = f"{window.profiled} of {window.steps_wanted} were profiled"
    if window.why_short:
        short = f"{window.why_short}: of the steps, {profiled}"
        return [short, f"the script {ending} after {steps}"] if ending else [short]
    if window.profiled < window.steps_wanted:
        return [
            f"the script {ending or 'ended early'} after {steps}, so {profiled}; "
            f"the window opens after {recorder.skip}, so skip or profile fewer"
        ]
    return [f"the script {ending} after {steps}; the window was complete"] if ending else []


def _remainder_warnings(result: TraceResult) -> list[str]:
    return [
        f"for {text.code(step.name.removeprefix(OPTIMIZER_STEP))}, {warning}"
        for step in result.optimizer_steps
        for warning in ([step.period_note] if _lacks_its_refresh(step) else remainder_warning(step, _LONGER_WINDOW))
    ]


def _quality_warnings(recorder: Recorder, result: TraceResult, times: TrainingTimes) -> list[str]:
    warnings = []
    if result.ops and _lacks_kernels(recorder, result):
        warnings.append(f"the profiler recorded no kernels on {recorder.device}, so ops are ranked by host time")
    if times.steps_timed and times.forward_ms is None:
        warnings.append(
            "the forward time is unknown, and counts as the rest: no module or compiled function was called"
        )
    return warnings


def _invalid_findings(recorder: Recorder) -> list[Finding]:
    profiled = recorder.window.profiled
    if profiled and not recorder.weights_are_finite:
        return [guards.non_finite_by(recorder.skip + profiled)]
    return [guards.no_op_step(profiled)] if profiled and not recorder.weights_changed else []


def _with_whole_run(recorder: Recorder, result: TraceResult, times: TrainingTimes) -> list[Finding | None]:
    """Return the window's findings, and those that only the whole run can give."""
    timing = recorder.undisturbed(recorder.totals)
    groups, _ = timing.steady()
    steps = []
    for group in groups:
        ms = group.fastest_ms[Activity.OPTIMIZER]
        steps.append(TimedStep(group.step, ms, probe_ms=max(1e-6, sum(group.fastest_ms.values()) - ms)))
    changing = [
        changing_refreshes(
            [TimedStep(turn, ms) for turn, ms in enumerate(timing.call_ms.get(scope, ()), 1) if not math.isnan(ms)],
            turns.refreshes.limit_ms,
        )
        for scope, turns in recorder.steps_by_scope.items()
        if turns.refreshes.limit_ms < math.inf
    ]
    compiled = recorder.totals.recompiles
    recompiling = recompiles(compiled) if compiled.steps >= MIN_RECOMPILING_STEPS else None
    return [
        *(finding for finding in result.findings if not (recompiling and finding.id == recompiling.id)),
        recompiling,
        *changing,
        (drift(steps) if len(steps) >= 3 * SEGMENTS else None) or late_slowdown(groups),
        guards.leak(recorder.state_samples[1:]),
        guards.profiler_distortion(times.profiler_overhead, all(step.adds_up for step in result.optimizer_steps)),
    ]
