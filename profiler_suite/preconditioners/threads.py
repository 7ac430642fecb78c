"""Refreshing a stack on the CPU. LAPACK takes one matrix after another, and gains little from threads within each."""

import contextlib
import functools
import itertools
import os
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor, wait
from contextvars import ContextVar
from typing import TypeVar

import torch
from torch import Tensor
from torch._C._profiler import _RecordFunctionFast

from profiler_suite.preconditioners.blocking import SHARED_REFRESH, even_cuts

T = TypeVar("T")

MIN_ELEMENTS = 2**14  # less work is done before another thread wakes
ROWS_PER_LAPACK_THREAD = 128

_may_share = ContextVar("may_share", default=True)


@contextlib.contextmanager
def unshared_refreshes() -> Iterator[None]:
    """For a trace that must hold all the work and all its memory: torch records either all threads or memory."""
    token = _may_share.set(False)
    try:
        yield
    finally:
        _may_share.reset(token)


def threads_for(matrices: Tensor) -> int:
    """1 where the batch should stay one call, as it must for anything that intercepts this thread's ops."""
    if not matrices.is_cpu or torch.compiler.is_compiling() or torch._C._len_torch_dispatch_stack():
        return 1
    threads = torch.get_num_threads()
    (count, length) = matrices.shape[:2]
    is_worth_it = matrices.numel() >= MIN_ELEMENTS and count >= min(threads, length // ROWS_PER_LAPACK_THREAD)
    return min(threads, count) if is_worth_it else 1


@contextlib.contextmanager
def one_torch_thread_if(is_shared: bool) -> Iterator[None]:
    """Across all of a stack's axes, since after each parallel op torch's idle threads spin on the cores."""
    if not is_shared or not _may_share.get():
        yield
        return
    usual = torch.get_num_threads()
    torch.set_num_threads(1)
    try:
        yield
    finally:
        torch.set_num_threads(usual)


def in_threads(work: Callable[[slice], T], matrices: Tensor, threads: int) -> list[T]:
    """Call `work` on a share of the batch in each thread. A profile of this thread alone sees one op around it all."""
    shares = threads if _may_share.get() else 1
    own, *others = itertools.starmap(slice, even_cuts(len(matrices), shares))
    if threads == 1:
        return [work(own)]
    is_inference = torch.is_inference_mode_enabled()

    def work_as_the_caller(share: slice) -> T:
        with torch.inference_mode(is_inference), torch.no_grad():
            return work(share)

    with _RecordFunctionFast(SHARED_REFRESH, [matrices]):
        pending = [_pool(os.getpid()).submit(work_as_the_caller, share) for share in others]
        try:
            result = work(own)
        finally:
            wait(pending)
    return [result, *(future.result() for future in pending)]


@functools.lru_cache(maxsize=1)
def _pool(process: int) -> ThreadPoolExecutor:
    """A forked child needs its own. A thread keeps the count of torch threads that it first reads, which is 1."""
    return ThreadPoolExecutor(os.cpu_count(), "profsuite-refresh", torch.get_num_threads)
