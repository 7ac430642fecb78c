"""From files, folders and archives to analyzed traces, for `inspect` and `compare`."""

import contextlib
import functools
import uuid
from collections import defaultdict
from collections.abc import Callable
from dataclasses import dataclass, replace
from pathlib import Path

from profiler_suite import text
from profiler_suite.analysis.ranks import missing_ranks
from profiler_suite.analysis.trace_result import AnalyzedTrace, TraceOptions, analyze_trace
from profiler_suite.errors import CutOffError, TraceError
from profiler_suite.processes import map_over_files
from profiler_suite.trace.archives import DAMAGED, contents
from profiler_suite.trace.discovery import LeftOut, TraceFiles, left_out_warnings, no_trace_in
from profiler_suite.trace.reader import read_source
from profiler_suite.trace.source import STANDARD_INPUT, Source, is_on_disk
from profiler_suite.trace.tree import Trace, step_number

MIN_PARALLEL_BYTES = 200_000

_Outcome = AnalyzedTrace | LeftOut | TraceError


@dataclass(frozen=True)
class AnalyzedFiles:
    """The traces in some files, and what could not be read."""

    traces: list[AnalyzedTrace]  # at least one, in the order of their ranks
    warnings: list[str]
    incomplete: list[str]  # why, for each file that is damaged or cut off


def analyze_files(
    inputs: TraceFiles, options: TraceOptions, scratch: Path | None = None, read: Callable[..., Trace] = read_source
) -> AnalyzedFiles:
    """Analyze every trace in the files. A file that was named outright must hold one.

    A trace that can be read only once is copied to `scratch`, for TensorBoard. `read` is called as `read_source` is.
    """
    is_one_file = len(inputs.files) == 1
    analyze = functools.partial(_analyze_file, options=options, scratch=scratch, read=read, is_only_file=is_one_file)
    on_disk = [path for path in inputs.files if path and is_on_disk(path)]
    by_path = dict(zip(on_disk, map_over_files(analyze, on_disk, min_bytes=MIN_PARALLEL_BYTES), strict=True))
    outcomes: list[_Outcome] = [*inputs.left_out]
    for path, is_named in inputs.files.items():
        in_file = by_path[path] if path in by_path else analyze(path)
        if is_named:
            _require_a_trace(in_file, str(path or STANDARD_INPUT))
        outcomes += in_file
    _require_a_trace(outcomes, "the folder")

    traces = [outcome for outcome in outcomes if isinstance(outcome, AnalyzedTrace)]
    traces.sort(key=lambda trace: (trace.result.rank is None, trace.result.rank or 0))
    left_out = [outcome for outcome in outcomes if isinstance(outcome, LeftOut)]
    warnings = [f"left out: {outcome}" for outcome in outcomes if isinstance(outcome, TraceError)]
    warnings += left_out_warnings(left_out)
    named = [text.encodable(str(path or STANDARD_INPUT)) for path, is_named in inputs.files.items() if is_named]
    if len(traces) > 1 or traces[0].result.path not in named:  # one rank may be asked for on its own
        warnings += missing_ranks([trace.result for trace in traces])
    incomplete = [
        f"{file.name.removesuffix('/…')}: {file.reason}" for file in left_out if file.reason.startswith(DAMAGED)
    ]
    incomplete += [str(outcome) for outcome in outcomes if isinstance(outcome, CutOffError)]
    incomplete += [
        f"{trace.result.path} is cut off, so its steps may lack events; copy or record it again"
        for trace in traces
        if trace.result.partial
    ]
    return AnalyzedFiles(traces, list(map(text.encodable, warnings)), incomplete)


def _require_a_trace(outcomes: list[_Outcome], name: str) -> None:
    if not any(isinstance(outcome, AnalyzedTrace) for outcome in outcomes):
        left_out = [outcome for outcome in outcomes if isinstance(outcome, LeftOut)]
        raise next((outcome for outcome in outcomes if isinstance(outcome, TraceError)), no_trace_in(name, left_out))


def _analyze_file(
    path: Path | None, options: TraceOptions, scratch: Path | None, read: Callable[..., Trace], is_only_file: bool
) -> list[_Outcome]:
    def analyze(source: Source) -> _Outcome:
        copy = scratch / uuid.uuid4().hex if scratch and not source.file else None
        as_rank = options.as_rank and not (is_only_file and source.file)
        try:
            with source.copied_to(copy) if copy else contextlib.nullcontext():
                trace = read(source, parts=None if is_only_file else 1)  # several files use the cores already
            analyzed = analyze_trace(trace, text.encodable(source.name), replace(options, as_rank=as_rank))
        except TraceError as error:
            return error
        analyzed.file = copy or source.file
        return analyzed

    try:
        return [analyze(content) if isinstance(content, Source) else content for content in contents(path)]
    except TraceError as error:
        return [error]


def longest_cycle(traces: list[AnalyzedTrace]) -> tuple[list[AnalyzedTrace], str | None]:
    """Return the traces of the profiler's longest cycle, and a note on that choice.

    A profiler's schedule repeats, and writes a trace for each rank in each cycle. Traces that are not the cycles of
    one job are returned as they are.
    """
    cycles: dict[tuple[str, ...], list[AnalyzedTrace]] = defaultdict(list)
    for trace in traces:
        cycles[tuple(step.name for step in trace.result.steps)].append(trace)
    ranks_by_cycle = [[trace.result.rank for trace in cycle] for cycle in cycles.values()]
    steps = [step for names in cycles for step in names]
    is_one_job = all(
        None not in ranks and len(ranks) == len(set(ranks)) and set(ranks) == set(ranks_by_cycle[0])
        for ranks in ranks_by_cycle
    )
    if len(cycles) < 2 or () in cycles or len(set(steps)) < len(steps) or not is_one_job:
        return traces, None
    longest = max(cycles, key=lambda names: (len(names), step_number(names[0])))
    first, last = step_number(longest[0]), step_number(longest[-1])
    return cycles[longest], f"each rank has {len(cycles):,} traces, of which steps {first} to {last} are compared"
