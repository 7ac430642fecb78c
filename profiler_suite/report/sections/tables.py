"""Cells, tables and charts that several reports share."""

import math
from collections.abc import Sequence

from profiler_suite import text
from profiler_suite.analysis.events.shapes import describe_inputs
from profiler_suite.report.blocks import Bar, BarChart, Cell, Chart, Name, Row, Series, Table
from profiler_suite.results.common import Breakdown, Ceilings, Environment, Op, Rate, Timing
from profiler_suite.results.comparison import Change
from profiler_suite.results.inspection import TraceOp

SHOWN_REMAINDER = 0.005
ROOFLINE_OPS = 3
ROOFLINE_MIN_SHARE = 0.05
MAX_SERIES = 12
MAX_POINTS_IN_SERIES = 400
NONE = "–"
OPS_EXPENDABLE = ("Costliest inputs", "Rate (of ceiling)")
TIMES_EXPENDABLE = ("Period", "95% interval", "Peak", "Of training step")


def time_cell(ms: float | None) -> Cell:
    return Cell(NONE if ms is None else text.duration(ms), ms)


def size_cell(n_bytes: float | None) -> Cell:
    return Cell(text.size(n_bytes), n_bytes)


def count_cell(value: float) -> Cell:
    return Cell(text.count(value), value)


def share_cell(share: float | None, phase: str | None = None) -> Cell:
    return Cell(text.percent(share), share, share, phase)


def interval(timing: Timing) -> str:
    return f"{text.duration(timing.amortized_ci_ms[0])} to {text.duration(timing.amortized_ci_ms[1])}"


def sentence(phrase: str) -> str:
    return phrase[:1].upper() + phrase[1:] + ("" if phrase.endswith((".", "?", ":")) else ".")


def rate_cell(rate: Rate | None) -> Cell:
    if rate is None:
        return Cell(text.UNKNOWN)
    value, unit = (rate.gflops, "GFLOP/s") if rate.bound == "compute" else (rate.gbps, "GB/s")
    amount = f"{text.number(value)} {unit}"
    if rate.ceiling_share is not None:
        share = "≥100%" if rate.ceiling_share > 1 else text.percent(rate.ceiling_share)
        amount += f" ({share}{' of cache' * rate.against_cache})"
    by_unit_then_value = 50 * (rate.bound == "compute") + math.log1p(value)
    return Cell(("≈ " if rate.approximate else "") + amount, by_unit_then_value)


def sum_row(label: str, ms: float, total_ms: float) -> Row:
    return [label, "", time_cell(ms), Cell(text.percent(ms / total_ms if total_ms else None))]


def other_ops_row(times_ms: list[float], total_ms: float) -> Row | None:
    return sum_row(text.plural(len(times_ms), "other op"), sum(times_ms), total_ms) if times_ms else None


def ops_table(step: Breakdown, top_k: int) -> Table:
    ops = [op for op in step.ops if op.self_ms or step.ranked_by == "cpu"]
    has_intervals = any(op.self_ci_ms for op in ops)
    rows: list[Row] = [
        [
            Name(op.name),
            count_cell(op.calls),
            time_cell(op.self_ms),
            *([_interval_cell(op.self_ci_ms)] if has_intervals else []),
            share_cell(op.share, op.phase),
            Cell(op.phase if op.phase_share > 0.95 else f"{op.phase} ({text.percent(op.phase_share)})", phase=op.phase),
            describe_inputs(op.inputs[0].dims, op.inputs[0].types) if op.inputs else NONE,
            rate_cell(op.rate),
        ]
        for op in ops
    ]
    total_ms = step.ranked_ms
    on_device = step.ranked_by == "device"
    rest = other_ops_row([op.self_ms for op in ops[top_k:]], total_ms)
    footer = [sum_row("outside any op", step.outside_ops_ms, total_ms), sum_row("total", total_ms, total_ms)]
    for row in (*footer, rest or []) if has_intervals else ():
        row.insert(3, "")
    if step.remainder_ms is not None and abs(step.remainder_ms) > SHOWN_REMAINDER * total_ms:
        label = "device idle" if on_device and step.remainder_ms > 0 else "remainder, unexplained"
        footer += [
            [label, "", time_cell(step.remainder_ms)],
            ["timed step", "", time_cell(total_ms + step.remainder_ms)],
        ]
    condition = " under the profiler" if step.remainder_ms is None else ""
    return Table(
        f"Top ops by self {'device' if on_device else 'CPU'} time, per amortized step{condition}",
        [
            "Op",
            "Calls",
            "Self time",
            *["Interval"] * has_intervals,
            "Share",
            "Phase",
            "Costliest inputs",
            "Rate (of ceiling)",
        ],
        rows,
        shown=top_k,
        rest=rest,
        footer=footer,
        expendable=(*OPS_EXPENDABLE, "Phase", "Interval"),
    )


