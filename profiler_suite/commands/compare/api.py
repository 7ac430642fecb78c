"""`compare`: a verdict on two stored runs, or what changed between two traces."""

import os
import re
from pathlib import Path
from typing import Any

from profiler_suite import text
from profiler_suite.analysis.ratios import Conditions, Ratio, stored_ratio
from profiler_suite.analysis.trace_result import AnalyzedTrace, TraceOptions, analyze_trace
from profiler_suite.commands.compare.changes import are_timed_alike
from profiler_suite.commands.compare.judge import Limits, judge, overall
from profiler_suite.commands.compare.trace_costs import comparable_costs
from profiler_suite.commands.compare.traces import diff_traces
from profiler_suite.commands.compare.workload_difference import workload_difference
from profiler_suite.commands.inspect.api import inspect_files, require_whole
from profiler_suite.errors import InputError, NotATraceError, TraceError
from profiler_suite.files import named_path
from profiler_suite.report.publish import Destination, Published
from profiler_suite.results import AnyDocument, store
from profiler_suite.results.analysis import Analysis
from profiler_suite.results.comparison import Comparison
from profiler_suite.results.inspection import Inspection
from profiler_suite.trace.archives import contents
from profiler_suite.trace.discovery import no_trace_in, path_or_input, trace_files
from profiler_suite.trace.reader import read_source
from profiler_suite.trace.source import Source

Run = str | os.PathLike[str] | Analysis
MAX_RESULT_BYTES = 1 << 28
NO_VERDICT = "traces get no verdict"
FOR_A_VERDICT = "leave that out, or compare two 'analyze' runs, or use 'profsuite gate'"
_RESULT_KEY = re.compile(rb'"(schema_version|ceilings)"\s*:')
_TRACE_KEY = re.compile(rb'"(traceEvents|schemaVersion|ph)"\s*:')
_MACHINE_FIELDS = ("device_name", "cpu", "system", "cores", "threads", "torch")


def compare(
    base: Run,
    new: Run,
    *,
    time_tolerance: float = Limits.time_tolerance,
    memory_tolerance: float = Limits.memory_tolerance,
    max_step_ms: float | None = None,
    max_memory_bytes: int | None = None,
    judge_time: bool = False,
) -> Comparison:
    """Judge two runs: folders, `results.json` files or results of `analyze`. Traces and ranks get no verdict.

    Tolerances are fractions. `judge_time` judges time even when the runs come from different machines.
    """
    result = Comparison(
        created=store.now(),
        verdict=None,
        base=base.config.name if isinstance(base, Analysis) else os.fspath(base),
        new=new.config.name if isinstance(new, Analysis) else os.fspath(new),
        time_tolerance=time_tolerance,
        memory_tolerance=memory_tolerance,
    )
    limits = Limits(time_tolerance, memory_tolerance, max_step_ms, max_memory_bytes)
    before, after = _open(base, "BASE", result.notes), _open(new, "NEW", result.notes)
    if isinstance(before, list) and isinstance(after, list):
        if limits != Limits() or judge_time:
            raise InputError(f"{NO_VERDICT}, so no budget or tolerance applies; {FOR_A_VERDICT}")
        diff_traces(result, before, after)
    elif isinstance(before, Analysis) and isinstance(after, Analysis):
        _judge_runs(result, before, after, limits, judge_time)
    else:
        raise InputError("one side is a trace and the other a stored run; compare two runs, or two traces")
    return result


def run_compare(base: str, new: str, destination: Destination, strict: bool, **limits: Any) -> Published[Comparison]:
    with destination.claim() as output:
        if output.would_remove([named_path(base, "BASE"), named_path(new, "NEW")]):
            raise InputError(f"--out {destination.out} holds one of the runs being compared; pick another")
        result = compare(base, new, **limits)
        if strict and result.verdict is None:
            raise InputError(f"{NO_VERDICT}, so --strict cannot judge them; {FOR_A_VERDICT}")
        return output.publish(result)


def _open(run: Run, what: str, notes: list[str]) -> Analysis | list[AnalyzedTrace]:
    if isinstance(run, Analysis):
        return run
    document = _read(path_or_input(run, what), os.fspath(run), notes)
    if isinstance(document, list):
        if cut_off := next((trace.result.path for trace in document if trace.result.partial), None):
            raise TraceError(f"{cut_off} is cut off, so its steps may lack events; copy or record it again")
        return document
    if not isinstance(document, Analysis):
        raise InputError(f"{run} is a result of '{document.kind}'; compare two 'analyze' runs, or two trace files")
    if document.interrupted:
        raise InputError(f"{run} was interrupted, so it is incomplete; measure it again")
    for optimizer in document.optimizers:
        timing, turns = optimizer.time, optimizer.turns
        raw = [ms for turn in turns for ms in (turn.probe_ms, *(sample.ms for sample in turn.samples))]
        if timing and min(timing.amortized_ms, timing.amortized_ci_ms[1], *raw) <= 0:
            raise InputError(f"{run} is damaged: {optimizer.name} has a time of zero or less; measure the run again")
    return document


