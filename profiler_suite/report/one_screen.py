"""Keeping what the terminal prints by default to one screen."""

import io
from collections.abc import Iterable

from rich.console import Console

from profiler_suite.report.blocks import Block, Report
from profiler_suite.report.terminal import print_report

SCREEN_WIDTH = 80
REPORT_LINES = 55  # of 60; the others say where the files are


def _lines(report: Report) -> int:
    output = io.StringIO()
    print_report(report, Console(file=output, width=SCREEN_WIDTH, force_jupyter=False))
    return output.getvalue().count("\n")


def fit_to_screen(report: Report, expendable: Iterable[Block], more_lines: int = 0) -> Report:
    """Drop blocks from the report's screen, in the order given, until it fits. `more_lines` were asked for."""
    for unwanted in expendable:
        if _lines(report) <= REPORT_LINES + more_lines:
            break
        for section in report.screen:
            section.blocks = [block for block in section.blocks if block is not unwanted]
    return report
