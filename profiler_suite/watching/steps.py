"""One optimizer's steps in a training loop: which are timed, and which are traced line by line instead.

The profiled window tells the refresh period, so the kind of each later step is known beforehand. A few of each kind
are traced, each after one of its kind has been timed.
"""

import functools
import statistics
import sys
from collections import Counter, defaultdict
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import torch

from profiler_suite.diagnose.settings import Knobs
from profiler_suite.experiments.unprofiled import Observations
from profiler_suite.instruments.line_probe import LineProbe
from profiler_suite.instruments.own_code import OwnCode, code_of
from profiler_suite.instruments.profiler import is_profiling
from profiler_suite.results.analysis import Schedule
from profiler_suite.timing.lines import LineReading
from profiler_suite.timing.readings import UNPAIRED
from profiler_suite.timing.summary import KindTime
from profiler_suite.timing.weights import Kind
from profiler_suite.trace.optimizers import StepKinds
from profiler_suite.trace.retiming import EventCost
from profiler_suite.worker.parts import REMEDY_OPTIONS

# What is done with the first steps of a kind after the window, a letter a step:
# t is timed, l is traced for its lines, and o for its lines with their ops.
_PLAIN_PLAN, _REFRESH_PLAN = "tltltotltl", "tltotl"
UNUSUAL_RATIO = 2  # a step this much slower than the median holds something that the window did not
TOO_SHORT = "no step was left after the window to trace its lines; lower --skip or --steps, or train for longer"


def _closure_in(args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
    given = kwargs.get("closure", args[0] if args else None)
    return given if callable(given) and not isinstance(given, torch.nn.Module) else None


def _knobs_of(optimizer: Any) -> Knobs:
    groups = getattr(optimizer, "param_groups", None) or [{}]
    values = {name: groups[0][name] for name in (*REMEDY_OPTIONS, "batch_blocks") if name in groups[0]}
    shapes = Counter(tuple(param.shape) for group in groups for param in group.get("params", ()))
    return Knobs({name: value for name, value in values.items() if isinstance(value, int | None)}, shapes=dict(shapes))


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
        # Optimizers of one class share a scope. Only the first of them is timed and traced here.
        self._instances: dict[int, None] = {}
        self._is_first = True
        self._probes: dict[str, LineProbe] = {}
        self._own: OwnCode | None = None
        self.knobs = Knobs()

    def note_call(self, optimizer: Any, args: Sequence[Any], kwargs: dict[str, Any], started_in: Path) -> None:
        if self._own is None:
            self._own, self.knobs = OwnCode(optimizer, started_in), _knobs_of(optimizer)
        self.calls += 1
        self._instances[id(optimizer)] = None
        self._is_first = id(optimizer) == next(iter(self._instances))
        self._has_closure |= _closure_in(args, kwargs) is not None

    def note_profiled(self) -> None:
        self._before_window = self.calls - 1 - self.profiled
        self.profiled += 1

    def note_timed(self, ms: float) -> None:
        if self._is_first:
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
        if self._schedules is None or not self._is_first:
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
        return self._probes.setdefault(plan[0], LineProbe(plan[0] == "o", on_cuda))

    def trace(self, probe: LineProbe, step: Callable[..., Any], args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
        assert self._own is not None
        closure = _closure_in(args, kwargs)  # it runs the model's passes
        left_out = None if closure is None else code_of(closure) or code_of(type(closure).__call__)
        result = probe.run(self._own, functools.partial(step, *args, **kwargs), left_out)
        self._readings.append(probe.reading(UNPAIRED - self.calls, self.kind_of(self.calls)))
        return result

    def observations(self, weights: dict[Kind, float], cost: EventCost) -> Observations:
        """There is a step time only if each kind in `weights` was timed as the profile holds it."""
        by_kind: dict[Kind, dict[int, float]] = defaultdict(dict)
        for call, ms in self._timed_ms.items():
            by_kind[self.kind_of(call)][call] = ms
        steady = {} if self._has_closure else {kind: self._steady(own) for kind, own in by_kind.items()}
        seen = Observations(None, {kind: _usual(own) for kind, own in steady.items()}, cost, lines=self._readings)
        seen.why_no_lines = self._why_no_lines
        if len(self._instances) > 1:
            seen.line_doubts = [
                f"{len(self._instances)} optimizers are of this class, and these are the first one's lines"
            ]
        elif all(kind in steady for kind in weights):
            seen.step_ms = sum(weight * statistics.fmean(steady[kind].values()) for kind, weight in weights.items())
        return seen

    def _steady(self, by_call: dict[int, float]) -> dict[int, float]:
        """Steps before the window may still be starting up, so they count only where there are no others."""
        later = {call: ms for call, ms in by_call.items() if call > self._before_window}
        return later or {0: statistics.median(by_call.values())}


def _usual(by_call: dict[int, float]) -> KindTime:
    limit_ms = UNUSUAL_RATIO * statistics.median(by_call.values())
    usual = {call: ms for call, ms in by_call.items() if ms <= limit_ms}
    return KindTime(statistics.fmean(usual.values()), usual)
