"""The tables of a whole recording's totals."""

from collections.abc import Sequence

from profiler_suite import text
from profiler_suite.analysis.ops.kinds import is_host_collective
from profiler_suite.commands.inspect.report_sections import OVERLAPPING_RATIO, collectives_table
from profiler_suite.report.blocks import Block, Name, Paragraph, Row, Table
from profiler_suite.report.sections import tables
from profiler_suite.report.sections.tables import RankedOp, count_cell, share_cell, size_cell, time_us_cell
from profiler_suite.results.inspection import Kernel, TraceOp, TraceResult
from profiler_suite.text import duration_us

MAX_DEVICES = 4


def main_ranking(trace: TraceResult, top_k: int) -> Table:
    """Return the ops by the time that counts, or the kernels where most of it belongs to no op."""
    if 2 * trace.unattributed_device_us > trace.device_total_us and trace.kernels:
        return _kernels("Kernels", trace.kernels, trace, top_k)
    return _ops_by(trace, top_k, on_device=bool(trace.device_total_us))


def whole_recording(trace: TraceResult, top_k: int) -> list[Block]:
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
    for use in trace.memory[:MAX_DEVICES]:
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
