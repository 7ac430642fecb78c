"""From a whole trace to its result: the totals, each optimizer's figures, and the findings."""

from collections.abc import Callable
from dataclasses import dataclass, field, replace
from pathlib import Path

import msgspec
import numpy as np

from profiler_suite import text
from profiler_suite.analysis.events.breakdown import CallGroups, break_down_all, break_down_loop
from profiler_suite.analysis.events.closures import with_passes_first
from profiler_suite.analysis.events.communication import with_waits_as_ops
from profiler_suite.analysis.events.compiled_calls import Fallback
from profiler_suite.analysis.events.fused_updates import fused_events, fused_updates
from profiler_suite.analysis.events.idle_time import DeviceIdleTime
from profiler_suite.analysis.events.mean_step import mean_step
from profiler_suite.analysis.events.pauses import StepTime, step_times, without_waits
from profiler_suite.analysis.events.quality import device_warnings, lacks_many_kernels, recording_notes
from profiler_suite.analysis.events.step_windows import Steps, is_mostly_compiling, recompiles_in, steps_in
from profiler_suite.analysis.events.subclasses import dispatch_name, names_with_dispatch
from profiler_suite.analysis.events.temporaries import large_temporary_in
from profiler_suite.analysis.events.timeline import timelines
from profiler_suite.analysis.events.totals import total_figures
from profiler_suite.analysis.events.transfers import host_transfers
from profiler_suite.analysis.findings.device_idle import device_idle, launching_share
from profiler_suite.analysis.findings.diagnose import assemble_findings
from profiler_suite.analysis.findings.evidence import Evidence
from profiler_suite.analysis.findings.long_runs import recompiles
from profiler_suite.analysis.findings.not_compiled import not_compiled
from profiler_suite.analysis.findings.rank_work import matrix_work
from profiler_suite.analysis.findings.settings import CurrentSettings
from profiler_suite.analysis.findings.transfers import host_transfer, is_offloaded
from profiler_suite.analysis.ops.work import best_observed, rate_of
from profiler_suite.analysis.optimizer_profile import Observe, OptimizerProfile, profile_optimizer, trace_only
from profiler_suite.analysis.ranks import RankRecord, rank_record
from profiler_suite.results.common import Breakdown, Ceilings, Finding, Timeline
from profiler_suite.results.inspection import OptimizerStep, TraceResult
from profiler_suite.trace.categories import Kind
from profiler_suite.trace.columns import Array
from profiler_suite.trace.event_arrays import lookup
from profiler_suite.trace.intervals import enclosing
from profiler_suite.trace.metadata import recorded_in
from profiler_suite.trace.scopes import OPTIMIZER_STEP, optimizer_steps, restrict, under, working_steps
from profiler_suite.trace.tree import Trace


@dataclass(frozen=True)
class TraceOptions:
    """What the caller knows beyond the trace, and what it wants besides the result."""

    within: str | None = None
    ceilings: Ceilings | None = None
    observe: Observe = trace_only
    current_settings: dict[str, CurrentSettings] = field(default_factory=dict)  # by scope
    torch_version: str | None = None
    held_bytes: int | None = None  # of all optimizers' parameters and state
    fallbacks: list[Fallback] = field(default_factory=list)
    with_timelines: bool = False
    as_rank: bool = False  # it may be compared with other ranks
    profiler_waits_ns: dict[int, int] = field(default_factory=dict)  # for other ranks' profilers, by step
    # Takes more figures while the trace is in memory, which may be in another process.
    extract: Callable[[Trace, list[OptimizerProfile]], object] | None = None


@dataclass
class AnalyzedTrace:
    """A trace's result, and what else its options asked for."""

    result: TraceResult
    timelines: list[Timeline] = field(default_factory=list)
    file: Path | None = None  # where the trace can be read again
    record: RankRecord | None = None
    extracted: object = None
    step_times: dict[int, StepTime] = field(default_factory=dict)  # of a rank
    cut_ns: int = 0  # of its waits for other ranks' profilers


