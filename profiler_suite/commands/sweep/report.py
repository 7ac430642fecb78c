"""How the result of `sweep` is shown: its report, its CSV, and TensorBoard's runs in each point's folder."""

import contextlib
import csv
import io
import re
from collections.abc import Iterator
from pathlib import Path

from profiler_suite import text
from profiler_suite.analysis.findings.diagnose import BOTTLENECKS
from profiler_suite.analysis.findings.guards import is_noisy
from profiler_suite.commands.analyze.tensorboard_runs import tensorboard_runs
from profiler_suite.commands.sweep.trends import alternatives, magnitude, series, trends, turn_group
from profiler_suite.config.overrides import describe_values, short_keys
from profiler_suite.errors import InputError
from profiler_suite.report import blocks
from profiler_suite.report.blocks import Block, Cell, Chart, Name, Paragraph, Report, Row, Section, Series, Table
from profiler_suite.report.markdown import render_markdown
from profiler_suite.report.presentation import File, Presentation, Record, Rendering, cost_fields, fields, flat
from profiler_suite.report.sections.tables import (
    MAX_SERIES,
    NONE,
    busy_answer,
    failure,
    interval,
    sentence,
    size_cell,
    time_cell,
)
from profiler_suite.results import store
from profiler_suite.results.analysis import Analysis
from profiler_suite.results.store import Timelines
from profiler_suite.results.sweep import Sweep, SweepRow, Trend
from profiler_suite.text import label

MAX_POINTS = 10
MAX_WARNINGS = 20
POOR_FIT = 0.9
MAX_EXPONENT_WIDTH = 1.0  # a wider interval cannot tell linear from quadratic
_FORMULA = re.compile(r"[\t\r\n]|[\s\0]*[=+\-@\uff1d\uff0b\uff0d\uff20]")  # the last four are their full-width forms
_NUMBER = re.compile(r"[+-]?(\d+\.?\d*|\.\d+)(e[+-]?\d+)?", re.I | re.A)


def sweep_report(run: Sweep, _: Timelines) -> Report:
    measured = [(row.time.amortized_ms, row) for row in _quiet(run) if row.time]
    failed = [row for row in run.points if row.time is None]
    answer = "No point was measured."
    if measured:
        ends = (pick(measured, key=lambda pair: pair[0]) for pick in (min, max))
        answer = f"A step takes from {' to '.join(f'{text.duration(ms)} ({_where(row)})' for ms, row in ends)}."
    points = ["The sweep was interrupted; run the same command again to resume it."] if run.interrupted else []
    if run.findings:
        busy = f"{sum(row.is_time_busy for row in run.points):,} of {text.plural(len(run.points), 'point')}"
        answer = busy_answer(run.findings[0], f"No trend, bottleneck or Pareto mark comes from {busy}.")
    elif any(row.busy_machine for row in run.points):
        points.append("The machine was busy while some points were profiled, so their bottlenecks are unknown.")
    if run.reused_points:
        points.append(f"{text.plural(run.reused_points, 'point')} came from an earlier run; --force measures all anew.")
    if has_groups := len({turn_group(row) for row in run.points if row.time}) > 1:
        points.append(_turns_warning(run))
    points += _noise_warning(run)
    # Not the stored trends: an earlier release's have no interval, and may rest on two points.
    points += [point for trend in trends(run.points, run.vary) if (point := _trend(run, trend))][:MAX_POINTS]
    points += [f"{_where(row)} {failure(row.status, row.error)}" for row in failed[:MAX_POINTS]]
    points += run.notes[:MAX_POINTS]
    has_front = any(len(rows) > 1 and any(row.pareto for row in rows) for rows in alternatives(run.points).values())
    sections = [
        Section("Points", [_table(run, has_front, has_groups)]),
        Section("Warnings", _warnings(run)),
        Section("Plots", [*_cost_charts(run), _pareto_chart(run, has_front)]),
    ]
    tone = "bad" if failed else "unsure" if run.findings else "neutral"
    return Report(f"Sweep: {text.code(run.config.name)}", answer, points, sections, tone)


