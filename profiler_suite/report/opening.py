"""Keeping a report's warnings and points short enough to stand around its answer."""

import itertools
import re
import textwrap
from collections.abc import Iterable
from dataclasses import replace

from profiler_suite.report.blocks import Block, Paragraph, Report, Section, plain

COLUMNS = 78
WARNING_LINES = 7
POINT_LINES = 10
_PARTICULARS = re.compile(r"`[^`]*`|\S*[/\\]\S*|\d[\d.,]*( [µm]?s\b)?")


def with_short_opening(report: Report) -> Report:
    """Move later warnings and points into a section. Of warnings that differ only in names and numbers, one stays."""
    unlike: dict[str, str] = {}
    for warning in report.warnings:
        unlike.setdefault(_PARTICULARS.sub("", warning), warning)
    warnings = _first(unlike.values(), WARNING_LINES)
    points = _first(report.points, POINT_LINES)
    more_warnings = [warning for warning in dict.fromkeys(report.warnings) if warning not in warnings]
    more_points = report.points[len(points) :]
    for kept, others, noun in ((warnings, more_warnings, "warning"), (points, more_points, "note")):
        if others:
            kept[-1] += f" The full report has {len(others):,} more {noun}{'s' * (len(others) > 1)}."
    more: list[Block] = [*(Paragraph(each, warning=True) for each in more_warnings), *map(Paragraph, more_points)]
    sections = [*report.sections[:2], Section("More warnings and notes", more), *report.sections[2:]]
    return replace(report, warnings=warnings, points=points, sections=sections)


def _first(sentences: Iterable[str], lines: int) -> list[str]:
    """Return the first sentence, with those that still fit in so many lines."""
    sentences = list(sentences)
    ends = itertools.accumulate(len(textwrap.wrap(plain(sentence), COLUMNS)) for sentence in sentences)
    return sentences[: max(1, sum(end <= lines for end in ends))]