def _read(path: Path | None, name: str, notes: list[str]) -> AnyDocument | list[AnalyzedTrace]:
    request = TraceOptions(extract=comparable_costs)
    if path and (path.name == store.RESULTS or not os.path.exists(path)):  # noqa: PTH110
        return store.load(path)
    if path and path.is_dir():
        # A report on the traces may have been written beside them, and so may a script's own results.
        if store.is_run(path) and not isinstance(run := store.load(path), Inspection | Comparison):
            return run
        if not store.is_run(path) and (path / store.CHROME).is_dir() and (path / store.RESULTS).exists():
            return store.load(path)  # it says what is wrong with the run
        inspection, traces = inspect_files(trace_files([path]), request, must_be_whole=True)
        notes += [f"{text.code(name)}: {warning}." for warning in inspection.warnings]
        return traces
    traces, problems = list[AnalyzedTrace](), list[TraceError]()
    for source in contents(path):
        if isinstance(source, Source) and _is_a_result(source):
            return store.parse(source.stream.read(MAX_RESULT_BYTES), name)
        try:
            traces += [analyze_trace(read_source(source), source.name, request)] if isinstance(source, Source) else []
        except NotATraceError as error:
            if isinstance(source, Source) and source.file and not source.stream.layer:
                return store.load(source.file)
            problems.append(error)
        if not isinstance(source, Source):
            require_whole(source)
        problems += [source] if isinstance(source, TraceError) else []
    if not traces:
        raise problems[0] if problems else no_trace_in(name, [])
    notes += [f"Left out: {problem}." for problem in problems]
    return traces


def _is_a_result(source: Source) -> bool:
    """A pipe cannot be read twice, and a tool may have sorted the keys."""
    head = source.stream.head.replace(b"\0", b"")
    return bool(_RESULT_KEY.search(head)) and not _TRACE_KEY.search(head)


def _require_same_workload(base: Analysis, new: Analysis) -> None:
    difference = workload_difference(base.parameters, new.parameters)
    for key, before, after in (
        ("workload.model", base.config.workload.model, new.config.workload.model),
        ("measure.cache", base.config.measure.cache, new.config.measure.cache),
    ):
        if before != after:
            difference = difference or f"{key} is {before or 'unset'} in the base and {after or 'unset'} in the new one"
    if base.config.workload.model and base.config.workload.options != new.config.workload.options:
        difference = difference or f"workload.options are {base.config.workload.options}, {new.config.workload.options}"
    if difference:
        raise InputError(f"the runs have different workloads: {difference}; measure both with the same config")


def _judge_runs(result: Comparison, base: Analysis, new: Analysis, limits: Limits, judge_time: bool) -> None:
    _require_same_workload(base, new)
    differences = [
        f"{name.replace('_', ' ')} {getattr(base.environment, name)} against {getattr(new.environment, name)}"
        for name in _MACHINE_FIELDS
        if getattr(base.environment, name) != getattr(new.environment, name)
    ]
    if differences:
        outcome = "Time is judged all the same." if judge_time else "Time is not judged; pass --judge-time to insist."
        result.notes.append(f"The environments differ: {', '.join(differences)}. {outcome}")
    specs = {spec.name: spec for spec in base.config.optimizers}
    result.notes += [
        f"{text.code(spec.name)} has other settings in the new run."
        for spec in new.config.optimizers
        if spec != specs.get(spec.name, spec)
    ]
    before, after = ({optimizer.name: optimizer for optimizer in run.optimizers} for run in (base, new))
    result.notes += [
        f"{text.code(name)} uses TF32 in only one of the runs."
        for name in after
        if name in before and bool(before[name].tf32) != bool(after[name].tf32)
    ]
    for name in after | before:
        old = before.get(name)
        current = after.get(name)
        ratio = None
        scale = 1.0
        if old and current and old.time and current.time and (judge_time or not differences):
            # TF32 speeds the probe up too, which would pass for a faster machine.
            has_probes = old.turns and current.turns and bool(old.tf32) == bool(current.tf32)
            then, now = (Conditions.of(side.turns if has_probes else ()) for side in (old, current))
            is_same_measurement = old.time == current.time and old.turns == current.turns
            ratio = Ratio(1, 1, 1) if is_same_measurement else stored_ratio(old.time, current.time, then, now)
            scale = then.probe_ms / now.probe_ms
        result.optimizers.append(judge(name, old, current, ratio, limits, scale))
    if any(
        old.ops and after[name].ops and not are_timed_alike(old, after[name])
        for name, old in before.items()
        if name in after
    ):
        result.notes.append(
            "Only one run's op times hold the profiler's cost, so ops are compared by their calls alone."
        )
    result.verdict = overall(optimizer.verdict for optimizer in result.optimizers)
