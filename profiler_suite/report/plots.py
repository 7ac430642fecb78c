"""Charts as SVG, with no background and in a grey that reads on light and dark pages alike."""

import io
import itertools
import logging
import math
import textwrap
import warnings
from typing import Any

import matplotlib
from matplotlib.axes import Axes
from matplotlib.axis import Axis
from matplotlib.backends.backend_svg import FigureCanvasSVG
from matplotlib.figure import Figure
from matplotlib.patches import Patch
from matplotlib.ticker import FuncFormatter, LogLocator, MaxNLocator, NullLocator

from profiler_suite import text
from profiler_suite.report.blocks import PHASE_COLOURS, BarChart, Chart

INK = "#7d8590"
WIDTH_IN = 9.0
LABEL_LIMIT = 34
MAX_BARS = 30
# Apart from the phases' colours, which mean the same everywhere.
SERIES_COLOURS = ("#4c6ef5", "#ae3ec9", "#82a613", "#e64980", "#15aabf", "#a9763b", "#7950f2", "#5c7f94")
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


def render_svg(chart: Chart | BarChart) -> str:
    # The viewer's fonts draw the text, so glyphs that matplotlib's own lack do not matter.
    with matplotlib.rc_context(_STYLE), warnings.catch_warnings(action="ignore"):
        figure = _bars(chart) if isinstance(chart, BarChart) else _lines(chart)
        figure.text(0.01, 1 - 0.08 / figure.get_figheight(), _label(chart.title, 90), va="top", weight="bold")
        output = io.StringIO()
        FigureCanvasSVG(figure)
        figure.savefig(
            output, format="svg", transparent=True, metadata=dict.fromkeys(("Date", "Creator", "Format", "Type"))
        )
    svg = output.getvalue()
    return svg[svg.index("<svg") :]


def _label(name: str, limit: int = LABEL_LIMIT) -> str:
    return text.shorten(text.printable(name), limit)


def _log_ticks(axis: Axis, low: float, high: float) -> None:
    decades = math.log10(high / low)
    axis.set_major_locator(LogLocator(subs=(1,) if decades > 2 else (1, 2, 5) if decades > 0.7 else range(1, 10)))
    axis.set_major_formatter(FuncFormatter(lambda value, _: f"{value:,.10g}"))
    axis.set_minor_locator(NullLocator())


def _bars(chart: BarChart) -> Figure:
    bars = chart.bars[-MAX_BARS:]
    groups, has_phases = len(bars[0].values), any(bar.phases for bar in bars)
    # Fixed margins, since a layout engine would take longer than the drawing.
    height = 1.0 + len(bars) * (0.12 + 0.2 * groups) + (0.3 if has_phases or chart.legend else 0)
    figure = Figure((WIDTH_IN, height))
    left, bottom = 0.03 + 0.0088 * max(len(_label(bar.label)) for bar in bars), 0.55 / height
    top = 1 - (0.7 if has_phases or chart.legend else 0.4) / height
    width = (0.97 - left) * (0.48 if has_phases else 1)
    axes = figure.add_axes((left, bottom, width, top - bottom))
    positive = [value for bar in bars for value in bar.values if value > 0]
    low, high = min(positive) / 3, max(positive) * (3 * max(positive) / min(positive)) ** (0.3 if has_phases else 0.13)
    axes.set(xscale="log", xlim=(low, high), ylim=(len(bars) - 0.5, -0.5), xlabel=f"{chart.x_label} (log scale)")
    axes.set_yticks(range(len(bars)), [_label(bar.label) for bar in bars])
    axes.tick_params(axis="y", length=0)
    _log_ticks(axes.xaxis, low, high)
    for row, bar in enumerate(bars):
        for group, (value, label) in enumerate(zip(bar.values, bar.texts, strict=True)):
            y = row + (group - (groups - 1) / 2) * 0.8 / groups
            if value > 0:
                axes.barh(y, value - low, 0.7 / groups, low, color=SERIES_COLOURS[group])
                axes.annotate(label, (value, y), (4, 0), textcoords="offset points", va="center", fontsize=9)
    handles = [Patch(color=colour, label=name) for name, colour in zip(chart.legend, SERIES_COLOURS, strict=False)]
    if has_phases:
        _phase_shares(figure.add_axes((0.97 - width, bottom, width, top - bottom)), [bar.phases for bar in bars])
        present = {phase for bar in bars for phase in bar.phases}
        handles = [Patch(color=colour, label=name) for name, colour in PHASE_COLOURS.items() if name in present]
    if handles:
        figure.legend(
            handles=handles, loc="lower right", bbox_to_anchor=(0.98, top), ncols=6, handlelength=1, columnspacing=1
        )
    return figure


