"""`inspect`: ranking and diagnosis for existing traces."""

import contextlib
import os
import tempfile
from collections import Counter
from collections.abc import Iterable
from dataclasses import replace
from pathlib import Path

from profiler_suite.analysis.findings.diagnose import assemble_findings
from profiler_suite.analysis.ranks import compare_ranks, repeated_work
from profiler_suite.analysis.trace_result import AnalyzedTrace, TraceOptions
from profiler_suite.commands.inspect.reading import analyze_files, longest_cycle
from profiler_suite.errors import InputError
from profiler_suite.report.publish import Destination, Published
from profiler_suite.results import store
from profiler_suite.results.inspection import Inspection
from profiler_suite.trace.discovery import TraceFiles, trace_files


def inspect_trace(
    *paths: str | os.PathLike[str] | Iterable[str | os.PathLike[str]], within: str | None = None
) -> Inspection:
    """Analyze trace files, or folders or archives of them as the ranks of one job. Writes nothing."""
    flat = [path for given in paths for path in ([given] if isinstance(given, str | os.PathLike) else given)]
    return _inspect(trace_files(flat), TraceOptions(within))[0]


def run_inspect(
    paths: Iterable[str], options: TraceOptions, top_k: int, destination: Destination
) -> Published[Inspection]:
    inputs = trace_files(paths)
    with destination.claim() as output, contextlib.ExitStack() as cleanup:
        if output.would_remove(filter(None, inputs.files)):
            raise InputError(
                f"replacing the run in {destination.out} would delete the traces being read; pick another --out"
            )
        scratch = None
        if destination.out is not None:
            scratch = Path(cleanup.enter_context(tempfile.TemporaryDirectory(prefix="profsuite-")))
        inspection, traces = _inspect(inputs, options, scratch)
        inspection.top_k = top_k
        timelines = {trace.result.path: trace.timelines for trace in traces}
        files = {trace.result.path: trace.file for trace in traces if trace.file}
        return output.publish(inspection, timelines, traces=files)


def _inspect(
    inputs: TraceFiles, options: TraceOptions, scratch: Path | None = None
) -> tuple[Inspection, list[AnalyzedTrace]]:
    files = analyze_files(inputs, replace(options, as_rank=True), scratch)
    results = [trace.result for trace in files.traces]
    inspection = Inspection(created=store.now(), traces=results, within=options.within, warnings=files.warnings)
    _add_rank_comparison(inspection, files.traces)
    return inspection, files.traces


def _add_rank_comparison(inspection: Inspection, traces: list[AnalyzedTrace]) -> None:
    """Compare the ranks with one another, or warn of what prevents that."""
    traces, cycle_note = longest_cycle([trace for trace in traces if trace.result.rank is not None])
    if len(results := [trace.result for trace in traces]) < 2:
        return
    inspection.warnings += filter(None, [cycle_note])
    if repeated := [rank for rank, count in Counter(result.rank for result in results).items() if count > 1]:
        inspection.warnings.append(
            f"rank {repeated[0]} has several traces, so ranks are not compared; give one trace for each rank"
        )
        return
    records = {trace.result.rank: trace.record for trace in traces if trace.record and trace.result.rank is not None}
    if 0 < len(on_host := [rank for rank, record in records.items() if not record.on_device]) < len(records):
        inspection.warnings.append(
            f"rank {on_host[0]} has no device events and others have, so ranks are not compared; record them alike"
        )
        return
    flaws = [f"the trace of rank {result.rank} is partial" for result in results if result.partial]
    flaws += [f"the trace of rank {rank} lacks kernels" for rank, record in records.items() if record.lacks_kernels]
    inspection.warnings += [f"{flaw}, so no rank is named as the slowest" for flaw in flaws[:1]]
    straggler = compare_ranks(inspection, results, records, may_name_slowest=not flaws)
    if not flaws and any(across := [straggler, repeated_work(results, records)]):
        slowest = next(result for result in results if result.rank == inspection.slowest_rank)
        slowest.findings = assemble_findings([], [*slowest.findings, *across])
