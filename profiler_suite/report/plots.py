"""Charts as SVG, with no background and in a grey that reads on light and dark pages alike.

Lengths are in points. Labels are measured and placed here: matplotlib's layout engines and legends take longer than
the drawing, and still let labels collide.
"""

import functools
import io
import itertools
import logging
import math
import textwrap
import unicodedata
import warnings
from collections.abc import Callable, Iterable, Mapping
from typing import Any, NamedTuple

import matplotlib
from matplotlib.axes import Axes
from matplotlib.axis import Axis
from matplotlib.backends.backend_svg import FigureCanvasSVG
from matplotlib.collections import PolyCollection
from matplotlib.figure import Figure
from matplotlib.font_manager import FontProperties
from matplotlib.lines import Line2D
from matplotlib.textpath import text_to_path
from matplotlib.ticker import LogLocator, MaxNLocator
from matplotlib.transforms import Bbox, IdentityTransform

from profiler_suite import text
from profiler_suite.report.blocks import PHASE_COLOURS, Bar, BarChart, Chart, Report

INK = "#7d8590"
WIDE = 648
NARROW = 288
FONT_SIZE = 9
LINE = 13
MARGIN = 3
MAX_LEGEND_ENTRIES = 14
MAX_TEXT_LENGTH = 160
MAX_BARS = 30
# Apart from the phases' colours, which mean the same everywhere.
SERIES_COLOURS = ("#4c6ef5", "#ae3ec9", "#82a613", "#e64980", "#15aabf", "#a9763b", "#7950f2", "#5c7f94")
LIMIT_COLOUR = "#e5484d"
MARKERS = "osD^vP"
_STYLE: Any = {
    "svg.fonttype": "none",
    "text.parse_math": False,
    "font.size": FONT_SIZE,
    "font.sans-serif": ["DejaVu Sans", "Arial"],
    "axes.spines.top": False,
    "axes.spines.right": False,
    "axes.axisbelow": True,
    "grid.alpha": 0.2,
    "lines.linewidth": 1.2,
    "lines.markersize": 5,
    "xtick.major.pad": 5,
    "ytick.left": False,
    **dict.fromkeys(("text.color", "axes.edgecolor", "xtick.color", "ytick.color", "grid.color"), INK),
}
Style = dict[str, Any]  # of a Line2D

logging.getLogger("matplotlib").setLevel(logging.ERROR)


def render_charts(report: Report, width: int = WIDE) -> dict[str, str]:
    """Return the SVG of each of a report's charts, by its name."""
    plots = {}
    # The viewer's fonts draw the text, so glyphs that matplotlib's own lack do not matter.
    with matplotlib.rc_context(_STYLE), warnings.catch_warnings(action="ignore"):
        figure = Figure(dpi=72)
        axes = figure.add_axes((0, 0, 1, 1))  # one for all charts, since axes and their ticks are slow to make
        axes.grid(axis="y")
        for chart in report.blocks():
            if isinstance(chart, Chart | BarChart):
                matplotlib.rcParams["svg.hashsalt"] = f"{chart.name} {width}"  # ids must differ across a page
                canvas = _Canvas(figure, axes, width)
                if isinstance(chart, BarChart):
                    _bars(canvas, chart)
                else:
                    _lines(canvas, chart)
                plots[chart.name] = canvas.finish()
    return plots


@functools.cache
def _character_width(character: str) -> float:
    if unicodedata.east_asian_width(character) in ("W", "F"):
        return 1.25 * FONT_SIZE  # as wide as an emoji
    font = FontProperties(["DejaVu Sans"], size=FONT_SIZE)
    between, without = (text_to_path.get_text_width_height_descent(t, font, False)[0] for t in (f"|{character}|", "||"))
    return between - without


def _width(label: str) -> float:
    return sum(map(_character_width, label))


def _fitted(label: str, width: float) -> str:
    """Shorten a label to a width. It loses a part of its middle, since names often differ only at their ends."""
    label = shown = text.printable(label)
    kept = min(len(label), MAX_TEXT_LENGTH)
    while kept > 3 and (excess := _width(shown) - width) > 0:
        kept = max(3, kept - math.ceil(excess / FONT_SIZE / 1.25))
        shown = f"{label[: kept - kept // 3]}…{label[-(kept // 3) :]}"
    return shown