def analyze_trace(whole_trace: Trace, path: str, options: TraceOptions) -> AnalyzedTrace:
    """Rank and diagnose a trace from anywhere. `path` is its name in the result."""
    whole_trace, cut = without_waits(whole_trace, options.profiler_waits_ns)
    recorded = whole_trace if options.within is None else restrict(whole_trace, text.encodable(options.within), path)
    known_ceilings = options.ceilings or recorded_in(recorded).ceilings
    ceilings = known_ceilings or Ceilings()
    with_waits = with_waits_as_ops(recorded)
    trace = with_passes_first(with_waits)
    profiles = [profile_optimizer(trace, name, options.observe, ceilings) for name in optimizer_steps(trace)]
    profiles.sort(key=lambda profile: (-profile.step.device_us, -profile.step.total_cpu_us))
    if dispatch := dispatch_name(recorded):
        for each in (whole_trace, recorded, with_waits, trace):  # in place, since a copy would be nested again
            each.names = names_with_dispatch(each, dispatch)

    idle = DeviceIdleTime(whole_trace) if len(recorded.device) else None
    ops = CallGroups(recorded, Kind.OP)
    result = total_figures(recorded, path, ops, lambda op: rate_of(op, ceilings, None))
    result.ceilings = known_ceilings
    result.idle_causes = idle.causes(recorded) if idle else []
    all_steps = steps_in(whole_trace)
    everything, steps = _step_or_recording(with_waits, all_steps, ops if with_waits is recorded else None)
    result.mean_step = mean_step(recorded, steps, everything, idle) if steps else None
    result.fused_updates = fused_updates(trace, *_weights(trace, steps)) if len(fused_events(trace)[0]) else []
    result.optimizer_steps = [profile.step for profile in profiles]
    for step in result.optimizer_steps:
        step.nearby_waits = idle.waits_near(step.name, step.calls) if idle else []
        if steps:
            starts = trace.host.start[optimizer_steps(trace)[step.name]]
            step.calls_per_step = float((enclosing(starts, steps.host_start, steps.host_end) >= 0).sum()) / len(steps)
    result.period = profiles[0].step.period if profiles else None
    result.warnings = trace.warnings + device_warnings(recorded)
    result.notes = recording_notes(whole_trace, has_optimizer=bool(profiles or result.fused_updates or options.within))

    idle_causes = (result.mean_step or result).idle_causes
    training_step = Evidence(
        everything,
        ceilings=ceilings,
        observed=best_observed(everything),
        torch_version=options.torch_version,
        launching_share_of_idle=launching_share({entry.cause: entry.us for entry in idle_causes}),
        whole="the training step" if steps else "the recording",
    )
    recompiling = recompiles(recompiles_in(trace))

    def is_steady(steps: Array) -> bool:
        return not (recompiling and is_mostly_compiling(trace, steps))

    findings = [recompiling, not_compiled(trace, options.fallbacks)]
    for profile in profiles:
        if not profile.step.is_lower_bound and is_steady(profile.kinds.steps):
            evidence = _optimizer_evidence(profile, training_step, trace, idle, options, is_alone=len(profiles) == 1)
            findings += _per_step(assemble_findings([evidence], []), profile.step)
    has_work = bool(everything.ops or len(trace.device))
    is_whole = has_work and not lacks_many_kernels(recorded) and is_steady(working_steps(trace))
    if is_whole:
        findings += device_idle(result)
        findings += [_transfers_outside(training_step, trace, steps)] if profiles and everything.host_transfers else []
    result.findings = assemble_findings([], findings, training_step if is_whole else None, result.optimizer_steps)
    is_rank = options.as_rank and result.rank is not None
    work = matrix_work(trace, profiles[0].step, profiles[0].kinds.steps) if is_rank and profiles else None
    return AnalyzedTrace(
        result,
        timelines(trace, [profile.kinds for profile in profiles]) if options.with_timelines else [],
        record=rank_record(trace, all_steps, idle, cut, work) if is_rank else None,
        extracted=options.extract(trace, profiles) if options.extract else None,
        step_times=step_times(whole_trace, all_steps) if result.rank is not None else {},
        cut_ns=cut.length,
    )


