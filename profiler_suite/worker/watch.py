"""Watching the steps of foreign optimizers, to find which of them refresh."""

import re
import statistics
from collections import Counter
from typing import Any

import torch

from profiler_suite.instruments.device import time_ms
from profiler_suite.results.analysis import Schedule
from profiler_suite.text import code
from profiler_suite.timing import pacing
from profiler_suite.timing.periods import Periods, SeenStep, find_periods
from profiler_suite.worker.parts import ForeignPart, Part
from profiler_suite.worker.stepper import Observer, Stepper

FIRST_WATCHED_STEP = 2
CALIBRATION_STEPS = 8
_PERIOD_OPTION = re.compile(
    r"(precond|refresh|update|inverse|root|comput|proj|eig).*(freq|steps|interval|period|gap|every)"
)
_START_OPTION = re.compile(r"start.*(step|precond)")


def watch_parts(stepper: Stepper) -> tuple[list[float], list[str]]:
    """Sets the schedules of the parts that need it. Returns the time of each step, and warnings."""
    watches = {part: _Watch(part) for part in stepper.parts if isinstance(part, ForeignPart) and part.needs_watching}
    step_ms, seconds = list[float](), list[float]()

    def take_part(part: Part) -> None:
        if isinstance(part, ForeignPart) and part in watches:
            watches[part].steps.append(seen := _see_step(part, stepper))
            step_ms[-1] += seen.ms
        else:
            step_ms[-1] += time_ms(part.step, stepper.device, stepper.clock)

    while not seconds or not all(watch.is_done(pacing.seconds_watched(seconds)) for watch in watches.values()):
        began = stepper.clock()
        step_ms.append(0.0)
        stepper.step(Observer(take_part=take_part))
        seconds.append(stepper.clock() - began)
    warnings = [
        f"{code(part.name)}: {warning}" if len(stepper.parts) > 1 else warning
        for part, watch in watches.items()
        if (warning := watch.conclude(stepper))
    ]
    return step_ms, warnings


def _see_step(part: Part, stepper: Stepper) -> SeenStep:
    with torch.autograd.profiler.profile(use_kineto=True) as profile:
        ms = time_ms(part.step, stepper.device, stepper.clock)
    try:
        names = [event.name() for event in profile.kineto_results.events() if not event.is_user_annotation()]
    except AttributeError:  # the quick way is private to torch
        names = [event.name for event in profile.function_events if "::" in event.name]
    return SeenStep(Counter(names), ms)


class _Watch:
    def __init__(self, part: ForeignPart) -> None:
        self._part, self._stated = part, part.spec.period
        (self._hint_name, self._hint), self._start = _hints(part.optimizer)
        self._wanted = self._start + 2 * (self._stated or self._hint) + 2
        self.steps: list[SeenStep] = []

    def _periods(self) -> Periods:
        return find_periods(self.steps, FIRST_WATCHED_STEP, from_the_start=True)

    def is_done(self, seconds: float) -> bool:
        watched, stated = len(self.steps), self._stated
        if seconds > pacing.MAX_WATCH_S and not (stated and watched <= self._start + stated):
            return True
        if watched < self._wanted:
            return False
        if stated:
            return watched >= pacing.MIN_WATCHED or pacing.watched_as_usual(watched, seconds)
        if not pacing.watched_as_usual(watched, seconds):
            return False
        self._wanted = pacing.steps_to_watch(self._periods().schedules, watched)
        return watched >= self._wanted

    def conclude(self, stepper: Stepper) -> str | None:
        """Sets the part's schedules, and returns a warning if they are in doubt."""
        periods, stated = self._periods(), self._stated
        (found,) = periods.schedules
        warning = None
        if stated:
            if found.known and found.refreshes_seen and found.period != stated:
                warning = f"the stated period is {stated}, but the steps showed {found.period}; check it"
            self._impose_period(found, stated, periods)
        elif not found.known:
            warning = f"only one refresh in {found.watched_steps} steps, so the period is a guess; state period:"
        elif not found.refreshes_seen and self._hint > len(self.steps) / 2:
            hint = self._hint
            warning = (
                f"{self._hint_name} is {hint}, too long to watch, so refreshes may be missing; state period: {hint}"
            )
        self._part.schedules = periods.schedules
        if not found.regular:
            self._calibrate_by_time(stepper, periods)
        return warning

    def _impose_period(self, schedule: Schedule, period: int, periods: Periods) -> None:
        numbered = list(enumerate(self.steps, FIRST_WATCHED_STEP))[periods.first :]
        seen = [number for (number, _), kind in zip(numbered, periods.kinds, strict=True) if kind]
        if not seen:
            by_offset = [[step.ms for n, step in numbered if n % period == offset] for offset in range(period)]
            seen = [max(range(period), key=lambda offset: min(by_offset[offset], default=0))]
        schedule.period, schedule.offset, schedule.source = period, seen[-1] % period, "stated"
        schedule.refresh_share = 1 / period if period > 1 else 0
        schedule.regular = schedule.known = True

    def _calibrate_by_time(self, stepper: Stepper, periods: Periods) -> None:
        """Timed steps run with no profiler, so an irregular refresh can be told only by how long it takes."""
        steady = list(zip(self.steps[periods.first :], periods.kinds, strict=True))
        plain_ms = statistics.median(step.ms for step, kind in steady if not kind)
        refresh_ms = min(step.ms for step, kind in steady if kind)
        position, samples = stepper.parts.index(self._part), [stepper.step() for _ in range(CALIBRATION_STEPS)]
        unprofiled_ms = min(sample.ms_of(position) for sample in samples)
        self._part.refresh_above_ms = unprofiled_ms + max(0.0, refresh_ms - plain_ms) / 2


def _numeric_settings(optimizer: Any) -> dict[str, int]:
    settings = vars(optimizer) | next(iter(getattr(optimizer, "param_groups", ())), {})
    return {str(name).lower(): value for name, value in settings.items() if type(value) is int and value > 1}


def _hints(optimizer: Any) -> tuple[tuple[str, int], int]:
    """Options whose names suggest a period or a late start. They only decide how long to watch."""
    settings = _numeric_settings(optimizer)
    starts = {name: value for name, value in settings.items() if _START_OPTION.search(name)}
    periods = {name: value for name, value in settings.items() if _PERIOD_OPTION.search(name) and name not in starts}
    return max(periods.items(), key=lambda item: item[1], default=("", 0)), 2 * max(starts.values(), default=0)