def _wrapped(label: str, width: float) -> list[str]:
    label = text.shorten(text.printable(label), MAX_TEXT_LENGTH)
    longest = math.ceil(len(label) * width / max(width, _width(label)))
    attempts = (textwrap.wrap(label, length) for length in range(longest, 0, -1))
    return next((lines for lines in attempts if all(_width(line) <= width for line in lines)), [])


class _Header(NamedTuple):
    """What stands above a plot: its title, its legend, and the height of a label that the caller writes."""

    title: str
    legend: list[tuple[str, Style]]
    room: float


class _Canvas:
    """A figure while one chart is drawn on it."""

    def __init__(self, figure: Figure, axes: Axes, width: int) -> None:
        self.figure, self.axes, self.width = figure, axes, width
        self.is_narrow = width < WIDE

    def write(self, x: float, y: float, label: str, **style: Any) -> None:
        """Write one line, whose middle is at the height `y`."""
        self.figure.text(x, y - FONT_SIZE / 3, label, transform=IdentityTransform(), **style)

    def lay_out(self, header: _Header, left: float, right: float, height: float, x_label: str) -> None:
        """Size the figure around a plot between these margins, and write what stands above and below it."""
        room = self.width - 2 * MARGIN
        title = _wrapped(header.title, room / 1.3)  # it is larger, and bold
        entries = []
        x, y = math.inf, LINE * len(title) - LINE + 5
        legend = header.legend[:MAX_LEGEND_ENTRIES]
        if more := len(header.legend) - len(legend):
            legend.append((f"and {more:,} more", {"linestyle": ""}))
        for label, style in legend:
            lines = _wrapped(label, room - 18) or [""]
            if x + 18 + _width(lines[0]) > room or len(lines) > 1:
                x, y = MARGIN, y + LINE
            entries.append((x, y, lines, style))
            x, y = (x + 30 + _width(lines[0]), y) if len(lines) == 1 else (math.inf, y + LINE * (len(lines) - 1))
        below = _wrapped(x_label, room)
        bottom = 24 + LINE * len(below)
        total = bottom + height + header.room + y + LINE + 8
        self.figure.set_size_inches(self.width / 72, total / 72)
        self.axes.set_position((left / self.width, bottom / total, 1 - (left + right) / self.width, height / total))
        for row, line in enumerate(title):
            self.write(MARGIN, total - 9 - LINE * row, line, weight="bold", size=10)
        for x, y, lines, style in entries:
            marks = [x, x + 7, x + 14], [total - 9 - y] * 3
            self.figure.add_artist(Line2D(*marks, transform=IdentityTransform(), markevery=[1], **style))
            for row, line in enumerate(lines):
                self.write(x + 18, total - 9 - y - LINE * row, line)
        for row, line in enumerate(below):
            self.write_around((left + self.width - right) / 2, bottom - 29 - LINE * row, line)

    def write_around(self, x: float, y: float, label: str, **style: Any) -> None:
        """Write a line with its centre as near to `x` as the edges allow."""
        half = _width(label) / 2 + MARGIN
        self.write(max(half, min(x, self.width - half)), y, label, ha="center", **style)

    def at(self, x: float, y: float) -> tuple[float, float]:
        """Return the place of a point of the data."""
        across, up = self.axes.transData.transform((x, y))
        return across, up

    def set_x_ticks(self, ticks: Mapping[float, str]) -> None:
        places = {x: self.at(x, 1)[0] for x in ticks}
        inside = {x: ticks[x] for x, at in places.items() if _width(ticks[x]) / 2 <= min(at, self.width - at)}
        _set_spaced_ticks(self.axes.xaxis, inside, places, lambda label: _width(label) + 8)

    def finish(self) -> str:
        """Return the SVG, and leave the figure empty for the next chart."""
        output = io.StringIO()
        self.figure.patch.set_visible(False)
        self.axes.patch.set_visible(False)
        FigureCanvasSVG(self.figure).print_svg(output, metadata=dict.fromkeys(("Date", "Creator", "Format", "Type")))
        for artist in [*self.figure.texts, *self.figure.artists, *self.axes.lines, *self.axes.collections]:
            artist.remove()
        svg = output.getvalue()
        return svg[svg.index("<svg") :]


