"""Which part of a training step the host was in."""

import numpy as np

from profiler_suite.analysis.ops.kinds import COLLECTIVE_SCOPES
from profiler_suite.analysis.timing.iterations import Activity
from profiler_suite.text import code
from profiler_suite.trace.categories import STEP_MARKER, Kind
from profiler_suite.trace.columns import Array
from profiler_suite.trace.event_arrays import outermost, sum_by
from profiler_suite.trace.intervals import EMPTY, IntervalSet
from profiler_suite.trace.scopes import COMPILED_GRAPH, activity_scope, backward_nodes, optimizer_steps
from profiler_suite.trace.tree import Trace

ELSEWHERE = "the rest of the step"
FORWARD = "the forward pass"
BACKWARD = "the backward pass"
LOADER = "the data loader"
MAX_SCOPES = 12
MAX_BETWEEN_NODES_NS = 200_000


def loading(trace: Trace) -> IntervalSet:
    return trace.host.when(trace.named(lambda name: "DataLoader" in name or name == activity_scope(Activity.DATA)))


def _place(scope: str) -> str:
    return FORWARD if scope == activity_scope(Activity.FORWARD) else code(scope)


class Places:
    """The one place of each moment: an optimizer's step, the loader, the backward pass, or a scope of the script's."""

    def __init__(self, trace: Trace) -> None:
        host = trace.host
        known = {code(name): host.when(calls) for name, calls in optimizer_steps(trace).items()}
        known |= {LOADER: loading(trace), BACKWARD: host.when(backward_nodes(trace)).bridged(MAX_BETWEEN_NODES_NS)}
        self._times = dict[str, IntervalSet]()
        self._taken = EMPTY
        self._add(known)
        self._add(self._script_scopes(trace))

    def _add(self, places: dict[str, IntervalSet]) -> None:
        for name, times in places.items():
            self._times[name] = times - self._taken
            self._taken = self._taken | times

    def _script_scopes(self, trace: Trace) -> dict[str, IntervalSet]:
        """Return the longest of the script's outermost scopes that wrap none of the other places."""
        host = trace.host
        is_candidate = trace.host.kind == Kind.SCOPE
        is_candidate &= ~trace.starting_with(STEP_MARKER, COMPILED_GRAPH, *COLLECTIVE_SCOPES)
        scopes = np.flatnonzero(is_candidate)
        is_candidate[scopes] = self._taken.inside(host.start[scopes], host.end[scopes]) == 0
        scopes = outermost(trace.parent, is_candidate)
        total = sum_by(host.name[scopes], host.duration[scopes], len(trace.names))
        longest = [number for number in np.argsort(-total, kind="stable")[:MAX_SCOPES] if total[number]]
        return {_place(trace.names[number]): host.when(scopes[host.name[scopes] == number]) for number in longest}

    @property
    def names(self) -> list[str]:
        return [*self._times, ELSEWHERE]

    def at(self, times: Array) -> Array:
        """Return the place of each time, as an index into `names`."""
        place = np.full(len(times), len(self._times))
        for number, covered in enumerate(self._times.values()):
            place[covered.holds(times)] = number
        return place

    def split(self, time: IntervalSet) -> dict[str, int]:
        """Divide this time among the places, in nanoseconds."""
        parts = {name: int(times.inside(time.start, time.end).sum()) for name, times in self._times.items()}
        parts[ELSEWHERE] = time.length - sum(parts.values())
        return {name: ns for name, ns in parts.items() if ns}
