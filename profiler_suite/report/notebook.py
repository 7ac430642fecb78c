"""A document as a notebook shows it."""

from profiler_suite.report.blocks import spans
from profiler_suite.report.compose import compose
from profiler_suite.results import AnyDocument
from profiler_suite.text import shorten

REPR_LIMIT = 180


def short_repr(document: AnyDocument) -> str:
    answer = "".join(part for part, _ in spans(compose(document).answer))
    return f"<{type(document).__name__}: {shorten(answer, REPR_LIMIT)}>"


def html_fragment(document: AnyDocument) -> str:
    from profiler_suite.report import html, plots  # they take a second to import

    report = compose(document)
    return html.render_fragment(report, {chart.name: plots.render_svg(chart) for chart in report.charts()})
