"""A report as one self-contained page, or as a fragment for a notebook."""

import itertools
import re
from collections.abc import Callable
from typing import NamedTuple

import jinja2
import msgspec
from markupsafe import Markup

from profiler_suite.report.assets import asset, script_hash
from profiler_suite.report.blocks import (
    PHASE_COLOURS,
    Cell,
    Name,
    Report,
    Statement,
    Table,
    Timelines,
    plain,
    spans,
    whole,
)
from profiler_suite.report.plots import INK, NARROW, render_charts
from profiler_suite.text import printable, shorten

MAX_TIMELINE_BYTES = 1_500_000
NAME_LIMIT = 100
# The first rows of a table are markup, and later ones are data that the page's script draws.
MAX_MARKUP_ROWS = 100
MAX_MARKUP_ROWS_IN_ALL = 1500
MAX_ROWS = 5000
MAX_DATA_BYTES = 600_000
MAX_NAME_LENGTH = 2000


class HeldRows(NamedTuple):
    """How many of a table's rows a page holds, and the JSON of those that are not markup."""

    as_markup: int
    in_all: int
    data: Markup


def _as_script_data(value: object) -> str:
    """Return JSON that is safe inside a script element."""
    return msgspec.json.encode(value).decode().replace("<", "\\u003c")


def _held_rows(report: Report) -> dict[int, HeldRows]:
    """Divide the page's room among its tables, by their ids. Short ones leave what they do not need to long ones."""
    tables = [block for block in report.blocks() if isinstance(block, Table)]
    held = {}
    rows_left = MAX_MARKUP_ROWS_IN_ALL
    bytes_left = MAX_DATA_BYTES
    for done, table in enumerate(sorted(tables, key=lambda table: len(table.rows))):
        sharing = len(tables) - done
        shown = len(table.rows[: table.shown])
        markup = min(len(table.rows), max(shown, min(MAX_MARKUP_ROWS, rows_left // sharing)))
        encoded = [_as_script_data(list(map(_as_data, table.cells(row)))) for row in table.rows[markup:MAX_ROWS]]
        sizes = list(itertools.accumulate((len(row.encode()) for row in encoded), initial=0))
        kept = sum(size <= bytes_left // sharing for size in sizes) - 1
        held[id(table)] = HeldRows(markup, markup + kept, Markup(f"[{','.join(encoded[:kept])}]" if kept else ""))
        rows_left -= markup - shown
        bytes_left -= sizes[kept]
    return held


def _as_data(cell: Cell) -> tuple[str, float | None, int]:
    """Return a cell's text, the value to sort by, and whether it is code."""
    text = plain(whole(cell.text))[:MAX_NAME_LENGTH]
    return text, None if cell.value is None else float(f"{cell.value:.6g}"), int(isinstance(cell.text, Name))


def _inline(content: str) -> Markup:
    def code(name: str) -> Markup:
        full = printable(whole(content)) if isinstance(content, Name) else name
        if (len(name) <= NAME_LIMIT or isinstance(content, Statement)) and full == name:
            return Markup("<code>{}</code>").format(name)
        return Markup('<code title="{}">{}</code>').format(full[:MAX_NAME_LENGTH], shorten(name, NAME_LIMIT))

    return Markup().join(code(part) if is_code else part for part, is_code in spans(content))


def _timeline_data(report: Report) -> dict[int, Markup]:
    """Return the JSON of each timeline by its id, for as many as fit."""
    data = {}
    n_bytes = 0
    for step in (step for block in report.blocks() if isinstance(block, Timelines) for step in block.steps):
        encoded = _as_script_data(step)
        if step.spans and n_bytes + len(encoded.encode()) <= MAX_TIMELINE_BYTES:
            data[id(step)] = Markup(encoded)
            n_bytes += len(encoded.encode())
    return data


def _in_text_colour(plots: dict[str, str]) -> dict[str, Markup]:
    return {name: Markup(svg.replace(INK, "currentColor")) for name, svg in plots.items()}


def _render(template: str, report: Report, filters: dict[str, Callable[..., object]], **values: object) -> str:
    environment = jinja2.Environment(
        autoescape=True, trim_blocks=True, lstrip_blocks=True, undefined=jinja2.StrictUndefined
    )
    environment.filters |= filters | {
        "inline": _inline,
        "plain": plain,
        "kind": lambda block: type(block).__name__,
    }
    return environment.from_string(asset(template)).render(report=report, **values)


def render_html(report: Report, plots: dict[str, str] | None = None, created: str = "", folder: str = "") -> str:
    """Return the whole page. `plots` are its charts, if they are drawn already."""
    timelines = _timeline_data(report)
    rows = _held_rows(report)
    return _render(
        "report.html",
        report,
        {"data": lambda step: timelines.get(id(step)), "held": lambda table: rows[id(table)]},
        plots=_in_text_colour(plots or render_charts(report)),
        narrow_plots=_in_text_colour(render_charts(report, NARROW)),
        origin=", ".join(filter(None, [printable(folder), created.replace("T", " ")])),
        phases=PHASE_COLOURS,
        style=Markup(asset("report.css")),
        script=Markup(asset("report.js")),
        script_hash=script_hash(),
    )


def render_fragment(report: Report) -> str:
    # matplotlib's one style rule would apply to the whole page.
    plots = {name: re.sub(r"<style.*?</style>", "", svg, flags=re.S) for name, svg in render_charts(report).items()}
    return _render("notebook.html", report, {}, plots=_in_text_colour(plots))
