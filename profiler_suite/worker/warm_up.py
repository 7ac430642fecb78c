"""Bringing an optimizer to its steady state, and finding which of its steps refresh."""

import math
import re
import statistics
import time
from typing import Any

import torch

from profiler_suite.preconditioners.options import METHODS
from profiler_suite.protocol import WarmUp
from profiler_suite.results.analysis import Schedule
from profiler_suite.timing.periods import StepOps, classify_steps, periodic_spikes, schedule_of
from profiler_suite.worker.subject import Subject
from profiler_suite.workloads.targets import accepted_options, import_target

# Watching ends at the first of these (steps, seconds) that has passed in both, unless there is reason to go on.
ENOUGH_WATCHED = ((256, 0.0), (32, 1.5), (6, 8.0))
MAX_EXTENDED_S = 30.0
IRREGULAR_REFRESHES = 20
FIRST_WATCHED_STEP = 2
_PERIOD_OPTION = re.compile(
    r"(precond|refresh|update|inverse|root|comput|proj|eig).*(freq|steps|interval|period|gap|every)"
)
_START_OPTION = re.compile(r"start.*(step|precond)")
_REMEDY_OPTIONS = ("foreach", "fused", "precondition_frequency", "max_preconditioner_dim")


def warm_up(subject: Subject) -> WarmUp:
    step_ms, warnings = [subject.step().ms], list[str]()
    options, known = subject.options, subject.job.schedule
    if options is not None:
        if METHODS[subject.job.optimizer.preconditioner or ""]:
            period = options.precondition_frequency
            subject.schedule = Schedule(period=period, refresh_share=1 / period, steady_from=options.start_step)
        subject.schedule.source = "options"
        subject.optimizer.steps_taken = max(1, options.start_step - 2)
        step_ms += [subject.step().ms for _ in range(2)]
    elif known is not None and known.regular:
        step_ms += [subject.step().ms for _ in range(known.steady_from + known.period)]
        subject.schedule = known
    else:
        watched, warnings = _watch(subject)
        step_ms += [step.ms for step in watched]
    subject.check_parameters()
    return WarmUp(subject.schedule, step_ms, warnings, _remedy_settings(subject))


def _watch(subject: Subject) -> tuple[list[StepOps], list[str]]:
    stated, (hint_name, hint), start = subject.job.optimizer.period, *_hints(subject.optimizer)
    steps: list[StepOps] = []
    seconds: list[float] = []
    wanted = start + 2 * (stated or hint) + 2
    while True:
        began = time.perf_counter()
        steps.append(_watched_step(subject))
        seconds.append(time.perf_counter() - began)
        spent = sum(sorted(seconds)[:-2])  # not the steps that compiled
        out_of_time = spent > MAX_EXTENDED_S and not (stated and len(steps) <= start + stated)
        usual = any(len(steps) >= count and spent >= limit for count, limit in ENOUGH_WATCHED)
        if out_of_time or (len(steps) >= wanted and (usual or (stated and len(steps) >= 6))):
            schedule, refresh = _read_schedule(steps)
            wanted = _steps_wanted(schedule, len(steps)) if not stated else 0
            if out_of_time or len(steps) >= wanted:
                break
    warnings = []
    if stated:
        if schedule.known and schedule.refreshes_seen and schedule.period != stated:
            warnings.append(f"the stated period is {stated}, but the steps showed {schedule.period}; check it")
        _impose_period(schedule, stated, steps, refresh)
    elif not schedule.known:
        warnings.append(f"only one refresh in {schedule.watched_steps} steps, so the period is a guess; state period:")
    elif not schedule.refreshes_seen and hint > len(steps) / 2:
        warnings.append(f"{hint_name} is {hint}, too long to watch, so refreshes may be missing; state period: {hint}")
    subject.schedule = schedule
    if schedule.refresh_share and not schedule.regular:
        _calibrate_by_time(subject, steps[-len(refresh) :], refresh)
    return steps, warnings