def _interval_cell(ends_ms: tuple[float, float] | None) -> Cell:
    return Cell(text.duration_range(*ends_ms), ends_ms[0]) if ends_ms else Cell(NONE)


def changes_table(title: str, changes: list[Change], shown: int, what: str = "Op") -> Table:
    has_shapes = any(change.shapes for change in changes)
    rows: list[Row] = [
        [
            Name(change.name),
            *[change.shapes or NONE] * has_shapes,
            change.change,
            f"{text.count(change.base_calls or 0)} → {text.count(change.new_calls or 0)}"
            if change.base_calls or change.new_calls
            else NONE,
            time_cell(change.base_ms),
            time_cell(change.new_ms),
        ]
        for change in changes
    ]
    return Table(title, [what, *["Inputs"] * has_shapes, "Change", "Calls", "Base", "New"], rows, shown)


def phases_table(step: Breakdown) -> Table:
    rows: list[Row] = [[Cell(p.name, phase=p.name), time_cell(p.ms), share_cell(p.share, p.name)] for p in step.phases]
    is_informative = any(phase.name != "other" for phase in step.phases)
    return Table("Phases", ["Phase", "Time", "Share"], rows if is_informative else [], in_terminal=False)


def phase_chart(steps: Sequence[tuple[str, float, Breakdown]]) -> BarChart:
    bars = [
        Bar(name, [ms], [text.duration(ms)], {phase.name: phase.share for phase in step.phases})
        for name, ms, step in steps
    ]
    return BarChart("phases", "Amortized step time, and its share by phase", "ms a step", bars)


def roofline_chart(owned: Sequence[tuple[str, Sequence[Op | TraceOp]]], ceilings: Ceilings, dtype: str) -> Chart:
    series = []
    for owner, ops in owned:
        rated = [(op.name, op.rate) for op in ops if op.rate and op.rate.gflops > 0 and _is_costly(op)][:ROOFLINE_OPS]
        if rated:
            x = [rate.gflops / rate.gbps for _, rate in rated]
            y = [rate.gflops for _, rate in rated]
            series.append(Series(owner, x, y, "dots", notes=[name.removeprefix("aten::") for name, _ in rated]))
    peak = ceilings.matmul_gflops.get(dtype) or max(ceilings.matmul_gflops.values(), default=0)
    gbps = ceilings.memory_gbps
    if series and peak and gbps:
        reach = [x for one in series for x in one.x]
        x = [min(*reach, peak / gbps) / 2, peak / gbps, max(*reach, peak / gbps) * 3]
        series.append(Series("ceiling", x, [min(peak, gbps * intensity) for intensity in x], "guide"))
    return Chart("roofline", "Roofline of the costliest ops", "FLOP per byte", "GFLOP/s", series)


def _is_costly(op: Op | TraceOp) -> bool:
    return op.share >= ROOFLINE_MIN_SHARE if isinstance(op, Op) else True


def thinned(points: list[tuple[float, float]]) -> tuple[list[float], list[float]]:
    """Keeps each stretch's highest point, so that spikes survive."""
    stride = math.ceil(len(points) / MAX_POINTS_IN_SERIES) or 1
    kept = [max(points[start : start + stride], key=lambda point: point[1]) for start in range(0, len(points), stride)]
    return [x for x, _ in kept], [y for _, y in kept]


def environment_table(environment: Environment, ceilings: Ceilings | None = None) -> Table:
    rows: list[Row] = [
        ["Device", f"{environment.device}: {environment.device_name}"],
        ["Host", f"{environment.system}, {environment.cores} cores, {environment.threads} torch threads"],
        ["Software", f"torch {environment.torch}, Python {environment.python}, profsuite {environment.profsuite}"],
    ]
    if ceilings and ceilings.matmul_gflops:
        peaks = ", ".join(f"{dtype} {text.number(gflops)}" for dtype, gflops in ceilings.matmul_gflops.items())
        bandwidth = f"memory {text.number(ceilings.memory_gbps or 0)}, cache {text.number(ceilings.cache_gbps or 0)}"
        rows += [["Matmul ceiling, GFLOP/s", peaks], ["Bandwidth ceiling, GB/s", bandwidth]]
    return Table("", ["Item", "Value"], rows)
