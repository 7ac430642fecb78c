"""Charts as SVG, with no background and in a grey that reads on light and dark pages alike."""

import io
import itertools
import logging
import math
import textwrap
import warnings
from collections.abc import Sequence
from typing import Any

import matplotlib
from matplotlib.axes import Axes
from matplotlib.axis import Axis
from matplotlib.backends.backend_svg import FigureCanvasSVG
from matplotlib.figure import Figure
from matplotlib.patches import Patch
from matplotlib.ticker import FuncFormatter, LogLocator, MaxNLocator, NullLocator

from profiler_suite import text
from profiler_suite.report.blocks import PHASE_COLOURS, Bar, BarChart, Chart, Report

INK = "#7d8590"
WIDE = 9.0  # inches
NARROW = 4.0
CHARACTER_IN = 0.082
BOLD_CHARACTER_IN = 0.096
LINE_IN = 0.18
MAX_LEGEND_ENTRIES = 14
LABEL_LIMIT = 34
MAX_BARS = 30
# Apart from the phases' colours, which mean the same everywhere.
SERIES_COLOURS = ("#4c6ef5", "#ae3ec9", "#82a613", "#e64980", "#15aabf", "#a9763b", "#7950f2", "#5c7f94")
_SIDES = {1: "left", -1: "right"}
MARKERS = "osD^vP"
_STYLE: Any = {
    "svg.fonttype": "none",
    "svg.hashsalt": "profsuite",
    "text.parse_math": False,
    "font.size": 10,
    "font.sans-serif": ["DejaVu Sans", "Arial"],
    "axes.spines.top": False,
    "axes.spines.right": False,
    "grid.alpha": 0.2,
    "legend.frameon": False,
    "legend.fontsize": 9,
    **dict.fromkeys(
        ("text.color", "axes.labelcolor", "axes.edgecolor", "xtick.color", "ytick.color", "grid.color"), INK
    ),
}

logging.getLogger("matplotlib").setLevel(logging.ERROR)


def render_charts(report: Report, width_in: float = WIDE) -> dict[str, str]:
    """Return the SVG of each of a report's charts, by its name."""
    return {block.name: _render(block, width_in) for block in report.blocks() if isinstance(block, Chart | BarChart)}


def _render(chart: Chart | BarChart, width_in: float) -> str:
    # The viewer's fonts draw the text, so glyphs that matplotlib's own lack do not matter.
    with matplotlib.rc_context(_STYLE), warnings.catch_warnings(action="ignore"):
        title = textwrap.wrap(_label(chart.title, 120), int(width_in / BOLD_CHARACTER_IN))
        top_in = 0.22 + LINE_IN * len(title)
        figure = _bars(chart, width_in, top_in) if isinstance(chart, BarChart) else _lines(chart, width_in, top_in)
        figure.text(0.01, 1 - 0.08 / figure.get_figheight(), "\n".join(title), va="top", weight="bold")
        output = io.StringIO()
        FigureCanvasSVG(figure)
        figure.savefig(
            output, format="svg", transparent=True, metadata=dict.fromkeys(("Date", "Creator", "Format", "Type"))
        )
    svg = output.getvalue()
    return svg[svg.index("<svg") :]


def _label(name: str, limit: int = LABEL_LIMIT) -> str:
    return text.shorten(text.printable(name), limit)


def _wrapped(label: str, width_in: float) -> str:
    return "\n".join(textwrap.wrap(label, int(width_in / CHARACTER_IN)))


def _log_ticks(axis: Axis, low: float, high: float, is_narrow: bool = False) -> None:
    decades = math.log10(high / low)
    steps: Sequence[float] = (1, 1.5, 2, 3, 4, 6, 8) if is_narrow else range(1, 10)
    if decades > 2.2:
        steps = (1,)
    elif decades > 0.7:
        steps = (1, 3) if is_narrow and decades > 1.4 else (1, 2, 5)
    axis.set_major_locator(LogLocator(subs=steps, numticks=5 if is_narrow and steps == (1,) else 12))
    axis.set_major_formatter(FuncFormatter(lambda value, _: f"{value:,.10g}"))
    axis.set_minor_locator(NullLocator())


