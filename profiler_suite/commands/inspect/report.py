"""How the results of `inspect` and `run` are shown: the report, a flat row for each op, and TensorBoard's files."""

import math
import re
from collections.abc import Iterator, Sequence
from pathlib import Path

from profiler_suite import text
from profiler_suite.analysis.findings.diagnose import main_finding
from profiler_suite.analysis.findings.evidence import Evidence
from profiler_suite.analysis.findings.guards import BUSY_MACHINE
from profiler_suite.analysis.ops.kinds import is_communication, is_host_collective
from profiler_suite.commands.inspect.report_sections import (
    OVERLAPPING_RATIO,
    collectives_table,
    device_points,
    fused_points,
    idle_table,
    op_points,
    ranks_answer,
    ranks_blocks,
    ranks_points,
    split_blocks,
)
from profiler_suite.commands.inspect.report_training import iteration_section, training_points
from profiler_suite.report import blocks
from profiler_suite.report.blocks import Bar, BarChart, Block, Chart, Name, Paragraph, Report, Row, Section, Table
from profiler_suite.report.markdown import render_markdown
from profiler_suite.report.presentation import File, Presentation, Record, Rendering, fields
from profiler_suite.report.sections import tables
from profiler_suite.report.sections.finding_list import FindingGroup, finding_sentence, findings_block
from profiler_suite.report.sections.source_lines import lines_blocks
from profiler_suite.report.sections.tables import RankedOp, count_cell, share_cell, size_cell, time_us_cell
from profiler_suite.results.common import Ceilings
from profiler_suite.results.inspection import Inspection, Kernel, OptimizerStep, TraceOp, TraceResult
from profiler_suite.results.store import Timelines
from profiler_suite.text import duration_us, unique_slugs
from profiler_suite.trace.scopes import OPTIMIZER_STEP

MAX_DETAILED_TRACES = 6
MAX_OPTIMIZERS = 4
MAX_POINTS = 12
LEADING_SHARE = 0.25
ALIKE = 0.02  # two times within this share of each other need not be told apart


def inspection_report(run: Inspection, timelines: Timelines) -> Report:
    labels = _labels(run.traces)
    compared = {row.path for row in run.ranks}
    shown = [trace for trace in run.traces if not compared or trace.path in compared or trace.rank is None]
    ordered = sorted(shown, key=lambda trace: not _is_slowest(run, trace))
    detailed = ordered[:MAX_DETAILED_TRACES]
    many = len(run.traces) > 1
    points = [tables.sentence(warning) for warning in run.warnings[:MAX_POINTS]]
    if run.within:
        points.append(f"Every figure is restricted to the scope {text.code(run.within)}.")
    points += ranks_points(run)
    for trace in detailed:
        trace_points = _points(trace)
        points += [f"{text.code(labels[trace.path])}: {' '.join(trace_points[:2])}"] if many else trace_points[1:]
        if many and _is_slowest(run, trace):
            points += [
                f"On rank {trace.rank}: {point}"
                for point in fused_points(trace) + device_points(trace)
                if point not in trace_points[:2]
            ]
    points += dict.fromkeys(note for trace in detailed for note in trace.notes)
    if len(run.traces) > len(detailed):
        points.append(f"{len(detailed)} of {len(run.traces)} traces are shown in detail; the JSON has them all.")
    owners = {path: label if many else "" for path, label in labels.items()}
    findings = [
        FindingGroup(
            owners[trace.path], trace.findings, [line for step in trace.optimizer_steps for line in step.lines]
        )
        for trace in detailed
    ]
    per_step = all(trace.mean_step or trace.steps or trace.optimizer_steps for trace in detailed)
    sections = [
        Section("Ranks", ranks_blocks(run)),
        *(iteration_section(trace.training) for trace in detailed if trace.training),
        Section("Findings", [findings_block(findings, per_step)]),
        *(section for trace in detailed for section in _sections(run, trace, owners[trace.path], timelines)),
        Section("Plots", _charts(detailed, labels)),
        Section(
            "Method",
            [Paragraph(_METHOD + ("" if run.kind == "run" else _CEILINGS))] if run.traces else [],
        ),
    ]
    name = labels[run.traces[0].path] if len(run.traces) == 1 else text.plural(len(run.traces), "trace")
    tone = "unsure" if any(trace.partial for trace in run.traces) else "neutral"
    return Report(f"Where the time goes: {text.code(name)}", _answer(run), points, sections, tone)


