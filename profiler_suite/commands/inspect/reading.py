"""From files, folders and archives to analyzed traces, for `inspect` and `compare`."""

import contextlib
import functools
import uuid
from collections import defaultdict
from collections.abc import Callable, Iterable
from dataclasses import dataclass, replace
from pathlib import Path

from profiler_suite import text
from profiler_suite.analysis.events.pauses import NO_STEP, waits_for_profilers
from profiler_suite.analysis.ranks import missing_ranks, rank_ranges
from profiler_suite.analysis.trace_result import AnalyzedTrace, TraceOptions, analyze_trace
from profiler_suite.errors import CutOffError, TraceError
from profiler_suite.processes import map_over_files
from profiler_suite.trace.archives import DAMAGED, contents
from profiler_suite.trace.discovery import LeftOut, TraceFiles, left_out_warnings, no_trace_in
from profiler_suite.trace.reader import read_source
from profiler_suite.trace.source import STANDARD_INPUT, Source, is_on_disk
from profiler_suite.trace.tree import NS_PER_MS, Trace, step_number

MIN_PARALLEL_BYTES = 200_000

_Outcome = AnalyzedTrace | LeftOut | TraceError
_Waits = dict[str, dict[int, int]]  # nanoseconds, by trace and step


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
    by_file: dict[Path | None, list[_Outcome]] = {}
    for path, is_named in inputs.files.items():
        by_file[path] = by_path[path] if path in by_path else analyze(path)
        if is_named:
            _require_a_trace(by_file[path], str(path or STANDARD_INPUT))
    # Only the other ranks' traces show that a wait is a profiler's, so those that hold such waits are read again.
    waits = _profiler_waits(trace for in_file in by_file.values() for trace in _traces(in_file))
    again = [path for path in on_disk if any(trace.result.path in waits for trace in _traces(by_file[path]))]
    analyze = functools.partial(analyze, waits=waits)
    by_file.update(zip(again, map_over_files(analyze, again, min_bytes=MIN_PARALLEL_BYTES), strict=True))
    outcomes = [*inputs.left_out, *(outcome for in_file in by_file.values() for outcome in in_file)]
    _require_a_trace(outcomes, "the folder")

    traces = _traces(outcomes)
    traces.sort(key=lambda trace: (trace.result.rank is None, trace.result.rank or 0))
    left_out = [outcome for outcome in outcomes if isinstance(outcome, LeftOut)]
    warnings = [f"left out: {outcome}" for outcome in outcomes if isinstance(outcome, TraceError)]
    warnings += left_out_warnings(left_out)
    read_once = [trace for path in by_file if path not in on_disk for trace in _traces(by_file[path])]
    warnings += _wait_warnings(traces, waits, [trace for trace in read_once if trace.result.path in waits])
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


def _traces(outcomes: list[_Outcome]) -> list[AnalyzedTrace]:
    return [outcome for outcome in outcomes if isinstance(outcome, AnalyzedTrace)]


def _profiler_waits(traces: Iterable[AnalyzedTrace]) -> _Waits:
    """Find the waits for another rank's profiler, among the traces that are compared as the ranks of one job."""
    ranks, _ = longest_cycle([trace for trace in traces if trace.step_times and not trace.result.partial])
    if len({trace.result.rank for trace in ranks}) < len(ranks):
        return {}
    return {
        trace.result.path: waits
        for trace in ranks
        if (waits := waits_for_profilers(trace.step_times, [other.step_times for other in ranks if other is not trace]))
    }


def _wait_warnings(traces: list[AnalyzedTrace], waits: _Waits, uncut: list[AnalyzedTrace]) -> list[str]:
    cut = [trace for trace in traces if trace.cut_ns]
    warnings = []
    for group, outcome in (
        (cut, "which is left out of every figure"),
        (uncut, "which counts as communication, since a pipe is read only once; give the traces as files"),
    ):
        if group:
            ranks = rank_ranges(trace.result.rank or 0 for trace in group)
            ms = max(trace.cut_ns or sum(waits[trace.result.path].values()) for trace in group) / NS_PER_MS
            steps = [str(step) for step in sorted({n for trace in group for n in waits[trace.result.path]} - {NO_STEP})]
            who = f"ranks {ranks} waited up to" if len(group) > 1 else f"rank {ranks} waited"
            when = f" (step{'s' * (len(steps) > 1)} {text.listed(steps)})" if steps else ""
            warnings.append(f"{who} {text.duration(ms)} in all while another rank was not recording{when}, {outcome}")
    return warnings


def _require_a_trace(outcomes: list[_Outcome], name: str) -> None:
    if not any(isinstance(outcome, AnalyzedTrace) for outcome in outcomes):
        left_out = [outcome for outcome in outcomes if isinstance(outcome, LeftOut)]
        raise next((outcome for outcome in outcomes if isinstance(outcome, TraceError)), no_trace_in(name, left_out))


def _analyze_file(
    path: Path | None,
    options: TraceOptions,
    scratch: Path | None,
    read: Callable[..., Trace],
    is_only_file: bool,
    waits: _Waits | None = None,
) -> list[_Outcome]:
    def analyze(source: Source) -> _Outcome:
        copy = scratch / uuid.uuid4().hex if scratch and not source.file else None
        as_rank = options.as_rank and not (is_only_file and source.file)
        try:
            with source.copied_to(copy) if copy else contextlib.nullcontext():
                trace = read(source, parts=None if is_only_file else 1)  # several files use the cores already
            name = text.encodable(source.name)
            waits_ns = (waits or {}).get(name, {})
            analyzed = analyze_trace(trace, name, replace(options, as_rank=as_rank, profiler_waits_ns=waits_ns))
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
