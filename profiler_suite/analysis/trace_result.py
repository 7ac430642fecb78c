"""From a whole trace to its result: the totals, each optimizer's figures, and the findings."""

from collections.abc import Callable
from dataclasses import dataclass, field, replace
from pathlib import Path

from profiler_suite import text
from profiler_suite.analysis.events.breakdown import CallGroups, break_down_all
from profiler_suite.analysis.events.closures import with_passes_first
from profiler_suite.analysis.events.communication import with_waits_as_ops
from profiler_suite.analysis.events.idle_time import DeviceIdleTime
from profiler_suite.analysis.events.quality import device_warnings, lacks_many_kernels, recording_notes
from profiler_suite.analysis.events.step_windows import is_mostly_compiling, recompiles_in
from profiler_suite.analysis.events.timeline import timelines
from profiler_suite.analysis.events.totals import total_figures
from profiler_suite.analysis.findings.device_idle import device_idle, launching_share
from profiler_suite.analysis.findings.diagnose import assemble_findings
from profiler_suite.analysis.findings.evidence import Evidence
from profiler_suite.analysis.findings.long_runs import recompiles
from profiler_suite.analysis.findings.settings import CurrentSettings
from profiler_suite.analysis.ops.work import best_observed, rate_of
from profiler_suite.analysis.optimizer_profile import Observe, OptimizerProfile, profile_optimizer, trace_only
from profiler_suite.analysis.ranks import RankRecord, rank_record
from profiler_suite.results.common import Ceilings, Timeline
from profiler_suite.results.inspection import TraceResult
from profiler_suite.trace.categories import Kind
from profiler_suite.trace.columns import Array
from profiler_suite.trace.metadata import recorded_in
from profiler_suite.trace.scopes import OPTIMIZER_STEP, optimizer_steps, restrict, working_steps
from profiler_suite.trace.tree import Trace


@dataclass(frozen=True)
class TraceOptions:
    """What the caller knows beyond the trace, and what it wants besides the result."""

    within: str | None = None
    ceilings: Ceilings | None = None
    observe: Observe = trace_only
    current_settings: dict[str, CurrentSettings] = field(default_factory=dict)  # by scope
    torch_version: str | None = None
    with_timelines: bool = False
    as_rank: bool = False  # it may be compared with other ranks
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


def analyze_trace(whole_trace: Trace, path: str, options: TraceOptions) -> AnalyzedTrace:
    """Rank and diagnose a trace from anywhere. `path` is its name in the result."""
    recorded = whole_trace if options.within is None else restrict(whole_trace, text.encodable(options.within), path)
    known_ceilings = options.ceilings or recorded_in(recorded).ceilings
    ceilings = known_ceilings or Ceilings()
    idle = DeviceIdleTime(whole_trace) if len(recorded.device) else None
    ops = CallGroups(recorded, Kind.OP)
    result = total_figures(recorded, path, ops, lambda op: rate_of(op, ceilings, None))
    result.ceilings = known_ceilings
    result.idle_causes = idle.causes(recorded) if idle else []

    with_waits = with_waits_as_ops(recorded)
    everything = break_down_all(with_waits, max(1, len(result.steps)), ops if with_waits is recorded else None)
    training_step = Evidence(
        everything,
        ceilings=ceilings,
        observed=best_observed(everything),
        torch_version=options.torch_version,
        launching_share_of_idle=launching_share({entry.cause: entry.us for entry in result.idle_causes}),
        whole="the training step" if result.steps else "the recording",
    )

    trace = with_passes_first(with_waits)
    profiles = [profile_optimizer(trace, name, options.observe, ceilings) for name in optimizer_steps(trace)]
    profiles.sort(key=lambda profile: (-profile.step.device_us, -profile.step.total_cpu_us))
    result.optimizer_steps = [profile.step for profile in profiles]
    for step in result.optimizer_steps:
        step.nearby_waits = idle.waits_near(step.name, step.calls) if idle else []
    result.period = profiles[0].step.period if profiles else None
    result.warnings = trace.warnings + device_warnings(recorded)
    result.notes = recording_notes(whole_trace, has_optimizer=bool(profiles or options.within))

    recompiling = recompiles(recompiles_in(trace))

    def is_steady(steps: Array) -> bool:
        return not (recompiling and is_mostly_compiling(trace, steps))

    optimizers = [
        _optimizer_evidence(profile, training_step, trace, idle, options, is_alone=len(profiles) == 1)
        for profile in profiles
        if not profile.step.is_lower_bound and is_steady(profile.kinds.steps)
    ]
    has_work = bool(everything.ops or len(trace.device))
    if has_work and not lacks_many_kernels(recorded) and is_steady(working_steps(trace)):
        others = [recompiling, *device_idle(result)]
        result.findings = assemble_findings(optimizers, others, training_step, result.optimizer_steps)
    else:
        result.findings = assemble_findings(optimizers, [recompiling])
    return AnalyzedTrace(
        result,
        timelines(trace, [profile.kinds for profile in profiles]) if options.with_timelines else [],
        record=rank_record(trace, idle) if options.as_rank and result.rank is not None else None,
        extracted=options.extract(trace, profiles) if options.extract else None,
    )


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
    return replace(
        training_step,
        step=step,
        period=step.period,
        is_regular=profile.kinds.schedules[profile.kinds.costliest].regular,
        ceilings=profile.ceilings,
        settings_for_cause=lambda cause: options.current_settings.get(step.name, CurrentSettings()),
        communication_ms=step.communication_ms or 0.0,
        split=step.split,
        nearby_waits=step.nearby_waits,
        launching_share_of_idle=launching_share({cause: ns.total() for cause, ns in idle_meanwhile.items()}),
        optimizer=step.name,
        whole="the optimizer step" if is_alone else text.code(step.name.removeprefix(OPTIMIZER_STEP)),
    )
