"""A stopwatch for a training loop, which sends each lap to the ledger."""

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
    """For the CPU. Laps are added up in batches, which costs far less than one by one between cold caches."""

    is_accurate = True

    def __init__(self, totals: IterationTotals) -> None:
        self._ledger = totals
        self._pending: deque[tuple[str | EndedIteration, Any]] = deque()
        self._last_read = self._mark()

    def _mark(self) -> Any:
        return time.perf_counter()

    def _ms_until(self, mark: Any) -> float | None:
        """None if the device has not come that far."""
        return float(mark - self._last_read) * 1000

    def note(self, label: str) -> None:
        self._pending.append((label, self._mark()))

    def lap(self, label: str) -> None:
        self.note(label)
        if len(self._pending) > MAX_PENDING_LAPS:
            self.flush(wait=False)
            self.note(Activity.OURS)

    def end(self, ended: EndedIteration) -> None:
        self._pending.append((ended, None))

    def flush(self, wait: bool) -> None:
        """Passes on the laps that a device has finished, or with `wait` all of them."""
        while self._pending:
            label, mark = self._pending[0]
            if isinstance(label, EndedIteration):
                self._ledger.end(label)
            elif (ms := self._ms_until(mark)) is not None:
                self._ledger.add(label, ms)
                self._last_read = mark
            else:
                return
            self._pending.popleft()


class EventStopwatch(Stopwatch):
    """For one CUDA device. Its events are read when it has passed them, so the loop never waits for us."""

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
    """For several devices, or one of another kind. Waiting slows the loop, so it stops after a while."""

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
    if not devices and torch.cuda.memory_allocated():  # an optimizer that is offloaded
        devices = {torch.device("cuda", torch.cuda.current_device())}
    if not devices:
        return Stopwatch(totals)
    is_one_gpu = len(devices) == 1 and next(iter(devices)).type == "cuda"
    return EventStopwatch(totals, *devices) if is_one_gpu else WaitingStopwatch(totals, devices)
