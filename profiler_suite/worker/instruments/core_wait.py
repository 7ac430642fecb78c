"""How long this process's computing threads were ready to run and had no core. Linux counts that for each thread."""

import contextlib
import math
import operator
import os
import time
from collections import defaultdict
from typing import NamedTuple

import psutil

from profiler_suite.trace.tree import NS_PER_MS

IGNORE_VARIABLE = "PROFSUITE_IGNORE_BUSY"
WAKE_UP_MS = 0.05  # even on an idle machine, a thread takes up to this long to get its core
IDLE_RESOLUTION_MS = 10  # of a core's idle time
RIVAL_SHARE = 0.25  # a thread that wanted a core for less than this share of a wait cannot have caused it


class ThreadTimes(NamedTuple):
    """A thread's time on a core and in the run queue, and how often it got a core."""

    running_ms: float
    waiting_ms: float
    slices: float


def longest_wait_ms(threads: list[ThreadTimes], cores: int, others_ms: float) -> float:
    """Return the longest wait that other processes caused. They ran for `others_ms` on the same cores."""
    wait_ms = max([0.0, *(thread.waiting_ms - WAKE_UP_MS * thread.slices for thread in threads)])
    rivals = sum(thread.running_ms + thread.waiting_ms > RIVAL_SHARE * wait_ms for thread in threads)
    if rivals <= cores:
        return wait_ms
    # With more threads than cores, as when two pools meet, they also wait for each other. That is the step's own cost.
    return min(wait_ms, _at_least(others_ms, cores))


def _at_least(others_ms: float, cores: int) -> float:
    return max(0.0, others_ms - IDLE_RESOLUTION_MS * math.sqrt(2 * cores))


class CoreUse(NamedTuple):
    """Running counts of a rank's cores. Those of one machine's ranks tell what else ran there."""

    machine: int
    cores: int
    clock_ms: float
    own_ms: float
    others_ms: float


def load_beside_ranks(before: list[CoreUse], after: list[CoreUse]) -> float:
    """Return the most cores that other work than the ranks' kept busy between two counts, on any of their machines."""
    laps = defaultdict(list)
    for then, now in zip(before, after, strict=True):
        laps[now.machine].append(CoreUse(*now[:2], *map(operator.sub, now[2:], then[2:])))
    return max(
        _at_least(first.others_ms - sum(lap.own_ms for lap in rest), first.cores) / first.clock_ms
        for first, *rest in laps.values()
    )


def _read(path: str) -> bytes:
    descriptor = os.open(path, os.O_RDONLY)  # several times as quick as `open`, and this runs beside every step
    try:
        return os.read(descriptor, 100)
    finally:
        os.close(descriptor)


class CoreWait:
    """A timer for the run-queue wait of the thread that waited longest, since the others then wait for it."""

    def __init__(self, of_rank: bool = False) -> None:
        """A rank's collectives count too, whoever they wait for. `load_beside_ranks` tells how far that was others."""
        self._of_rank = of_rank
        is_counted = os.access("/proc/self/schedstat", os.R_OK) and os.environ.get(IGNORE_VARIABLE) != "1"
        self._cores = os.sched_getaffinity(0) if is_counted else set()
        self._computes: dict[str, bool] = {}  # by thread
        self._threads: dict[str, ThreadTimes] = {}
        self._others_ms: float | None = None
        self.lap_ms()

    def lap_ms(self) -> float:
        """Return the wait since the last call, or 0 where the system does not count it."""
        if not self._cores:
            return 0.0
        before, others_before_ms = self._threads, self._others_ms
        self._threads = self._read_threads()
        cores = len(self._threads) if self._of_rank else len(self._cores)
        self._others_ms = self._read_others_ms() if len(self._threads) > cores else None
        laps = [
            ThreadTimes(*(now - then for now, then in zip(times, before[thread], strict=True)))
            for thread, times in self._threads.items()
            if thread in before
        ]
        others_ms = 0.0 if self._others_ms is None or others_before_ms is None else self._others_ms - others_before_ms
        return longest_wait_ms(laps, cores, others_ms)

    def use(self, machine: int) -> CoreUse:
        others_ms = self._read_others_ms() if self._cores else 0.0
        return CoreUse(machine, len(self._cores), 1000 * time.monotonic(), 1000 * time.process_time(), others_ms)

    def _read_threads(self) -> dict[str, ThreadTimes]:
        threads = {}
        for thread in os.listdir("/proc/self/task"):  # noqa: PTH208
            with contextlib.suppress(OSError):  # it has ended
                if thread not in self._computes:
                    # A pool's threads inherit the process's name. Those of gloo, CUDA and data loading have their own.
                    self._computes[thread] = _read(f"/proc/self/task/{thread}/comm") == _read("/proc/self/comm")
                if self._computes[thread] or self._of_rank:
                    running_ns, waiting_ns, slices = map(int, _read(f"/proc/self/task/{thread}/schedstat").split())
                    threads[thread] = ThreadTimes(running_ns / NS_PER_MS, waiting_ns / NS_PER_MS, slices)
        return threads

    def _read_others_ms(self) -> float:
        """Return a count of the time in which our cores were neither idle nor ours."""
        ours = [times for core, times in enumerate(psutil.cpu_times(percpu=True)) if core in self._cores]
        idle_s = sum(times.idle + times.iowait for times in ours)
        return 1000 * (len(ours) * time.monotonic() - idle_s - time.process_time())
