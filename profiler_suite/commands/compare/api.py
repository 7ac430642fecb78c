"""`compare`: a verdict on two stored runs, or what changed between two traces."""

import os
import re
from pathlib import Path
from typing import Any

from profiler_suite import text
from profiler_suite.analysis.ratios import Conditions, Ratio, stored_ratio
from profiler_suite.analysis.trace_result import AnalyzedTrace, TraceOptions
from profiler_suite.commands.compare.changes import are_timed_alike, setting_changes
from profiler_suite.commands.compare.judge import Limits, judge, overall, workload_difference
from profiler_suite.commands.compare.trace_changes import diff_traces
from profiler_suite.commands.compare.trace_costs import comparable_costs
from profiler_suite.commands.inspect.reading import analyze_files
from profiler_suite.errors import InputError, NotATraceError, TraceError
from profiler_suite.files import named_path
from profiler_suite.report.publish import Destination, Published
from profiler_suite.report.sections import tables
from profiler_suite.results import AnyDocument, store
from profiler_suite.results.analysis import Analysis
from profiler_suite.results.comparison import Comparison
from profiler_suite.results.inspection import Inspection
from profiler_suite.trace.discovery import path_or_input, trace_files
from profiler_suite.trace.reader import read_source
from profiler_suite.trace.source import Source
from profiler_suite.trace.tree import Trace

Run = str | os.PathLike[str] | Analysis
MAX_RESULT_BYTES = 1 << 28
NO_VERDICT = "traces get no verdict"
FOR_A_VERDICT = "leave that out, or compare two 'analyze' runs, or use 'profsuite gate'"
_RESULT_KEY = re.compile(rb'"(schema_version|ceilings)"\s*:')  # the first key, as stored or when sorted
_TRACE_KEY = re.compile(rb'"(traceEvents|schemaVersion|ph)"\s*:')
_MACHINE_FIELDS = ("device_name", "cpu", "system", "cores", "threads", "torch")


class _StoredResultError(Exception):
    """What was being read as a trace is a stored result. It comes along, since a pipe cannot be read again."""

    def __init__(self, document: AnyDocument) -> None:
        self.document = document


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
    """Compare the two sides and publish the result. `limits` are the keywords of `compare`."""
    with destination.claim() as output:
        if output.would_remove([named_path(base, "BASE"), named_path(new, "NEW")]):
            raise InputError(f"--out {destination.out} holds one of the runs being compared; pick another")
        result = compare(base, new, **limits)
        if strict and result.verdict is None:
            raise InputError(f"{NO_VERDICT}, so --strict cannot judge them; {FOR_A_VERDICT}")
        return output.publish(result)


def _open(run: Run, what: str, notes: list[str]) -> Analysis | list[AnalyzedTrace]:
    """Return one side: a stored run that can be judged, or whole traces."""
    if isinstance(run, Analysis):
        return run
    path = path_or_input(run, what)
    try:
        document = _load_run(path) if path else None
        if document is None:
            return _read_traces(run, notes)
    except _StoredResultError as error:
        document = error.document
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


def _load_run(path: Path) -> AnyDocument | None:
    """Load a run's folder or its results file. Return None for a path that may hold traces."""
    if path.name == store.RESULTS or not os.path.exists(path):  # noqa: PTH110 (it accepts overlong names)
        return store.load(path)
    if path.is_dir() and store.is_run(path):
        document = store.load(path)
        return None if isinstance(document, Inspection | Comparison) else document  # a report beside the traces
    # A script's own results.json may lie beside its traces too. For a damaged run, loading says what is wrong.
    is_damaged_run = (path / store.CHROME).is_dir() and (path / store.RESULTS).exists()
    return store.load(path) if is_damaged_run else None


def _read_traces(path: str | os.PathLike[str], notes: list[str]) -> list[AnalyzedTrace]:
    """Analyze the traces at a path. Incomplete ones are refused, since what they lack would pass for a change."""
    inputs = trace_files([path])
    read = _read_unless_result if any(inputs.files.values()) else read_source  # not for a folder's files
    files = analyze_files(inputs, TraceOptions(extract=comparable_costs), read=read)
    if files.incomplete:
        raise TraceError(files.incomplete[0])
    notes += [f"{text.code(os.fspath(path))}: {warning}." for warning in files.warnings]
    return files.traces


def _read_unless_result(source: Source, parts: int | None) -> Trace:
    """Read a trace, or raise the stored result that came in its place: through a pipe, or under another name."""
    head = source.stream.head.replace(b"\0", b"")  # UTF-16 too
    if _RESULT_KEY.search(head) and not _TRACE_KEY.search(head):
        raise _StoredResultError(store.parse(source.stream.read(MAX_RESULT_BYTES), source.name))
    try:
        return read_source(source, parts=parts)
    except NotATraceError:
        if source.file and not source.stream.layer:
            raise _StoredResultError(store.load(source.file)) from None
        raise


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
    """Add a verdict on each optimizer, with notes on how the runs differ."""
    _require_same_workload(base, new)
    differences = [
        f"{name.replace('_', ' ')} {getattr(base.environment, name)} against {getattr(new.environment, name)}"
        for name in _MACHINE_FIELDS
        if getattr(base.environment, name) != getattr(new.environment, name)
    ]
    if len(spreads := dict.fromkeys(tables.ranks_text(run.config) for run in (base, new))) > 1:
        result.notes.append(f"The base ran on {', and the new run on '.join(spreads)}.")
    if differences:
        outcome = "Time is judged all the same." if judge_time else "Time is not judged; pass --judge-time to insist."
        result.notes.append(f"The environments differ: {', '.join(differences)}. {outcome}")
    old_specs, specs = ({spec.name: spec for spec in run.config.optimizers} for run in (base, new))
    before, after = ({optimizer.name: optimizer for optimizer in run.optimizers} for run in (base, new))
    in_both = {name: (before[name], after[name]) for name in after if name in before}
    result.notes += [
        f"{text.code(name)} uses TF32 in only one of the runs."
        for name, (old, current) in in_both.items()
        if bool(old.tf32) != bool(current.tf32)
    ]
    if any(old.ops and current.ops and not are_timed_alike(old, current) for old, current in in_both.values()):
        result.notes.append(
            "Only one run's op times hold the profiler's cost, so ops are compared by their calls alone."
        )
    for name in after | before:
        old, current = before.get(name), after.get(name)
        ratio = None
        new_scale = 1.0
        is_busy = any(side and side.time and side.time.is_busy for side in (old, current))
        if old and current and old.time and current.time and (judge_time or not differences) and not is_busy:
            # TF32 speeds the probe up too, which would pass for a faster machine.
            has_probes = old.turns and current.turns and bool(old.tf32) == bool(current.tf32)
            then, now = (Conditions.of(side.turns if has_probes else ()) for side in (old, current))
            is_same_measurement = old.time == current.time and old.turns == current.turns
            ratio = Ratio(1, 1, 1) if is_same_measurement else stored_ratio(old.time, current.time, then, now)
            new_scale = then.probe_ms / now.probe_ms
        result.optimizers.append(judge(name, old, current, ratio, limits, new_scale))
        if name in old_specs and name in specs:
            result.optimizers[-1].settings = setting_changes(old_specs[name], specs[name])
    result.verdict = overall(optimizer.verdict for optimizer in result.optimizers)
