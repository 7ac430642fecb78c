"""One step under the line tracer, with or without the profiler beside it."""

import contextlib
import copy
import functools
from collections import Counter, defaultdict
from collections.abc import Callable
from types import CodeType
from typing import Any

from torch.profiler import profile

from profiler_suite.analysis.events.calls import NS_PER_MS
from profiler_suite.analysis.events.marks import ops_by_mark
from profiler_suite.analysis.timing.line_readings import NO_LINE, LineReading, SourceLine
from profiler_suite.analysis.timing.weights import StepKind
from profiler_suite.errors import InputError
from profiler_suite.worker.instruments.line_tracer import LineTally, LineTracer, event_cost_ns
from profiler_suite.worker.instruments.own_code import OwnCode
from profiler_suite.worker.instruments.profiler import start_profile, stop_and_read

_TracedLine = tuple[SourceLine, LineTally, dict[str, float]]  # with the time of each op that it called


class LineProbe:
    """Times the lines of steps. `with_ops` joins them to their ops, whose kernels on a device give their cost.

    Keep one for many steps: while it meets code for the first time, it pushes the step's data out of the cache.
    """

    def __init__(self, with_ops: bool, on_cuda: bool) -> None:
        self.profiles = with_ops or on_cuda
        self._on_cuda = on_cuda
        self._tracers: dict[tuple[OwnCode, CodeType | None], LineTracer] = {}
        self._tracer: LineTracer | None = None
        self._profiler: profile | None = None
        self._traced_lines: list[_TracedLine] = []

    def run(self, own_code: OwnCode, work: Callable[[], Any]) -> Any:
        """Open, trace and close. Call it once for each part of the step, and then take the reading."""
        self.open()
        try:
            return self.trace(own_code, work)
        finally:
            self.close()

    def open(self) -> None:
        """Start the profile, if this probe needs one."""
        with contextlib.suppress(RuntimeError):
            if self.profiles:
                self._profiler = start_profile(self._on_cuda, shapes=False, memory=False)

    def trace(self, own_code: OwnCode, work: Callable[[], Any], left_out: CodeType | None = None) -> Any:
        """Run `work` under the tracer. The time in the code `left_out` goes to no line."""
        if (own_code, left_out) not in self._tracers:
            self._tracers[own_code, left_out] = LineTracer(own_code.contains, self.profiles, left_out)
        self._tracer = self._tracers[own_code, left_out]
        return self._tracer.run(work)

    def close(self, keep: bool = True) -> None:
        """Stop the profile, and keep the traced lines for the next reading if `keep`."""
        by_mark = self.close_profile()
        tracer = self._tracer
        self._tracer = None
        if tracer and keep:
            self._traced_lines += _lines_of(tracer, by_mark)

    def close_profile(self) -> dict[int, dict[str, float]]:
        """Stop the profile, and return the time of each op by its line's mark."""
        profiler = self._profiler
        self._profiler = None
        # A full disk, or a step with no op: the lines then have none, and a script's training goes on.
        with contextlib.suppress(InputError, RuntimeError):
            if profiler:
                return ops_by_mark(stop_and_read(profiler), self._on_cuda)
        return {}

    def reading(self, round_: int, kind: StepKind, calls: int = 1) -> LineReading:
        """Return the lines traced since the last reading, as the mean of `calls` steps."""
        shown_ms = defaultdict[SourceLine, float](float)
        cost_ms = defaultdict[SourceLine, float](float)
        ops_ms = defaultdict[SourceLine, Counter[str]](Counter)
        compiled = set[SourceLine]()
        for line, tally, ops in self._traced_lines:
            if tally.compiled:
                compiled.add(line)
            if ops:
                ops_ms[line].update(ops)
            if self._on_cuda:
                shown_ms[line] += sum(ops.values()) / calls
            elif not self.profiles:
                shown_ms[line] += tally.ns / NS_PER_MS / calls
                cost_ms[line] += tally.events * self._event_ms / calls
        self._traced_lines = []
        return LineReading(round_, kind, dict(shown_ms), dict(cost_ms), frozenset(compiled), dict(ops_ms))

    @functools.cached_property
    def _event_ms(self) -> float:
        return event_cost_ns() / NS_PER_MS


def _lines_of(tracer: LineTracer, by_mark: dict[int, dict[str, float]]) -> list[_TracedLine]:
    lines = enumerate(tracer.tallies.items())
    ran = [(number, line, copy.copy(tally)) for number, (line, tally) in lines if tally.events]
    # What torch wraps around `step` belongs to its first line, where the decorators are.
    first = next((line for _, line, _ in ran if line != NO_LINE), NO_LINE)
    entry = NO_LINE if tracer.tallies[NO_LINE].compiled else first
    return [(entry if line == NO_LINE else line, tally, by_mark.get(number, {})) for number, line, tally in ran]
