"""Starting other processes, and making sure that none is left behind."""

import contextlib
import ctypes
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

from profiler_suite.cgroups import cores_allowed
from profiler_suite.errors import InputError

T = TypeVar("T")

MAX_READERS = 8
# torch reads these when it is imported.
QUIET_PROFILER = {"KINETO_LOG_LEVEL": "6", "TORCH_CPP_LOG_LEVEL": "ERROR"}


@contextlib.contextmanager
def main_module_hidden() -> Iterator[None]:
    """multiprocessing would run the caller's script again in every child, and none of ours needs it."""
    main = sys.modules["__main__"]
    sys.modules["__main__"] = types.ModuleType("__main__")
    try:
        yield
    finally:
        sys.modules["__main__"] = main


def follow_parent() -> None:
    """Call first in a child: Ctrl-C is the parent's to handle, and the child ends when the parent does."""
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
    import psutil

    children = psutil.Process().children()
    for child in children:
        kill_tree(child.pid)
    psutil.wait_procs(children, timeout=5)


def usable_cores() -> int:
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
    return int(min(cores, cores_allowed()))


@contextlib.contextmanager
def process_pool(workers: int) -> Iterator[ProcessPoolExecutor]:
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
    """Like `map`, in several processes once the files are large enough to pay for them."""
    workers = min(len(files), usable_cores(), MAX_READERS)
    if workers < 2 or sum(file.stat().st_size for file in files if file.is_file()) < min_bytes:
        return list(map(function, files, *others))
    with process_pool(workers) as pool:
        return list(pool.map(function, files, *others))


def release_freed_memory() -> None:
    """glibc would keep what a large profile took, while other workers need it."""
    if sys.platform == "linux" and (trim := getattr(ctypes.CDLL(None), "malloc_trim", None)):
        trim(0)


def keep_freed_memory() -> None:
    """glibc hands freed pages back or not, by what happens to lie above them. From now on it keeps them."""
    trim_threshold, mmap_threshold = -1, -3
    if sys.platform == "linux" and (set_option := getattr(ctypes.CDLL(None), "mallopt", None)):
        set_option(trim_threshold, 2**31 - 1)
        set_option(mmap_threshold, 32 << 20)  # as far as it would rise by itself


def worker_import_path() -> list[str]:
    return [str(Path.cwd()), *sys.path, str(Path.cwd() / "src")]
