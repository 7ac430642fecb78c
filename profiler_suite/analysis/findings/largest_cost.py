"""The rule that names a step's largest cost where no other does."""

import re
from collections import defaultdict

from profiler_suite import text
from profiler_suite.analysis.findings import remedies
from profiler_suite.analysis.findings.evidence import Evidence, self_ms
from profiler_suite.analysis.op_kinds import OpKind, op_kind
from profiler_suite.results.common import Finding, Line, Op

MINOR_RATIO = 1.5  # a finding about a cost this many times smaller than the largest does not name the bottleneck
MISLEADING_RATIO = 2
_ALIKE = {
    OpKind.PRODUCT: "matrix products",
    OpKind.DECOMPOSITION: "decompositions",
    OpKind.ELEMENTWISE: "elementwise passes",
    OpKind.COPY: "copies",
    OpKind.INDEXING: "indexing",
    OpKind.COMPILED: "compiled kernels",
    OpKind.COMMUNICATION: "communication",
}


def largest_cost(e: Evidence, named_share: float) -> Finding | None:
    """`named_share` is the largest share of the step that another finding is about."""
    step = e.step
    python_ms = 0 if e.on_device else e.step.outside_ops_ms
    if e.unseen_ms > step.ranked_ms:
        return _unseen(e)
    # Collectives that compute hides cost nothing, and the rest have a rule of their own.
    ops = [op for op in step.ops if not (e.split and e.on_device and op_kind(op.name) is OpKind.COMMUNICATION)]
    if e.share(max(python_ms, self_ms(ops[:1]))) <= MINOR_RATIO * named_share:
        return None
    groups: dict[str, list[Op]] = defaultdict(list)
    for op in ops:
        groups[_ALIKE.get(op_kind(op.name), text.code(op.name))].append(op)
    what = max(groups, key=lambda label: self_ms(groups[label]), default="")
    share = e.share(max(python_ms, self_ms(groups[what])))
    if groups[what] and self_ms(groups[what]) >= python_ms:
        remedy = remedies.for_ops(e, groups[what])
        line = e.line_calling(groups[what])
    else:
        what = "Python outside any op"
        remedy = remedies.fewer_calls(e, share)
        line = e.line_with_most(lambda line: line.ms - sum(line.ops.values()))
    line = line or next(iter(step.lines), None)
    message = f"The largest cost is {what}, at {text.percent(share)} of {e.whole}.{_leaders(e, what, line)}"
    return remedies.finding(e, "largest_cost", message, remedy, share, line, share=share)


def costliest_line(e: Evidence) -> Finding | None:
    """For a step that does other work under the profiler, whose ops would blame the wrong thing."""
    is_misleading = (
        not e.on_device and e.step.remainder_ms is not None and e.step.ranked_ms > MISLEADING_RATIO * e.step_ms
    )
    if not is_misleading or not (line := e.line_with_most(lambda line: line.ms)):
        return None
    message = (
        f"Its costliest line takes {text.percent(line.share)} of {e.whole}. Its ops are no guide, since they take "
        f"{text.times(e.step.ranked_ms / e.step_ms)} as long under the profiler."
    )
    remedy = remedies.Remedy(None, "Do that line's work less often, or on less data.", None, line.share)
    return remedies.finding(e, "largest_cost", message, remedy, line.share, line, share=line.share)


def _unseen(e: Evidence) -> Finding:
    share = e.share(e.unseen_ms)
    message = f"Its largest cost is unknown: {text.percent(share)} of {e.whole} is time that the profiled steps lack."
    advice = "If some steps do rare work, profile more of them (`--steps`), or state the `period` in the config."
    return remedies.finding(
        e, "largest_cost", message, remedies.Remedy(None, advice, None, share), share, None, share=share
    )


def _leaders(e: Evidence, what: str, located: Line | None) -> str:
    """The costliest phase, op and line, where the finding does not name them already."""
    step = e.step
    leaders = [(f"phase is {one.name}", e.share(one.ms)) for one in step.phases[:1] if one.name != "other"]
    leaders += [
        (f"op is {text.code(op.name)}", e.share(op.self_ms)) for op in step.ops[:1] if text.code(op.name) != what
    ]
    if (line := e.line_with_most(lambda line: line.ms)) and line is not located:
        leaders.append(("line is " + text.code(re.split(r"[/\\]", line.location)[-1]), line.share))
    each = [f"the costliest {leader} ({text.percent(share)})" for leader, share in leaders]
    return f" T{text.listed(each)[1:]}." if each else ""
