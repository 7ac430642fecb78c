"""The findings of a report."""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass

import msgspec

from profiler_suite import text
from profiler_suite.analysis.findings.diagnose import leads, main_finding
from profiler_suite.analysis.findings.evidence import NEARLY_ALL
from profiler_suite.report.blocks import FindingItem, Findings, Statement
from profiler_suite.report.sections.source_lines import short_place
from profiler_suite.results.common import Finding, Line

MAX_NAMED = 5
_FIRST = ("straggler", "recompiles")  # their cost lies outside the step that the others divide


@dataclass(frozen=True)
class FindingGroup:
    """The findings about one optimizer or trace, with the source lines that they may point to."""

    owner: str
    findings: list[Finding]
    lines: list[Line]


def finding_sentence(finding: Finding) -> str:
    return finding.message + (f" See {text.code(short_place(finding.location))}." if finding.location else "")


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
    return Findings(_with_repeats_merged(items))


def _item(group: FindingGroup, finding: Finding, per_step: bool) -> FindingItem:
    unit = " a step" if per_step else ""
    is_telling = finding.saving_ms and finding.evidence.get("saving_share", 0) < NEARLY_ALL
    gains = [f"saves at most {text.duration(finding.saving_ms)}{unit}"] if is_telling else []
    gains += [f"measured speedup {text.times(finding.measured_speedup)}"] if finding.measured_speedup else []
    code = next((line.code for line in group.lines if line.location == finding.location), None)
    place = short_place(finding.location) if finding.location else None
    return FindingItem(group.owner, finding, "; ".join(gains), place, Statement(code) if code else None)


# These are about the measuring, so one remedy serves every optimizer that has them: its words, evidence and format.
_SHARED = {
    "noisy": ("The step times are uncertain: the interval's width is", "relative_width", text.percent),
    "profiler_distortion": ("Under the profiler a step took this many times as long:", "ratio", text.number),
}


def _with_repeats_merged(items: list[FindingItem]) -> list[FindingItem]:
    groups: dict[object, list[FindingItem]] = defaultdict(list)
    for position, item in enumerate(items):
        groups[(item.finding.id, item.finding.remedy) if item.finding.id in _SHARED else position].append(item)
    return [_merged(group) if len(group) > 1 else group[0] for group in groups.values()]


def _merged(group: list[FindingItem]) -> FindingItem:
    opening, key, as_text = _SHARED[group[0].finding.id]
    each = [f"{as_text(item.finding.evidence.get(key, 0))} for {text.code(item.owner)}" for item in group]
    message = f"{opening} {text.listed(each, MAX_NAMED)}."
    return FindingItem("", msgspec.structs.replace(group[0].finding, message=message), "")
