"""Placing a run's notes in its report."""

import re
from collections.abc import Sequence

from profiler_suite.report.blocks import Paragraph, Report, Section

# Notes are stored as text, so their words are all that tells their kinds apart.
_ON_METHOD = re.compile(r"Going by |(The time|This) is an estimate |It leaves out |Blocks at a wide |With \d+ threads ")
_ON_RESUMING = re.compile(r"[\d,]+ stored \w+ had to be")


def with_notes(report: Report, notes: Sequence[str]) -> Report:
    """Add each note as a detail, a point or a warning."""
    if details := [Paragraph(note) for note in notes if _ON_METHOD.match(note)]:
        report.sections.append(Section("Notes", [*details]))
    for note in (note for note in notes if not _ON_METHOD.match(note)):
        (report.points if _ON_RESUMING.match(note) else report.warnings).append(note)
    return report