_METHOD = (
    "Self time is an event's duration minus its direct children's, as in `key_averages()`; Python frames are left out. "
    "Device time goes to the innermost op around the launch call with the same correlation, and is unattributed where "
    "there is none. Busy time is the union of kernels, copies and memsets. "
    "Times include the profiler's overhead, except for an optimizer's own ops and lines where `run` timed its steps."
)
_CEILINGS = " A share of the ceiling needs the recording machine's ceilings: `--peak-gflops` and `--peak-gbps`."


def _is_slowest(run: Inspection, trace: TraceResult) -> bool:
    return any(row.path == trace.path for row in run.ranks if row.rank == run.slowest_rank)


def _labels(traces: list[TraceResult]) -> dict[str, str]:
    """Return the name to show for each path: that of its file, if those all differ."""
    short = {trace.path: re.split(r"[/\\]", trace.path)[-1] for trace in traces}
    return short if len(set(short.values())) == len(short) else {path: path for path in short}


def _answer(run: Inspection) -> str:
    if run.slowest_rank is not None:
        return ranks_answer(run)
    return _points(run.traces[0])[0] if len(run.traces) == 1 else f"{len(run.traces)} traces were read."


def _points(trace: TraceResult) -> list[str]:
    busy = [finding.message for finding in trace.findings if finding.id == BUSY_MACHINE]
    points = [] if trace.training and trace.training.waited_share else list(busy)  # the loop's first point says it then
    points += training_points(trace.training) if trace.training else []
    points += [_optimizer_point(step, trace) for step in trace.optimizer_steps[:MAX_OPTIMIZERS]]
    points += fused_points(trace) + device_points(trace) + op_points(trace)
    points += [finding_sentence(main)] if (main := main_finding(trace.findings)) else []
    points += [finding.message for finding in trace.findings if finding.id == "host_transfer" and finding is not main]
    if not points:
        points.append(f"No op or kernel ran in these {duration_us(trace.span_us)}.")
    if not (trace.optimizer_steps or trace.fused_updates or trace.notes or busy):
        points.append("No optimizer step was profiled." if trace.training else "No optimizer step was recorded here.")
    if trace.partial:
        points[0] = f"This trace is partial. {points[0]}"
    return points


def _optimizer_point(step: OptimizerStep, trace: TraceResult) -> str:
    """Give an optimizer's amortized call, which its findings and tables divide up."""
    name = text.code(step.name)
    call_ms = Evidence(step).step_ms
    if step.remainder_ms is not None:
        point = f"{name} takes {text.duration(call_ms)} a call, amortized"
        point += f", with {text.duration(step.ranked_ms)} on the device" if step.ranked_by == "device" else ""
    else:
        point = f"Under the profiler, {name} takes " if trace.training else f"{name} takes "
        point += _profiled_call(step, "the profiled training step" if trace.steps else "the recording")
    point += _device_details(step) + _leading_op(step, step.ranked_ms if step.ranked_by == "device" else call_ms) + "."
    if step.ranked_by == "device" and not step.is_lower_bound and not _is_alike(call_ms, step.ranked_ms):
        point += f" Its findings are about the {text.duration(call_ms)} in which the device works on it or idles."
    if step.calls_per_step and step.calls_per_step != 1:
        point += f" It is called {text.count(round(step.calls_per_step, 2))} times a step."
    return point


def _is_alike(first: float, second: float) -> bool:
    return math.isclose(first, second, rel_tol=ALIKE)


