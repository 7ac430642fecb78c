"""A report as one self-contained page, or as a fragment for a notebook."""

import re
from collections.abc import Callable

import jinja2
from markupsafe import Markup

from profiler_suite.report.assets import asset, script_hash
from profiler_suite.report.blocks import PHASE_COLOURS, Report, Shortened, Timelines, plain, spans
from profiler_suite.report.html_rows import MAX_NAME_LENGTH, as_script_data, held_rows
from profiler_suite.report.plots import INK, NARROW, render_charts
from profiler_suite.text import printable, shorten

MAX_TIMELINE_BYTES = 1_500_000
NAME_LIMIT = 100


def _inline(content: str) -> Markup:
    def code(name: str) -> Markup:
        full = printable(content.whole) if isinstance(content, Shortened) else name
        if len(name) <= NAME_LIMIT and full == name:
            return Markup("<code>{}</code>").format(name)
        return Markup('<code title="{}">{}</code>').format(full[:MAX_NAME_LENGTH], shorten(name, NAME_LIMIT))

    return Markup().join(code(part) if is_code else part for part, is_code in spans(content))


def _timeline_data(report: Report) -> dict[int, Markup]:
    """Return the JSON of each timeline by its id, for as many as fit."""
    data = {}
    n_bytes = 0
    for step in (step for block in report.blocks() if isinstance(block, Timelines) for step in block.steps):
        encoded = as_script_data(step)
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
    rows = held_rows(report)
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
    """Return the report as HTML for a notebook, without scripts."""
    # matplotlib's one style rule would apply to the whole page.
    plots = {name: re.sub(r"<style.*?</style>", "", svg, flags=re.S) for name, svg in render_charts(report).items()}
    return _render("notebook.html", report, {}, plots=_in_text_colour(plots))
