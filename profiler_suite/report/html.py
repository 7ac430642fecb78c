"""A report as one self-contained page, or as a fragment for a notebook."""

import re

import jinja2
import msgspec
from markupsafe import Markup

from profiler_suite.report.assets import asset, script_hash
from profiler_suite.report.blocks import PHASE_COLOURS, Report, Timelines, spans
from profiler_suite.report.plots import INK
from profiler_suite.results.common import Timeline
from profiler_suite.text import shorten

MAX_TIMELINE_BYTES = 2_000_000
NAME_LIMIT = 100
TOOLTIP_LIMIT = 400


def _inline(content: str) -> Markup:
    def code(name: str) -> Markup:
        if len(name) <= NAME_LIMIT:
            return Markup("<code>{}</code>").format(name)
        return Markup('<code title="{}">{}</code>').format(name[:TOOLTIP_LIMIT], shorten(name, NAME_LIMIT))

    return Markup().join(code(part) if is_code else part for part, is_code in spans(content))


def _timeline_data(report: Report) -> dict[int, Markup]:
    """JSON for each timeline, by its id, for as many as fit."""
    steps: list[Timeline] = [t for s in report.sections for b in s.blocks if isinstance(b, Timelines) for t in b.steps]
    data, used = {}, 0
    for step in steps:
        encoded = msgspec.json.encode(step).decode().replace("<", "\\u003c")
        if step.spans and used + len(encoded.encode()) <= MAX_TIMELINE_BYTES:
            data[id(step)], used = Markup(encoded), used + len(encoded.encode())
    return data


def _render(template: str, report: Report, plots: dict[str, str], **values: object) -> str:
    environment = jinja2.Environment(
        autoescape=True, trim_blocks=True, lstrip_blocks=True, undefined=jinja2.StrictUndefined
    )
    timelines = _timeline_data(report)
    environment.filters |= {
        "inline": _inline,
        "plain": lambda content: "".join(part for part, _ in spans(content)),
        "kind": lambda block: type(block).__name__,
        "data": lambda step: timelines.get(id(step)),
    }
    inked = {name: Markup(svg.replace(INK, "currentColor")) for name, svg in plots.items()}
    return environment.from_string(asset(template)).render(report=report, plots=inked, **values)


def render_html(report: Report, plots: dict[str, str]) -> str:
    style, script = Markup(asset("report.css")), Markup(asset("report.js"))
    return _render(
        "report.html", report, plots, phases=PHASE_COLOURS, style=style, script=script, script_hash=script_hash()
    )


def render_fragment(report: Report, plots: dict[str, str]) -> str:
    # matplotlib's one style rule would apply to the whole page.
    return _render(
        "notebook.html",
        report,
        {name: re.sub(r"<style.*?</style>", "", svg, flags=re.S) for name, svg in plots.items()},
    )
