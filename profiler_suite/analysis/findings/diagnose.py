"""Applying the rules, and ordering what they find."""

from collections.abc import Callable, Iterable
from dataclasses import replace

import msgspec

from profiler_suite.analysis.findings import bottlenecks, waits
from profiler_suite.analysis.findings.evidence import TRIVIAL_SHARE, Evidence
from profiler_suite.analysis.findings.factors import oversized_factor
from profiler_suite.analysis.findings.largest_cost import costliest_line, largest_cost
from profiler_suite.analysis.findings.slow_ops import slow_op
from profiler_suite.results.common import Breakdown, Finding

Rule = Callable[[Evidence], Finding | None]

TIME_RULES: tuple[Rule, ...] = (
    waits.communication_bound,
    bottlenecks.refresh_dominates,
    slow_op,
    oversized_factor,
    bottlenecks.dispatch_bound,
    waits.host_sync,
    bottlenecks.copy_overhead,
    bottlenecks.matmul_bound,
    bottlenecks.memory_bound,
)
# The findings that can be an optimizer's main one, in words.
BOTTLENECKS = {
    "communication_bound": "communication",
    "refresh_dominates": "the refresh",
    "slow_op": "an op that is far too slow",
    "oversized_factor": "a few large parameters",
    "dispatch_bound": "Python and dispatch",
    "host_sync": "waiting for the device",
    "copy_overhead": "copies",
    "matmul_bound": "matrix products",
    "memory_bound": "memory bandwidth",
    "largest_cost": "no single cause",
}
GUARD_IDS = ("noisy", "drift", "leak")  # they put a figure in doubt


def worth_reporting(found: Iterable[Finding | None], step_ms: float) -> list[Finding]:
    return by_saving(finding for finding in found if finding and not _is_trivial(finding, step_ms))


def _is_trivial(finding: Finding, step_ms: float) -> bool:
    # A long wait also keeps the host from queueing the next step's work, which this step's saving does not show.
    return finding.id != "host_sync" and finding.saving_ms is not None and finding.saving_ms < TRIVIAL_SHARE * step_ms


def diagnose(evidence: Evidence, rules: Iterable[Rule] = TIME_RULES) -> list[Finding]:
    return worth_reporting((rule(evidence) for rule in rules if evidence.step.ranked_ms), evidence.step_ms)


def diagnose_optimizer(evidence: Evidence) -> list[Finding]:
    """Wherever there is a profile, one finding is about its largest cost."""
    if by_line := costliest_line(evidence):
        return [by_line]
    findings = diagnose(evidence)
    fallback = largest_cost(evidence, max(map(_step_share, findings), default=0))
    return by_saving([*findings, *([fallback] if fallback else [])])


def outside_optimizer(whole: Evidence, optimizers: Iterable[Breakdown]) -> list[Finding]:
    """Slow ops in the rest of the training step, such as the backward pass."""
    theirs = {(op.name, i.signature) for step in optimizers for op in step.ops for i in op.inputs}
    ops = [
        msgspec.structs.replace(op, inputs=inputs, calls=sum(i.calls for i in inputs))
        for op in whole.step.ops
        if (inputs := [i for i in op.inputs if (op.name, i.signature) not in theirs])
    ]
    rest = replace(whole, step=msgspec.structs.replace(whole.step, ops=ops))
    findings = diagnose(rest, [slow_op])
    for finding in findings:
        finding.message = f"Outside the optimizer, {finding.message}"
        finding.outside_optimizer = True
    return findings


def _step_share(finding: Finding) -> float:
    return finding.evidence.get("step_share", 0)


def by_saving(findings: Iterable[Finding]) -> list[Finding]:
    return sorted(findings, key=lambda finding: (-(finding.saving_ms or 0), -_step_share(finding)))


def main_finding(findings: Iterable[Finding]) -> Finding | None:
    """The one about the largest part of the optimizer's step."""
    own = (finding for finding in findings if finding.id in BOTTLENECKS and not finding.outside_optimizer)
    return max(own, key=_step_share, default=None)
