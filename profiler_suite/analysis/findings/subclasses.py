"""What to say and advise where a tensor subclass, such as DTensor, dispatches a step's ops in Python."""

from profiler_suite import text
from profiler_suite.analysis.ops.kinds import DISPATCH, DTENSOR
from profiler_suite.results.common import Breakdown, SubclassDispatch

LARGE_DISPATCH_SHARE = 0.2
FEW_DISPATCHES = 30  # more than a foreach step makes


def _costly(step: Breakdown) -> SubclassDispatch | None:
    dispatch = step.subclass_dispatch
    return dispatch if dispatch and dispatch.host_share >= LARGE_DISPATCH_SHARE else None


def subclass_sentence(step: Breakdown) -> str:
    if not (dispatch := _costly(step)):
        return ""
    share = text.percent(dispatch.host_share)
    return f" {text.code(dispatch.name)} alone is {share} of the host's time, for {text.plural(dispatch.calls, 'op')}."


def subclass_advice(step: Breakdown) -> str | None:
    if not (dispatch := _costly(step)):
        return None
    if DTENSOR not in dispatch.name.removesuffix(DISPATCH):
        return "Each op on the subclass runs Python: step on the plain tensors inside it, or `torch.compile` the step."
    advice = "Each op on a DTensor runs Python: do elementwise work on the local shards (`to_local()`), "
    if dispatch.calls > FEW_DISPATCHES:
        advice += "make fewer calls with foreach ops or a fused kernel, "
    return advice + "or `torch.compile` the step."
