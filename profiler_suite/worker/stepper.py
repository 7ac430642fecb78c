"""Timing steps: new gradients, and then each part of the optimizer. A turn is a few such steps."""

import contextlib
import functools
import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any

import msgspec
import torch

from profiler_suite import processes
from profiler_suite.measure.pacing import Clock, parts_to_skip, turn_is_over, turn_plain_steps
from profiler_suite.measure.protocol import Job
from profiler_suite.results.analysis import Sample, Schedule, Turn
from profiler_suite.worker.instruments.core_wait import CoreWait, load_beside_ranks
from profiler_suite.worker.instruments.device import LapTimer, SpeedProbe, cache_flusher, time_ms
from profiler_suite.worker.instruments.state_counter import fingerprint, live_tensors, storages
from profiler_suite.worker.parts import Part
from profiler_suite.worker.rank_group import RankGroup
from profiler_suite.worker.workloads.gradients import BuiltWorkload

Around = Callable[[], contextlib.AbstractContextManager[Any]]
SendHeartbeat = Callable[[float | None], None]  # with the seconds until the next; None for set-up


@dataclass(frozen=True)
class Observer:
    """What a profiler puts around each piece of an iteration. The timer's waits for the device stay outside `step`."""

    iteration: Around = contextlib.nullcontext
    set_up: Around = contextlib.nullcontext
    step: Around | None = None
    step_part: Callable[[Part], None] | None = None
    timeout_factor: float = 1  # how many times the usual limit a step may take


UNOBSERVED = Observer()


@dataclass(eq=False)
class Stepper:
    """Takes and times the steps of one job's optimizers on its workload.

    Ranks must take the same steps, so whatever decides on steps is the same on all: `step`'s result, and `now`.
    """

    job: Job
    workload: BuiltWorkload
    parts: Sequence[Part]
    device: torch.device
    heartbeat: SendHeartbeat
    clock: Clock
    ranks: RankGroup = field(default_factory=RankGroup)
    steps: int = 0

    def __post_init__(self) -> None:
        self.probe = SpeedProbe(self.device)
        is_cold = self.job.config.measure.cache == "cold"
        self._flush = cache_flusher(self.device, self.job.workload_info.environment.cache_bytes) if is_cold else None
        self.shares = [part.share for part in self.parts if part.share]
        shards = (param for share in self.shares for param in share.params)
        self.tensors = list({id(param): param for param in (*self.workload.params, *shards)}.values())
        self._fingerprint = fingerprint(self.tensors)
        self._core_wait = CoreWait(of_rank=self.ranks.place.ranks > 1)
        self._other_load = 1.0 if self.ranks.place.ranks == 1 else 0.0  # in cores, during the last turn
        self._moved = False
        self._finite = True
        self._excluded_bytes = 0

    @property
    def schedules(self) -> list[Schedule]:
        """The refresh schedules of all parts. A sample's `due` holds positions in this list."""
        return [
            msgspec.structs.replace(schedule, part=position)
            for position, part in enumerate(self.parts)
            for schedule in part.schedules
        ]

    def now(self) -> float:
        return self.ranks.exchange(self.clock())[0]

    def step(self, observer: Observer = UNOBSERVED) -> Sample:
        """Make new gradients, and time one step of the optimizer. Return the slowest rank's times; see `own_sample`."""
        self.heartbeat(observer.timeout_factor * self.job.config.measure.timeout_s)
        workload = self.workload
        forward_backward_ms, passes_waited_ms = None, 0.0
        with observer.set_up():
            workload.refill()
            if self._flush and not workload.has_passes:
                self._flush()
        with observer.iteration():
            if workload.has_passes:
                self._core_wait.lap_ms()
                forward_backward_ms = time_ms(workload.forward_backward, self.device, self.clock)
                passes_waited_ms = min(forward_backward_ms, self._core_wait.lap_ms())
                workload.note_gradients()
                if self._flush:
                    with observer.set_up():
                        self._flush()
            if self.shares:
                with observer.set_up():
                    for share in self.shares:
                        share.refill()
            self.ranks.exchange(None)  # all start together, as they do once gradients are reduced
            self._core_wait.lap_ms()
            ms, part_ms = self._time_parts(observer)
            waited_ms = min(ms, self._core_wait.lap_ms())
        own = Sample(self.steps + 1, ms, False, forward_backward_ms, part_ms, (), waited_ms, passes_waited_ms)
        by_rank = self.ranks.exchange(own)
        own.waited_ms = min(ms, longest_ms := max(each.waited_ms for each in by_rank))  # it waits for one that waits
        sample = self._waiting_for_others(max(by_rank, key=lambda each: each.ms), longest_ms)
        if workload.has_passes:
            with observer.set_up():
                self._compare_parameters()  # before the next refill restores them
        self.steps += 1
        own.due = sample.due = self._due(sample)
        own.refresh = sample.refresh = bool(sample.due)
        self.own_sample = own
        return sample

    def _waiting_for_others(self, sample: Sample, waited_ms: float) -> Sample:
        """Give a sample no more of a wait than other work can have caused. Ranks also wait for their collectives."""
        return msgspec.structs.replace(sample, waited_ms=min(waited_ms, sample.ms * self._other_load))

    @contextlib.contextmanager
    def keeping_samples(self) -> Iterator[list[Sample]]:
        """Yield a list for this rank's own samples of a turn. Only a whole turn is long enough to show other work."""
        samples = list[Sample]()
        place = self.ranks.place
        if place.ranks == 1:
            yield samples
            return
        before = self.ranks.exchange(self._core_wait.use(machine := place.rank - place.local_rank))
        yield samples
        self._other_load = load_beside_ranks(before, self.ranks.exchange(self._core_wait.use(machine)))
        samples[:] = [self._waiting_for_others(sample, sample.waited_ms) for sample in samples]

    def step_behind_passes(self) -> Sample:
        """Take an iteration with no wait for the device before the step, and time what the step adds on its clock.

        As in training, the host then launches the step while the device is still in the backward pass.
        """
        self.heartbeat(self.job.config.measure.timeout_s)
        self.workload.refill()
        laps = LapTimer(self.device, self.clock)

        def iteration() -> None:
            self.workload.forward_backward()
            laps.mark()
            for part in self.parts:
                part.step()
                laps.mark()

        iteration_ms = time_ms(iteration, self.device, self.clock)
        self._compare_parameters()
        self.steps += 1
        ms = sum(part_ms := laps.lengths_ms())
        self.own_sample = sample = Sample(self.steps, ms, False, iteration_ms - ms, part_ms if part_ms[1:] else None)
        sample.due = self._due(sample)
        sample.refresh = bool(sample.due)
        return sample

    def _time_parts(self, observer: Observer) -> tuple[float, list[float] | None]:
        """Step every part. Return the whole time and, if there are several parts, each one's."""
        step_part = observer.step_part
        part_steps = [functools.partial(step_part, part) if step_part else part.step for part in self.parts]
        laps = LapTimer(self.device, self.clock)

        def step_all() -> None:
            laps.mark()
            for part_step in part_steps:
                part_step()
                laps.mark()

        work = part_steps[0] if len(part_steps) == 1 else step_all

        def observed() -> None:
            assert observer.step is not None
            with observer.step():
                work()

        return time_ms(observed if observer.step else work, self.device, self.clock), laps.lengths_ms() or None

    def _due(self, sample: Sample) -> tuple[int, ...]:
        """Return the positions of the schedules that refreshed in the step just taken."""
        due = list[int]()
        earlier = 0
        for position, part in enumerate(self.parts):
            due += [earlier + index for index in part.refreshed(self.steps, sample.running_ms_of(position))]
            earlier += len(part.schedules)
        return tuple(due)

    def heap_bytes(self) -> int:
        return processes.heap_bytes() - self._excluded_bytes

    @contextlib.contextmanager
    def excluding_memory_growth(self) -> Iterator[None]:
        """Leave growth meanwhile out of `heap_bytes`: a profile's is no leak of the optimizer's."""
        before = self.heap_bytes()
        yield
        self._excluded_bytes += self.heap_bytes() - before

    def _compare_parameters(self) -> list[float]:
        current = fingerprint(self.tensors)
        self._moved |= current != self._fingerprint
        self._finite &= all(map(math.isfinite, current))
        return current

    def check_parameters(self) -> tuple[bool, bool]:
        """Return whether the parameters have moved since the last check, and have always been finite."""
        current = self._compare_parameters()
        if not self.workload.has_passes:
            self._fingerprint = current
        moved = self._moved
        self._moved = False
        return moved, self._finite


