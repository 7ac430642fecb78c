"""One step under the line tracer, with or without the profiler beside it."""

import contextlib
import copy
import functools
from collections import Counter, defaultdict
from collections.abc import Callable, Iterator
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


class LineProbe:
    """`with_ops` joins lines to the ops that they call. On a device that also gives their cost: their kernels'.

    Keep one for many steps: while it meets code for the first time, it pushes the step's data out of the cache.
    """

    def __init__(self, with_ops: bool, on_cuda: bool) -> None:
        self.profiles = with_ops or on_cuda
        self._on_cuda = on_cuda
        self._tracers: dict[tuple[OwnCode, CodeType | None], LineTracer] = {}
        self._tracer: LineTracer | None = None
        self._profiler: profile | None = None
        self._ran: list[tuple[SourceLine, LineTally, dict[str, float]]] = []

    def run(self, own: OwnCode, work: Callable[[], Any]) -> Any:
        """Call it once for each part of the step, and then take the reading."""
        self.open()
        try:
            return self.trace(own, work)
        finally:
            self.close()

    def open(self) -> None:
        with contextlib.suppress(RuntimeError):
            if self.profiles:
                self._profiler = start_profile(self._on_cuda, shapes=False, memory=False)

    def trace(self, own: OwnCode, work: Callable[[], Any], left_out: CodeType | None = None) -> Any:
        if (own, left_out) not in self._tracers:
            self._tracers[own, left_out] = LineTracer(own.holds, self.profiles, left_out)
        self._tracer = self._tracers[own, left_out]
        return self._tracer.run(work)

    def close(self, keep: bool = True) -> None:
        by_mark = self.close_profile()
        tracer = self._tracer
        self._tracer = None
        self._ran += _lines_of(tracer, by_mark) if tracer and keep else ()

    def close_profile(self) -> dict[int, dict[str, float]]:
        profiler = self._profiler
        self._profiler = None
        # A full disk, or a step with no op: the lines then have none, and a script's training goes on.
        with contextlib.suppress(InputError, RuntimeError):
            if profiler:
                return ops_by_mark(stop_and_read(profiler), self._on_cuda)
        return {}

    def reading(self, round_: int, kind: StepKind, calls: int = 1) -> LineReading:
        """Of the mean call, where what ran was several optimizers' steps."""
        shown_ms, cost_ms = defaultdict[SourceLine, float](float), defaultdict[SourceLine, float](float)
        ops_ms = defaultdict[SourceLine, Counter[str]](Counter)
        compiled = set[SourceLine]()
        for line, tally, ops in self._ran:
            compiled |= {line} if tally.compiled else set()
            if ops:
                ops_ms[line].update(ops)
            if self._on_cuda:
                shown_ms[line] += sum(ops.values()) / calls
            elif not self.profiles:
                shown_ms[line] += tally.ns / NS_PER_MS / calls
                cost_ms[line] += tally.events * self._event_ms / calls
        self._ran = []
        return LineReading(round_, kind, dict(shown_ms), dict(cost_ms), frozenset(compiled), dict(ops_ms))

    @functools.cached_property
    def _event_ms(self) -> float:
        return event_cost_ns() / NS_PER_MS


def _lines_of(
    tracer: LineTracer, by_mark: dict[int, dict[str, float]]
) -> Iterator[tuple[SourceLine, LineTally, dict[str, float]]]:
    ran = [(number, line, copy.copy(one)) for number, (line, one) in enumerate(tracer.tallies.items()) if one.events]
    # What torch wraps around `step` belongs to its first line, where the decorators are.
    own = (line for _, line, _ in ran if line != NO_LINE)
    entry = NO_LINE if tracer.tallies[NO_LINE].compiled else next(own, NO_LINE)
    yield from ((entry if line == NO_LINE else line, tally, by_mark.get(n, {})) for n, line, tally in ran)
