"""Timing a training loop: stopwatches, and the totals of their laps, in memory that does not grow with the run."""

import math
import statistics
import time
from array import array
from collections import Counter, defaultdict, deque
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import torch

from profiler_suite.analysis.timing.iterations import STARTUP_STEPS, Activity, IterationGroup, Recompiles
from profiler_suite.trace.scopes import OPTIMIZER_STEP, OWN_WORK, step_scope_of
from profiler_suite.worker.instruments.device import gpus_in_use, recorded_event, synchronize

STARTUP_RATIO = 2  # a start-up step that took this much longer than the usual iteration is left out
RECENT_DETAILED = 4
PAUSE_RATIO = 1.5
MAX_UNPLACED_SHARE = 0.03
MAX_GROUPS = 1024
MAX_TURNS = 100_000  # of an optimizer that are kept one by one; later ones are only added up

_NAMED_PARTS = (Activity.FORWARD, Activity.BACKWARD, Activity.CLIPPING)
_BETWEEN = frozenset((Activity.REST, Activity.DATA, Activity.ZERO_GRAD))
MAX_SYNCHRONIZED_STEPS = 300
MAX_PENDING_LAPS = 300


class EndedIteration(NamedTuple):
    """How an iteration was measured, and which optimizers stepped in it."""

    step: int
    turns: Mapping[str, tuple[int, int]]  # by scope: in how many iterations it has stepped, and its calls in this one
    is_timed: bool = True
    has_compiled: bool = False
    is_coarse: bool = False  # only its steps and its evaluation were told from the rest
    is_observed: bool = False  # by the profiler or the line tracer


class Waited(NamedTuple):
    """Whether the iterations since the last such note waited for a core."""

    is_disturbed: bool


def _is_optimizers(label: str) -> bool:
    return label.startswith((OPTIMIZER_STEP, OWN_WORK))


def optimizer_ms(by_label: Mapping[str, float], scope: str) -> float:
    """Return the time of an optimizer's steps and of its other work."""
    return sum(ms for label, ms in by_label.items() if step_scope_of(label) == scope)


def _group_of(ended: EndedIteration, by_label: Mapping[str, float]) -> IterationGroup:
    parts: dict[str, float] = {part: by_label.get(part, 0.0) for part in _NAMED_PARTS}
    parts[Activity.OPTIMIZER] = sum(ms for label, ms in by_label.items() if _is_optimizers(label))
    parts[Activity.REST] = sum(by_label.values()) - by_label.get(Activity.EVALUATION, 0.0) - sum(parts.values())
    return IterationGroup(ended.step, 1, parts[Activity.OPTIMIZER], parts)


@dataclass
class TimedIterations:
    """The sums of timed iterations. Every one counts in the means, however rare its kind."""

    groups: list[IterationGroup] = field(default_factory=list)
    call_ms: dict[str, "array[float]"] = field(default_factory=lambda: defaultdict(lambda: array("d")))  # NaN: untimed
    count: int = 0
    calls: Counter[str] = field(default_factory=Counter)  # by scope
    _totals_ms: dict[str, float] = field(default_factory=lambda: defaultdict(float))
    _startup: list[tuple[IterationGroup, dict[str, float]]] = field(default_factory=list)
    _group_size: int = 1

    def add_iteration(self, ended: EndedIteration, by_label: dict[str, float]) -> None:
        self.count += 1
        for scope, (turn, calls) in ended.turns.items():
            self.calls[scope] += calls
            if turn <= MAX_TURNS:
                series = self.call_ms[scope]
                series.extend([math.nan] * (turn - 1 - len(series)) + [optimizer_ms(by_label, scope) / calls])
                for work in (label for label in by_label if label != scope and step_scope_of(label) == scope):
                    series = self.call_ms[work]
                    series.extend([0.0] * (turn - 1 - len(series)) + [by_label[work] / calls])
        iteration = _group_of(ended, by_label)
        if ended.step <= STARTUP_STEPS:
            self._startup.append((iteration, by_label))
            return
        for label, ms in by_label.items():
            self._totals_ms[label] += ms
        self._keep(iteration)

    def _keep(self, iteration: IterationGroup) -> None:
        if self.groups and self.groups[-1].count < self._group_size:
            self.groups[-1].extend(iteration)
            return
        if len(self.groups) == MAX_GROUPS:
            self.groups = list(map(IterationGroup.extend, self.groups[::2], self.groups[1::2]))
            self._group_size *= 2
        self.groups.append(iteration)

    def steady(self) -> tuple[list[IterationGroup], dict[str, float]]:
        """Return the timed iterations without those that were starting up, and each label's mean over them."""
        later_ms = [sum(group.fastest_ms.values()) for group in self.groups]
        limit_ms = STARTUP_RATIO * statistics.median(later_ms) if later_ms else math.inf
        early = [(group, ms) for group, ms in self._startup if sum(group.fastest_ms.values()) <= limit_ms]
        groups = [group for group, _ in early] + self.groups
        totals = [self._totals_ms, *(ms for _, ms in early)]
        count = sum(group.count for group in groups)
        labels = {label for by_label in totals for label in by_label}
        return groups, {label: sum(ms.get(label, 0.0) for ms in totals) / count for label in labels}


