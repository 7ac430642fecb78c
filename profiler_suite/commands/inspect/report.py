"""How the results of `inspect` and `run` are shown: the report, a flat row for each op, and TensorBoard's files."""

import re
from collections import defaultdict
from collections.abc import Iterable, Iterator
from dataclasses import replace
from functools import partial
from itertools import takewhile
from pathlib import Path

from profiler_suite import text
from profiler_suite.analysis.findings.diagnose import BOTTLENECKS, main_finding
from profiler_suite.analysis.findings.guards import BUSY_MACHINE
from profiler_suite.analysis.ranks import rank_ranges
from profiler_suite.commands.inspect import report_optimizers as optimizers
from profiler_suite.commands.inspect.report_optimizers import MAX_OPTIMIZERS, cost_ms, name_of
from profiler_suite.commands.inspect.report_ranks import collectives_blocks, ranks_answer, ranks_table
from profiler_suite.commands.inspect.report_recording import main_ranking, whole_recording
from profiler_suite.commands.inspect.report_sections import (
    device_points,
    fused_points,
    idle_table,
    op_points,
    step_table,
)
from profiler_suite.commands.inspect.report_training import iteration_table, training_answer, training_points
from profiler_suite.report import blocks
from profiler_suite.report.blocks import (
    SCREEN_LINES,
    Bar,
    BarChart,
    Block,
    Chart,
    Findings,
    Name,
    Paragraph,
    Report,
    Row,
    Section,
    Table,
    plain,
    screens_without,
)
from profiler_suite.report.markdown import render_markdown
from profiler_suite.report.presentation import File, Presentation, Record, Rendering, fields
from profiler_suite.report.sections import tables
from profiler_suite.report.sections.finding_list import FindingGroup, findings_block
from profiler_suite.results.common import Ceilings, Finding
from profiler_suite.results.inspection import Inspection, ScriptRun, TraceResult
from profiler_suite.results.store import Timelines
from profiler_suite.text import duration_us, unique_slugs
from profiler_suite.trace.discovery import NOT_A_TRACES_NAME

MAX_DETAILED_TRACES = 6
MAX_BARS = 16
MUCH_IDLE = 0.25  # of the busy time
DEFAULT_TOP_K = 10
SCREEN_ROWS = 4  # of the ranks or the optimizers
SCREEN_TRACES = 8
_INVALIDATING = ("non_finite", "no_op_step", BUSY_MACHINE)  # these findings are shown as warnings
_FIRST = ("straggler", "recompiles")  # they cost time outside the optimizer's step


def inspection_report(run: Inspection, timelines: Timelines) -> Report:
    """Report on the trace that matters most: the slowest rank's, or the one with the costliest optimizer."""
    labels = _labels(run)
    traces = _in_order(run)
    first = traces[0]
    owners = {path: label if len(run.traces) > 1 else "" for path, label in labels.items()}
    detailed = traces[:MAX_DETAILED_TRACES]
    answer, points = _answer(run, first, labels[first.path])
    points += [tables.sentence(warning) for warning in run.warnings if warning.endswith(NOT_A_TRACES_NAME)]
    leading, others = _findings(run, traces, owners)
    title, overview = _overview(run, traces, labels)
    unlisted = len(run.traces) - len(detailed)
    sections = [
        Section(title, [leading, _picture(overview, first if len(run.traces) == 1 else None), overview]),
        Section("Other findings", [others]),
        Section("Collectives across ranks", collectives_blocks(run)),
        *_sections(run, first, owners[first.path], timelines),
        *(_as_one(labels[trace.path], _sections(run, trace, "", timelines)) for trace in detailed[1:]),
        Section("Plots", _charts(detailed, labels)),
        Section(
            "Method",
            [
                Paragraph(f"The JSON has the figures of {text.plural(unlisted, 'more trace')}." if unlisted else ""),
                Paragraph(_METHOD + ("" if run.kind == "run" else _CEILINGS)),
            ],
        ),
    ]
    path = run.script if isinstance(run, ScriptRun) else first.path if len(run.traces) == 1 else None
    heading = "Where the time goes" + (f": {text.code(Path(path).name)}" if path else "")
    tone = "unsure" if any(trace.partial for trace in run.traces) else "neutral"
    screens = partial(_screens, run, first, owners[first.path], overview, leading, others)
    max_lines = SCREEN_LINES + max(0, run.top_k - DEFAULT_TOP_K)
    return Report(heading, answer, points, sections, tone, screens, _subject(run), _warnings(run), max_lines)