def _watched_step(subject: Subject) -> StepOps:
    profile = torch.autograd.profiler.profile(use_kineto=True)
    ms = subject.step(around_step=lambda: profile).ms
    try:
        names = [event.name() for event in profile.kineto_results.events() if not event.is_user_annotation()]  # type: ignore[union-attr]
    except AttributeError:  # the quick way is private to torch
        names = [event.name for event in profile.function_events if "::" in event.name]
    return StepOps(frozenset(names), len(names), ms)


def _read_schedule(steps: list[StepOps]) -> tuple[Schedule, list[bool]]:
    first, refresh = classify_steps(steps)
    odd = [index for index in range(first, len(steps)) if refresh[index]]
    if odd and len(odd) <= 2 and len(steps) >= 4 * (odd[-1] + FIRST_WATCHED_STEP):
        first = odd[-1] + 1  # it never came back, so it was late set-up or a recompilation
    refresh = refresh[first:]
    by_time = not any(refresh)
    if by_time:
        refresh = periodic_spikes([step.ms for step in steps[first:]])
    schedule = schedule_of(refresh, first + FIRST_WATCHED_STEP)
    schedule.source = "time" if by_time and any(refresh) else "ops"
    return schedule, refresh


def _steps_wanted(schedule: Schedule, watched: int) -> int:
    if not schedule.refreshes_seen or (schedule.regular and schedule.refreshes_seen >= 3):
        return 0
    if not schedule.regular and schedule.refreshes_seen >= IRREGULAR_REFRESHES:
        return 0
    return math.ceil(1.25 * watched) if watched < 5000 else 0


def _impose_period(schedule: Schedule, period: int, steps: list[StepOps], refresh: list[bool]) -> None:
    numbered = list(enumerate(steps, FIRST_WATCHED_STEP))[-len(refresh) :]
    seen = [number for (number, _), flag in zip(numbered, refresh, strict=True) if flag]
    if not seen:
        by_offset = [[step.ms for number, step in numbered if number % period == offset] for offset in range(period)]
        seen = [max(range(period), key=lambda offset: min(by_offset[offset], default=0))]
    schedule.period, schedule.offset, schedule.source = period, seen[-1] % period, "stated"
    schedule.refresh_share = 1 / period if period > 1 else 0
    schedule.regular = schedule.known = True


def _calibrate_by_time(subject: Subject, steps: list[StepOps], refresh: list[bool]) -> None:
    """Timed steps run with no profiler, so an irregular refresh can be told only by how long it takes."""
    plain_ms = statistics.median(step.ms for step, flag in zip(steps, refresh, strict=True) if not flag)
    refresh_ms = min(step.ms for step, flag in zip(steps, refresh, strict=True) if flag)
    unprofiled_ms = min(subject.step().ms for _ in range(8))
    subject.refresh_above_ms = unprofiled_ms + max(0.0, refresh_ms - plain_ms) / 2


def _numeric_settings(optimizer: Any) -> dict[str, int]:
    settings = vars(optimizer) | next(iter(getattr(optimizer, "param_groups", ())), {})
    return {str(name).lower(): value for name, value in settings.items() if type(value) is int and value > 1}


def _hints(optimizer: Any) -> tuple[tuple[str, int], int]:
    """Options whose names suggest a period or a late start. They only decide how long to watch."""
    settings = _numeric_settings(optimizer)
    starts = {name: value for name, value in settings.items() if _START_OPTION.search(name)}
    periods = {name: value for name, value in settings.items() if _PERIOD_OPTION.search(name) and name not in starts}
    return max(periods.items(), key=lambda item: item[1], default=("", 0)), 2 * max(starts.values(), default=0)


def _remedy_settings(subject: Subject) -> dict[str, Any]:
    spec = subject.job.optimizer
    if spec.target is None:
        return {}
    defaults = accepted_options(import_target(spec.target)) or {}
    given = getattr(subject.optimizer, "defaults", {}) | spec.options
    named = {name: given.get(name, defaults.get(name)) for name in _REMEDY_OPTIONS if name in defaults | given}
    if subject.device.type == "cuda" and named.get("foreach", False) is None:
        named["foreach"] = True  # torch's default there
    return {name: value for name, value in named.items() if value is None or isinstance(value, int)}