@dataclass
class IterationTotals(TimedIterations):
    """The sums of the laps of a stopwatch."""

    calm: TimedIterations = field(default_factory=TimedIterations)  # those that did not wait for a core
    observed_ms: dict[str, dict[int, float]] = field(default_factory=lambda: defaultdict(dict))  # by scope and turn
    first_ms: dict[str, float] = field(default_factory=dict)  # of each scope's first turn
    is_first_compiled: bool = False
    _awaiting_wait: list[tuple[EndedIteration, dict[str, float]]] = field(default_factory=list)
    recompiles: Recompiles = field(default_factory=Recompiles)
    _evaluations: dict[bool, tuple[int, float]] = field(default_factory=dict)  # calls and their time, by being timed
    _evaluation_calls: int = 0
    _detailed: deque[tuple[float, dict[str, float]]] = field(default_factory=lambda: deque(maxlen=RECENT_DETAILED))
    _others_ms: float = 0.0  # outside steps and evaluation
    _unplaced_ms: float = 0.0  # of that, pauses in coarse iterations, which go to the rest
    _detailed_pauses_ms: float = 0.0  # in detailed iterations
    _detailed_rest_pauses_ms: float = 0.0
    _current: dict[str, float] = field(default_factory=lambda: defaultdict(float))
    _between: dict[str, float] = field(default_factory=lambda: defaultdict(float))  # since `_last`
    _last: str = Activity.REST
    has_even_parts: bool = True  # if not, coarse iterations would give too much to the wrong part

    def add(self, label: str, ms: float) -> None:
        if label in _BETWEEN:
            self._between[label] += ms
        elif label != Activity.OURS:
            self._assign_between(label)
            self._current[label] += ms
            self._evaluation_calls += label == Activity.EVALUATION

    def _assign_between(self, following: str) -> None:
        """Label the laps between two activities. What lies between two batches of an evaluation belongs to it."""
        is_evaluating = self._last == following == Activity.EVALUATION
        is_loss = self._last == Activity.FORWARD and following == Activity.BACKWARD
        for label, ms in self._between.items():
            named = Activity.BEFORE_BACKWARD if is_loss and label == Activity.REST else label
            self._current[Activity.EVALUATION if is_evaluating else named] += ms
        self._between.clear()
        self._last = following

    def end(self, ended: EndedIteration) -> None:
        self._assign_between(Activity.REST)
        is_timed = ended.is_timed and not ended.has_compiled
        by_label = self._current
        self._current = defaultdict(float)
        if self._evaluation_calls:
            calls, ms = self._evaluations.get(is_timed, (0, 0.0))
            self._evaluations[is_timed] = calls + self._evaluation_calls, ms + by_label[Activity.EVALUATION]
            self._evaluation_calls = 0
        self.recompiles.of_steps = ended.step
        if ended.has_compiled and ended.step > STARTUP_STEPS:
            self.recompiles.steps += 1
            self.recompiles.ms += sum(by_label.values())
        for scope, (turn, calls) in ended.turns.items():
            if turn == 1:
                self.first_ms[scope] = optimizer_ms(by_label, scope)
                self.is_first_compiled |= ended.has_compiled
            if ended.is_observed:
                self.observed_ms[scope][turn] = optimizer_ms(by_label, scope) / calls
        if is_timed:
            by_label = self._with_estimated_parts(ended, by_label)
            self.add_iteration(ended, by_label)
            self._awaiting_wait.append((ended, by_label))

    def note_wait(self, waited: Waited) -> None:
        for ended, by_label in () if waited.is_disturbed else self._awaiting_wait:
            self.calm.add_iteration(ended, by_label)
        self._awaiting_wait.clear()

    def _with_estimated_parts(self, ended: EndedIteration, by_label: dict[str, float]) -> dict[str, float]:
        """Divide a coarse iteration like a recent detailed one. A pause, as for a checkpoint, goes to the rest."""
        known = {label: ms for label, ms in by_label.items() if _is_optimizers(label) or label == Activity.EVALUATION}
        others_ms = sum(by_label.values()) - sum(known.values())
        self._others_ms += others_ms
        in_rest = self._detailed_rest_pauses_ms / self._detailed_pauses_ms if self._detailed_pauses_ms else 0.0
        self.has_even_parts = self._unplaced_ms * (1 - in_rest) <= MAX_UNPLACED_SHARE * self._others_ms
        if not ended.is_coarse:
            self._note_pause(others_ms, by_label)
            self._detailed.append((others_ms, {label: ms for label, ms in by_label.items() if label not in known}))
            return by_label
        nearest_ms, nearest = min(self._detailed, key=lambda detailed: abs(detailed[0] - others_ms), default=(0.0, {}))
        scale = others_ms / nearest_ms if others_ms < PAUSE_RATIO * nearest_ms else 1.0
        filled = {label: ms * scale for label, ms in nearest.items()} | known
        self._unplaced_ms += (pause_ms := max(0.0, others_ms - nearest_ms * scale))
        return filled | {Activity.REST: filled.get(Activity.REST, 0.0) + pause_ms}

    def _note_pause(self, others_ms: float, by_label: dict[str, float]) -> None:
        usual_ms, usual = min(self._detailed, key=lambda detailed: detailed[0], default=(math.inf, {}))
        if others_ms > PAUSE_RATIO * usual_ms:
            self._detailed_pauses_ms += others_ms - usual_ms
            self._detailed_rest_pauses_ms += max(0.0, by_label.get(Activity.REST, 0.0) - usual.get(Activity.REST, 0.0))

    def evaluation_ms(self) -> float:
        """Return the run's evaluation time. Evaluations are few, so profiled ones count, at the pace of the others."""
        timed_calls, timed_ms = self._evaluations.get(True, (0, 0.0))
        other_calls, other_ms = self._evaluations.get(False, (0, 0.0))
        after_last_step_ms = self._current.get(Activity.EVALUATION, 0.0)
        return timed_ms + (timed_ms / timed_calls * other_calls if timed_calls else other_ms) + after_last_step_ms