def _set_spaced_ticks(
    axis: Axis, ticks: Mapping[float, str], places: Mapping[float, float], extent: Callable[[str], float]
) -> None:
    """Set every tick, or every second or third and so on, so that no two labels touch."""
    choices = (sorted(ticks)[::every] for every in itertools.count(1))
    kept = next(
        choice
        for choice in choices
        if all(
            places[b] - places[a] >= (extent(ticks[a]) + extent(ticks[b])) / 2 for a, b in itertools.pairwise(choice)
        )
    )
    axis.set_ticks([], minor=True)
    axis.set_ticks(kept, [ticks[value] for value in kept])


def _ticks(low: float, high: float, is_linear: bool, is_integer: bool = False) -> dict[float, str]:
    decades = 0 if is_linear else math.log10(high / low)
    if decades < 0.7:
        values = MaxNLocator(7, steps=[1, 2, 5, 10], integer=is_integer).tick_values(low, high)
    else:
        values = LogLocator(subs=(1,) if decades > 2.2 else (1, 2, 5), numticks=12).tick_values(low, high)
    return {value: f"{value + 0:,.10g}" for value in values if low <= value <= high}


def _limits(values: Iterable[float], is_linear: bool, margin: float) -> tuple[float, float]:
    """Return the ends of an axis that shows the values, with a share of their range added at each end."""
    scaled = [value if is_linear else math.log10(value) for value in values if _can_show(value, is_linear)]
    low, high = min(scaled, default=0), max(scaled, default=0)
    unit = (abs(low) if is_linear else 1) or (high or 1)
    added = margin * (high - low) if high - low > 1e-6 * unit else 0.1 * unit
    return (low - added, high + added) if is_linear else (10 ** (low - added), 10 ** (high + added))


def _axis_label(label: str, is_linear: bool) -> str:
    return label if is_linear else f"{label} (log scale)"


def _can_show(value: float, is_linear: bool) -> bool:
    return math.isfinite(value) and (is_linear or value > 0)