def take_turn(stepper: Stepper, behind_passes: bool = False) -> Turn:
    """Time a few plain steps and each refresh, with no profiler."""
    probe_ms = stepper.probe()
    began = stepper.now()
    schedules = stepper.schedules
    step = stepper.step_behind_passes if behind_passes else stepper.step
    samples = list[Sample]()
    with stepper.keeping_samples() as own_samples:
        while not (samples and turn_is_over(samples, schedules, stepper.now() - began)):
            for position in parts_to_skip(samples, schedules, turn_plain_steps(samples, schedules)):
                stepper.parts[position].skip_to_refresh()
            samples.append(step())
            own_samples.append(stepper.own_sample)
    probe_ms = (probe_ms + stepper.probe()) / 2
    for position, part in enumerate(stepper.parts):
        part.learn_from([(sample.step, sample.running_ms_of(position)) for sample in samples])
    moved, finite = zip(*stepper.ranks.exchange(stepper.check_parameters()), strict=True)
    return Turn(
        samples=own_samples,
        probe_ms=probe_ms,
        live_bytes=_live_bytes(stepper.device),
        heap_bytes=stepper.heap_bytes(),
        moved=any(moved),
        finite=all(finite),
    )


def _live_bytes(device: torch.device) -> int:
    if device.type == "cuda":
        return torch.cuda.memory_allocated(device)
    # Views repeat a storage thousands of times in a stacked optimizer.
    distinct = {}
    for tensor in live_tensors():
        base = getattr(tensor, "_base", None)
        viewed = tensor if base is None else base
        distinct[id(viewed)] = viewed
    return sum(storages(distinct.values()).values())
