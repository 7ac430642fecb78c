"""Name a step's largest cost where no rule does."""

from collections import defaultdict

from profiler_suite import text
from profiler_suite.analysis.findings import remedies
from profiler_suite.analysis.findings.evidence import MOSTLY, Evidence, self_ms
from profiler_suite.analysis.findings.remedies import Remedy, finding
from profiler_suite.analysis.ops.kinds import OpKind, op_kind
from profiler_suite.results.common import MISLEADING_SLOWDOWN, Finding, Op

MINOR_RATIO = 1.5  # a finding about a cost this many times smaller than the largest does not name the bottleneck
_KINDS_WITH_VERBS = {
    OpKind.PRODUCT: "Matrix products are",
    OpKind.DECOMPOSITION: "Decompositions are",
    OpKind.ELEMENTWISE: "Elementwise passes are",
    OpKind.COPY: "Copies are",
    OpKind.INDEXING: "Indexing is",
    OpKind.COMPILED: "Compiled kernels are",
    OpKind.COMMUNICATION: "Communication is",
}


def largest_cost(evidence: Evidence, named_share: float) -> Finding | None:
    """Name the largest cost, unless other findings are about nearly as much: `named_share` of the step."""
    step = evidence.step
    python_ms = 0 if evidence.on_device else step.outside_ops_ms
    if evidence.unseen_ms > step.ranked_ms:
        return _unseen(evidence)
    ops = step.ops
    if evidence.split and evidence.on_device:  # hidden collectives cost nothing, and the rest have their own rule
        ops = [op for op in ops if op_kind(op.name) is not OpKind.COMMUNICATION]
    if evidence.share(max(python_ms, self_ms(ops[:1]))) <= MINOR_RATIO * named_share:
        return None
    groups: dict[str, list[Op]] = defaultdict(list)
    for op in ops:
        groups[_KINDS_WITH_VERBS.get(op_kind(op.name), f"{text.code(op.name)} is")].append(op)
    what = max(groups, key=lambda label: self_ms(groups[label]), default="")
    ms = max(python_ms, self_ms(groups[what]))
    share = evidence.share(ms)
    if groups[what] and self_ms(groups[what]) >= python_ms:
        remedy = remedies.for_ops(evidence, groups[what])
        line = evidence.line_calling(groups[what])
        message = evidence.cost_sentence(what, groups[what])
    else:
        message = f"Python outside any op is {evidence.share_text(ms)}."
        remedy = remedies.less_python(evidence, share)
        line = evidence.line_with_most(lambda line: line.ms - sum(line.ops.values()), ms)
    return finding(evidence, "largest_cost", message, remedy, share, line, share=evidence.table_share(ms))


def costliest_line(evidence: Evidence) -> Finding | None:
    """Detect a step that does other work under the profiler, and name its costliest line instead of its ops."""
    step = evidence.step
    if step.slowdown <= MISLEADING_SLOWDOWN or any(line.ops for line in step.lines):  # those are the profiler's too
        return None
    # The profiler may only slow the same work, as when it changes which allocations get fresh pages.
    # Where all else is too little to fill the timed step, the leading kind of op leads there too.
    groups = [evidence.ops(OpKind.COPY, OpKind.INDEXING), *map(evidence.ops, OpKind)]
    rest_ms = step.slowdown * (step.ranked_ms - max(map(self_ms, groups)))
    if rest_ms < MOSTLY * evidence.step_ms or not (line := evidence.line_with_most(lambda line: line.ms)):
        return None
    message = f"Its costliest line takes {text.percent(line.share)} of {evidence.whole}. Its ops are no guide, "
    message += f"since they take {text.times(step.slowdown)} as long under the profiler."
    remedy = Remedy("Do that line's work less often, or on less data.", line.share)
    return finding(evidence, "largest_cost", message, remedy, line.share, line, share=line.share)


def _unseen(evidence: Evidence) -> Finding:
    share = evidence.share(evidence.unseen_ms)
    message = f"Its largest cost is unknown: {text.percent(share)} of {evidence.whole} "
    message += "is time that the profiled steps lack."
    advice = "Measure again on a quiet machine."
    if not evidence.has_config:
        advice += " If some steps do rare work, profile more steps."
    elif not evidence.settings_for_cause(None).preconditioner:  # a built-in's period is known
        advice += " If some steps do rare work, state its `period` in the config."
    return Finding(id="largest_cost", message=message, remedy=advice, evidence={"step_share": share, "share": share})