def _bars(chart: BarChart, width_in: float, top_in: float) -> Figure:
    """Draw a bar chart. In a narrow figure each label stands above its bar, and the phases go below the times."""
    bars = chart.bars[-MAX_BARS:]
    is_narrow = width_in < WIDE
    groups = len(bars[0].values)
    phases = [name for name in PHASE_COLOURS if any(name in bar.phases for bar in bars)]
    handles = [Patch(color=PHASE_COLOURS[name], label=name) for name in phases]
    handles += [Patch(color=colour, label=name) for name, colour in zip(chart.legend, SERIES_COLOURS, strict=False)]
    # Fixed margins, since a layout engine would take longer than the drawing.
    columns = 3 if is_narrow else 6
    x_label = _wrapped(f"{chart.x_label} (log scale)", width_in - 0.4)
    top_in += 0.24 * math.ceil(len(handles) / columns)
    bars_in = len(bars) * (0.12 + 0.2 * groups + 0.18 * is_narrow) + 0.05
    bottom_in = 0.55 + LINE_IN * x_label.count("\n")
    height = top_in + (bars_in + bottom_in) * (2 if is_narrow and phases else 1)
    figure = Figure((width_in, height))
    left = 0.05 if is_narrow else 0.03 + 0.0088 * max(len(_label(bar.label)) for bar in bars)
    width = (0.95 - left) * (0.48 if phases and not is_narrow else 1)
    top = 1 - top_in / height
    axes = figure.add_axes((left, top - bars_in / height, width, bars_in / height))
    thickness = 0.55 if is_narrow else 0.8
    low, high = _range_of(chart, bars, room=0.36 if phases or is_narrow else 0.16)
    axes.set(xscale="log", xlim=(low, high), xlabel=x_label)
    _name_rows(axes, bars, is_narrow)
    _log_ticks(axes.xaxis, low, high, is_narrow)
    _draw_bars(axes, chart, bars, thickness)
    if phases:
        corner = (left, bottom_in / height) if is_narrow else (0.95 - width, top - bars_in / height)
        shares = figure.add_axes((*corner, width, bars_in / height))
        _phase_shares(shares, [bar.phases for bar in bars], 0.875 * thickness)
        if is_narrow:
            _name_rows(shares, bars, is_narrow)
    if handles:
        figure.legend(
            handles=handles,
            loc="lower right",
            bbox_to_anchor=(0.98, top),
            ncols=columns,
            handlelength=1,
            columnspacing=1,
        )
    return figure


def _range_of(chart: BarChart, bars: list[Bar], room: float) -> tuple[float, float]:
    """Return the ends of the axis. `room` is the share of it that is added for the figures beside the bars."""
    ends = [end for bar in bars for interval in bar.intervals for end in interval or ()]
    positive = [value for value in (*(v for bar in bars for v in bar.values), *ends, *(chart.band or ())) if value > 0]
    low = min(positive) / (1.15 if chart.band else 3)
    return low, max(positive) * (max(positive) / low) ** room


def _name_rows(axes: Axes, bars: list[Bar], is_narrow: bool) -> None:
    axes.set_ylim(len(bars) - 0.5, -0.75 if is_narrow else -0.5)
    labels = [] if is_narrow else [_label(bar.label) for bar in bars]
    axes.set_yticks(range(len(labels)), labels)
    axes.tick_params(axis="y", length=0)
    for row, bar in enumerate(bars if is_narrow else ()):
        axes.text(0.01, row - 0.3, _label(bar.label, 42), transform=axes.get_yaxis_transform(), va="bottom", fontsize=9)


def _draw_bars(axes: Axes, chart: BarChart, bars: list[Bar], thickness: float) -> None:
    low = axes.get_xlim()[0]
    groups = len(bars[0].values)
    if chart.band:
        axes.axvspan(*chart.band, color=INK, alpha=0.15, linewidth=0)
        axes.axvline(1, color=INK, linewidth=0.8)
    for row, bar in enumerate(bars):
        for group, (value, label, interval) in enumerate(itertools.zip_longest(bar.values, bar.texts, bar.intervals)):
            y = row + (group - (groups - 1) / 2) * thickness / groups
            colour = SERIES_COLOURS[group]
            if value <= 0:
                continue
            if interval:
                axes.plot(interval, [y, y], "|-", color=colour if chart.band else INK, linewidth=1.4, gid="interval")
            if chart.band:
                axes.plot(value, y, "o", color=colour)
            else:
                axes.barh(y, value - low, 0.875 * thickness / groups, low, color=colour)
            end = max((value, *(interval or ())))
            axes.annotate(label, (end, y), (4, 0), textcoords="offset points", va="center", fontsize=9)


def _phase_shares(axes: Axes, rows: list[dict[str, float]], thickness: float) -> None:
    axes.set(xlim=(0, 100), ylim=(len(rows) - 0.5, -0.5), yticks=[], xlabel="% of the step")
    axes.spines["left"].set_visible(False)
    for row, phases in enumerate(rows):
        start = 0.0
        for name, colour in PHASE_COLOURS.items():
            if share := 100 * phases.get(name, 0):
                axes.barh(row, share, thickness, start, color=colour)
                if share >= 9:
                    axes.text(
                        start + share / 2, row, f"{share:.0f}", ha="center", va="center", color="#111", fontsize=9
                    )
                start += share


