"""Timing each line of the optimizer's own code with `sys.settrace`, with or without the profiler beside it."""

import contextlib
import copy
import functools
import sys
import time
from collections import Counter, defaultdict
from collections.abc import Callable
from types import CodeType, FrameType
from typing import Any

from torch.profiler import profile

from profiler_suite.analysis.events.allocations import largest_allocation
from profiler_suite.analysis.timing.readings import MARK, NO_LINE, LineReading, ListCall, SourceLine, ops_by_mark
from profiler_suite.analysis.timing.step_times import StepKind
from profiler_suite.errors import InputError
from profiler_suite.preconditioners.scope import Scope
from profiler_suite.trace.tree import NS_PER_MS
from profiler_suite.worker.instruments.compiler import compiled_graphs, never_compiled
from profiler_suite.worker.instruments.list_calls import ListCalls
from profiler_suite.worker.instruments.optimizer_code import OptimizerCode
from profiler_suite.worker.instruments.profiler import start_profile, stop_and_read

MIN_MARKED_NS = 1000  # under the profiler, a shorter line has called no op
CALIBRATION_LOOPS = 200
CALIBRATION_REPEATS = 5
# They run inside one line, and tracing their every pass would only slow them.
_COMPREHENSIONS = ("<listcomp>", "<setcomp>", "<dictcomp>", "<genexpr>")
_SCOPE_CODE = Scope.__enter__.__code__, Scope.__exit__.__code__  # it costs next to nothing with no profiler

_Tracer = Callable[[FrameType, str, Any], Any]
_TracedLine = tuple[SourceLine, "LineTally", dict[str, float]]  # with the time of each op that it called


class LineTally:
    """One line's time and count of tracer events in a step."""

    __slots__ = ("calls_closure", "compiled", "events", "mark", "ns")

    def __init__(self, number: int) -> None:
        self.ns = self.events = 0
        self.mark = f"{MARK}{number}"
        self.compiled = self.calls_closure = False


class _Function:
    """How the tracer treats one code object, and the tallies of its lines."""

    def __init__(self, code: CodeType, is_own: bool, is_left_out: bool = False) -> None:
        self.code = code  # kept alive, since it is looked up by its id
        self.is_traced = is_own and code.co_name not in _COMPREHENSIONS
        self.enters_compiled = code.co_name == "compile_wrapper" and "_dynamo" in code.co_filename
        self.is_opaque = self.enters_compiled or is_left_out
        self.tallies: dict[int, LineTally] = {}

    def line(self, number: int) -> SourceLine:
        code = self.code
        first = code.co_firstlineno
        last = max((line for *_, line in code.co_lines() if line), default=first)
        return SourceLine(code.co_filename, number or first, code.co_qualname, first, last)


class LineTracer:
    """Gives time to the innermost running line of the optimizer's own code, without the tracer's own time.

    With `marks`, the end of each line is also recorded in the running profile, under its position in `tallies`.
    The time in a function whose code is in `left_out` goes to no line, and neither does the time between two runs.
    """

    def __init__(self, is_own: Callable[[str], bool], marks: bool = False) -> None:
        self.left_out = set(_SCOPE_CODE)
        self._is_own = is_own
        self._marks = marks
        self._clock_ns = time.perf_counter_ns
        self.tallies: dict[SourceLine, LineTally] = {}
        self._functions: dict[int, _Function] = {}  # by the id of its code, which is slow to hash
        self._callers: list[tuple[_Function, LineTally]] = []
        self._function = self._outside = _Function(self.run.__code__, is_own=False)
        self._current = LineTally(-1)
        self._since = 0

    def clear(self) -> None:
        for tally in self.tallies.values():
            tally.ns = tally.events = 0

    def run(self, work: Callable[[], Any]) -> Any:
        """Trace some work, and add to the tallies. It may be called again from code that is left out."""
        earlier = sys.gettrace()
        sys.settrace(None)
        outer = self._function, self._current
        if self._marks:
            with Scope(LineTally(-1).mark):
                pass
        self._function = self._outside
        self._current = self.tallies.setdefault(NO_LINE, LineTally(len(self.tallies)))
        self._since = self._clock_ns()
        sys.settrace(self._on_call)
        try:
            return work()
        finally:
            sys.settrace(None)
            self._charge(self._clock_ns())
            self._function, self._current = outer
            self._since = self._clock_ns()
            sys.settrace(earlier)

    def _charge(self, now: int) -> None:
        self._current.ns += now - self._since
        self._current.events += 1
        if self._marks and now - self._since > MIN_MARKED_NS:
            with Scope(self._current.mark):
                pass

    def _move_to(self, number: int) -> None:
        tallies = self._function.tallies
        if number not in tallies:
            tallies[number] = self.tallies.setdefault(self._function.line(number), LineTally(len(self.tallies)))
        self._current = tallies[number]

    @never_compiled
    def _on_call(self, frame: FrameType, event: str, argument: Any) -> _Tracer | None:
        self._charge(self._clock_ns())
        code = frame.f_code
        tracer = None
        if id(code) not in self._functions:
            self._functions[id(code)] = _Function(code, self._is_own(code.co_filename), code in self.left_out)
        function = self._functions[id(code)]
        if (function.is_traced or function.is_opaque) and not self._function.is_opaque:
            self._callers.append((self._function, self._current))
            self._function = function
            tracer = self._on_line
            frame.f_trace_lines = not function.is_opaque
            if function.enters_compiled:  # the lines inside no longer run as they are written
                self._current.compiled = True
            elif function.is_opaque:
                self._current.calls_closure |= code not in _SCOPE_CODE
                self._current = LineTally(-1)
            else:
                self._move_to(frame.f_lineno)
        self._since = self._clock_ns()
        return tracer

    @never_compiled
    def _on_line(self, frame: FrameType, event: str, argument: Any) -> None:
        self._charge(self._clock_ns())
        if event == "line":
            self._move_to(frame.f_lineno)
        elif event == "return" and self._callers:
            self._function, self._current = self._callers.pop()
        self._since = self._clock_ns()