def _bars(canvas: _Canvas, chart: BarChart) -> None:
    """Draw a bar chart. In a narrow figure each label stands above its bar."""
    axes, bars = canvas.axes, chart.bars[-MAX_BARS:]
    parts = dict.fromkeys(name for bar in bars for name, share in bar.phases.items() if share > 0 and chart.is_linear)
    colours = {name: colour for name, colour in PHASE_COLOURS.items() if name in parts}
    colours |= zip([name for name in parts if name not in colours], itertools.cycle(SERIES_COLOURS))
    keys = [*colours.items(), *zip(chart.legend, SERIES_COLOURS, strict=False)]
    legend = [(name, {"color": colour, "linewidth": 7, "solid_capstyle": "butt"}) for name, colour in keys]
    title = chart.title + (f" ({len(bars)} of {len(chart.bars):,})" if len(bars) < len(chart.bars) else "")
    labels = [_fitted(bar.label, canvas.width - 20 if canvas.is_narrow else 230) for bar in bars]
    left = 6 if canvas.is_narrow else max(map(_width, labels)) + 12
    figures = [[_fitted(figure, 0.4 * canvas.width) for figure in bar.texts] for bar in bars]
    right = max(map(_width, itertools.chain(*figures)), default=0) + 8
    groups = max(len(bar.values) for bar in bars)
    thickness = 14 if groups == 1 else 12
    pitch = thickness * groups + 6 + 12 * canvas.is_narrow
    x_label = _axis_label(chart.x_label, chart.is_linear)
    canvas.lay_out(_Header(title, legend, LINE * bool(chart.limit)), left, right, pitch * len(bars) + 2, x_label)
    axes.set(xscale="linear" if chart.is_linear else "log", yscale="linear", yticks=[])
    axes.set(xlim=_bar_limits(chart, bars), ylim=(pitch * len(bars) + 2, 0))
    canvas.set_x_ticks(_ticks(*axes.get_xlim(), chart.is_linear))
    if chart.band:
        axes.fill_betweenx(axes.get_ylim(), *chart.band, color=INK, alpha=0.15, linewidth=0)
        axes.axvline(1, color=INK, linewidth=0.8)
    rectangles = []
    for row, (bar, label) in enumerate(zip(bars, labels, strict=True)):
        top = pitch * (row + 1) - thickness * groups - 3
        if canvas.is_narrow:
            canvas.write(left + 3, canvas.at(1, top - 7)[1], label)
        else:
            canvas.write(left - 6, canvas.at(1, top + thickness * groups / 2)[1], label, ha="right")
        for group, figure in enumerate(figures[row][: len(bar.values)]):
            y = top + thickness * (group + 0.5)
            for start, end, colour in _mark(canvas, chart, bar, group, y, figure, colours):
                rectangles.append((Bbox([[start, y - thickness / 2], [end, y + thickness / 2 - 1]]), colour))
    corners = [box.corners()[[0, 1, 3, 2]] for box, _ in rectangles]
    axes.add_collection(PolyCollection(corners, facecolors=[c for _, c in rectangles], linewidths=0), autolim=False)
    if chart.limit:
        ends = [pitch * (row + 1) + 2 for row in range(len(bars))]  # it is broken where labels stand above the bars
        spans = [(end - thickness * groups - 7, end) for end in ends] if canvas.is_narrow else [(0, ends[-1])]
        axes.vlines([chart.limit[0]] * len(spans), *zip(*spans, strict=True), color=LIMIT_COLOUR, linewidth=1.5)
        x, y = canvas.at(chart.limit[0], -8)
        canvas.write_around(x, y, _fitted(chart.limit[1], canvas.width - 2 * MARGIN), color=LIMIT_COLOUR)


def _bar_limits(chart: BarChart, bars: list[Bar]) -> tuple[float, float]:
    values = [*(chart.band or ()), *(chart.limit or ())[:1], *(value for bar in bars for value in bar.values)]
    values += [end for bar in bars for interval in bar.intervals for end in interval or ()]
    low, high = _limits([*values, 0], chart.is_linear, 0.02)
    return (0 if chart.is_linear else low / (1.1 if chart.band else 3)), high


def _mark(
    canvas: _Canvas, chart: BarChart, bar: Bar, group: int, y: float, figure: str, colours: Mapping[str, str]
) -> list[tuple[float, float, str]]:
    """Draw a value's interval, its dot and its texts. Return the start, end and colour of each part of its bar."""
    low = canvas.axes.get_xlim()[0]
    value = bar.values[group] if _can_show(bar.values[group], is_linear=False) else low
    colour = SERIES_COLOURS[group % len(SERIES_COLOURS)]
    interval = bar.intervals[group] if group < len(bar.intervals) else None
    if interval:
        canvas.axes.plot(interval, [y, y], "|-", color=colour if chart.band else INK, gid="interval")
    x, height = canvas.at(min(max((value, *(interval or ()))), canvas.axes.get_xlim()[1]), y)
    upright = chart.limit[0] if chart.limit else 1 if chart.band else None  # the figure must not lie across it
    if upright and x < (line := canvas.at(upright, y)[0]) < x + _width(figure) + 8:
        x = line
    canvas.write(x + 5, height, figure)
    if chart.band:
        canvas.axes.plot(value, y, "o" if value > low else "", color=colour)
        return []
    shares = {name: bar.phases[name] for name in colours if bar.phases.get(name, 0) > 0}
    parts = []
    start = 0.0
    for name, share in shares.items():
        end = start + value * share / sum(shares.values())
        parts.append((start, end, colours[name]))
        left, right = canvas.at(start, y)[0], canvas.at(end, y)[0]
        if name in PHASE_COLOURS and len(shares) > 1 and right - left > 30:
            canvas.write((left + right) / 2, height, f"{share / sum(shares.values()):.0%}", ha="center", color="#111")
        start = end
    return parts or [(low, value, INK if colours else colour)]


