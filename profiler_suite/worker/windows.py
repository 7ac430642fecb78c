"""A few steps of each kind under an instrument, between the timed turns."""

import contextlib
import dataclasses
from collections.abc import Iterator
from pathlib import Path

from profiler_suite.analysis.events.retiming import OpReading, read_steps
from profiler_suite.analysis.timing.line_readings import LineReading
from profiler_suite.errors import InputError
from profiler_suite.measure import pacing
from profiler_suite.preconditioners.scope import Scope
from profiler_suite.results.analysis import Sample
from profiler_suite.trace.scopes import OPTIMIZER_STEP, optimizer_steps, part_scope
from profiler_suite.worker.instruments.event_cost import measure_event_cost
from profiler_suite.worker.instruments.line_probe import LineProbe
from profiler_suite.worker.instruments.own_code import OwnCode
from profiler_suite.worker.instruments.profiler import new_profile, set_recording, stop_and_read
from profiler_suite.worker.parts import Part
from profiler_suite.worker.stepper import Observer, Stepper

WHOLE_STEP = f"{OPTIMIZER_STEP}profsuite"
TRACED_TIMEOUT_FACTOR = 20  # the tracer can slow plain Python this many times


def observed_steps(
    stepper: Stepper, observer: Observer, plain_wanted: int, every_step: bool = False
) -> Iterator[Sample]:
    """Unless `every_step` is wanted, those that only lead up to a refresh go unobserved."""
    samples = list[Sample]()
    schedules = stepper.schedules
    while not pacing.window_is_complete(samples, schedules, plain_wanted):
        for position in pacing.parts_to_skip(samples, schedules, plain_wanted):
            stepper.parts[position].skip_to_refresh()
        is_wanted = every_step or pacing.is_worth_observing(stepper.steps + 1, samples, schedules, plain_wanted)
        samples.append(stepper.step(observer if is_wanted else Observer(timeout_factor=observer.timeout_factor)))
        if is_wanted:
            yield samples[-1]


def with_part_scopes(stepper: Stepper, observer: Observer) -> Observer:
    def step_part(part: Part) -> None:
        with Scope(part_scope(stepper.parts.index(part))):
            part.step()

    return dataclasses.replace(observer, step_part=step_part) if len(stepper.parts) > 1 else observer


def light_window(stepper: Stepper, round_: int, plain_wanted: int | None) -> list[OpReading]:
    """Without shapes or memory, and only of the optimizer's step. On the CPU only."""
    profiler = new_profile(on_cuda=False, shapes=False, memory=False)

    @contextlib.contextmanager
    def recorded() -> Iterator[None]:
        set_recording(profiler, True)
        with Scope(WHOLE_STEP):
            yield
        set_recording(profiler, False)

    try:
        cost = measure_event_cost(full=False)
        profiler.start()
        set_recording(profiler, False)
        observer = with_part_scopes(stepper, Observer(step=recorded))
        samples = observed_steps(stepper, observer, plain_wanted) if plain_wanted else [stepper.step(observer)]
        kinds = [sample.due for sample in samples]
        stepper.heartbeat(None)
        set_recording(profiler, True)
        trace = stop_and_read(profiler)
    except InputError:  # a full disk
        return []
    steps = optimizer_steps(trace).get(WHOLE_STEP)
    if steps is None or len(steps) != len(kinds):  # the optimizer has used the profiler itself
        return []
    return read_steps(trace, steps, kinds, [round_] * len(kinds), cost)


class LineWindows:
    def __init__(self, stepper: Stepper) -> None:
        self._stepper = stepper
        on_cuda = stepper.device.type == "cuda"
        self._own = {part: OwnCode(part.optimizer, Path.cwd()) for part in stepper.parts}
        self._probes = {with_ops: LineProbe(with_ops, on_cuda) for with_ops in (False, True)}

    def take(self, round_: int, plain_wanted: int, with_ops: bool) -> list[LineReading]:
        probe = self._probes[with_ops]
        observer = Observer(
            step_part=lambda part: probe.run(self._own[part], part.step), timeout_factor=TRACED_TIMEOUT_FACTOR
        )
        return [probe.reading(round_, sample.due) for sample in observed_steps(self._stepper, observer, plain_wanted)]