def _profiled_call(step: OptimizerStep, whole: str) -> str:
    """Give a call's time on each clock. Its shares are of all the recorded calls, which may have another mean."""
    mean_ms = step.total_cpu_us / step.calls / 1000
    on_device = step.ranked_by == "device"
    host_ms = step.host_ms or (mean_ms if on_device else step.ranked_ms)
    host, host_share = f"{text.duration(host_ms)} a call on the host", f"{text.percent(step.step_share)} of {whole}"
    device = f"{text.duration(step.ranked_ms if on_device else 0)} on the device"
    device_share = None if step.device_share is None else text.percent(step.device_share)
    if step.is_lower_bound and not step.device_us:
        return f"{host}, {host_share}; its time on the device is unknown, since its kernels are missing"
    if step.is_lower_bound:
        return f"{host}, {host_share}, and at least {device}, where kernels are missing"
    if step.calls_missing_kernels:
        return f"{host} and {device}, going by the {step.steps_seen:,} of {step.calls:,} calls with all their kernels"
    if _is_alike(host_ms, mean_ms) and (not on_device or _is_alike(step.ranked_ms, step.device_us / step.calls / 1000)):
        point = f"{host}, {host_share}" + (f", and {device}" if on_device or device_share else "")
        return point + (f", {device_share} of all device time" if device_share else "")
    point = f"{host}{f' and {device}' if on_device else ''}, amortized (as recorded, its calls are {host_share}"
    return point + (f" and {device_share} of all device time)" if device_share else ")")


def _device_details(step: OptimizerStep) -> str:
    if step.ranked_by == "cpu":
        return f". Of that time, {text.duration(step.communication_ms)} is communication" * bool(step.communication_ms)
    part = ""
    if step.device_busy_ms and step.ranked_ms > OVERLAPPING_RATIO * step.device_busy_ms:
        part += f". Its kernels overlap, and keep the device busy for {text.duration(step.device_busy_ms)}"
    if step.split and step.split.collective_ms:
        hidden = text.percent(step.split.hidden_ms / step.split.collective_ms)
        part += f". Its collectives take {text.duration(step.split.collective_ms)}, of which compute hides {hidden}"
    return part


def _leading_op(step: OptimizerStep, whole_ms: float) -> str:
    """Name the costliest op, with the table's share where that is a share of the time just given."""
    if not step.ops or (op := step.ops[0]).share < LEADING_SHARE or (step.split and is_communication(op.name)):
        return ""
    if not _is_alike(whole_ms, step.ranked_ms):
        return f". {text.code(op.name)} leads, with {text.duration(op.self_ms)} a call"
    basis = "device" if step.ranked_by == "device" else "host"
    return f". {text.code(op.name)} leads, with {text.percent(op.share)} of that {basis} time"


def _sections(run: Inspection, trace: TraceResult, label: str, timelines: Timelines) -> list[Section]:
    prefix = f"{text.code(label)}: " if label else ""
    top_k = run.top_k
    warnings = [Paragraph(tables.sentence(warning), warning=True) for warning in trace.warnings]
    sections = [Section(f"{prefix}Warnings", list(warnings))]
    for step in trace.optimizer_steps[:MAX_OPTIMIZERS]:
        kinds = ", ".join(
            f"a {kind} step takes {text.duration(ms)}{' on the device' if step.ranked_by == 'device' else ''}"
            for kind, ms in (("plain", step.plain_ms), ("refresh", step.refresh_ms))
            if ms is not None
        )
        facts = Paragraph(f"{tables.sentence(kinds)} {tables.sentence(step.period_note)}")
        details = [facts, tables.phases_table(step), *split_blocks(step)]
        details += [tables.ops_table(step, top_k), *lines_blocks(step, top_k)]
        sections.append(Section(prefix + text.code(step.name), details))
    sections.append(Section(f"{prefix}Timeline", [blocks.Timelines(timelines.get(trace.path, []))]))
    sections.append(Section(f"{prefix}Idle time", [idle_table(trace)]))
    sections.append(Section(f"{prefix}Whole recording", _whole_recording(trace, top_k)))
    return sections


