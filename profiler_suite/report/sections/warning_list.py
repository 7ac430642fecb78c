"""The warnings of a report, of which only a few fit above its answer."""

import re
from collections import defaultdict
from collections.abc import Iterable

from profiler_suite.report.blocks import Paragraph, Section

MAX_WARNINGS = 3
MAX_CHARACTERS = 600  # of them all
_PARTICULARS = re.compile(r"`[^`]*`|\S*[/\\]\S*|\d[\d.,]*( [µm]?s\b)?")


def first_warnings(warnings: Iterable[str]) -> tuple[list[str], Section]:
    """Return the warnings to lead with, and a section with the others. Give the gravest first.

    Of those that differ only in their names and numbers, one leads.
    """
    alike: dict[str, list[str]] = defaultdict(list)
    for warning in dict.fromkeys(warnings):
        alike[_PARTICULARS.sub("", warning)].append(warning)
    first: list[str] = []
    for warning, *_ in list(alike.values())[:MAX_WARNINGS]:
        if first and len("".join([*first, warning])) > MAX_CHARACTERS:
            break
        first.append(warning)
    others = [warning for group in alike.values() for warning in group if warning not in first]
    if others:
        first[-1] += f" The full report has {len(others):,} more warning{'s' * (len(others) > 1)}."
    return first, Section("More warnings", [Paragraph(warning, warning=True) for warning in others])