def _screens(
    run: Inspection,
    first: TraceResult,
    label: str,
    overview: Table,
    leading: Findings,
    others: Findings,
) -> Iterator[list[Section]]:
    """Yield the screens: where the time goes, the costliest optimizer's ops, and what to change."""
    calls = optimizers.optimizers_table(first).brief(shown=SCREEN_ROWS)
    if label:
        rows = SCREEN_ROWS if run.ranks else SCREEN_TRACES
        columns = "Rank", "Step", "Own work", "Communication", "Trace", "Optimizer", "Cause"
        overview = overview.brief(*columns, shown=rows + (len(overview.rows) == rows + 1))
    elif not first.training:
        overview = step_table(first, with_causes=True)
    heading, refresh, ops = "Whole recording", Paragraph(""), main_ranking(first, run.top_k)
    if step := max(first.optimizer_steps, key=cost_ms, default=None):
        heading, ops = text.code(name_of(step)), optimizers.ops_table(step, run.top_k)
        may_lack_refresh = step.period is None and optimizers.is_minor(first)  # which would undo the answer
        refresh = optimizers.refresh_paragraph(step) if step.refresh_ms or may_lack_refresh else refresh
    ops = ops.brief("Op", "Name", "Calls", "Self time", "Time", "Share")
    ids = text.listed(list(dict.fromkeys(text.code(item.finding.id) for item in others.items)))
    more = Paragraph(f"`--details` has {text.plural(len(others.items), 'more finding')}: {ids}." if ids else "")
    screen = [
        Section("", [overview]),
        Section("", [] if label else [calls]),
        Section(f"{heading} in {text.code(label)}" if label else heading, [refresh, ops]),
        Section("", [Findings([replace(item, owner="") for item in leading.items]), more]),
    ]
    return screens_without(screen, [refresh, calls, overview, ops])


_METHOD = (
    "Self time is an event's duration minus its direct children's, as in `key_averages()`; Python frames are left out. "
    "Device time goes to the innermost op around the launch call with the same correlation, and is unattributed where "
    "there is none. Busy time is the union of kernels, copies and memsets. "
    "Times include the profiler's overhead, except for an optimizer's own ops and lines where `run` timed its steps."
)
_CEILINGS = " A share of the ceiling needs the recording machine's ceilings: `--peak-gflops` and `--peak-gbps`."


def _labels(run: Inspection) -> dict[str, str]:
    """Return the name to show for each path: its rank if ranks are compared, or its file's if those all differ."""
    short = {trace.path: re.split(r"[/\\]", trace.path)[-1] for trace in run.traces}
    labels = short if len(set(short.values())) == len(short) else {path: path for path in short}
    return labels | {row.path: f"rank {row.rank}" for row in run.ranks}


def _in_order(run: Inspection) -> list[TraceResult]:
    """Return the traces to show, the one that matters most first. The profiler's other cycles are left out."""
    if not run.ranks:
        return sorted(run.traces, key=lambda trace: -sum(map(cost_ms, trace.optimizer_steps)))
    work_us = {row.path: row.own_work_us for row in run.ranks}
    shown = [trace for trace in run.traces if trace.path in work_us or trace.rank is None]
    return sorted(shown, key=lambda trace: -work_us.get(trace.path, -1))


def _subject(run: Inspection) -> str:
    first = run.traces[0]
    if isinstance(run, ScriptRun):
        return (run.script or "A training script") + ("" if first.rank is None else f", rank {first.rank}")
    subject = first.path
    if len(run.traces) > 1:
        ranks = rank_ranges(row.rank for row in run.ranks)
        parts = zip(*(re.split(r"[/\\]", trace.path)[:-1] for trace in run.traces), strict=False)
        folder = "/".join(names[0] for names in takewhile(lambda names: len(set(names)) == 1, parts))
        subject = f"Ranks {ranks}" if ranks else f"{len(run.traces):,} traces"
        subject += f" in {folder}" if folder else ""
    return subject + (f", only within {text.code(run.within)}" if run.within else "")


def _warnings(run: Inspection) -> list[str]:
    """Return every warning, the gravest first."""
    labels = _labels(run)
    warnings = [
        f"{text.code(finding.id)}: {finding.message} {finding.remedy}"
        for trace in run.traces
        for finding in trace.findings
        if finding.id in _INVALIDATING
    ]
    warnings += [tables.sentence(warning) for warning in run.warnings if not warning.endswith(NOT_A_TRACES_NAME)]
    traces_with: dict[str, list[TraceResult]] = defaultdict(list)
    for trace in sorted(run.traces, key=lambda trace: not trace.partial):
        for warning in trace.warnings:
            traces_with[warning].append(trace)
    for warning in sorted(traces_with, key=lambda warning: warning.startswith("repaired")):
        traces = traces_with[warning]
        where = text.listed([text.code(labels[trace.path]) for trace in traces], 2)
        if run.ranks and None not in (ranks := {trace.rank for trace in traces}):
            where = f"rank{'s' * (len(ranks) > 1)} {rank_ranges(rank or 0 for rank in ranks)}"
        warnings.append(tables.sentence(f"in {where}, {warning}" if len(run.traces) > 1 else warning))
    return warnings