def _lines(canvas: _Canvas, chart: Chart) -> None:
    axes = canvas.axes
    styles = _series_styles(chart)
    legend = [(series.label, style) for series, style in zip(chart.series, styles, strict=True) if series.label]
    xs = [x for series in chart.series for x in series.x]
    x_limits = _limits([*xs, *chart.x_ticks], chart.linear_x, 0.03 if chart.linear_x and not chart.x_ticks else 0.12)
    y_limits = chart.linear_y or _limits((y for series in chart.series for y in series.y), False, 0.12)
    y_ticks = _ticks(*y_limits, bool(chart.linear_y))
    left = max(map(_width, y_ticks.values()), default=0) + 12
    x_label, y_label = _axis_label(chart.x_label, chart.linear_x), _axis_label(chart.y_label, bool(chart.linear_y))
    canvas.lay_out(_Header(chart.title, legend, LINE + 4), left, 8, 170, x_label)
    axes.set(xscale="linear" if chart.linear_x else "log", yscale="linear" if chart.linear_y else "log")
    axes.set(xlim=x_limits, ylim=y_limits)
    canvas.write(MARGIN, axes.bbox.y1 + LINE, _fitted(y_label, canvas.width - 2 * MARGIN))
    _set_spaced_ticks(axes.yaxis, y_ticks, {y: canvas.at(1, y)[1] for y in y_ticks}, lambda _: LINE + 4)
    room = max(54, 0.8 * axes.bbox.width / max(2, len(chart.x_ticks)) - 8)
    named = {x: _fitted(label, min(room, 2 * _to_edge(canvas, x))) for x, label in chart.x_ticks.items()}
    canvas.set_x_ticks(named or _ticks(*x_limits, chart.linear_x, all(x % 1 == 0 for x in xs)))
    for series, style in zip(chart.series, styles, strict=True):
        axes.add_line(Line2D(series.x, series.y, **style))
    _label_points(canvas, chart)


def _to_edge(canvas: _Canvas, x: float) -> float:
    across = canvas.at(x, 1)[0]
    return min(across, canvas.width - across)


def _series_styles(chart: Chart) -> list[Style]:
    unused = zip(itertools.cycle(SERIES_COLOURS), itertools.cycle(MARKERS))
    by_label: dict[str, tuple[str, str]] = {}
    styles = []
    for series in chart.series:
        is_borrowed = series.colour_of or series.style == "guide"
        colour, marker = by_label.get(series.colour_of or "", (INK, "")) if is_borrowed else next(unused)
        if series.label:
            by_label[series.label] = colour, marker
        dashes = {"dots": "", "guide": "--"}.get(series.style, "-")
        styles.append({"color": colour, "linestyle": dashes, "marker": marker * (series.style in ("dots", "marked"))})
    return styles


def _label_points(canvas: _Canvas, chart: Chart) -> None:
    """Put each point's note on a side where it covers no other note or point, or leave it out."""
    notes = [
        (canvas.at(x, y), note)
        for series in chart.series
        for x, y, note in zip(series.x, series.y, series.notes, strict=False)
    ]
    taken = [Bbox.from_bounds(x - 3, y - 3, 6, 6) for (x, y), _ in notes]
    labelled: list[tuple[tuple[float, float], str]] = []
    for (x, y), note in notes:
        if any(note == other and math.dist((x, y), point) < 20 for point, other in labelled):
            continue  # one label serves a cluster
        width = _width(label := _fitted(note, 130))
        for rise, left in itertools.product((7, -7, 0), (x + 6, x - 6 - width)):
            box = Bbox.from_bounds(left - 2, y + rise - 6, width + 4, 12)
            if label and all(canvas.axes.bbox.contains(*p) for p in box.get_points()) and not box.count_overlaps(taken):
                taken.append(box)
                labelled.append(((x, y), note))
                canvas.write(left, y + rise, label)
                break