def _phase_shares(axes: Axes, rows: list[dict[str, float]]) -> None:
    axes.set(xlim=(0, 100), ylim=(len(rows) - 0.5, -0.5), yticks=[], xlabel="% of the profiled step")
    axes.spines["left"].set_visible(False)
    for row, phases in enumerate(rows):
        start = 0.0
        for name, colour in PHASE_COLOURS.items():
            if share := 100 * phases.get(name, 0):
                axes.barh(row, share, 0.7, start, color=colour)
                if share >= 9:
                    axes.text(
                        start + share / 2, row, f"{share:.0f}", ha="center", va="center", color="#111", fontsize=9
                    )
                start += share


def _lines(chart: Chart) -> Figure:
    figure = Figure((WIDTH_IN, 3.6))
    axes = figure.add_axes((0.085, 0.15, 0.62, 0.73))
    axes.set(
        xscale="linear" if chart.linear_x else "log",
        yscale="linear" if chart.linear_y else "log",
        xlabel=_label(chart.x_label, 70),
        ylabel=chart.y_label,
    )
    styles = zip(itertools.cycle(SERIES_COLOURS), itertools.cycle(MARKERS))
    looks: dict[str, tuple[str, str]] = {}
    handles, labels = [], []
    for series in chart.series:
        is_borrowed = series.colour_of or series.style == "guide"
        colour, marker = looks.get(series.colour_of or "", (INK, "")) if is_borrowed else next(styles)
        if series.label:
            looks[series.label] = colour, marker
        (line,) = axes.plot(
            series.x,
            series.y,
            color=colour,
            linewidth=1.2,
            linestyle={"dots": "", "guide": "--"}.get(series.style, "-"),
            marker=marker if series.style in ("dots", "marked") else "",
            markersize=5,
        )
        if series.label:
            handles.append(line)
            # The space is there because matplotlib hides a label that starts with an underscore.
            labels.append(" " + "\n ".join(textwrap.wrap(_label(series.label, 90), 30)))
    axes.margins(0.03 if chart.linear_x and not chart.x_ticks else 0.1, 0.12)
    axes.grid(axis="y")
    if chart.linear_y:
        axes.set_ylim(*chart.linear_y)
    else:
        _log_ticks(axes.yaxis, *axes.get_ylim())
    if chart.x_ticks:
        axes.set_xticks(list(chart.x_ticks), list(map(_label, chart.x_ticks.values())))
        axes.xaxis.set_minor_locator(NullLocator())
    elif chart.linear_x:
        axes.xaxis.set_major_locator(MaxNLocator(integer=all(x == int(x) for one in chart.series for x in one.x)))
    else:
        _log_ticks(axes.xaxis, *axes.get_xlim())
    _annotate(axes, chart)
    axes.legend(handles[:14], labels[:14], loc="upper left", bbox_to_anchor=(1.01, 1), handlelength=1.2)
    return figure


def _annotate(axes: Axes, chart: Chart) -> None:
    """Label each point, unless its label would run into an earlier one."""
    placed: list[tuple[float, float, float]] = []
    for series in chart.series:
        for x, y, note in zip(series.x, series.y, series.notes, strict=False):
            left, base = axes.transData.transform((x, y))
            width = 7 * len(label := _label(note, 22))
            if all(
                abs(base - top) > 13 or left > start + length or left + width < start for start, top, length in placed
            ):
                placed.append((left, base, width))
                axes.annotate(label, (x, y), (5, 3), textcoords="offset points", fontsize=8)
