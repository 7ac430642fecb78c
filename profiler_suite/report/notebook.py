"""A document as a notebook shows it."""

from profiler_suite.report.blocks import plain
from profiler_suite.report.compose import compose
from profiler_suite.results import AnyDocument
from profiler_suite.text import shorten

REPR_LIMIT = 180


def short_repr(document: AnyDocument) -> str:
    answer = plain(compose(document).answer)
    return f"<{type(document).__name__}: {shorten(answer, REPR_LIMIT)}>"


def html_fragment(document: AnyDocument) -> str:
    from profiler_suite.report.html import render_fragment  # it takes a second to import

    return render_fragment(compose(document))
