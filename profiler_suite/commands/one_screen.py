"""Fitting a report and its run's notes to one screen, however many rows and sentences it has."""

import io
import itertools
import math
import re
import textwrap
from collections.abc import Callable, Sequence
from dataclasses import replace

from rich.console import Console

from profiler_suite import text
from profiler_suite.report.blocks import Paragraph, Report, Section, plain
from profiler_suite.report.terminal import print_report

COLUMNS = 80
REPORT_LINES = 44  # of 60, since progress and errors come on top
ROW_LIMITS = (24, 20, 16, 12, 9, 6, 4)
WARNING_LINES = 8
POINT_LINES = 10
# Notes are stored as text, so their words are all that tells their kinds apart.
_ON_METHOD = re.compile(r"Going by |(The time|This) is an estimate |It leaves out |Blocks at a wide |With \d+ threads ")
_ON_RESUMING = re.compile(r"[\d,]+ stored \w+ had to be")


def on_one_screen(report: Report, notes: Sequence[str], screen_with: Callable[[int], list[Section]]) -> Report:
    """Add the notes, and the screen with as many rows in its tables as fit."""
    report = _with_notes(report, notes)
    for rows in ROW_LIMITS:
        report = replace(report, screen=screen_with(rows))
        if screen_lines(report) <= REPORT_LINES:
            break
    return report


def screen_lines(report: Report) -> int:
    output = io.StringIO()
    print_report(report, Console(file=output, width=COLUMNS, color_system=None, force_jupyter=False))
    return sum(math.ceil(len(line) / COLUMNS) or 1 for line in output.getvalue().splitlines())


def _with_notes(report: Report, notes: Sequence[str]) -> Report:
    """Add the notes as warnings, points or details. Warnings and points that overflow the screen become details."""
    warnings, points = list(report.warnings), list(report.points)
    details: list[str] = []
    for note in notes:
        (details if _ON_METHOD.match(note) else points if _ON_RESUMING.match(note) else warnings).append(note)
    warnings, more_warnings = _split(warnings, WARNING_LINES)
    points, more_points = _split(points, POINT_LINES)
    more = [text.plural(len(rest), noun) for rest, noun in ((more_warnings, "warning"), (more_points, "note")) if rest]
    if more:
        points.append(f"The details have {text.listed([each.replace(' ', ' more ') for each in more])}.")
    blocks = [*(Paragraph(each, warning=True) for each in more_warnings), *map(Paragraph, more_points + details)]
    return replace(report, warnings=warnings, points=points, sections=[*report.sections, Section("Notes", [*blocks])])


def _split(sentences: list[str], lines: int) -> tuple[list[str], list[str]]:
    """Return the first sentence with those that still fit so many lines, and the others."""
    ends = itertools.accumulate(len(textwrap.wrap(plain(each), COLUMNS - 2)) for each in sentences)
    kept = max(1, sum(end <= lines for end in ends))
    return sentences[:kept], sentences[kept:]