def _lines(chart: Chart, width_in: float, top_in: float) -> Figure:
    """Draw a chart of lines. The legend stands beside it, or in a narrow figure below it."""
    is_narrow = width_in < WIDE
    x_label = _wrapped(_label(chart.x_label, 70), width_in - 1)
    # The space is there because matplotlib hides a label that starts with an underscore.
    labels = [" " + "\n ".join(textwrap.wrap(_label(line.label, 90), 42 if is_narrow else 30)) for line in chart.series]
    labels = [label for label in labels if label.strip()][:MAX_LEGEND_ENTRIES]
    legend_in = sum(0.06 + 0.15 * (1 + label.count("\n")) for label in labels) + 0.15
    bottom_in = 0.55 + LINE_IN * x_label.count("\n") + legend_in * is_narrow
    plot_in = 2.3 if is_narrow else max(2.65, legend_in - bottom_in)
    figure = Figure((width_in, height := top_in + plot_in + bottom_in))
    left, width = (0.21, 0.75) if is_narrow else (0.11, 0.595)
    axes = figure.add_axes((left, bottom_in / height, width, plot_in / height))
    axes.set(
        xscale="linear" if chart.linear_x else "log",
        yscale="linear" if chart.linear_y else "log",
        xlabel=x_label,
        ylabel=chart.y_label,
    )
    styles = zip(itertools.cycle(SERIES_COLOURS), itertools.cycle(MARKERS))
    styles_by_label: dict[str, tuple[str, str]] = {}
    handles = []
    for series in chart.series:
        is_borrowed = series.colour_of or series.style == "guide"
        colour, marker = styles_by_label.get(series.colour_of or "", (INK, "")) if is_borrowed else next(styles)
        if series.label:
            styles_by_label[series.label] = colour, marker
        (handle,) = axes.plot(
            series.x,
            series.y,
            color=colour,
            linewidth=1.2,
            linestyle={"dots": "", "guide": "--"}.get(series.style, "-"),
            marker=marker if series.style in ("dots", "marked") else "",
            markersize=5,
        )
        if series.label:
            handles.append(handle)
    axes.margins(0.03 if chart.linear_x and not chart.x_ticks else 0.1, 0.12)
    axes.grid(axis="y")
    if chart.linear_y:
        axes.set_ylim(*chart.linear_y)
    else:
        _log_ticks(axes.yaxis, *axes.get_ylim())
    if chart.x_ticks:
        longest = max(map(len, chart.x_ticks.values()))
        every = math.ceil(len(chart.x_ticks) * (longest + 1) * CHARACTER_IN / (width * width_in))
        ticks = sorted(chart.x_ticks)[::every] if longest < 8 else sorted(chart.x_ticks)
        fitting = max(4, int(width * width_in / len(ticks) / CHARACTER_IN))
        axes.set_xticks(ticks, [_label(chart.x_ticks[x], fitting) for x in ticks])
        axes.xaxis.set_minor_locator(NullLocator())
    elif chart.linear_x:
        axes.xaxis.set_major_locator(
            MaxNLocator(5 if is_narrow else 10, integer=all(x == int(x) for line in chart.series for x in line.x))
        )
    else:
        _log_ticks(axes.xaxis, *axes.get_xlim(), is_narrow)
    _annotate(axes, chart)
    corner = (0.02, legend_in / height) if is_narrow else (left + width + 0.005, 1 - top_in / height)
    figure.legend(handles[: len(labels)], labels, loc="upper left", bbox_to_anchor=corner, handlelength=1.2)
    return figure


def _annotate(axes: Axes, chart: Chart) -> None:
    """Label each point, unless its label would run into an earlier one."""
    placed: list[tuple[float, float, float]] = []
    for series in chart.series:
        for x, y, note in zip(series.x, series.y, series.notes, strict=False):
            left, base = axes.transData.transform((x, y))
            width = 7 * len(label := _label(note, 22))
            edge = axes.figure.bbox.width if axes.figure else math.inf
            side, left = (1, left) if left + width < edge else (-1, left - width)
            if all(
                abs(base - top) > 13 or left > start + length or left + width < start for start, top, length in placed
            ):
                placed.append((left, base, width))
                axes.annotate(label, (x, y), (5 * side, 3), textcoords="offset points", fontsize=8, ha=_SIDES[side])