def _step_or_recording(trace: Trace, steps: Steps, ops: CallGroups | None) -> tuple[Breakdown, Steps | None]:
    """Break down the mean step, and return its steps; or the whole recording, if no step holds any work."""
    if steps and ((step := break_down_loop(trace, steps, ops)).ops or step.launches):
        return step, steps
    return break_down_all(trace, 1, ops), None


def _weights(trace: Trace, steps: Steps | None) -> tuple[Array, Array]:
    return steps.weights(trace) if steps else (np.ones(len(trace.host)), np.ones(len(trace.device)))


def _per_step(findings: list[Finding], optimizer: OptimizerStep) -> list[Finding]:
    """Turn the savings in one call of an optimizer into those in a step, which may hold more calls or fewer."""
    calls = optimizer.calls_per_step or 1
    for finding in findings:
        finding.saving_ms = finding.saving_ms and finding.saving_ms * calls
        if "step_share" in finding.evidence:  # by which the findings of several optimizers are ranked
            finding.evidence["cost_ms"] = finding.evidence["step_share"] * Evidence(optimizer).step_ms * calls
    return findings


def _transfers_outside(training_step: Evidence, trace: Trace, steps: Steps | None) -> Finding | None:
    """Apply the rule on copies to the rest of the step, where an offloaded optimizer's wrapper may make them."""
    calls = np.concatenate(list(optimizer_steps(trace).values()))
    weight = _weights(trace, steps)[1] * (lookup(under(trace, calls), trace.launch) < 0)
    outside = msgspec.structs.replace(training_step.step, host_transfers=host_transfers(trace, weight))
    if finding := host_transfer(replace(training_step, step=outside)):
        finding.message = f"Outside the optimizer, c{finding.message[1:]}"
        finding.outside_optimizer = True
    return finding


def scale_savings_to_timed(result: TraceResult) -> None:
    """Scale savings that rest on profiled calls, so that none exceeds what a timed loop spent in its optimizers."""
    steps = result.optimizer_steps
    if not (result.training and result.training.optimizer_ms) or all(step.remainder_ms is not None for step in steps):
        return
    profiled_ms = sum(Evidence(step).step_ms * (step.calls_per_step or 1) for step in steps)
    for finding in result.findings:
        if finding.saving_ms and "step_share" in finding.evidence and not finding.outside_optimizer:
            finding.saving_ms *= result.training.optimizer_ms / max(profiled_ms, result.training.optimizer_ms)


def _optimizer_evidence(
    profile: OptimizerProfile,
    training_step: Evidence,
    trace: Trace,
    idle: DeviceIdleTime | None,
    options: TraceOptions,
    is_alone: bool,
) -> Evidence:
    step = profile.step
    idle_meanwhile = idle.during(trace.host.when(profile.kinds.steps)) if idle else {}
    launching = launching_share({cause: ns.total() for cause, ns in idle_meanwhile.items()})
    return replace(
        training_step,
        step=step,
        period=step.period,
        is_regular=profile.kinds.schedules[profile.kinds.costliest].regular,
        ceilings=profile.ceilings,
        settings_for_cause=lambda cause: options.current_settings.get(step.name, CurrentSettings()),
        communication_ms=step.communication_ms or 0.0,
        temporary=large_temporary_in(trace, profile.kinds.steps, options.held_bytes),
        split=step.split,
        nearby_waits=step.nearby_waits,
        launching_share_of_idle=0.0 if is_offloaded(step) else launching,
        optimizer=step.name,
        whole="the optimizer step" if is_alone else text.code(step.name.removeprefix(OPTIMIZER_STEP)),
    )
