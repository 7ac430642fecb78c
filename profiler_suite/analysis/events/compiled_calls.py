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
    """The calls of compiled functions that found no compiled version and made none."""

    missed: float
    calls: float
    per_step: bool  # or else in the whole recording
    in_step: bool | None  # of an optimizer, which the counts then cover. None: the trace marks no optimizer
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

    def count(owner: Array, starts: Array, in_step: bool | None, per_step: bool = True) -> Misses | None:
        counted = is_marked(starts >= compiled_until, owner)
        if len(np.unique(owner[counted & is_miss])) < MIN_STEPS:
            return None
        missed = following[counted & is_miss]
        seen = len(np.unique(owner[counted])) if per_step else 1
        frame = FRAME.fullmatch(callers(trace, missed[-1:])[0] or "")
        place = (frame[3], f"{frame[1]}:{frame[2]}") if frame else (None, None)
        return Misses(len(missed) / seen, float((counted & (is_hit | is_miss)).sum()) / seen, per_step, in_step, *place)

    # A step that is compiled as a whole has its scope only inside the call, or none.
    step_of = under(trace, steps)
    step = np.where(is_miss & (step_of[lookups] < 0) & np.isin(following, steps), step_of[following], step_of[lookups])
    if misses := count(step, host.start[steps], True):
        return misses
    elsewhere = False if len(steps) else None
    if len((loop := steps_in(trace)).host_start):
        return count(loop.of_host_events(trace)[lookups], loop.host_start, elsewhere)
    return count(np.arange(len(lookups)), host.start[lookups], elsewhere, per_step=False) if is_hit.any() else None


def eager_calls(trace: Trace) -> float:
    """Return how many ops a call of an optimizer runs outside any compiled code."""
    steps: Array = outermost(trace.parent, trace.starting_with(OPTIMIZER_STEP))
    ops = outermost(trace.parent, trace.starting_with("aten::", COMPILED_REGION))
    is_eager = (lookup(under(trace, steps), ops) >= 0) & trace.starting_with("aten::")[ops]
    return float(is_eager.sum()) / max(1, len(steps))
