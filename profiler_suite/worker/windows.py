"""Windows: a few steps of each kind under the profiler or the line tracer."""

import contextlib
import dataclasses
import functools
import math
import sys
from collections import Counter
from collections.abc import Iterator
from pathlib import Path

import msgspec
import torch
from torch.profiler import profile, record_function

from profiler_suite.analysis.events.communication import with_waits_as_ops
from profiler_suite.analysis.events.unprofiled import OpReading, read_steps
from profiler_suite.analysis.timing.readings import LineReading
from profiler_suite.analysis.timing.step_times import StepTimes
from profiler_suite.errors import InputError
from profiler_suite.measure import pacing
from profiler_suite.measure.protocol import ProfiledSteps
from profiler_suite.preconditioners.scope import Scope
from profiler_suite.results.analysis import Sample, Schedule, Turn
from profiler_suite.text import slug
from profiler_suite.trace.categories import STEP_MARKER
from profiler_suite.trace.metadata import METADATA_KEY, Recorded
from profiler_suite.trace.reader import read_trace
from profiler_suite.trace.scopes import OPTIMIZER_STEP, optimizer_steps, part_scope, scope_of
from profiler_suite.worker.instruments.event_cost import measure_event_cost
from profiler_suite.worker.instruments.line_probe import LineProbe
from profiler_suite.worker.instruments.op_counts import counting_ops
from profiler_suite.worker.instruments.optimizer_code import OptimizerCode
from profiler_suite.worker.instruments.profiler import (
    is_compiled,
    new_profile,
    set_recording,
    start_light_profile,
    start_profile,
    stop_and_export,
    stop_and_read,
    unrecorded,
)
from profiler_suite.worker.instruments.subclass import subclass_of
from profiler_suite.worker.parts import ForeignPart, Part
from profiler_suite.worker.stepper import Observer, Stepper

WHOLE_STEP = f"{OPTIMIZER_STEP}profsuite"
TRACED_TIMEOUT_FACTOR = 20  # the tracer can slow plain Python this many times
MAX_WINDOWS = 3  # to choose the stored trace from
RETRY_ABOVE_RATIO = 1.25
USUAL_PROFILER_MS = 1.0  # added to a short step by recording its shapes and memory
RETRY_WITHIN_S = 0.3


def _plain_wanted(stepper: Stepper, unprofiled_ms: float) -> int:
    return pacing.window_plain_steps(stepper.schedules, len(stepper.workload.params), unprofiled_ms)


def _observed_steps(
    stepper: Stepper, observer: Observer, plain_wanted: int, every_step: bool = False
) -> Iterator[Sample]:
    """Yield a window's observed steps. Unless `every_step`, those that only lead up to a refresh go unobserved."""
    samples = list[Sample]()
    schedules = stepper.schedules
    while not pacing.window_is_complete(samples, schedules, plain_wanted):
        for position in pacing.parts_to_skip(samples, schedules, plain_wanted):
            stepper.parts[position].skip_to_refresh()
        is_wanted = every_step or pacing.is_worth_observing(stepper.steps + 1, samples, schedules, plain_wanted)
        samples.append(stepper.step(observer if is_wanted else Observer(timeout_factor=observer.timeout_factor)))
        if is_wanted:
            yield samples[-1]


def _with_part_scopes(stepper: Stepper, observer: Observer) -> Observer:
    """Make an observer put each part of a split optimizer in a profiler scope of its own."""

    def step_part(part: Part) -> None:
        with Scope(part_scope(stepper.parts.index(part))):
            part.step()

    return dataclasses.replace(observer, step_part=step_part) if len(stepper.parts) > 1 else observer


