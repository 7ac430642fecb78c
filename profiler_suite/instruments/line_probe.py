"""One step under the line tracer, with or without the profiler beside it."""

import contextlib
from collections import Counter, defaultdict
from collections.abc import Callable, Iterator
from types import CodeType
from typing import Any

from torch.profiler import profile

from profiler_suite.errors import InputError
from profiler_suite.instruments.line_tracer import LineTracer, event_cost_ns
from profiler_suite.instruments.own_code import OwnCode
from profiler_suite.instruments.profiler import new_profile, stop_and_read
from profiler_suite.timing.lines import NO_LINE, LineReading, SourceLine
from profiler_suite.timing.weights import Kind
from profiler_suite.trace.calls import NS_PER_MS
from profiler_suite.trace.marks import ops_by_mark


class LineProbe:
    """`with_ops` joins lines to the ops that they call. On a device that also gives their cost: their kernels'."""

    def __init__(self, with_ops: bool, on_cuda: bool) -> None:
        self._with_ops, self._on_cuda = with_ops or on_cuda, on_cuda
        self._ms: dict[SourceLine, float] = defaultdict(float)
        self._events: Counter[SourceLine] = Counter()
        self._compiled: set[SourceLine] = set()
        self._ops_ms: dict[SourceLine, Counter[str]] = defaultdict(Counter)

    def run(self, own: OwnCode, work: Callable[[], Any], left_out: CodeType | None = None) -> Any:
        """Call it once for each part of the step."""
        tracer = LineTracer(own.holds, self._with_ops, left_out)
        with self._profiled() as by_mark:
            result = tracer.run(work)
        # What torch wraps around `step` belongs to its first line, where the decorators are.
        entry = NO_LINE if tracer.tallies[NO_LINE].compiled else next(filter(_is_own, tracer.tallies), NO_LINE)
        for number, (line, tally) in enumerate(tracer.tallies.items()):
            line = line if _is_own(line) else entry
            self._ms[line] += tally.ns / NS_PER_MS
            self._events[line] += tally.events
            self._compiled |= {line} if tally.compiled else set()
            self._ops_ms[line].update(by_mark.get(number, {}))
        return result

    @contextlib.contextmanager
    def _profiled(self) -> Iterator[dict[int, dict[str, float]]]:
        by_mark: dict[int, dict[str, float]] = {}
        profiler = self._started_profiler()
        try:
            yield by_mark
        finally:
            # A full disk, or a step with no op: the lines then have none, and a script's training goes on.
            with contextlib.suppress(InputError, RuntimeError):
                by_mark |= ops_by_mark(stop_and_read(profiler), self._on_cuda) if profiler else {}

    def _started_profiler(self) -> profile | None:
        with contextlib.suppress(RuntimeError):
            if self._with_ops:
                profiler = new_profile(self._on_cuda, shapes=False, memory=False)
                profiler.start()
                return profiler
        return None

    def reading(self, round_: int, kind: Kind) -> LineReading:
        shown_ms, cost_ms = dict[SourceLine, float](), dict[SourceLine, float]()
        if self._on_cuda:
            shown_ms = {line: sum(ops.values()) for line, ops in self._ops_ms.items()}
        elif not self._with_ops:
            event_ms = event_cost_ns() / NS_PER_MS
            shown_ms, cost_ms = dict(self._ms), {line: n * event_ms for line, n in self._events.items()}
        ops_ms = {line: dict(ops) for line, ops in self._ops_ms.items() if ops}
        return LineReading(round_, kind, shown_ms, cost_ms, frozenset(self._compiled), ops_ms)


def _is_own(line: SourceLine) -> bool:
    return line != NO_LINE
