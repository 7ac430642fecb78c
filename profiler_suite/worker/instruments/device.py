"""What differs between a CPU and a GPU: choosing one, timing work on it, and describing it."""

import contextlib
import itertools
import platform
import statistics
import subprocess
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch

from profiler_suite.errors import ConfigError
from profiler_suite.measure.pacing import Clock
from profiler_suite.processes import usable_cores
from profiler_suite.results.common import Environment
from profiler_suite.version import __version__

# Where the system does not tell: larger than most last-level caches.
ASSUMED_CACHE_BYTES = 128 << 20
PROBE_SIZE = {"cpu": 256, "cuda": 2048}
PROBE_REPEATS = 9
QUEUED_LAUNCHES = 50


def select_device(name: str, default_index: int = 0) -> torch.device:
    """Return the device that a config names, and make it the current one."""
    if name == "cpu" or (name == "auto" and not torch.cuda.is_available()):
        return torch.device("cpu")
    if not torch.cuda.is_available():
        cause = "finds no GPU" if torch.backends.cuda.is_built() else "was built without CUDA"
        raise ConfigError(f"device: {name} is not available, as torch {torch.__version__} {cause}; use --device cpu")
    index = int(name.partition(":")[2] or default_index)
    if index >= torch.cuda.device_count():
        raise ConfigError(
            f"device: there is no cuda:{index}; the last CUDA device is cuda:{torch.cuda.device_count() - 1}"
        )
    torch.cuda.set_device(index)
    return torch.device("cuda", index)


def gpus_in_use() -> list[torch.device]:
    """Return the GPUs that hold tensors. A training script may never have made one of them the current device."""
    indices = range(torch.cuda.device_count() if torch.cuda.is_initialized() else 0)
    return [torch.device("cuda", index) for index in indices if torch.cuda.memory_allocated(index)]


def synchronize(device: torch.device) -> None:
    if device.type == "cuda":
        torch.cuda.synchronize(device)
    elif device.type != "cpu" and device.type == getattr(torch.accelerator.current_accelerator(), "type", None):
        torch.accelerator.synchronize(device)  # a training script may use any, such as Apple's


def release_cached_memory(device: torch.device) -> None:
    """Hand cached memory back if the next worker could not cache as much. Otherwise keep it: regaining it is slow."""
    if device.type == "cuda":
        cached = torch.cuda.memory_reserved(device) - torch.cuda.memory_allocated(device)
        if torch.cuda.mem_get_info(device)[0] < 2 * cached:
            torch.cuda.empty_cache()


def time_ms(work: Callable[[], object], device: torch.device, clock: Clock = time.perf_counter) -> float:
    synchronize(device)
    start = clock()
    work()
    synchronize(device)
    return (clock() - start) * 1000


def uses_tf32(device: torch.device) -> bool | None:
    """Return whether float32 products may use TF32, or None where there is no such choice."""
    return torch.backends.cuda.matmul.fp32_precision == "tf32" if device.type == "cuda" else None


def recorded_event(device: torch.device) -> torch.cuda.Event:
    """Record a timing event on a GPU, which need not be the current one."""
    event = torch.cuda.Event(enable_timing=True)
    event.record(torch.cuda.current_stream(device))
    return event


class LapTimer:
    """Times consecutive pieces of work. On CUDA it waits for none of them, so they overlap as they do in training."""

    def __init__(self, device: torch.device, clock: Clock) -> None:
        self._device = device
        self._on_cuda = device.type == "cuda"
        self._clock = clock
        self._marks: list[Any] = []

    def mark(self) -> None:
        if self._on_cuda:
            self._marks.append(recorded_event(self._device))
        else:
            self._marks.append(self._clock())

    def lengths_ms(self) -> list[float]:
        """Return the times between the marks. Call it once the device has finished."""
        laps = itertools.pairwise(self._marks)
        return [start.elapsed_time(end) if self._on_cuda else (end - start) * 1000 for start, end in laps]


def queued_ms(work: Callable[[], object], blocker: Callable[[], object], device: torch.device) -> float:
    """Time work that is quicker than its launch, by queueing many behind a long kernel and using device events."""
    laps = LapTimer(device, time.perf_counter)
    blocker()
    laps.mark()
    for _ in range(QUEUED_LAUNCHES):
        work()
    laps.mark()
    synchronize(device)
    return laps.lengths_ms()[0] / QUEUED_LAUNCHES


def describe_environment(device: torch.device) -> Environment:
    cpu = _cpu_name()
    return Environment(
        profsuite=__version__,
        python=platform.python_version(),
        torch=str(torch.__version__),
        system=f"{platform.system()} {platform.machine()}",
        cpu=cpu,
        cores=usable_cores(),
        threads=torch.get_num_threads(),
        device=str(device),
        device_name=torch.cuda.get_device_name(device) if device.type == "cuda" else cpu,
        cache_bytes=_cache_bytes(device) or ASSUMED_CACHE_BYTES,
    )


def _sysctl(key: str) -> str:
    if platform.system() != "Darwin":
        return ""
    return subprocess.run(["/usr/sbin/sysctl", "-n", key], capture_output=True, text=True, check=False).stdout.strip()


def _cpu_name() -> str:
    with contextlib.suppress(OSError):
        for line in Path("/proc/cpuinfo").read_text().splitlines():
            if line.startswith("model name"):
                return line.partition(":")[2].strip()
    return _sysctl("machdep.cpu.brand_string") or platform.processor() or platform.machine()


def _cache_bytes(device: torch.device) -> int:
    """Return the size of the GPU's L2, or of all the CPU's last-level caches together; 0 if unknown."""
    if device.type == "cuda":
        return int(getattr(torch.cuda.get_device_properties(device), "L2_cache_size", 0))
    caches: dict[tuple[int, str], int] = {}
    for index in Path("/sys/devices/system/cpu").glob("cpu[0-9]*/cache/index*"):
        with contextlib.suppress(OSError, ValueError):
            level, sharers, size = ((index / name).read_text().strip() for name in ("level", "shared_cpu_list", "size"))
            caches[int(level), sharers] = int(size.removesuffix("K")) << 10
    if caches:
        return sum(size for (level, _), size in caches.items() if level == max(caches)[0])
    return int(_sysctl("hw.l3cachesize") or 0) or int(_sysctl("hw.perflevel0.l2cachesize") or 0)


class SpeedProbe:
    """Fixed work, whose time tells how fast the machine is running just now."""

    def __init__(self, device: torch.device) -> None:
        size = PROBE_SIZE[device.type]
        self._device = device
        self._matrix = torch.full((size, size), 0.5, device=device)
        self._out = torch.empty_like(self._matrix)

    def __call__(self) -> float:
        def product() -> None:
            torch.mm(self._matrix, self._matrix, out=self._out)

        return statistics.median(time_ms(product, self._device) for _ in range(PROBE_REPEATS))


def cache_flusher(device: torch.device, cache_bytes: int) -> Callable[[], object]:
    # Twice the cache, since replacement is not strictly oldest-first. Reading leaves no dirty lines to write back.
    return torch.ones(2 * cache_bytes // 4, dtype=torch.float32, device=device).sum
