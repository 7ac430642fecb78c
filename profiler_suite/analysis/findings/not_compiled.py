"""The rule about compiled code that fell back to eager."""

import re
from collections.abc import Sequence

from profiler_suite import text
from profiler_suite.analysis.events.compiled_calls import Fallback, Misses, cache_misses, eager_calls
from profiler_suite.results.common import Finding
from profiler_suite.trace.tree import Trace

_ABOUT_SHAPES = re.compile(r"(size|stride|rank) mismatch")
_REASON_LENGTH = 150


def not_compiled(trace: Trace | None, fallbacks: Sequence[Fallback] = ()) -> Finding | None:
    """Detect a fall back to eager. A trace shows only a recompile limit; `fallbacks` come from the compiler itself."""
    misses = cache_misses(trace) if trace else None
    in_step = [fallback for fallback in fallbacks if fallback.in_step]
    if limited := [fallback for fallback in in_step if fallback.cause == "limit"]:
        return _at_limit(misses if misses and misses.in_step else None, limited)
    if misses and misses.in_step:
        return _at_limit(misses, [])
    if in_step and (trace is None or (calls := eager_calls(trace))):
        return _given_up(in_step, calls if trace else None)
    return _at_limit(misses, [fallback for fallback in fallbacks if fallback.cause == "limit"]) if misses else None


def _functions(fallbacks: Sequence[Fallback]) -> str:
    return text.listed(list(dict.fromkeys(text.code(fallback.function) for fallback in fallbacks)))


def _in_short(reason: str) -> str:
    """Return torch's reason without the advice that follows it."""
    return text.shorten(text.printable(re.split(r"\. (?=[A-Z])", reason)[0]), _REASON_LENGTH).rstrip(".")


def _at_limit(misses: Misses | None, limited: list[Fallback]) -> Finding:
    outside = misses is not None and misses.in_step is False
    figures = {"eager_calls": misses.missed, "calls": misses.calls} if misses else {}
    effect = "calls that match none of its compiled versions run uncompiled"
    if misses:
        calls = text.plural(round(misses.calls, 1), "call")
        span = "a step" if misses.per_step else "in the recording"
        effect = f"{text.count(round(misses.missed, 1))} of {calls} of compiled code {span} fell back to eager"
    if limited:
        first = limited[0]
        limit = f"recompile limit of {first.limit:,}" if first.limit else "recompile limit"
        message = f"`torch.compile` reached its {limit} for {_functions(limited)}, so {effect}."
        if first.reason:
            message += f" What differed last was: {_in_short(first.reason)}."
        remedy = "Pass a number that changes as a tensor. If the calls are of a few kinds, raise "
        if _ABOUT_SHAPES.search(first.reason):
            remedy = "Compile with `dynamic=True`, or give each shape a version of its own by raising "
        remedy += f"`torch._dynamo.config.{first.setting}`."
        location: str | None = first.location
    else:
        assert misses is not None
        within = f" in {text.code(misses.function)}" if misses.function else ""
        message = f"{effect}{within}, as happens once `torch.compile` has reached its recompile limit."
        remedy = "Run with `TORCH_LOGS=recompiles` to see what differs. For shapes, compile with `dynamic=True` "
        remedy += "or raise `torch._dynamo.config.recompile_limit`."
        location = misses.location
    return Finding(
        id="not_compiled",
        message=f"Outside the optimizer, {message}" if outside else message,
        remedy=remedy,
        changes_results=False,
        evidence=figures,
        outside_optimizer=outside,
        location=location,
    )


def _given_up(fallbacks: list[Fallback], calls: float | None) -> Finding:
    first = min(fallbacks, key=lambda fallback: fallback.cause != "error")
    names = _functions([fallback for fallback in fallbacks if fallback.cause == first.cause])
    reason = _in_short(first.reason)
    if first.cause == "error":
        message = f"`torch.compile` failed on {names}, suppressed the error and fell back to eager ({reason})."
        remedy = "Set `torch._dynamo.config.suppress_errors = False` to see the whole error, and mend its cause."
    else:
        message = f"`torch.compile` skipped {names} at a graph break and fell back to eager ({reason})."
        remedy = "Remove the break, or move it out of its loop or block. `fullgraph=True` raises an error at each one."
    if calls:
        message += f" A step makes {text.plural(round(calls), 'op call')} outside compiled code."
    return Finding(
        id="not_compiled",
        message=message,
        remedy=remedy,
        changes_results=False,
        evidence={"eager_op_calls": calls} if calls else {},
        location=first.location,
    )