def event_cost_ns() -> float:
    """Measure what one of the tracer's events adds to a line."""

    def work() -> None:
        total = 0
        for number in range(CALIBRATION_LOOPS):
            total += copy.copy(number)  # a call into a library
            total -= number

    def traced() -> tuple[int, int]:
        tracer = LineTracer(__file__.__eq__)
        tracer.run(work)
        tallies = [tally for line, tally in tracer.tallies.items() if line.file]
        return sum(tally.ns for tally in tallies), sum(tally.events for tally in tallies)

    def plain_ns() -> int:
        began = time.perf_counter_ns()
        work()
        return time.perf_counter_ns() - began

    ns, events = min(traced() for _ in range(CALIBRATION_REPEATS))
    return max(0, ns - min(plain_ns() for _ in range(CALIBRATION_REPEATS))) / events


class LineProbe:
    """Times the lines of steps. `with_ops` joins them to their ops, whose kernels on a device give their cost.

    Keep one for many steps: while it meets code for the first time, it pushes the step's data out of the cache.
    """

    def __init__(self, with_ops: bool, on_cuda: bool) -> None:
        self.profiles = with_ops or on_cuda
        self._on_cuda = on_cuda
        self._tracers: dict[OptimizerCode, LineTracer] = {}
        self._tracer: LineTracer | None = None
        self._profiler: profile | None = None
        self._traced_lines: list[_TracedLine] = []
        self._list_calls: list[ListCall] = []
        self._largest = 0, NO_LINE

    def run(self, own_code: OptimizerCode, work: Callable[[], Any]) -> Any:
        """Open, trace and close. Call it once for each part of the step, and then take the reading."""
        self.open()
        try:
            return self.trace(own_code, work)
        finally:
            self.close()

    def open(self) -> None:
        with contextlib.suppress(RuntimeError):
            if self.profiles:
                self._profiler = start_profile(self._on_cuda, shapes=False)

    def trace(self, own_code: OptimizerCode, work: Callable[[], Any], left_out: CodeType | None = None) -> Any:
        """Trace a call. Those between `open` and `close` add up, as an optimizer's hooks and its step do."""
        if own_code not in self._tracers:
            self._tracers[own_code] = LineTracer(own_code.contains, self.profiles)
        if self._tracer is None:
            self._tracer = self._tracers[own_code]
            self._tracer.clear()
        self._tracer.left_out.update([left_out] if left_out else ())
        # Under a function mode, compiled code would be compiled again.
        with ListCalls(self._list_calls) if self._on_cuda and not compiled_graphs() else contextlib.nullcontext():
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
                trace = stop_and_read(profiler)
                mark, n_bytes = largest_allocation(trace, MARK)
                for line, tally in self._tracer.tallies.items() if self._tracer else ():
                    if tally.mark == mark and n_bytes > self._largest[0]:
                        self._largest = n_bytes, line
                return ops_by_mark(trace, self._on_cuda)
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
            else:
                shown_ms[line] += tally.ns / NS_PER_MS / calls
                cost_ms[line] += tally.events * self._event_ms / calls
        self._traced_lines = []
        largest, self._largest = self._largest, (0, NO_LINE)
        list_calls, self._list_calls = tuple(self._list_calls), []
        return LineReading(
            round_, kind, dict(shown_ms), dict(cost_ms), frozenset(compiled), dict(ops_ms), largest, list_calls
        )

    @functools.cached_property
    def _event_ms(self) -> float:
        return event_cost_ns() / NS_PER_MS


def _lines_of(tracer: LineTracer, by_mark: dict[int, dict[str, float]]) -> list[_TracedLine]:
    lines = enumerate(tracer.tallies.items())
    ran = [(number, line, copy.copy(tally)) for number, (line, tally) in lines if tally.events]
    # What torch wraps around `step` belongs to its first line, where the decorators are. So does ours for a closure.
    first = next((line for _, line, _ in ran if line != NO_LINE), NO_LINE)
    entry = NO_LINE if tracer.tallies[NO_LINE].compiled else first
    return [
        (entry if line == NO_LINE or tally.calls_closure else line, tally, by_mark.get(number, {}))
        for number, line, tally in ran
    ]
