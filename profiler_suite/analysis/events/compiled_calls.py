"""Tell which calls of compiled functions ran their compiled code, and which fell back to eager."""

from dataclasses import dataclass
from typing import Literal

import numpy as np

from profiler_suite.analysis.events.runtime import callers
from profiler_suite.analysis.events.step_windows import compilations, steps_in
from profiler_suite.trace.categories import FRAME
from profiler_suite.trace.columns import Array
from profiler_suite.trace.event_arrays import is_marked, lookup, outermost
from profiler_suite.trace.scopes import OPTIMIZER_STEP, under
from profiler_suite.trace.tree import Trace

CACHE_LOOKUP = "TorchDynamo Cache Lookup"
COMPILED_REGION = "Torch-Compiled Region"
MIN_STEPS = 2  # torch also looks a function up once before it decides never to compile it


@dataclass(frozen=True)
class Fallback:
    """A function that `torch.compile` gave up on, as the compiler itself records it."""

    cause: Literal["limit", "error", "unsupported"]
    function: str
    location: str  # "file:line"
    reason: str  # in torch's words; at a limit, what differed from the last compiled version
    in_step: bool  # of an optimizer
    setting: str = "recompile_limit"
    limit: int | None = None


@dataclass(frozen=True)
class Misses:
    """The calls of compiled functions that found no compiled version and made none, in a mean step."""

    missed: float
    calls: float
    in_step: bool  # of an optimizer; the counts then cover only that step
    function: str | None  # these two where stacks were recorded
    location: str | None


def cache_misses(trace: Trace) -> Misses | None:
    """Count the cache lookups that no compiled code follows, from the last compilation on."""
    if CACHE_LOOKUP not in trace.names:
        return None
    host = trace.host
    steps = outermost(trace.parent, trace.starting_with(OPTIMIZER_STEP))
    compiled_until = host.end[compilations(trace)].max(initial=host.start.min())
    lookups = np.flatnonzero(trace.named(CACHE_LOOKUP.__eq__)[:-1] & (host.track[:-1] == host.track[1:]))
    following = lookups + 1  # a lookup has no events inside it
    is_hit = trace.starting_with(COMPILED_REGION)[following]
    # A call that runs eagerly without any op of its own is only on the way to another function.
    is_miss = ~is_hit & (host.name[following] != host.name[lookups])
    # A step that is compiled as a whole has its scope only inside the call.
    step_of = under(trace, steps)
    step = np.where(is_miss & (step_of[lookups] < 0) & np.isin(following, steps), step_of[following], step_of[lookups])
    loop = steps_in(trace)
    for in_step, owner, starts in (
        (True, step, host.start[steps]),
        (False, loop.of_host_events(trace)[lookups], loop.host_start),
    ):
        is_steady = starts >= compiled_until
        counted = is_marked(is_steady, owner)
        missed = lookups[counted & is_miss]
        if len(missed) and len(np.unique(owner[counted & is_miss])) >= MIN_STEPS:
            seen = len(np.unique(owner[counted]))
            frame = FRAME.fullmatch(callers(trace, missed[-1:] + 1)[0] or "")
            place = (frame[3], f"{frame[1]}:{frame[2]}") if frame else (None, None)
            return Misses(len(missed) / seen, float((counted & (is_hit | is_miss)).sum()) / seen, in_step, *place)
    return None


def eager_calls(trace: Trace) -> float:
    """Return how many ops a call of an optimizer runs outside any compiled code."""
    steps: Array = outermost(trace.parent, trace.starting_with(OPTIMIZER_STEP))
    ops = outermost(trace.parent, trace.starting_with("aten::", COMPILED_REGION))
    is_eager = (lookup(under(trace, steps), ops) >= 0) & trace.starting_with("aten::")[ops]
    return float(is_eager.sum()) / max(1, len(steps))
