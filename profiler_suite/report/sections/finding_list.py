"""The findings of a report, and the sentence that gives each optimizer's cause."""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass

import msgspec

from profiler_suite import text
from profiler_suite.analysis.findings.diagnose import main_finding
from profiler_suite.report.blocks import FindingItem, Findings, Name
from profiler_suite.report.sections.source_lines import short_place
from profiler_suite.results.common import Breakdown, Finding, Line

MAX_NAMED = 5


@dataclass(frozen=True)
class Owned:
    owner: str
    findings: list[Finding]
    lines: list[Line]


def finding_sentence(finding: Finding) -> str:
    return finding.message + (f" See {text.code(short_place(finding.location))}." if finding.location else "")


def cause_sentence(step: Breakdown, findings: list[Finding]) -> str:
    if main := main_finding(findings):
        return finding_sentence(main) + " Its ops do not add up to its timed step." * step.is_unreconciled
    if not step.ops:
        return "Its bottleneck is unknown: there is no profile of its ops."
    # A run stored by the first release may have no finding.
    return f"Its costliest op is {text.code(step.ops[0].name)}, with {text.percent(step.ops[0].share)}."


def findings_block(owned: Sequence[Owned], per_step: bool = True) -> Findings:
    """A straggler and the first owner's main finding lead, and the others follow by what they could save."""
    items = [_item(one, finding, per_step) for one in owned for finding in one.findings]
    lead = main_finding(owned[0].findings) if owned else None
    items.sort(
        key=lambda item: (item.finding.id != "straggler", item.finding is not lead, -(item.finding.saving_ms or 0))
    )
    return Findings(_with_repeats_merged(items))


def _item(owned: Owned, finding: Finding, per_step: bool) -> FindingItem:
    gains = [f"saves at most {text.duration(finding.saving_ms)}{' a step' * per_step}"] if finding.saving_ms else []
    gains += [f"measured speedup {text.times(finding.measured_speedup)}"] if finding.measured_speedup else []
    code = next((line.code for line in owned.lines if line.location == finding.location), None)
    place = short_place(finding.location) if finding.location else None
    return FindingItem(owned.owner, finding, "; ".join(gains), place, Name(code) if code else None)


def _noise(each: list[str]) -> str:
    return f"The step times are uncertain: the interval's width is {text.listed(each, MAX_NAMED)}."


def _distortion(each: list[str]) -> str:
    return f"Under the profiler a step took this many times as long: {text.listed(each, MAX_NAMED)}."


# These are about the measuring, so one remedy serves every optimizer that has them.
_SHARED = {
    "noisy": (_noise, "relative_width", text.percent),
    "profiler_distortion": (_distortion, "ratio", text.number),
}


def _with_repeats_merged(items: list[FindingItem]) -> list[FindingItem]:
    groups: dict[object, list[FindingItem]] = defaultdict(list)
    for position, item in enumerate(items):
        groups[(item.finding.id, item.finding.remedy) if item.finding.id in _SHARED else position].append(item)
    return [_merged(group) if len(group) > 1 else group[0] for group in groups.values()]


def _merged(group: list[FindingItem]) -> FindingItem:
    sentence, key, as_text = _SHARED[group[0].finding.id]
    each = [f"{as_text(item.finding.evidence.get(key, 0))} for {text.code(item.owner)}" for item in group]
    return FindingItem("", msgspec.structs.replace(group[0].finding, message=sentence(each)), "")
