"""The rule that names a step's largest cost where no other does."""

from profiler_suite import text
from profiler_suite.diagnose import remedies
from profiler_suite.diagnose.evidence import Evidence
from profiler_suite.results.common import Finding

MINOR_RATIO = 1.5  # a finding about a cost this many times smaller than the largest does not name the bottleneck


def largest_cost(e: Evidence, named_share: float) -> Finding | None:
    """`named_share` is the largest share of the step that another finding is about."""
    step = e.step
    op = step.ops[0] if step.ops else None
    op_share, python_share = e.share(op.self_ms if op else 0), 0 if e.on_device else e.share(step.outside_ops_ms)
    if max(op_share, python_share) <= MINOR_RATIO * named_share:
        return None
    if op and op_share >= python_share:
        what, remedy, line = text.code(op.name), remedies.for_op(e, op), e.line_calling([op])
    else:
        what, remedy = "Python outside any op", remedies.fewer_calls(e, python_share)
        line = e.line_with_most(lambda line: line.ms - sum(line.ops.values()))
    share = max(op_share, python_share)
    message = f"The largest cost is {what}, at {text.percent(share)} of {e.whole}."
    if phase := next((phase for phase in step.phases[:1] if phase.name != "other"), None):
        message += f" The largest phase is {phase.name}, at {text.percent(e.share(phase.ms))}."
    return remedies.finding(
        e, "largest_cost", message, remedy, share, line or next(iter(step.lines), None), share=share
    )
