"""One optimizer's steps in a training loop: which are timed, and which are traced line by line instead.

The profiled window tells the refresh period, so the kind of each later step is known beforehand. A few of each kind
are traced, each after one of its kind has been timed.
"""

import statistics
import sys
from collections import Counter, defaultdict
from collections.abc import Callable, Sequence
from typing import Any

import torch

from profiler_suite.experiments.unprofiled import Observations
from profiler_suite.instruments.line_probe import LineProbe
from profiler_suite.instruments.line_tracer import LineTracer
from profiler_suite.instruments.own_code import OwnCode
from profiler_suite.results.analysis import Schedule
from profiler_suite.timing.lines import LineReading
from profiler_suite.timing.readings import UNPAIRED
from profiler_suite.timing.summary import KindTime
from profiler_suite.timing.weights import Kind
from profiler_suite.trace.optimizers import StepKinds
from profiler_suite.trace.retiming import EventCost
from profiler_suite.trace.scopes import OPTIMIZER_STEP

# What is done with the first steps of a kind after the window: time, trace lines, or trace lines with their ops.
_PLAIN_PLAN, _REFRESH_PLAN = "tltltotltl", "tltotl"
TOO_SHORT = "no step was left after the window to trace its lines; lower --skip or --steps, or train for longer"


def scope_of(optimizer: Any) -> str:
    return f"{OPTIMIZER_STEP}{type(optimizer).__name__}.step"


def is_profiling() -> bool:
    return bool(getattr(torch.autograd, "_profiler_enabled", lambda: False)())


def _is_in_backward() -> bool:
    return bool(torch._C._current_graph_task_id() != -1)


class OptimizerSteps:
    def __init__(self) -> None:
        self.calls = self.profiled = 0
        self._before_window = 0
        self._schedules: Sequence[Schedule] | None = None  # None until the window has been read
        self._taken: Counter[Kind] = Counter()
        self._timed_ms: dict[int, float] = {}  # by call
        self._readings: list[LineReading] = []
        self._has_closure, self._why_no_lines = False, TOO_SHORT

    def note_profiled(self) -> None:
        self._before_window = self.calls - 1 - self.profiled
        self.profiled += 1

    def note_timed(self, ms: float) -> None:
        self._timed_ms[self.calls] = ms

    def learn_from(self, kinds: StepKinds) -> None:
        self._schedules = kinds.schedules

    def kind_of(self, call: int) -> Kind:
        """A refresh that cannot be foreseen passes for a plain step."""
        return tuple(
            index
            for index, one in enumerate(self._schedules or ())
            if one.refresh_share
            and one.regular
            and one.known
            and (call - self._before_window) % one.period == one.offset
        )

    def next_probe(self, on_cuda: bool) -> LineProbe | None:
        """For the call that has just been counted, if it is to be traced."""
        if self._schedules is None:
            return None
        kind = self.kind_of(self.calls)
        plan, self._taken[kind] = (_REFRESH_PLAN if kind else _PLAIN_PLAN)[self._taken[kind] :], self._taken[kind] + 1
        if plan[:1] in ("", "t"):
            return None
        if sys.gettrace() is not None:
            self._why_no_lines = "a debugger or a coverage tool is tracing the script, so its lines were not traced"
            return None
        if (on_cuda or plan[0] == "o") and (is_profiling() or _is_in_backward()):
            self._why_no_lines = (
                "its steps run inside a backward pass or a profile, so kernels were not joined to lines"
            )
            return None
        return LineProbe(plan[0] == "o", on_cuda)

    def note_arguments(self, args: Sequence[Any], kwargs: dict[str, Any]) -> None:
        self._has_closure |= any(map(callable, (*args, *kwargs.values())))

    def trace(
        self, probe: LineProbe, optimizer: Any, step: Callable[..., Any], args: Sequence[Any], kwargs: dict[str, Any]
    ) -> Any:
        def work(tracer: LineTracer) -> Any:
            def given(value: Any) -> Any:
                return tracer.leaving_out(value) if callable(value) else value  # a closure runs the model's passes

            return step(*map(given, args), **{key: given(value) for key, value in kwargs.items()})

        result = probe.run(OwnCode(optimizer), work)
        self._readings.append(probe.reading(UNPAIRED - self.calls, self.kind_of(self.calls)))
        return result

    def observations(self, weights: dict[Kind, float], cost: EventCost) -> Observations:
        """Its steps count as untimed unless each kind in `weights` was timed, as the profile holds it."""
        by_kind: dict[Kind, dict[int, float]] = defaultdict(dict)
        for call, ms in self._timed_ms.items():
            by_kind[self.kind_of(call)][call] = ms
        timed, step_ms = dict[Kind, KindTime](), None
        if not self._has_closure and all(kind in by_kind for kind in weights):
            timed = {kind: KindTime(statistics.fmean(self._steady(own)), own) for kind, own in by_kind.items()}
            step_ms = sum(weight * timed[kind].ms for kind, weight in weights.items())
        return Observations(step_ms, timed, cost, lines=self._readings, why_no_lines=self._why_no_lines)

    def _steady(self, by_call: dict[int, float]) -> list[float]:
        """Steps before the window may still be starting up, so they count only where there are no others."""
        return [ms for call, ms in by_call.items() if call > self._before_window] or [
            statistics.median(by_call.values())
        ]
