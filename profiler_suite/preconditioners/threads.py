"""Refreshing a stack in several threads: LAPACK takes its matrices in turn, and gains little from threads in each."""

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

from profiler_suite.preconditioners.blocking import SHARED_REFRESH, even_cuts
from profiler_suite.preconditioners.scope import Scope

T = TypeVar("T")

MIN_ELEMENTS = 2**14  # less work is done before another thread wakes
ROWS_PER_LAPACK_THREAD = 128

# This name is private to torch. Without it, a refresh stays one call.
_dispatch_modes: Callable[[], int] = getattr(torch._C, "_len_torch_dispatch_stack", lambda: 1)
_may_share = ContextVar("may_share", default=True)


@contextlib.contextmanager
def unshared_refreshes() -> Iterator[None]:
    """Keep refreshes on the calling thread, for a trace of all work and memory: torch records all threads or memory."""
    token = _may_share.set(False)
    try:
        yield
    finally:
        _may_share.reset(token)


def threads_for(matrices: Tensor) -> int:
    """Return how many threads should share the batch. It is 1 whenever something intercepts this thread's ops."""
    if not matrices.is_cpu or torch.compiler.is_compiling() or _dispatch_modes():
        return 1
    threads = torch.get_num_threads()
    count, length = matrices.shape[:2]
    is_worth_it = matrices.numel() >= MIN_ELEMENTS and count >= min(threads, length // ROWS_PER_LAPACK_THREAD)
    return min(threads, count) if is_worth_it else 1


@contextlib.contextmanager
def one_torch_thread_if(is_shared: bool) -> Iterator[None]:
    """Limit torch to one thread, across all of a stack's axes: after a parallel op its idle threads spin."""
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
    """Call `work` on a slice of the batch in each thread. A profile of this thread sees one scope around it all."""
    first, *others = itertools.starmap(slice, even_cuts(len(matrices), threads if _may_share.get() else 1))
    if not others:
        return [work(first)]
    is_inference = torch.is_inference_mode_enabled()

    def work_as_the_caller(blocks: slice) -> T:
        with torch.inference_mode(is_inference), torch.no_grad():
            return work(blocks)

    with Scope(SHARED_REFRESH):
        pending = [_pool(os.getpid()).submit(work_as_the_caller, blocks) for blocks in others]
        try:
            result = work(first)
        finally:
            wait(pending)
    return [result, *(future.result() for future in pending)]


@functools.lru_cache(maxsize=1)
def _pool(process: int) -> ThreadPoolExecutor:
    """Return the pool of this process, since a forked child needs its own."""
    # A thread keeps the count of torch threads that it first reads, which is 1.
    return ThreadPoolExecutor(os.cpu_count(), "profsuite-refresh", torch.get_num_threads)
