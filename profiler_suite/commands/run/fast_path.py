"""Timing a few steps in a row of a short, steady loop on the CPU, without the listener and the recorder.

With the cold caches that a pass leaves, their decisions cost 1% of a 10 ms iteration. Nothing catches an error here,
so this code only counts and reads the clock.
"""

import weakref
from threading import get_ident
from typing import Any

from profiler_suite.analysis.timing.iterations import Activity
from profiler_suite.commands.run.activities import Activities
from profiler_suite.commands.run.step_probes import OptimizerSteps
from profiler_suite.commands.run.stopwatch import EndedIteration
from profiler_suite.trace.scopes import scope_of
from profiler_suite.worker.instruments.compiler import never_compiled

_REST = Activity.REST
_OPTIMIZER = Activity.OPTIMIZER


class FastPath:
    """Times the steps of one optimizer on this thread, up to iteration `last_step`."""

    def __init__(self, activities: Activities, optimizer: Any, steps: OptimizerSteps, last_step: int) -> None:
        self.is_stepping = False
        self.last_step = last_step
        self._activities = activities
        self._steps = steps
        self._optimizer = weakref.ref(optimizer)
        self._scope = scope_of(optimizer)
        self._thread = get_ident()

    @never_compiled
    def begin_step(self, optimizer: Any, closure: Any) -> bool:
        """Start to time a step. Return False if it is not the expected kind, and so needs the listener."""
        activities = self._activities
        is_expected = optimizer is self._optimizer() and closure is None and get_ident() == self._thread
        if not is_expected or activities.ignores_modules or not activities.is_coarse_here:
            return False
        activities.stopwatch.note(_REST)
        self.is_stepping = True
        activities.current = _OPTIMIZER
        activities.ignores_modules = True
        activities.allows = frozenset()
        return True

    def end_step(self, step: int, has_compiled: bool) -> None:
        activities = self._activities
        activities.stopwatch.note(self._scope)
        activities.update_current()
        self._steps.turns += 1
        turns = {self._scope: (self._steps.turns, 1)}
        activities.stopwatch.end(EndedIteration(step, turns, has_compiled=has_compiled, is_coarse=True))
        self.is_stepping = False
