"""What torch's profiler does to a process below Python, undone as far as it can be."""

import contextlib
import ctypes
import functools
import os
from collections.abc import Iterator
from typing import Any

import torch
from torch.profiler import record_function

from profiler_suite.processes import QUIET_PROFILER
from profiler_suite.worker.instruments.profiler import start_profile

_ONLY_ERRORS = 2


@functools.cache
def prepare_process(on_cuda: bool) -> None:
    """The first scope imports a module inside its own range. The first profile also reads how much to log."""
    is_ours = "KINETO_LOG_LEVEL" not in os.environ
    os.environ.setdefault("KINETO_LOG_LEVEL", QUIET_PROFILER["KINETO_LOG_LEVEL"])
    try:
        profiler = start_profile(on_cuda, shapes=False)  # with its spare kernels: on ROCm an empty one ends capture
        with record_function("warm-up"):
            pass
        profiler.stop()
    finally:
        if is_ours:
            del os.environ["KINETO_LOG_LEVEL"]
    with contextlib.suppress(AttributeError, TypeError):  # only glibc has `on_exit`
        libc = ctypes.CDLL(None)
        # A forked child would end by waiting for the profiler's thread, which it does not have.
        os.register_at_fork(after_in_child=functools.partial(libc.on_exit, libc._exit, None))


@contextlib.contextmanager
def without_native_warnings() -> Iterator[None]:
    """torch warns of each tensor that is older than the profile. It has no switch for that in Python."""
    level: Any = ctypes.c_int()
    with contextlib.suppress(ValueError):
        level = ctypes.c_int.in_dll(ctypes.CDLL(torch._C.__file__), "FLAGS_caffe2_log_level")
    earlier = level.value
    level.value = max(level.value, _ONLY_ERRORS)
    try:
        yield
    finally:
        level.value = earlier