def light_window(stepper: Stepper, round_: int, unprofiled_ms: float | None) -> list[OpReading]:
    """Profile a window on the CPU, without shapes, memory or the passes. With no step time, it is one step."""

    @contextlib.contextmanager
    def recorded() -> Iterator[None]:
        set_recording(profiler, True)
        with Scope(WHOLE_STEP):
            yield
        set_recording(profiler, False)

    try:
        cost = measure_event_cost(full=False)
        profiler = start_light_profile()
        set_recording(profiler, False)
        observer = _with_part_scopes(stepper, Observer(step=recorded))
        if unprofiled_ms:
            samples = list(_observed_steps(stepper, observer, _plain_wanted(stepper, unprofiled_ms)))
        else:
            samples = [stepper.step(observer)]
        stepper.heartbeat(None)
        set_recording(profiler, True)
        trace = with_waits_as_ops(stop_and_read(profiler))
    except InputError:  # a full disk
        return []
    steps = optimizer_steps(trace).get(WHOLE_STEP)
    if steps is None or len(steps) != len(samples):  # the optimizer has used the profiler itself
        return []
    readings = read_steps(trace, steps, [sample.due for sample in samples], [round_] * len(samples), cost)
    return [
        dataclasses.replace(reading, is_disturbed=sample.is_disturbed)
        for reading, sample in zip(readings, samples, strict=True)
    ]


def count_calls(stepper: Stepper) -> tuple[int, float]:
    """Take a step with no profiler session, and return its op calls and its time."""
    calls = Counter[str]()

    @contextlib.contextmanager
    def counting() -> Iterator[None]:
        with counting_ops() as ops:
            yield
        calls.update(ops)

    ms = stepper.step(Observer(step=counting)).ms
    return calls.total(), ms


class LineWindows:
    """Takes windows under the line tracer, which it keeps from one to the next."""

    def __init__(self, stepper: Stepper) -> None:
        self._stepper = stepper
        on_cuda = stepper.device.type == "cuda"
        self._own_code = {part: OptimizerCode(part.optimizer, Path.cwd()) for part in stepper.parts}
        self._probes = {with_ops: LineProbe(with_ops, on_cuda) for with_ops in (False, True)}

    def take(self, round_: int, unprofiled_ms: float, with_ops: bool) -> list[LineReading]:
        on_cpu = self._stepper.device.type == "cpu"
        plain_wanted = 1 if with_ops and on_cpu else _plain_wanted(self._stepper, unprofiled_ms)
        probe = self._probes[with_ops]
        observer = Observer(
            step_part=lambda part: part.step(functools.partial(probe.run, self._own_code[part])),
            timeout_factor=TRACED_TIMEOUT_FACTOR,
        )
        return [
            dataclasses.replace(probe.reading(round_, sample.due), is_disturbed=on_cpu and sample.is_disturbed)
            for sample in _observed_steps(self._stepper, observer, plain_wanted)
        ]


def record_trace(stepper: Stepper, path: Path, unprofiled_ms: float, shapes: bool) -> ProfiledSteps:
    """Write the stored trace: a few steps of each kind, with memory and, if wanted, shapes.

    A window that lacks an irregular refresh is recorded again. So is one that a noisy moment has slowed, if that is
    cheap, and the fastest is kept. But not on CUDA, where noise does not slow kernels and a session may lose some.
    """
    began = stepper.now()
    best_ms = math.inf
    schedules = stepper.schedules
    profiled = ProfiledSteps()
    for _ in range(MAX_WINDOWS):
        profiler, samples = record_window(stepper, unprofiled_ms, shapes)
        (window_ms,) = _times_of(samples, schedules).by_round()
        stepper.heartbeat(None)
        if window_ms < best_ms:
            if problem := next(filter(None, stepper.ranks.exchange(export_problem(profiler, path))), None):
                return profiled if profiled.samples else ProfiledSteps(problem=problem)
            profiled.samples = samples
            if all(stepper.ranks.exchange(_lacks_irregular_refresh(path, schedules))):
                continue
            best_ms = window_ms
        else:
            profiler.stop()
        may_improve = stepper.device.type == "cpu" and all(schedule.regular for schedule in schedules)
        is_usual = best_ms < RETRY_ABOVE_RATIO * unprofiled_ms + USUAL_PROFILER_MS
        if not may_improve or is_usual or stepper.now() - began > RETRY_WITHIN_S:
            break
    return profiled


