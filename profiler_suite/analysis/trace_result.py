"""Ranking and diagnosis for one trace, from anywhere."""

import functools
from collections.abc import Callable
from dataclasses import dataclass, field, replace
from pathlib import Path

from profiler_suite import text
from profiler_suite.analysis.events.breakdown import break_down_all, break_down_steps
from profiler_suite.analysis.events.calls import CallGroups
from profiler_suite.analysis.events.closures import with_passes_first
from profiler_suite.analysis.events.communication import with_waits_as_ops
from profiler_suite.analysis.events.compiling import is_mostly_compiling, recompiles_in
from profiler_suite.analysis.events.idle_time import DeviceIdleTime
from profiler_suite.analysis.events.optimizer_steps import StepKinds, step_kinds, summarize_optimizer, with_whole_calls
from profiler_suite.analysis.events.quality import device_warnings, lacks_many_kernels, recording_notes
from profiler_suite.analysis.events.rank_record import RankRecord, rank_record
from profiler_suite.analysis.events.timeline import timelines
from profiler_suite.analysis.events.totals import total_figures
from profiler_suite.analysis.findings.device_idle import device_idle, launching_share
from profiler_suite.analysis.findings.diagnose import by_saving, diagnose, diagnose_optimizer, outside_optimizer
from profiler_suite.analysis.findings.evidence import Evidence
from profiler_suite.analysis.findings.long_runs import recompiles
from profiler_suite.analysis.findings.settings import Cause, CurrentSettings
from profiler_suite.analysis.findings.waits import earlier_collectives, nearby_sync
from profiler_suite.analysis.roofline import add_rates, best_observed, rate_of
from profiler_suite.commands.compare.trace_costs import ComparableCosts, comparable_costs
from profiler_suite.results.common import Ceilings, Timeline
from profiler_suite.results.inspection import OptimizerStep, TraceResult
from profiler_suite.trace.categories import Kind
from profiler_suite.trace.columns import Array
from profiler_suite.trace.metadata import recorded_in
from profiler_suite.trace.scopes import OPTIMIZER_STEP, optimizer_steps, restrict, working_steps
from profiler_suite.trace.tree import Trace

OptimizerAnalysis = tuple[OptimizerStep, StepKinds]
AnalyzeOptimizer = Callable[[Trace, str, Array], OptimizerAnalysis]


@dataclass(frozen=True)
class TraceOptions:
    within: str | None = None
    ceilings: Ceilings | None = None
    with_timelines: bool = False
    current_settings: dict[str, CurrentSettings] = field(
        default_factory=dict
    )  # by scope, where the optimizers are at hand
    torch_version: str | None = None  # a trace does not say
    as_rank: bool = False  # it may be compared with other ranks
    with_costs: bool = False  # or with another run's trace


@dataclass
class AnalyzedTrace:
    result: TraceResult
    timelines: list[Timeline] = field(default_factory=list)
    file: Path | None = None  # where the trace can be read again
    record: RankRecord | None = None
    costs: ComparableCosts | None = None


def _knobs(request: TraceOptions, scope: str, cause: Cause | None) -> CurrentSettings:
    return request.current_settings.get(scope, CurrentSettings())


def _as_profiled(trace: Trace, name: str, calls: Array) -> OptimizerAnalysis:
    kinds = with_whole_calls(trace, step_kinds(trace, name, calls))
    breakdown = break_down_steps(trace, kinds.steps, kinds.weights, kinds.refresh)
    return summarize_optimizer(trace, name, calls, kinds, breakdown, trace), kinds


def analyze_trace(
    trace: Trace, path: str, request: TraceOptions, analyze: AnalyzeOptimizer = _as_profiled
) -> AnalyzedTrace:
    """`run` knows more of each optimizer's steps than the trace does, and analyzes them itself."""
    unrestricted = trace
    if request.within is not None:
        trace = restrict(trace, text.encodable(request.within), path)
    idleness = DeviceIdleTime(unrestricted) if len(trace.device) else None
    known_ceilings = request.ceilings or recorded_in(trace).ceilings
    ceilings = known_ceilings or Ceilings()
    ops = CallGroups(trace, Kind.OP)
    result = total_figures(trace, path, ops, lambda op: rate_of(op, ceilings, None))
    result.ceilings = known_ceilings
    result.idle_causes = idleness.causes(trace) if idleness else []
    recorded = trace
    trace = with_waits_as_ops(trace)
    whole = break_down_all(trace, max(1, len(result.steps)), ops if trace is recorded else None)
    span = "the training step" if result.steps else "the recording"
    everything = Evidence(whole, ceilings=ceilings, observed=best_observed(whole), whole=span)
    everything.torch_version = request.torch_version
    everything.launching_share_of_idle = launching_share({idle.cause: idle.us for idle in result.idle_causes})

    trace = with_passes_first(trace)
    result.warnings = trace.warnings + device_warnings(recorded)
    optimizers = [analyze(trace, name, calls) for name, calls in optimizer_steps(trace).items()]
    optimizers.sort(key=lambda pair: (-pair[0].device_us, -pair[0].total_cpu_us))
    result.optimizer_steps = [step for step, _ in optimizers]
    result.notes = recording_notes(unrestricted, has_optimizer=bool(optimizers or request.within))
    findings = [again] if (again := recompiles(recompiles_in(trace))) else []
    for step, kinds in optimizers:
        own_ceilings = ceilings.with_tf32() if step.tf32 else ceilings
        add_rates(step, own_ceilings, None)
        owner = text.code(step.name.removeprefix(OPTIMIZER_STEP)) if len(optimizers) > 1 else "the optimizer step"
        evidence = replace(everything, step=step, period=step.period, whole=owner, optimizer=step.name)
        evidence.ceilings = own_ceilings
        evidence.settings_for_cause = functools.partial(_knobs, request, step.name)
        evidence.communication_ms = step.communication_ms or 0.0
        evidence.split = step.split
        if idleness:
            step.nearby_waits = idleness.waits_near(step.name, step.calls)
            meanwhile = idleness.during(trace.host.when(kinds.steps))
            evidence.launching_share_of_idle = launching_share({name: ns.total() for name, ns in meanwhile.items()})
        if not step.is_lower_bound and not (again and is_mostly_compiling(trace, kinds.steps)):
            findings += diagnose_optimizer(evidence) + nearby_sync(evidence, step.nearby_waits)
            findings += earlier_collectives(evidence)
    if optimizers:
        result.period = result.optimizer_steps[0].period
    has_work = bool(whole.ops or len(trace.device))
    if (
        has_work
        and not lacks_many_kernels(recorded)
        and not (again and is_mostly_compiling(trace, working_steps(trace)))
    ):
        findings += outside_optimizer(everything, result.optimizer_steps) if optimizers else diagnose(everything)
        findings += device_idle(result)
    result.findings = by_saving(findings)
    return AnalyzedTrace(
        result,
        timelines(trace, [kinds for _, kinds in optimizers]) if request.with_timelines else [],
        record=rank_record(trace, idleness) if request.as_rank and result.rank is not None else None,
        costs=comparable_costs(trace, optimizers) if request.with_costs else None,
    )
