"""`inspect`: ranking and diagnosis for existing traces."""

import contextlib
import functools
import os
import tempfile
import uuid
from collections import Counter
from collections.abc import Iterable
from dataclasses import replace
from pathlib import Path

from profiler_suite import text
from profiler_suite.analysis.findings.diagnose import assemble_findings
from profiler_suite.analysis.ranks import compare_ranks, missing_ranks
from profiler_suite.analysis.trace_result import AnalyzedTrace, TraceOptions, analyze_trace
from profiler_suite.commands.inspect.cycles import longest_cycle
from profiler_suite.errors import InputError, TraceError
from profiler_suite.processes import map_over_files
from profiler_suite.report.publish import Destination, Published
from profiler_suite.results import store
from profiler_suite.results.inspection import Inspection
from profiler_suite.trace.archives import DAMAGED, contents
from profiler_suite.trace.discovery import Found, LeftOut, left_out_warnings, no_trace_in, trace_files
from profiler_suite.trace.reader import read_source
from profiler_suite.trace.source import STANDARD_INPUT, Source, is_on_disk

MIN_PARALLEL_BYTES = 200_000

Outcome = AnalyzedTrace | LeftOut | TraceError


def inspect_trace(
    *paths: str | os.PathLike[str] | Iterable[str | os.PathLike[str]], within: str | None = None
) -> Inspection:
    """Analyze trace files, or folders or archives of them as the ranks of one job. Writes nothing."""
    flat = [one for path in paths for one in ([path] if isinstance(path, str | os.PathLike) else path)]
    return inspect_files(trace_files(flat), TraceOptions(within))[0]


def run_inspect(
    paths: Iterable[str], request: TraceOptions, top_k: int, destination: Destination
) -> Published[Inspection]:
    found = trace_files(paths)
    with destination.claim() as output, contextlib.ExitStack() as cleanup:
        if output.would_remove(filter(None, found.files)):
            raise InputError(
                f"replacing the run in {destination.out} would delete the traces being read; pick another --out"
            )
        scratch = None
        if destination.out is not None:
            scratch = Path(cleanup.enter_context(tempfile.TemporaryDirectory(prefix="profsuite-")))
        inspection, examined = inspect_files(found, request, scratch)
        inspection.top_k = top_k
        timelines = {one.result.path: one.timelines for one in examined}
        return output.publish(inspection, timelines, traces={one.result.path: one.file for one in examined if one.file})


def inspect_files(
    found: Found, request: TraceOptions, scratch: Path | None = None, must_be_whole: bool = False
) -> tuple[Inspection, list[AnalyzedTrace]]:
    """What can be read only once is copied to `scratch`, for TensorBoard."""
    parts = None if len(found.files) == 1 else 1
    examine_file = functools.partial(_examine_file, request=request, parts=parts, scratch=scratch)
    on_disk = [path for path in found.files if path and is_on_disk(path)]
    done = dict(zip(on_disk, map_over_files(examine_file, on_disk, min_bytes=MIN_PARALLEL_BYTES), strict=True))
    outcomes: list[Outcome] = [*found.left_out]
    for path, is_named in found.files.items():
        own = done[path] if path in done else examine_file(path)
        if is_named:
            _require_a_trace(own, str(path or STANDARD_INPUT))
        outcomes += own
    _require_a_trace(outcomes, "the folder")
    for outcome in outcomes if must_be_whole else ():
        require_whole(outcome)
    examined = [one for one in outcomes if isinstance(one, AnalyzedTrace)]
    examined.sort(key=lambda one: (one.result.rank is None, one.result.rank or 0))
    warnings = [f"left out: {one}" for one in outcomes if isinstance(one, TraceError)]
    warnings += left_out_warnings(one for one in outcomes if isinstance(one, LeftOut))
    inspection = Inspection(created=store.now(), traces=[one.result for one in examined], within=request.within)
    inspection.warnings = list(map(text.encodable, warnings))
    named = [text.encodable(str(path or STANDARD_INPUT)) for path, is_named in found.files.items() if is_named]
    if len(examined) > 1 or examined[0].result.path not in named:  # one rank may be asked for on its own
        inspection.warnings += missing_ranks(inspection.traces)
    if not request.extract:
        _join_ranks(inspection, examined)
    return inspection, examined


def require_whole(outcome: Outcome) -> None:
    """Refuse a damaged archive, whose missing files could change a comparison unseen."""
    if isinstance(outcome, LeftOut) and outcome.reason.startswith(DAMAGED):
        raise TraceError(f"{outcome.name.removesuffix('/…')}: {outcome.reason}")


def _require_a_trace(outcomes: list[Outcome], name: str) -> None:
    if not any(isinstance(one, AnalyzedTrace) for one in outcomes):
        left_out = [one for one in outcomes if isinstance(one, LeftOut)]
        raise next((one for one in outcomes if isinstance(one, TraceError)), no_trace_in(name, left_out))


def _join_ranks(inspection: Inspection, examined: list[AnalyzedTrace]) -> None:
    examined, choice = longest_cycle([one for one in examined if one.result.rank is not None])
    if len(ranked := [one.result for one in examined]) < 2:
        return
    inspection.warnings += filter(None, [choice])
    repeated = [rank for rank, n in Counter(trace.rank for trace in ranked).items() if n > 1]
    if repeated:
        inspection.warnings.append(f"rank {repeated[0]} has several traces, so ranks are not compared; name one each")
        return
    records = {one.result.rank: one.record for one in examined if one.record and one.result.rank is not None}
    if 0 < len(on_host := [rank for rank, record in records.items() if not record.on_device]) < len(records):
        inspection.warnings.append(
            f"rank {on_host[0]} has no device events and others have, so ranks are not compared; record them alike"
        )
        return
    doubts = [f"the trace of rank {trace.rank} is partial" for trace in ranked if trace.partial]
    doubts += [f"the trace of rank {rank} lacks kernels" for rank, record in records.items() if record.lacks_kernels]
    inspection.warnings += [f"{doubt}, so no rank is named as the slowest" for doubt in doubts[:1]]
    if finding := compare_ranks(inspection, ranked, records, may_name_slowest=not doubts):
        trace = next(trace for trace in ranked if trace.rank == inspection.slowest_rank)
        trace.findings = assemble_findings([], [*trace.findings, finding])


def _examine_file(path: Path | None, request: TraceOptions, parts: int | None, scratch: Path | None) -> list[Outcome]:
    try:
        return [
            _examine_source(one, request, parts, scratch) if isinstance(one, Source) else one for one in contents(path)
        ]
    except TraceError as error:
        return [error]


def _examine_source(source: Source, request: TraceOptions, parts: int | None, scratch: Path | None) -> Outcome:
    copy = scratch / uuid.uuid4().hex if scratch and not source.file else None
    try:
        with source.copied_to(copy) if copy else contextlib.nullcontext():
            trace = read_source(source, parts=parts)
        is_alone = request.extract is not None or (parts is None and source.file is not None)
        examined = analyze_trace(trace, text.encodable(source.name), replace(request, as_rank=not is_alone))
    except TraceError as error:
        return error
    examined.file = copy or source.file
    return examined
