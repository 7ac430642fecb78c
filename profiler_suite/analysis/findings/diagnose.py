"""Apply the rules, and put what they find in order.

To add a finding, write a function from `Evidence` to a finding or None, and list it in `TIME_RULES`. Most rules build
theirs with `remedies.finding`; `bottlenecks.memory_bound` is a short example.
"""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import replace

import msgspec

from profiler_suite.analysis.findings import bottlenecks, transfers, waits
from profiler_suite.analysis.findings.evidence import TRIVIAL_SHARE, Evidence
from profiler_suite.analysis.findings.largest_cost import costliest_line, largest_cost
from profiler_suite.analysis.findings.slow_ops import slow_op
from profiler_suite.analysis.findings.temporaries import with_large_temporary
from profiler_suite.results.common import Breakdown, Finding

Rule = Callable[[Evidence], Finding | None]

# The rules about where a step's time goes, each with the words for its cause. A rule is named as its finding's id.
TIME_RULES: dict[Rule, str] = {
    waits.communication_bound: "communication",
    bottlenecks.refresh_dominates: "the refresh",
    slow_op: "an op that is far too slow",
    bottlenecks.oversized_factor: "a few large parameters",
    bottlenecks.dispatch_bound: "Python and dispatch",
    waits.host_sync: "waiting for the device",
    transfers.host_transfer: "copies between host and device",
    bottlenecks.copy_overhead: "copies",
    bottlenecks.matmul_bound: "matrix products",
    bottlenecks.memory_bound: "memory bandwidth",
}
# These are to be mended first, since the other findings may go with them.
LEADING = {
    "large_temporary": "a large temporary",
    "not_compiled": "a fall back to eager",
    "redundant_work": "work that every rank repeats",
}
BOTTLENECKS = {rule.__name__: words for rule, words in TIME_RULES.items()} | LEADING
BOTTLENECKS["largest_cost"] = "no single cause"
# The rules about waits around an optimizer's step. Each yields any number of findings.
NEARBY_RULES = (waits.nearby_sync, waits.earlier_collectives)
UNRELIABLE_FIGURE_IDS = ("noisy", "drift", "leak")  # these findings put a figure in doubt


def assemble_findings(
    optimizers: Iterable[Evidence],
    others: Iterable[Finding | None],
    training_step: Evidence | None = None,
    steps_inside: Sequence[Breakdown] = (),
) -> list[Finding]:
    """Return all the findings of one result, the largest saving first.

    `others` come from rules that need more than a profile. `training_step` is searched for slow ops outside the
    optimizers' `steps_inside`; if it holds no optimizer, every rule is applied to it.
    """
    findings = [finding for evidence in optimizers for finding in diagnose_optimizer(evidence)]
    if training_step:
        findings += _outside(training_step, steps_inside) if steps_inside else _apply(TIME_RULES, training_step)
    findings += filter(None, others)
    if any(finding.id == "not_compiled" and leads(finding) for finding in findings):
        for finding in (finding for finding in findings if "`torch.compile` the step" in finding.remedy):
            finding.remedy = "This should shrink once the step is compiled again."
    return sorted(findings, key=lambda finding: (not leads(finding), -(finding.saving_ms or 0), -_step_share(finding)))


def leads(finding: Finding) -> bool:
    return finding.id in LEADING and not finding.outside_optimizer


def diagnose_optimizer(evidence: Evidence) -> list[Finding]:
    """Apply the rules to one optimizer's step. Wherever there is a profile, one finding names its largest cost."""
    if by_line := costliest_line(evidence):
        findings = [by_line]
    else:
        findings = _apply(TIME_RULES, evidence)
        findings += filter(None, [largest_cost(evidence, max(map(_step_share, findings), default=0))])
    findings = with_large_temporary(evidence, findings)
    return findings + [finding for rule in NEARBY_RULES for finding in rule(evidence)]


def main_finding(findings: Iterable[Finding]) -> Finding | None:
    """Return the finding about the largest cost in the optimizers' steps."""
    causes = (finding for finding in findings if finding.id in BOTTLENECKS and not finding.outside_optimizer)
    return max(
        causes,
        key=lambda finding: (leads(finding), finding.evidence.get("cost_ms", 0), _step_share(finding)),
        default=None,
    )


def worth_reporting(findings: Iterable[Finding | None], step_ms: float) -> list[Finding]:
    """Leave out the findings whose saving is trivial beside the step."""
    # A long wait also keeps the host from queueing the next step's work, which this step's saving does not show.
    return [
        finding
        for finding in filter(None, findings)
        if finding.id == "host_sync" or finding.saving_ms is None or finding.saving_ms >= TRIVIAL_SHARE * step_ms
    ]


def _apply(rules: Iterable[Rule], evidence: Evidence) -> list[Finding]:
    findings = {rule.__name__: rule(evidence) for rule in rules if evidence.step.ranked_ms}
    assert all(name == finding.id for name, finding in findings.items() if finding), "name a rule as its finding's id"
    return worth_reporting(findings.values(), evidence.step_ms)


def _outside(training_step: Evidence, steps_inside: Sequence[Breakdown]) -> list[Finding]:
    """Find slow ops in the rest of the training step, such as the backward pass."""
    inside = {(op.name, inputs.signature) for step in steps_inside for op in step.ops for inputs in op.inputs}
    ops = [
        msgspec.structs.replace(op, inputs=outside, calls=sum(inputs.calls for inputs in outside))
        for op in training_step.step.ops
        if (outside := [inputs for inputs in op.inputs if (op.name, inputs.signature) not in inside])
    ]
    findings = _apply([slow_op], replace(training_step, step=msgspec.structs.replace(training_step.step, ops=ops)))
    for finding in findings:
        finding.message = f"Outside the optimizer, {finding.message}"
        finding.outside_optimizer = True
    return findings


def _step_share(finding: Finding) -> float:
    return finding.evidence.get("step_share", 0)
