"""The ids of a page's sections and source lines, and the line that a "file:line" links to."""

from collections import defaultdict
from collections.abc import Iterable
from typing import NamedTuple

from profiler_suite import text
from profiler_suite.report.blocks import Listing, Report, Section, plain, spans
from profiler_suite.report.sections.source_lines import short_place

_TAKEN_IDS = ["tip", "interval"]  # by the page itself, and by its charts


class _Target(NamedTuple):
    """A line of a listing."""

    id: str
    section: Section
    share: float


class Anchors:
    """A page's ids. They come from titles and file names, so that a link still works on the next run's page."""

    def __init__(self, report: Report) -> None:
        listings = [(part, block) for part in report.sections for block in part.blocks if isinstance(block, Listing)]
        names = [plain(section.title) or "top" for section in report.sections]
        slugs = text.unique_slugs(_TAKEN_IDS + [text.slug(name).lower().replace("_", "-") for name in names])
        self._sections = dict(zip(map(id, report.sections), slugs[len(_TAKEN_IDS) :], strict=True))
        files = list(dict.fromkeys(listing.file for _, listing in listings))
        file_ids = dict(zip(files, text.unique_slugs(short_place(file, 30) for file in files), strict=True))
        self._lines: dict[int, str] = {}
        self._targets: dict[str, list[_Target]] = defaultdict(list)
        for section, listing in listings:
            for row in listing.rows:
                location = f"{listing.file}:{row.number}"
                # A nested function's lines are in two listings.
                if row.number and not any(target.section is section for target in self._targets[location]):
                    self._lines[id(row)] = f"{self.of_section(section)}.{file_ids[listing.file]}.L{row.number}"
                    for place in {location, str(short_place(location))}:
                        self._targets[place].append(_Target(self._lines[id(row)], section, row.share))

    def of_section(self, section: Section) -> str:
        return self._sections[id(section)]

    def of_line(self, row: object) -> str:
        return self._lines.get(id(row), "")

    def link(self, place: str, section: Section | None, owner: str = "", sentence: str = "") -> str:
        """Return the id of a place's line, in the listing of whoever is spoken of and of nobody else, or nothing."""
        targets = self._targets.get(place, [])
        if owner:
            targets = [target for target in targets if _is_about(target.section, [owner])]
        elif section and any(isinstance(block, Listing) for block in section.blocks):
            targets = [target for target in targets if target.section is section]
        if not targets:
            return ""
        named = [part for part, is_code in spans(sentence) if is_code]
        return max(targets, key=lambda target: (_is_about(target.section, named), target.share)).id


def _is_about(section: Section, names: Iterable[str]) -> bool:
    in_title = {plain(section.title).partition(": ")[0], *(part for part, _ in spans(section.title))}
    return any(in_title & {text.printable(name), plain(text.code(name))} for name in names)