def _answer(run: Inspection, first: TraceResult, label: str) -> tuple[str, list[str]]:
    """Return the answer and its points."""
    answer, *points = _about(first)
    if run.ranks:
        verdict, excess = ranks_answer(run)
        return verdict, [*filter(None, [excess]), f"On {label}: {answer}", *first.notes]
    if len(run.traces) == 1:
        return answer, points + first.notes
    verdict = f"None of these traces has an optimizer's step. The first is {text.code(label)}."
    if first.optimizer_steps:
        verdict = f"The optimizer costs most in {text.code(label)}."
    return verdict, [answer, "To see what changed between two traces, use `profsuite compare`."]


def _about(trace: TraceResult) -> list[str]:
    """Say whether the optimizer is the problem, and if not, what is."""
    has_optimizer = bool(trace.optimizer_steps)
    if times := trace.training:
        is_explained = has_optimizer or trace.fused_updates or any(each.id == BUSY_MACHINE for each in trace.findings)
        unprofiled = [] if is_explained else ["No optimizer step was profiled."]
        return [training_answer(times), *training_points(times), *fused_points(trace), *unprofiled]
    if has_optimizer:
        is_in_runtime = trace.runtime_calls and not trace.device_total_us
        elsewhere = op_points(trace) if optimizers.is_minor(trace) or is_in_runtime else []
        return [optimizers.optimizers_answer(trace), *fused_points(trace), *elsewhere]
    points = fused_points(trace) + device_points(trace) + op_points(trace)
    return points or [f"No op or kernel ran in these {duration_us(trace.span_us)}."]


def _findings(run: Inspection, traces: list[TraceResult], owners: dict[str, str]) -> tuple[Findings, Findings]:
    """Return what to change first, and the other findings. What several ranks share is given for the slowest."""
    groups = []
    seen = set(_INVALIDATING)
    for trace in traces if run.ranks else traces[:MAX_DETAILED_TRACES]:
        findings = [finding for finding in trace.findings if finding.id not in seen]
        seen |= {finding.id for finding in findings if run.ranks}
        lines = [line for step in trace.optimizer_steps for line in step.lines]
        groups.append(FindingGroup(owners[trace.path], findings, lines))
    first = groups[0]
    leading = _leading(first.findings)
    groups[0] = replace(first, findings=[finding for finding in first.findings if finding not in leading])
    per_step = [bool(trace.mean_step or trace.steps or trace.optimizer_steps) for trace in traces]
    return findings_block([replace(first, findings=leading)], per_step[0]), findings_block(groups, all(per_step))


def _leading(findings: list[Finding]) -> list[Finding]:
    """Return the optimizers' main cause, and one outside them that comes first or could save more."""
    main = main_finding(findings)
    main_ms = (main.saving_ms or 0) if main else 0
    outside = [finding for finding in findings if finding.id in _FIRST]
    outside += [finding for finding in findings if finding.outside_optimizer and (finding.saving_ms or 0) > main_ms]
    return [*outside[:1], *filter(None, [main])] or findings[:1]


def _overview(run: Inspection, traces: list[TraceResult], labels: dict[str, str]) -> tuple[str, Table]:
    """Return the first section's title and table."""
    if run.ranks:
        return "The ranks", ranks_table(run)
    if len(traces) > 1:
        return "The traces", _traces_table(traces, labels)
    if times := traces[0].training:
        return "The iteration", iteration_table(times)
    return "The step" if traces[0].mean_step else "The recording", step_table(traces[0])


def _traces_table(traces: list[TraceResult], labels: dict[str, str]) -> Table:
    rows: list[Row] = [
        [
            Name(labels[trace.path]),
            tables.time_us_cell(trace.mean_step.us if trace.mean_step else None),
            tables.time_cell(sum(map(cost_ms, trace.optimizer_steps)) or None),
            BOTTLENECKS[main.id] if (main := main_finding(trace.findings)) else tables.NONE,
        ]
        for trace in traces
    ]
    columns = ["Trace", "Step", "Optimizer", "Cause"]
    return Table("Per step, under the profiler", columns, rows, bar_column="Optimizer", expendable=("Cause", "Step"))