class Stopwatch:
    """Times laps on the CPU. It adds them to the totals in batches, which costs far less between cold caches."""

    is_accurate = True

    def __init__(self, totals: IterationTotals) -> None:
        self._totals = totals
        self._pending: deque[tuple[str | EndedIteration | Waited, Any]] = deque()
        self._last_read = self._mark()

    def _mark(self) -> Any:
        return time.perf_counter()

    def _ms_until(self, mark: Any) -> float | None:
        """Return the time from the last mark that was read, or None if the device has not come that far."""
        return float(mark - self._last_read) * 1000

    def note(self, label: str) -> None:
        """End a lap, and leave it pending."""
        self._pending.append((label, self._mark()))

    def lap(self, label: str) -> None:
        """End a lap, and flush if many are pending."""
        self.note(label)
        if len(self._pending) > MAX_PENDING_LAPS:
            self.flush(wait=False)
            self.note(Activity.OURS)

    def end(self, ended: EndedIteration) -> None:
        self._pending.append((ended, None))

    def note_wait(self, is_disturbed: bool) -> None:
        self._pending.append((Waited(is_disturbed), None))

    def flush(self, wait: bool) -> None:
        """Add the laps that the device has finished to the totals, or with `wait` all of them."""
        while self._pending:
            label, mark = self._pending[0]
            if isinstance(label, EndedIteration):
                self._totals.end(label)
            elif isinstance(label, Waited):
                self._totals.note_wait(label)
            elif (ms := self._ms_until(mark)) is not None:
                self._totals.add(label, ms)
                self._last_read = mark
            else:
                return
            self._pending.popleft()


class EventStopwatch(Stopwatch):
    """Times one CUDA device with events. They are read once it has passed them, so the loop never waits."""

    def __init__(self, totals: IterationTotals, device: torch.device) -> None:
        self._device = device
        super().__init__(totals)

    def _mark(self) -> Any:
        return recorded_event(self._device)

    def _ms_until(self, mark: Any) -> float | None:
        is_passed = mark.query() and self._last_read.query()
        return max(0.0, float(self._last_read.elapsed_time(mark))) if is_passed else None  # a stream may overtake

    def flush(self, wait: bool) -> None:
        try:
            if wait:
                synchronize(self._device)
            super().flush(wait)
        except RuntimeError:  # after a device-side assert no event can be read, but the totals still hold
            self._pending.clear()


class WaitingStopwatch(Stopwatch):
    """Times any other devices by waiting for them. That slows the loop, so it stops after a while."""

    def __init__(self, totals: IterationTotals, devices: set[torch.device]) -> None:
        self._devices = devices
        self._timed = 0
        super().__init__(totals)

    def _mark(self) -> Any:
        for device in self._devices if self.is_accurate else ():
            synchronize(device)
        return super()._mark()

    def end(self, ended: EndedIteration) -> None:
        super().end(ended)
        self._timed += ended.is_timed
        self.is_accurate = self._timed < MAX_SYNCHRONIZED_STEPS


def stopwatch_for(devices: set[torch.device], totals: IterationTotals) -> Stopwatch:
    devices = {device for device in devices if device.type not in ("cpu", "meta")}
    devices = devices or set(gpus_in_use())  # an optimizer may be offloaded
    if not devices:
        return Stopwatch(totals)
    is_one_gpu = len(devices) == 1 and next(iter(devices)).type == "cuda"
    return EventStopwatch(totals, *devices) if is_one_gpu else WaitingStopwatch(totals, devices)
