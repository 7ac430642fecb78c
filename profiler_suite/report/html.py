"""A report as one self-contained page."""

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


def render_html(report: Report, plots: dict[str, str]) -> str:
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
    return environment.from_string(asset("report.html")).render(
        report=report,
        plots={name: Markup(svg.replace(INK, "currentColor")) for name, svg in plots.items()},
        phases=PHASE_COLOURS,
        style=Markup(asset("report.css")),
        script=Markup(asset("report.js")),
        script_hash=script_hash(),
    )