def _picture(overview: Table, trace: TraceResult | None) -> BarChart:
    """Draw the overview's bars, or for a lone trace whose device idles much, the causes of that."""
    table, column = overview, overview.bar_column or ""
    if trace and not trace.training and trace.device_idle_us > MUCH_IDLE * trace.device_busy_us and trace.idle_causes:
        table, column = idle_table(trace), "Idle"
    rows = [(row[0], row[table.columns.index(column)]) for row in map(table.cells, table.rows)]
    bars = [Bar(plain(name.text), [ms.value], [ms.text]) for name, ms in rows if ms.value and not name.is_nested]
    return BarChart("overview", f"{column} by {table.columns[0].lower()}", "ms", bars[:MAX_BARS], is_linear=True)


def _sections(run: Inspection, trace: TraceResult, label: str, timelines: Timelines) -> Iterator[Section]:
    prefix = f"{text.code(label)}: " if label else ""
    steps = sorted(trace.optimizer_steps, key=cost_ms, reverse=True)
    is_alone = len(run.traces) == 1  # then the answer's points have these
    unsaid = [] if is_alone else fused_points(trace) + ([] if run.ranks else trace.notes)
    yield Section(f"{prefix}Optimizers", [optimizers.optimizers_table(trace), *map(Paragraph, unsaid)])
    for step in steps[:MAX_OPTIMIZERS]:
        yield Section(prefix + text.code(name_of(step)), optimizers.optimizer_blocks(step, run.top_k))
    yield Section(f"{prefix}The profiled step", [] if is_alone and not trace.training else [step_table(trace)])
    yield Section(f"{prefix}Idle time", [idle_table(trace)])
    yield Section(f"{prefix}Timeline", [blocks.Timelines(timelines.get(trace.path, []))])
    yield Section(f"{prefix}Whole recording", whole_recording(trace, run.top_k))


def _as_one(label: str, sections: Iterable[Section]) -> Section:
    parts = [[Paragraph(f"{section.title}:"), *section.blocks] for section in sections if section.blocks]
    return Section(text.code(label), [block for part in parts for block in part])


def _charts(traces: list[TraceResult], labels: dict[str, str]) -> list[Block]:
    phases = [
        (name_of(step) + (f" ({labels[trace.path]})" if len(traces) > 1 else ""), step.ranked_ms, step)
        for trace in traces
        for step in trace.optimizer_steps[:MAX_OPTIMIZERS]
        if step.ranked_ms
    ]
    steps = [
        blocks.Series(labels[trace.path], *tables.thinned(list(points)))
        for trace in traces
        if (points := trace.numbered_step_times())[1:]
    ]
    peaks = [
        Bar(f"{use.device} ({labels[trace.path]})", [use.peak_bytes / 1e6], [text.size(use.peak_bytes)])
        for trace in traces
        for use in trace.memory[:MAX_OPTIMIZERS]
        if use.peak_bytes
    ]
    what = "Unprofiled optimizer steps" if any(trace.training for trace in traces) else "Profiled steps"
    ceilings = next((trace.ceilings for trace in traces if trace.ceilings), Ceilings())
    return [
        tables.phase_chart(phases),
        Chart("steps", what, "step", "ms", steps, linear_x=True),
        BarChart("memory", "Peak memory above the recording's start", "MB", peaks),
        tables.roofline_chart([(labels[trace.path], trace.ops[:10]) for trace in traces], ceilings, "float32"),
    ]


def _records(run: Inspection) -> list[Record]:
    names = "name", "calls", "self_cpu_us", "total_cpu_us", "self_device_us", "total_device_us", "shapes"
    return [fields(trace, "path", "rank") | fields(op, *names) for trace in run.traces for op in trace.ops]


def _extra_files(run: Inspection, rendering: Rendering) -> Iterator[File]:
    """Yield the files for TensorBoard. Ranks are the workers of one of its runs; any other trace has its own."""
    from profiler_suite.report.tensorboard_files import events_file, trace_file

    traces = run.traces
    slugs = unique_slugs(Path(trace.path).name.split(".json")[0].removesuffix(".trace") for trace in traces)
    for trace, slug in zip(traces, slugs, strict=True):
        folder = "ranks" if run.ranks else slug
        steps = [("step_ms", step, ms) for step, ms in trace.numbered_step_times()]
        if trace is traces[0]:
            yield events_file(folder, steps, render_markdown(rendering.report, with_plots=False))
        elif not run.ranks:
            yield events_file(folder, steps)
        if trace.path in rendering.traces:
            yield trace_file(folder, slug, rendering.traces[trace.path])


def _stored_warnings(run: Inspection) -> list[str]:
    return run.warnings + [
        f"{trace.path}: {warning}" if trace.path else warning for trace in run.traces for warning in trace.warnings
    ]


def _set_top_k(run: Inspection, top_k: int) -> None:
    run.top_k = top_k


PRESENTATION = Presentation(inspection_report, _records, _extra_files, _stored_warnings, _set_top_k)