def _whole_recording(trace: TraceResult, top_k: int) -> list[Block]:
    on_device = bool(trace.device_total_us)
    scopes: list[Row] = [
        [
            Name(scope.name),
            count_cell(scope.calls),
            *map(time_us_cell, (scope.total_cpu_us, scope.self_cpu_us, scope.total_device_us)),
        ]
        for scope in trace.scopes
    ]
    steps: list[Row] = [
        [Name(step.name), *map(time_us_cell, (step.total_cpu_us, step.device_us))] for step in trace.steps
    ]
    parts: list[Block] = [
        Paragraph(
            f"Totals over the recording's {duration_us(trace.span_us)}, and not per step." if trace.mean_step else ""
        ),
        collectives_table("Collectives; their time includes waiting for other ranks", trace.collectives),
        *([_ops_by(trace, top_k, on_device=True)] if on_device else []),
        _ops_by(trace, top_k, on_device=False),
        _kernels("Kernels", trace.kernels, trace, top_k),
        _kernels("Copies and memsets", trace.transfers, trace, top_k),
        Table(
            "Scopes",
            ["Scope", "Calls", "Total CPU", "Self CPU", "Device"],
            scopes,
            top_k,
            only_if={"Device": on_device},
        ),
        Table("Steps", ["Step", "Host", "Device"], steps, top_k, only_if={"Device": on_device}),
    ]
    for use in trace.memory[:MAX_OPTIMIZERS]:
        total = f", {text.size(use.peak_total_bytes)} in all" if use.peak_total_bytes is not None else ""
        title = f"Allocations on {use.device}, whose peak is {text.size(use.peak_bytes)} above the start{total}"
        rows: list[Row] = [[Name(row.op), count_cell(row.calls), size_cell(row.bytes)] for row in use.by_op]
        parts.append(Table(title, ["Op", "Allocations", "Bytes"], rows, top_k))
    return parts


def _ops_by(trace: TraceResult, top_k: int, on_device: bool) -> Table:

    def self_us(op: TraceOp) -> float:
        return op.self_device_us if on_device else op.self_cpu_us

    ops = [op for op in trace.ops if self_us(op)] if on_device else trace.ops + trace.runtime_calls
    ops.sort(key=self_us, reverse=True)
    ops_us = sum(map(self_us, ops))
    title = f"Ops{' and runtime calls' if trace.runtime_calls else ''} by self CPU time, summed over threads"
    outside_us = sum(self_us(scope) for scope in trace.scopes if not is_host_collective(scope.name))
    if on_device:
        overlaps = trace.device_total_us > OVERLAPPING_RATIO * trace.device_busy_us
        title = "Ops by the device time they launched" + (", summed where kernels overlap" if overlaps else "")
        outside_us = max(0.0, round(trace.device_total_us - ops_us, 3))
    total_us = ops_us + outside_us
    ranked = [
        RankedOp(
            op.name,
            op.calls,
            self_us(op) / 1000,
            self_us(op) / total_us if total_us else None,
            op.shapes or tables.NONE,
            op.rate,
        )
        for op in ops
    ]
    outside = tables.sum_row("unattributed" if on_device else "outside any op", outside_us / 1000, total_us / 1000)
    has_rates = on_device or not (trace.device_total_us or trace.runtime_calls)
    table = tables.ranked_ops_table(title, ranked, top_k, total_us / 1000, [outside], has_rates)
    if not ops and total_us:  # a table without rows would be left out
        table.rows.append(table.footer.pop())
    return table


def _kernels(title: str, kernels: Sequence[Kernel], trace: TraceResult, top_k: int) -> Table:
    rows: list[Row] = [
        [
            Name(kernel.name),
            count_cell(kernel.calls),
            time_us_cell(kernel.total_us),
            share_cell(kernel.total_us / (trace.device_total_us or 1)),
        ]
        for kernel in kernels
    ]
    return Table(title, ["Name", "Calls", "Time", "Share"], rows, top_k)


def _charts(traces: list[TraceResult], labels: dict[str, str]) -> list[Block]:
    def owner(trace: TraceResult, step: OptimizerStep) -> str:
        return step.name.removeprefix(OPTIMIZER_STEP) + (f" ({labels[trace.path]})" if len(traces) > 1 else "")

    optimizers = [
        (owner(trace, step), step.ranked_ms, step)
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
        tables.phase_chart(optimizers),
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


def _warnings(run: Inspection) -> list[str]:
    return run.warnings + [
        f"{trace.path}: {warning}" if trace.path else warning for trace in run.traces for warning in trace.warnings
    ]


def _set_top_k(run: Inspection, top_k: int) -> None:
    run.top_k = top_k


PRESENTATION = Presentation(inspection_report, _records, _extra_files, _warnings, _set_top_k)