def _where(row: SweepRow) -> str:
    return f"{text.code(row.optimizer)} at {text.code(describe_values(row.values))}"


def _trend(run: Sweep, trend: Trend) -> str:
    parts = []
    if trend.exponent is not None and trend.exponent_ci:
        low, high = trend.exponent_ci
        variable = ("the elements of " if isinstance(run.vary[trend.key][0], list | dict) else "") + text.code(
            trend.key
        )
        is_poor = trend.r_squared is not None and trend.r_squared < POOR_FIT and not low <= 0 <= high
        fit = f"; a poor fit: R² {trend.r_squared:.2f}" if is_poor else ""
        parts.append(
            f"the times are too uncertain for an exponent of {variable}"
            if high - low > MAX_EXPONENT_WIDTH
            else f"time goes as {variable} to the power {trend.exponent:z.2f} ({low:z.2f} to {high:z.2f}{fit})"
        )
    parts += [f"the bottleneck is {_in_words(change)}" for change in trend.bottleneck_changes]
    fixed = f" at {text.code(describe_values(trend.fixed))}" if trend.fixed else ""
    return f"{text.code(trend.optimizer)}{fixed}: {'; '.join(parts)}." if parts else ""


def _value_cell(value: object) -> Cell:
    shown = text.shorten(label(value), 40)
    return Cell(shown if shown == label(value) else blocks.Shortened(shown, label(value)), magnitude(value))


def _interval(row: SweepRow) -> str:
    if row.time is None:
        return NONE
    return text.UNKNOWN if row.time.is_busy else interval(row.time) + (" (noisy)" if _is_noisy(row) else "")


def _table(run: Sweep, has_front: bool, has_groups: bool) -> Table:
    knows_turns = any(row.turn_group for row in run.points)
    rows: list[Row] = [
        [
            Name(row.optimizer),
            *map(_value_cell, row.values.values()),
            time_cell(row.time.amortized_ms) if row.time else row.status,
            _interval(row),
            size_cell(row.memory.state_bytes) if row.memory else NONE,
            "unknown: busy machine" if row.busy_machine else _in_words(row.bottleneck or NONE),
            str(row.turn_group) if row.time else NONE,
            "yes" if row.pareto else "",
        ]
        for row in sorted(run.points, key=lambda row: row.optimizer)
    ]
    columns = [
        "Optimizer",
        *short_keys(run.vary),
        "Amortized",
        "95% interval",
        "State",
        "Bottleneck",
        "Group",
        "Pareto",
    ]
    title = "A Pareto point is one that no other setting of its optimizer beats in both time and state, on its workload"
    only_if = {"Pareto": has_front, "Group": has_groups and knows_turns}
    return Table(title if has_front else "", columns, rows, expendable=("95% interval",), only_if=only_if)


def _in_words(ids: str) -> str:
    """Replace the ids of findings in a text by words."""
    return re.sub(r"\w+", lambda word: BOTTLENECKS.get(word[0], word[0]), ids)


def _turns_warning(run: Sweep) -> str:
    risk = "a change in the machine's speed can look like a difference between"
    if any(row.turn_group for row in run.points):
        return f"Only points of the same group in the table took turns, so {risk} groups."
    return f"The points were measured one after another, so {risk} them."


def _is_noisy(row: SweepRow) -> bool:
    return row.time is not None and is_noisy(row.time) and not row.time.is_busy


def _noise_warning(run: Sweep) -> list[str]:
    if not (noisy := [_where(row) for row in run.points if _is_noisy(row)]):
        return []
    return [
        f"The times of {len(noisy):,} of {text.plural(len(run.points), 'point')} are noisy, so trends and the Pareto "
        f"front may be wrong: {text.listed(noisy)}. Stop other work or raise `measure.rounds` and `measure.seconds`, "
        "and sweep again with --force."
    ]


