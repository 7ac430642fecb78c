"""The report of `sweep`, and its CSV."""

import csv
import io
import re

from profiler_suite import text
from profiler_suite.diagnose.scaling import describe_values, label, magnitude, series
from profiler_suite.report.blocks import Block, Cell, Chart, Name, Report, Row, Section, Series, Table
from profiler_suite.report.content.common import NONE, interval, size_cell, time_cell
from profiler_suite.report.records import records
from profiler_suite.results.sweep import Sweep, SweepRow, Trend

MAX_POINTS = 10
MAX_SERIES = 12
POOR_FIT = 0.9
_FORMULA = re.compile(r"[\t\r\n]|[\s\0]*[=+\-@\uff1d\uff0b\uff0d\uff20]")  # the last four are their full-width forms
_NUMBER = re.compile(r"[+-]?(\d+\.?\d*|\.\d+)(e[+-]?\d+)?", re.I | re.A)


def sweep_report(run: Sweep) -> Report:
    measured = [(row.time.amortized_ms, row) for row in run.points if row.time]
    failed = [row for row in run.points if row.time is None]
    answer = "No point was measured."
    if measured:
        (least, cheapest), (most, costliest) = (pick(measured, key=lambda pair: pair[0]) for pick in (min, max))
        low, high = f"{text.duration(least)} ({_where(cheapest)})", f"{text.duration(most)} ({_where(costliest)})"
        answer = f"A step takes from {low} to {high}."
    points = ["The sweep was interrupted; run the same command again to resume it."] * run.interrupted
    if run.reused_points:
        points.append(f"{text.plural(run.reused_points, 'point')} came from an earlier run; --force measures all anew.")
    points += [point for trend in run.trends if (point := _trend(run, trend))][:MAX_POINTS]
    points += [
        f"{_where(row)} {'failed' if row.status == 'failed' else 'is invalid'}: {row.error}"
        for row in failed[:MAX_POINTS]
    ]
    points += run.notes[:MAX_POINTS]
    sections = [
        Section("Points", [_table(run)], is_overview=True),
        Section("Plots", _charts(run), in_terminal=False, is_overview=True),
    ]
    return Report(f"Sweep: {text.code(run.config.name)}", answer, points, sections, "bad" if failed else "neutral")


def _where(row: SweepRow) -> str:
    return f"{text.code(row.optimizer)} at {text.code(describe_values(row.values))}"


def _trend(run: Sweep, trend: Trend) -> str:
    parts = []
    if trend.exponent is not None:
        variable = "the elements of " if isinstance(run.vary[trend.key][0], list | dict) else ""
        fit = (
            "" if trend.r_squared is None or trend.r_squared >= POOR_FIT else f" (a poor fit: R² {trend.r_squared:.2f})"
        )
        parts.append(f"time goes as {variable}{text.code(trend.key)} to the power {trend.exponent:.2f}{fit}")
    parts += [f"the bottleneck is {change}" for change in trend.bottleneck_changes]
    fixed = f" at {text.code(describe_values(trend.fixed))}" if trend.fixed else ""
    return f"{text.code(trend.optimizer)}{fixed}: {'; '.join(parts)}." if parts else ""


def _table(run: Sweep) -> Table:
    rows: list[Row] = [
        [
            Name(row.optimizer),
            *(Cell(text.shorten(label(value), 40), magnitude(value)) for value in row.values.values()),
            time_cell(row.time.amortized_ms) if row.time else row.status,
            interval(row.time) if row.time else NONE,
            size_cell(row.memory.state_bytes) if row.memory else NONE,
            Name(row.bottleneck) if row.bottleneck else NONE,
            "yes" if row.pareto else "",
        ]
        for row in sorted(run.points, key=lambda row: row.optimizer)
    ]
    columns = ["Optimizer", *(key.rpartition(".")[2] for key in run.vary), "Amortized", "95% interval", "State"]
    title = "A Pareto point is one that no other of its optimizer beats in both time and state"
    return Table(title, [*columns, "Bottleneck", "Pareto"], rows, expendable=("95% interval",))


def _charts(run: Sweep) -> list[Block]:
    charts: list[Block] = []
    for index, (key, values) in enumerate(run.vary.items()):
        numeric = all(magnitude(value) for value in values)
        position = {label(value): magnitude(value) or 0 if numeric else n for n, value in enumerate(values)}
        lines = [
            Series(
                f"{optimizer} {others}".strip(),
                [position[label(row.values[key])] for row in rows],
                [row.time.amortized_ms for row in rows if row.time],
                "marked",
            )
            for (optimizer, others), rows in series(run.points, key).items()
        ]
        ticks = {x: text.shorten(name, 16) for name, x in position.items()}
        title = f"Amortized step time against {key}"
        if len(lines) > MAX_SERIES:
            title += f" ({MAX_SERIES} of {len(lines)} lines)"
        charts.append(Chart(f"cost-{index + 1}", title, key, "ms a step", lines[:MAX_SERIES], not numeric, ticks))
    dots = []
    for name in dict.fromkeys(row.optimizer for row in run.points):
        own = [
            (r.memory.state_bytes / 1e6, r.time.amortized_ms, r)
            for r in run.points
            if r.optimizer == name and r.time and r.memory
        ]
        own = sorted((point for point in own if point[0]), key=lambda point: point[:2])
        front = [point for point in own if point[2].pareto]
        if own:
            notes = [", ".join(label(value) for value in row.values.values()) for _, _, row in own]
            dots.append(Series(name, [p[0] for p in own], [p[1] for p in own], "dots", notes=notes))
            dots.append(Series("", [p[0] for p in front], [p[1] for p in front], colour_of=name))
    return [
        *charts,
        Chart("pareto", "Time against state; lines join each Pareto front", "MB of state", "ms a step", dots),
    ]


def sweep_csv(run: Sweep) -> str:
    def inert(value: str) -> str:
        """A spreadsheet would run text that starts like a formula."""
        return f"'{value}" if _FORMULA.match(value) and not _NUMBER.fullmatch(value) else value

    def cell(value: object) -> object:
        return label(value) if isinstance(value, bool) else inert(value) if isinstance(value, str) else value

    output, rows = io.StringIO(), records(run)
    csv.writer(output).writerows([map(cell, row) for row in [*rows[:1], *(row.values() for row in rows)]])
    return output.getvalue()
