"""A few steps in a row of a short, steady loop on the CPU, about which there is nothing to decide.

With the cold caches that a pass leaves, deciding costs 1% of a 10 ms iteration. No listener guards this code,
so it only counts and reads the clock.
"""

import weakref
from threading import get_ident
from typing import TYPE_CHECKING, Any

from profiler_suite.analysis.timing.iterations import Activity, EndedIteration
from profiler_suite.trace.scopes import scope_of
from profiler_suite.worker.instruments.compiler import compiled_graphs, never_compiled

if TYPE_CHECKING:
    from profiler_suite.commands.run.recorder import Recorder

_REST = Activity.REST


class Routine:
    def __init__(self, recorder: "Recorder", optimizer: Any, steps: int) -> None:
        self.is_stepping = False
        self._recorder = recorder
        self._activities = recorder.activities
        self._turns = recorder.steps_of(optimizer)
        self._optimizer = weakref.ref(optimizer)
        self._scope = scope_of(optimizer)
        self._left = steps
        self._ident = get_ident()

    @never_compiled
    def begins(self, optimizer: Any, closure: Any) -> bool:
        activities = self._activities
        is_expected = optimizer is self._optimizer() and closure is None and get_ident() == self._ident
        if not is_expected or activities.ignores_modules or not activities.skims_here:
            return False
        activities.stopwatch.note(_REST)
        self.is_stepping = True
        activities.ignores_modules = True
        activities.allows = frozenset()
        return True

    @never_compiled
    def end(self) -> None:
        recorder = self._recorder
        activities = self._activities
        graphs = compiled_graphs()
        activities.stopwatch.note(self._scope)
        activities.note_current()
        recorder.steps += 1
        self._turns.turns += 1
        turns = {self._scope: (self._turns.turns, 1)}
        activities.stopwatch.end(EndedIteration(recorder.steps, turns, True, graphs > recorder.graphs, True))
        self.is_stepping = False
        recorder.graphs = graphs
        self._left -= 1
        if not self._left:
            recorder.routine = None