def _warnings(run: Sweep) -> list[Block]:
    warnings = [f"{_where(row)}: {sentence(warning)}" for row in run.points for warning in row.warnings]
    if len(warnings) > MAX_WARNINGS:
        warnings[MAX_WARNINGS:] = [f"results.json has {len(warnings) - MAX_WARNINGS:,} more."]
    return [Paragraph(warning, warning=True) for warning in warnings]


def _quiet(run: Sweep) -> list[SweepRow]:
    return [row for row in run.points if not row.is_time_busy]


def _cost_charts(run: Sweep) -> list[Chart]:
    charts = []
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
            for (optimizer, others), rows in series(_quiet(run), key).items()
        ]
        ticks = {x: text.shorten(name, 16) for name, x in position.items()}
        title = f"Amortized step time against {key}"
        if len(lines) > MAX_SERIES:
            title += f" ({MAX_SERIES} of {len(lines)} lines)"
        charts.append(Chart(f"cost-{index + 1}", title, key, "ms a step", lines[:MAX_SERIES], not numeric, ticks))
    return charts


def _pareto_chart(run: Sweep, has_front: bool) -> Chart:
    dots = []
    for (optimizer, workload), rows in list(alternatives(_quiet(run)).items())[: MAX_SERIES if has_front else 0]:
        costs = [(row.memory.state_bytes / 1e6, row.time.amortized_ms, row) for row in rows if row.time and row.memory]
        if not (costs := sorted((cost for cost in costs if cost[0]), key=lambda cost: cost[:2])):
            continue
        best = [(mb, ms) for mb, ms, row in costs if row.pareto]
        name = f"{optimizer} {workload}".strip()
        differing = [key for key in run.vary if len({label(row.values[key]) for row in rows}) > 1]
        notes = [", ".join(label(row.values[key]) for key in differing) for _, _, row in costs]
        dots.append(Series(name, [mb for mb, _, _ in costs], [ms for _, ms, _ in costs], "dots", notes=notes))
        dots.append(Series("", [mb for mb, _ in best], [ms for _, ms in best], colour_of=name))
    title = "Time against state; a line joins the Pareto front of one optimizer on one workload"
    return Chart("pareto", title, "MB of state", "ms a step", dots)


def sweep_csv(run: Sweep) -> str:

    def inert(value: str) -> str:
        """Quote text that starts like a formula, which a spreadsheet would run."""
        return f"'{value}" if _FORMULA.match(value) and not _NUMBER.fullmatch(value) else value

    def cell(value: object) -> object:
        return label(value) if isinstance(value, bool) else inert(value) if isinstance(value, str) else value

    output = io.StringIO()
    rows = _records(run)
    csv.writer(output).writerows([map(cell, row) for row in [*rows[:1], *(row.values() for row in rows)]])
    return output.getvalue()


def _records(run: Sweep) -> list[Record]:
    return [
        {"optimizer": row.optimizer}
        | {key: label(value) if value is None else flat(value) for key, value in row.values.items()}
        | {"status": row.status}
        | cost_fields(row.time, row.memory)
        | fields(row, "bottleneck", "pareto", "error", "busy_machine", "turn_group")
        for row in run.points
    ]


def _extra_files(run: Sweep, rendering: Rendering) -> Iterator[File]:
    yield File(Path(store.CSV), sweep_csv(run))
    if not rendering.is_new:
        return
    markdown = render_markdown(rendering.report, with_plots=False)
    texts = {spec.name: markdown for spec in run.config.optimizers[:1]}
    for point_folder, values in {row.run: row.values for row in run.points if row.run}.items():
        with contextlib.suppress(InputError):  # the sweep's own table does not need the point
            if isinstance(point := store.load(rendering.folder / point_folder), Analysis):
                traces = store.stored_traces(point, rendering.folder / point_folder)
                for path, content in tensorboard_runs(point, texts, traces, values):
                    yield File(point_folder / path, content)
                texts = {}  # only the first point holds the report


PRESENTATION = Presentation(sweep_report, _records, _extra_files)
