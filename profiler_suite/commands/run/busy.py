"""How long a training loop's threads waited for a core, and whether the job's own processes kept them waiting."""

import contextlib
import os
import statistics
import time

import psutil

from profiler_suite.results.common import DISTURBED_SHARE, is_disturbed
from profiler_suite.worker.instruments.core_wait import CoreWait

MIN_LAP_S = 0.05
LAP_COST_SHARE = 0.002  # with many threads and cores, laps become rarer


class LoopWaits:
    """Measures the wait for a core over each profiled iteration, and over a few timed ones at a time."""

    def __init__(self, rank: int | None) -> None:
        self._timer = CoreWait()
        self._began_s = self._due_s = time.perf_counter()
        self._timed_ms = self._waited_ms = 0.0
        self._window_shares: list[float] = []
        is_launched = "TORCHELASTIC_RUN_ID" in os.environ or bool(rank)
        self._job = os.getppid() if is_launched else os.getpid()
        self._cpu_before: tuple[float, float] | None = None
        self._rivals_s: tuple[float, float] | None = None

    def is_due(self) -> bool:
        return time.perf_counter() > self._due_s

    def lap(self, is_timed: bool, is_in_window: bool = False) -> bool:
        """Return whether the time since the last lap was disturbed."""
        now_s = time.perf_counter()
        ms = max(1e-6, (now_s - self._began_s) * 1000)
        waited_ms = 0.0
        with contextlib.suppress(OSError, ValueError, psutil.Error):
            waited_ms = min(ms, self._timer.lap_ms())
        self._began_s = time.perf_counter()
        self._due_s = self._began_s + max(MIN_LAP_S, (self._began_s - now_s) / LAP_COST_SHARE)
        if is_timed:
            self._timed_ms += ms
            self._waited_ms += waited_ms
        if is_in_window:
            self._window_shares.append(waited_ms / ms * is_disturbed(ms, waited_ms))
        return is_disturbed(ms, waited_ms)

    @property
    def timed_share(self) -> float:
        return self._waited_ms / self._timed_ms if self._timed_ms else 0.0

    @property
    def window_share(self) -> float:
        """The wait of a typical profiled iteration, since each op's time is the typical one."""
        return statistics.median(self._window_shares or [0.0])

    def note_rivals(self) -> None:
        """Read who has used our cores. The first call is the start, and a later one counts from there."""
        if self._cpu_before is not None and max(self.timed_share, self.window_share) <= DISTURBED_SHARE:
            return
        with contextlib.suppress(OSError, AttributeError, psutil.Error):  # only Linux counts the wait
            job_s, others_s = self._cpu_times()
            self._cpu_before = before = self._cpu_before or (job_s, others_s)
            self._rivals_s = job_s - before[0], others_s - before[1]

    @property
    def is_jobs_own(self) -> bool:
        """Whether the job's other ranks and workers used the cores more than anything else did."""
        return self._rivals_s is not None and self._rivals_s[0] > max(0.0, self._rivals_s[1])

    def _cpu_times(self) -> tuple[float, float]:
        """Return the CPU time of the job's other processes, and of all else on our cores."""
        cores = os.sched_getaffinity(0)
        ours = [times for core, times in enumerate(psutil.cpu_times(percpu=True)) if core in cores]
        used_s = sum(times.user + times.nice + times.system for times in ours)
        root = psutil.Process(self._job)
        job_s = 0.0
        for process in (root, *root.children(recursive=True)):
            with contextlib.suppress(psutil.Error):
                job_s += sum(process.cpu_times()[:4])  # with the children that have ended
        return job_s - time.process_time(), used_s - job_s
