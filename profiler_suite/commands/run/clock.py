"""Stopwatches for a training loop, one for each kind of device."""

import time
from collections import deque
from typing import Any

import torch

from profiler_suite.analysis.timing.iterations import Activity
from profiler_suite.commands.run.totals import EndedIteration, IterationTotals
from profiler_suite.worker.instruments.device import synchronize

MAX_SYNCHRONIZED_STEPS = 300
MAX_PENDING_LAPS = 300


class Stopwatch:
    """Times laps on the CPU. It adds them to the totals in batches, which costs far less between cold caches."""

    is_accurate = True

    def __init__(self, totals: IterationTotals) -> None:
        self._totals = totals
        self._pending: deque[tuple[str | EndedIteration, Any]] = deque()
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
        """End an iteration."""
        self._pending.append((ended, None))

    def flush(self, wait: bool) -> None:
        """Add the laps that the device has finished to the totals, or with `wait` all of them."""
        while self._pending:
            label, mark = self._pending[0]
            if isinstance(label, EndedIteration):
                self._totals.end(label)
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
        event = torch.cuda.Event(enable_timing=True)
        event.record(torch.cuda.current_stream(self._device))
        return event

    def _ms_until(self, mark: Any) -> float | None:
        is_passed = mark.query() and self._last_read.query()
        return max(0.0, float(self._last_read.elapsed_time(mark))) if is_passed else None  # a stream may overtake

    def flush(self, wait: bool) -> None:
        if wait:
            synchronize(self._device)
        super().flush(wait)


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
    """Return the stopwatch that suits the devices of a loop's parameters."""
    devices = {device for device in devices if device.type not in ("cpu", "meta")}
    if not devices and torch.cuda.memory_allocated():  # an optimizer that is offloaded
        devices = {torch.device("cuda", torch.cuda.current_device())}
    if not devices:
        return Stopwatch(totals)
    is_one_gpu = len(devices) == 1 and next(iter(devices)).type == "cuda"
    return EventStopwatch(totals, *devices) if is_one_gpu else WaitingStopwatch(totals, devices)
