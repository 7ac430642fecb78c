"""What the benchmarks share. Each prints a markdown table, and exits with 1 if it misses a target."""

import contextlib
import statistics
import subprocess
import sys
import time
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass

import psutil

PROFSUITE = (sys.executable, "-m", "profiler_suite")
MEMORY_POLL_S = 0.05
POLL_REST_RATIO = 20  # reading large processes' shared pages would otherwise take one of the cores being measured
# One core's worth of other work. The first is like another job on a shared runner.
COMES_AND_GOES = """
import random, time
while True:
    until = time.monotonic() + random.uniform(0.2, 2)
    while time.monotonic() < until:
        bytes(8_000_000).count(1)
    time.sleep(random.uniform(0.2, 2))
"""
CONSTANT = "while True: pass"


@contextlib.contextmanager
def competing_load(program: str | None) -> Iterator[None]:
    process = subprocess.Popen([sys.executable, "-c", program]) if program else None
    try:
        yield
    finally:
        if process:
            process.kill()
            process.wait()


@dataclass(frozen=True)
class Usage:
    seconds: float
    megabytes: float


def run_process(command: Sequence[object], cwd: object = None, watch_memory: bool = False) -> Usage:
    """Wall time, and the peak memory of the whole process tree, with shared pages counted once where possible."""
    began, peak = time.perf_counter(), 0
    process = psutil.Popen(list(map(str, command)), cwd=cwd, stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL)
    while watch_memory and process.poll() is None:
        polled = time.perf_counter()
        try:
            members = [member.memory_full_info() for member in (process, *process.children(recursive=True))]
            peak = max(peak, sum(getattr(info, "pss", info.rss) for info in members))
        except psutil.Error:
            pass
        time.sleep(max(MEMORY_POLL_S, POLL_REST_RATIO * (time.perf_counter() - polled)))
    if code := process.wait():
        raise SystemExit(f"{' '.join(map(str, command))} exited with {code}")
    return Usage(time.perf_counter() - began, peak / 1e6)


def in_turns(contenders: dict[str, Callable[[], float]], rounds: int) -> dict[str, list[float]]:
    results: dict[str, list[float]] = {name: [] for name in contenders}
    for completed in range(rounds):
        for name in list(contenders)[:: -1 if completed % 2 else 1]:
            results[name].append(contenders[name]())
    return results


def median_ratio(top: Iterable[float], bottom: Iterable[float]) -> float:
    return statistics.median(a / b for a, b in zip(top, bottom, strict=True))


class Table:
    def __init__(self, *columns: str) -> None:
        self.missed = False
        print(f"| {' | '.join(columns)} |\n|{' --- |' * len(columns)}", flush=True)

    def row(self, *cells: object) -> None:
        print(f"| {' | '.join(map(str, cells))} |", flush=True)

    def judged(self, cell: str, met: bool) -> str:
        self.missed |= not met
        return cell if met else f"**{cell} (missed)**"
