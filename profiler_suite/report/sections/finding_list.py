"""The findings of a report."""

import re
from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, replace

import msgspec

from profiler_suite import text
from profiler_suite.analysis.findings.diagnose import leads, main_finding
from profiler_suite.analysis.findings.evidence import NEARLY_ALL
from profiler_suite.report.blocks import FindingItem, Findings, Statement
from profiler_suite.report.sections.source_lines import short_place
from profiler_suite.results.common import Finding, Line, Op

MAX_OP_LENGTH = 40
MAX_NAMED = 6
_FIRST = ("straggler", "recompiles")  # their cost lies outside the step that the others divide
# A measured figure, unlike a shape or a period, may differ between two findings of one cause.
_FIGURE = re.compile(r"(?<![\w×.,])(?<!every )\d[\d.,]*(?![\d.,]*×\d)( [µm]?s\b)?")


@dataclass(frozen=True)
class FindingGroup:
    """The findings about one optimizer or trace, with the source lines that they may point to."""

    owner: str
    findings: list[Finding]
    lines: list[Line]
    top_ops: Sequence[Op] = ()


def findings_block(groups: Sequence[FindingGroup], per_step: bool = True) -> Findings:
    """List the findings: the first group's main one early, and the others by what they could save."""
    items = [_item(group, finding, per_step) for group in groups for finding in group.findings]
    lead = main_finding(groups[0].findings) if groups else None
    items.sort(
        key=lambda item: (
            item.finding.id not in _FIRST,
            not leads(item.finding),
            item.finding is not lead,
            -(item.finding.saving_ms or 0),
        )
    )
    return Findings(list(_with_causes_once(items)))


def main_findings_block(groups: Sequence[FindingGroup], per_step: bool = True) -> Findings:
    """List each group's main finding, in the groups' order, but with those of one cause together."""
    items = [_item(group, main, per_step) for group in groups if (main := main_finding(group.findings))]
    return Findings(list(_with_causes_once(items)))


def warnings_once(warnings: Iterable[tuple[str, str]]) -> list[str]:
    """Word warnings with their owners. Of those that differ only in figures, the first stands for the others."""
    alike: dict[str, dict[str, str]] = defaultdict(dict)
    for owner, warning in warnings:
        alike[_FIGURE.sub("", warning)].setdefault(text.code(owner), warning)
    worded = []
    for (owner, warning), *others in (group.items() for group in alike.values()):
        likewise = f" Likewise for {text.listed([name for name, _ in others], MAX_NAMED)}." if others else ""
        worded.append(f"{owner}: {warning}{likewise}")
    return worded


def _item(group: FindingGroup, finding: Finding, per_step: bool) -> FindingItem:
    unit = " a step" if per_step else ""
    is_telling = finding.saving_ms and finding.evidence.get("saving_share", 0) < NEARLY_ALL
    gains = [f"saves at most {text.duration(finding.saving_ms)}{unit}"] if is_telling else []
    gains += [f"measured speedup {text.times(finding.measured_speedup)}"] if finding.measured_speedup else []
    code = next((line.code for line in group.lines if line.location == finding.location), None)
    return FindingItem(
        group.owner,
        finding,
        "; ".join(gains),
        short_place(finding.location) if finding.location else None,
        Statement(code) if code else None,
        top_ops=[f"{text.code(text.shorten(op.name, MAX_OP_LENGTH))} {text.percent(op.share)}" for op in group.top_ops],
    )


def _with_causes_once(items: list[FindingItem]) -> Iterator[FindingItem]:
    """Put the items of one cause together, and leave to the later ones only their share and what else differs."""
    by_cause: dict[object, list[FindingItem]] = defaultdict(list)
    for position, item in enumerate(items):
        finding = item.finding
        by_cause[(finding.id, _FIGURE.sub("", finding.message)) if item.owner else position].append(item)
    for group in by_cause.values():
        first, *others = sorted(group, key=lambda item: len(item.finding.remedy))
        yield first
        for item in others:
            message = item.finding.message
            if share := item.finding.evidence.get("share"):
                message = f"The same as for {text.code(first.owner)}, at {text.percent(share)}."
            remedy = _other_remedy(item.finding.remedy, first.finding.remedy)
            finding = msgspec.structs.replace(item.finding, message=message, remedy=remedy)
            code = None if item.finding.location == first.finding.location else item.code
            yield replace(item, finding=finding, code=code, shares_cause=True)


def _other_remedy(remedy: str, said: str) -> str:
    """Return what a remedy adds to one that has been said: nothing, a further choice or sentence, or all of it."""
    if said and remedy.startswith(f"{said} "):
        return f"The same.{remedy.removeprefix(said)}"
    choices, _, effect = said.partition(". ")
    further = re.fullmatch(rf"{re.escape(choices)}( or [^.]+)\. {re.escape(effect)}", remedy)
    return "" if remedy == said else f"The same,{further[1]}." if further else remedy
