"""Taking one step at a time: new gradients, then each part of the optimizer, timed."""

import contextlib
import functools
import math
import time
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import msgspec
import psutil
import torch

from profiler_suite.measure.pacing import Clock
from profiler_suite.measure.protocol import Job
from profiler_suite.results.analysis import Sample, Schedule
from profiler_suite.worker.instruments.device import LapTimer, SpeedProbe, cache_flusher, time_ms
from profiler_suite.worker.instruments.state_counter import fingerprint
from profiler_suite.worker.parts import Part
from profiler_suite.worker.workloads.gradients import Workload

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


class Stepper:
    def __init__(
        self,
        job: Job,
        workload: Workload,
        parts: Sequence[Part],
        device: torch.device,
        heartbeat: SendHeartbeat = lambda limit_s: None,
        clock: Clock = time.perf_counter,
    ) -> None:
        self.job = job
        self.workload = workload
        self.parts = parts
        self.device = device
        self.heartbeat = heartbeat
        self.clock = clock
        self.steps = 0
        self.probe = SpeedProbe(device)
        is_cold = job.config.measure.cache == "cold"
        self._flush = cache_flusher(device, job.workload_info.environment.cache_bytes) if is_cold else None
        self._fingerprint = fingerprint(workload.params)
        self._moved, self._finite = False, True
        self._excluded_bytes = 0

    @property
    def schedules(self) -> list[Schedule]:
        """Of every part. A sample's `due` holds positions in this list."""
        return [msgspec.structs.replace(one, part=n) for n, part in enumerate(self.parts) for one in part.schedules]

    def step(self, observer: Observer = UNOBSERVED) -> Sample:
        self.heartbeat(observer.timeout_factor * self.job.config.measure.timeout_s)
        workload = self.workload
        forward_backward_ms = None
        with observer.set_up():
            workload.refill()
            if self._flush and not workload.has_passes:
                self._flush()
        with observer.iteration():
            if workload.has_passes:
                forward_backward_ms = time_ms(workload.forward_backward, self.device, self.clock)
                workload.note_gradients()
                if self._flush:
                    with observer.set_up():
                        self._flush()
            ms, part_ms = self._time_parts(observer)
        if workload.has_passes:
            with observer.set_up():
                self._compare_parameters()  # before the next refill restores them
        self.steps += 1
        due = self._due(part_ms or [ms])
        return Sample(self.steps, ms, bool(due), forward_backward_ms, part_ms, due)

    def _time_parts(self, observer: Observer) -> tuple[float, list[float] | None]:
        takers = [functools.partial(observer.step_part, p) if observer.step_part else p.step for p in self.parts]
        laps = LapTimer(self.device, self.clock)

        def take_all() -> None:
            laps.mark()
            for take in takers:
                take()
                laps.mark()

        work = takers[0] if len(takers) == 1 else take_all

        def observed() -> None:
            assert observer.step is not None
            with observer.step():
                work()

        return time_ms(observed if observer.step else work, self.device, self.clock), laps.lengths_ms() or None

    def _due(self, part_ms: list[float]) -> tuple[int, ...]:
        due = list[int]()
        earlier = 0
        for part, ms in zip(self.parts, part_ms, strict=True):
            due += [earlier + index for index in part.refreshed(self.steps, ms)]
            earlier += len(part.schedules)
        return tuple(due)

    def resident_bytes(self) -> int:
        return int(psutil.Process().memory_info().rss) - self._excluded_bytes

    @contextlib.contextmanager
    def excluding_memory_growth(self) -> Iterator[None]:
        """The process grows a little with every profile, which is no leak of the optimizer's."""
        before = self.resident_bytes()
        yield
        self._excluded_bytes += self.resident_bytes() - before

    def _compare_parameters(self) -> list[float]:
        current = fingerprint(self.workload.params)
        self._moved |= current != self._fingerprint
        self._finite &= all(map(math.isfinite, current))
        return current

    def check_parameters(self) -> tuple[bool, bool]:
        """Whether the parameters have moved since the last check, and whether they have always been finite."""
        current = self._compare_parameters()
        if not self.workload.has_passes:
            self._fingerprint = current
        moved = self._moved
        self._moved = False
        return moved, self._finite