def export_problem(profiler: profile, path: Path) -> str | None:
    """Stop a profile and write its trace. Return why it could not be written, if so."""
    try:
        stop_and_export(profiler, path)
    except InputError as error:
        return str(error)
    return None


def _lacks_irregular_refresh(path: Path, schedules: list[Schedule]) -> bool:
    if not any(schedule.ops for schedule in schedules):
        return False
    names = read_trace(path, parts=1).names
    return any(schedule.ops and not schedule.is_shown_by(names) for schedule in schedules)


def _times_of(samples: list[Sample], schedules: list[Schedule]) -> StepTimes:
    return StepTimes([Turn(samples=samples, probe_ms=0)], schedules)


def record_window(stepper: Stepper, unprofiled_ms: float, shapes: bool) -> tuple[profile, list[Sample]]:
    """Record a window for the stored trace. Return its profile, which is still running, and its steps."""
    on_cuda = stepper.device.type == "cuda"
    plain_wanted = _plain_wanted(stepper, unprofiled_ms)
    _lead_in(stepper, plain_wanted, on_cuda)

    scope = _whole_scope(stepper)
    profiler = start_profile(on_cuda, shapes)
    observer = Observer(
        iteration=lambda: record_function(f"{STEP_MARKER}{stepper.steps + 1}"),
        set_up=lambda: unrecorded(profiler, on_cuda),
        step=(lambda: record_function(scope)) if scope else None,
    )
    threads = sys.modules.get("profiler_suite.preconditioners.threads")  # a gate may have replaced or unloaded it
    with threads.unshared_refreshes() if threads else contextlib.nullcontext():
        samples = list(_observed_steps(stepper, _with_part_scopes(stepper, observer), plain_wanted, every_step=True))
    recorded = Recorded(
        schedules=stepper.schedules,
        kinds=[sample.due for sample in samples],
        costliest=_times_of(samples, stepper.schedules).costliest_refresh() or 0,
        whole_step=scope if len(stepper.parts) > 1 else None,
        ceilings=stepper.job.workload_info.ceilings,
        subclass=next(filter(None, (subclass_of(part.optimizer) for part in stepper.parts)), None),
    )
    profiler.add_metadata_json(METADATA_KEY, msgspec.json.encode(recorded).decode())
    return profiler, samples


def _lead_in(stepper: Stepper, plain_wanted: int, on_cuda: bool) -> None:
    """Take steps under a profiler whose record is dropped.

    They warm the profiler up. And on the CPU it reports only frees of tensors that it saw being made, so a foreign
    optimizer, which may replace its state at a refresh, goes through a whole period here. The window then ends on one.
    """
    with new_profile(on_cuda), record_function("warm-up"):
        stepper.probe()
    schedules = [schedule for part in stepper.parts if isinstance(part, ForeignPart) for schedule in part.schedules]
    longest = max(schedules, key=lambda schedule: schedule.period, default=None)
    remaining = longest.period if longest else 0
    if longest and longest.regular and longest.period > 1:
        through_refresh = (longest.offset - stepper.steps - 1) % longest.period + 1
        remaining = through_refresh + max(0, longest.period - 1 - plain_wanted)
    for _ in range(remaining):
        with contextlib.nullcontext() if on_cuda else new_profile(on_cuda=False, shapes=False):
            stepper.step()


def _whole_scope(stepper: Stepper) -> str | None:
    """Name a scope for the whole step, unless torch adds one, as for a single optimizer that ran its constructor."""
    if len(stepper.parts) > 1:
        return f"{OPTIMIZER_STEP}{slug(stepper.job.optimizer.name)}.step"
    optimizer = stepper.parts[0].optimizer
    is_hooked = isinstance(optimizer, torch.optim.Optimizer) and getattr(type(optimizer).step, "hooked", False)
    if (
        is_hooked
        and not (stepper.parts[0].gradient_hooks or stepper.parts[0].share)
        and not is_compiled(optimizer.step)
        and "step" not in vars(optimizer)
    ):
        return None
    return scope_of(optimizer)
