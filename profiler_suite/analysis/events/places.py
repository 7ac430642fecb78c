"""Which part of a training step the host was in."""

import numpy as np

from profiler_suite.analysis.op_kinds import COLLECTIVE_SCOPES
from profiler_suite.analysis.timing.iterations import Activity
from profiler_suite.text import code
from profiler_suite.trace.categories import STEP_MARKER, Kind
from profiler_suite.trace.columns import Array
from profiler_suite.trace.event_arrays import outermost, sum_by
from profiler_suite.trace.intervals import EMPTY, IntervalSet
from profiler_suite.trace.scopes import COMPILED_GRAPH, activity_scope, backward_nodes, optimizer_steps
from profiler_suite.trace.tree import Trace

ELSEWHERE = "the rest of the step"
BACKWARD, LOADER = "the backward pass", "the data loader"
MAX_SCOPES = 12
MAX_BETWEEN_NODES_NS = 200_000


def loading(trace: Trace) -> IntervalSet:
    return trace.host.when(trace.named(lambda name: "DataLoader" in name or name == activity_scope(Activity.DATA)))


class Places:
    """Each moment has one: an optimizer's step, the loader, the backward pass, or a scope of the script's own."""

    def __init__(self, trace: Trace) -> None:
        host = trace.host
        known = {code(name): host.when(calls) for name, calls in optimizer_steps(trace).items()}
        known |= {LOADER: loading(trace), BACKWARD: host.when(backward_nodes(trace)).bridged(MAX_BETWEEN_NODES_NS)}
        self.stretches = dict[str, IntervalSet]()
        self._taken = EMPTY
        self._add(known)
        self._add(self._own_scopes(trace))

    def _add(self, places: dict[str, IntervalSet]) -> None:
        for name, stretches in places.items():
            self.stretches[name] = stretches - self._taken
            self._taken = self._taken | stretches

    def _own_scopes(self, trace: Trace) -> dict[str, IntervalSet]:
        """The longest of the outermost that wrap none of the others."""
        host = trace.host
        is_own = trace.host.kind == Kind.SCOPE
        is_own &= ~trace.starting_with(STEP_MARKER, COMPILED_GRAPH, *COLLECTIVE_SCOPES)
        scopes = np.flatnonzero(is_own)
        is_own[scopes] = self._taken.inside(host.start[scopes], host.end[scopes]) == 0
        scopes = outermost(trace.parent, is_own)
        total = sum_by(host.name[scopes], host.duration[scopes], len(trace.names))
        longest = [number for number in np.argsort(-total, kind="stable")[:MAX_SCOPES] if total[number]]
        return {code(trace.names[number]): host.when(scopes[host.name[scopes] == number]) for number in longest}

    @property
    def names(self) -> list[str]:
        return [*self.stretches, ELSEWHERE]

    def at(self, times: Array) -> Array:
        """Indices into `names`."""
        found = np.full(len(times), len(self.stretches))
        for number, stretches in enumerate(self.stretches.values()):
            found[stretches.holds(times)] = number
        return found

    def split(self, time: IntervalSet) -> dict[str, int]:
        parts = {name: int(own.inside(time.start, time.end).sum()) for name, own in self.stretches.items()}
        parts[ELSEWHERE] = time.length - sum(parts.values())
        return {name: ns for name, ns in parts.items() if ns}
