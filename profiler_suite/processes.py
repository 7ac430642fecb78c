"""This process and its children: their limits, and making sure that none is left behind."""

import contextlib
import ctypes
import math
import multiprocessing
import multiprocessing.connection
import os
import signal
import sys
import threading
import types
from collections.abc import Callable, Iterator
from concurrent.futures import ProcessPoolExecutor
from concurrent.futures.process import BrokenProcessPool
from pathlib import Path
from typing import Any, TypeVar

from profiler_suite.errors import InputError

T = TypeVar("T")

MAX_READERS = 8
QUIET_PROFILER = {"KINETO_LOG_LEVEL": "6", "TORCH_CPP_LOG_LEVEL": "ERROR"}  # torch reads these when it is imported
COMPILER_VARIABLE = "PROFSUITE_PRELOAD_COMPILER"  # "0" where workers run only our own code, which compiles nothing
CGROUP_MEMBERSHIP = Path("/proc/self/cgroup")
CGROUP_MOUNT = Path("/sys/fs/cgroup")
# Of cgroup versions 2 and 1: the limit, the use, and the prefix of the statistics that cover nested groups.
_MEMORY_FILES = (("memory.max", "memory.current", ""), ("memory.limit_in_bytes", "memory.usage_in_bytes", "total_"))


def _cgroups(controller: str) -> Iterator[Path]:
    """Yield the folder of this process's cgroup and of each above it, since any of them may hold the limit."""
    with contextlib.suppress(OSError, ValueError):
        for _, controllers, path in (line.split(":", 2) for line in CGROUP_MEMBERSHIP.read_text().splitlines()):
            if not controllers or controller in controllers.split(","):
                innermost = Path(path.lstrip("/"))
                root = CGROUP_MOUNT / controller if controllers else CGROUP_MOUNT
                yield from (root / group for group in (innermost, *innermost.parents))


def memory_left() -> float:
    """Return the bytes that the cgroups still allow. Cached files count as free: they go before anything is killed."""
    left = math.inf
    for group in _cgroups("memory"):
        for limit, use, prefix in _MEMORY_FILES:
            with contextlib.suppress(OSError, ValueError):  # there is no such file, or it says "max"
                left = min(left, room := int((group / limit).read_text()))
                room -= int((group / use).read_text())
                statistics = dict(map(str.split, (group / "memory.stat").read_text().splitlines()))
                cached = sum(int(statistics.get(f"{prefix}{kind}_file", 0)) for kind in ("active", "inactive"))
                left = min(left, max(0, room + cached))
    return left


def cores_allowed() -> float:
    """Return the cgroups' CPU quota, in cores."""
    # joblib's and loky's cpu_count read only the root group, so they miss a quota on a systemd slice or a job.
    allowed = math.inf
    for group in _cgroups("cpu"):
        for files in (("cpu.max",), ("cpu.cfs_quota_us", "cpu.cfs_period_us")):
            with contextlib.suppress(OSError, ValueError):
                quota, period = (int(word) for name in files for word in (group / name).read_text().split())
                allowed = min(allowed, math.ceil(quota / period)) if quota > 0 else allowed
    return allowed


def usable_cores() -> int:
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
    return int(min(cores, cores_allowed()))


def _glibc(function: str) -> Any:
    """Return a function of the C library, or None where it lacks one of that name."""
    return getattr(ctypes.CDLL(None), function, None) if sys.platform == "linux" else None


class _MallocInfo(ctypes.Structure):
    _NAMES = ("arena", "ordblks", "smblks", "hblks", "hblkhd", "usmblks", "fsmblks", "uordblks", "fordblks", "keepcost")
    _fields_ = tuple((name, ctypes.c_size_t) for name in _NAMES)


def heap_bytes() -> int:
    """Return the bytes allocated and not freed, or 0 without glibc 2.33. Resident memory also grows by freed pages."""
    if read := _glibc("mallinfo2"):
        read.restype = _MallocInfo
        info = read()
        return int(info.uordblks + info.hblkhd)
    return 0


def release_freed_memory() -> None:
    """Hand freed pages back to the system. glibc would keep what a large profile took, while other workers need it."""
    if trim := _glibc("malloc_trim"):
        trim(0)


def keep_freed_memory() -> None:
    """Make glibc keep freed pages from now on. Otherwise that depends on what happens to lie above them."""
    if set_option := _glibc("mallopt"):
        set_option(-1, 2**31 - 1)  # M_TRIM_THRESHOLD
        set_option(-3, 32 << 20)  # M_MMAP_THRESHOLD, as far as it would rise by itself


def worker_import_path() -> list[str]:
    """Return the `sys.path` on which a config's targets are looked up."""
    return [str(Path.cwd()), *sys.path, str(Path.cwd() / "src")]


@contextlib.contextmanager
def main_module_hidden() -> Iterator[None]:
    """Hide `__main__` while children start, or multiprocessing would run the caller's script again in each."""
    main = sys.modules["__main__"]
    sys.modules["__main__"] = types.ModuleType("__main__")
    try:
        yield
    finally:
        sys.modules["__main__"] = main


def follow_parent() -> None:
    """Make this child end when its parent does, and leave Ctrl-C to the parent. Call it first."""
    signal.signal(signal.SIGINT, signal.SIG_IGN)
    signal.signal(signal.SIGTERM, signal.SIG_DFL)
    parent = multiprocessing.parent_process()

    def end_with_parent() -> None:
        assert parent is not None
        multiprocessing.connection.wait([parent.sentinel])
        kill_tree(os.getpid())

    threading.Thread(target=end_with_parent, daemon=True).start()


def kill_tree(pid: int) -> None:
    import psutil

    with contextlib.suppress(psutil.Error):
        root = psutil.Process(pid)
        for process in [*root.children(recursive=True), root]:
            with contextlib.suppress(psutil.Error):
                process.kill()


def kill_children() -> None:
    """Kill all descendants of this process, and wait for its children to end."""
    import psutil

    children = psutil.Process().children()
    for child in children:
        kill_tree(child.pid)
    psutil.wait_procs(children, timeout=5)


@contextlib.contextmanager
def process_pool(workers: int) -> Iterator[ProcessPoolExecutor]:
    """Yield a pool for reading files, whose processes are killed if the block raises."""
    can_fork = sys.platform == "linux" and threading.active_count() == 1 and "torch" not in sys.modules
    others = set(multiprocessing.active_children())
    context = multiprocessing.get_context("fork" if can_fork else "spawn")
    with main_module_hidden(), ProcessPoolExecutor(workers, context, follow_parent) as pool:
        try:
            yield pool
        except BrokenProcessPool:
            raise InputError("a reading process was killed, perhaps for memory; read fewer files at once") from None
        except BaseException:
            for child in set(multiprocessing.active_children()) - others:
                child.kill()
            raise


def map_over_files(function: Callable[..., T], files: list[Path], *others: list[Any], min_bytes: int) -> list[T]:
    """Map `function` over the files, in several processes once they are large enough to pay for them."""
    workers = min(len(files), usable_cores(), MAX_READERS)
    if workers < 2 or sum(file.stat().st_size for file in files if file.is_file()) < min_bytes:
        return list(map(function, files, *others))
    with process_pool(workers) as pool:
        return list(pool.map(function, files, *others))
