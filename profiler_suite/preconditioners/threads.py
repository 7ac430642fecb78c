"""Refreshing a stack on the CPU. LAPACK takes one matrix after another, and gains little from threads within each."""

import contextlib
import functools
import itertools
import os
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor, wait
from typing import TypeVar

import torch
from torch import Tensor
from torch._C._profiler import _RecordFunctionFast

T = TypeVar("T")

SHARED_REFRESH = "profsuite::refresh_in_threads"
MIN_ELEMENTS = 2**14  # less work is done before another thread wakes
ROWS_PER_LAPACK_THREAD = 128


def threads_for(matrices: Tensor) -> int:
    """1 where the batch should stay one call, as it must for anything that intercepts this thread's ops."""
    if not matrices.is_cpu or torch.compiler.is_compiling() or torch._C._len_torch_dispatch_stack():
        return 1
    threads, (count, length) = torch.get_num_threads(), matrices.shape[:2]
    is_worth_it = matrices.numel() >= MIN_ELEMENTS and count >= min(threads, length // ROWS_PER_LAPACK_THREAD)
    return min(threads, count) if is_worth_it else 1


@contextlib.contextmanager
def one_torch_thread_if(is_shared: bool) -> Iterator[None]:
    """Across all of a stack's axes, since after each parallel op torch's idle threads spin on the cores."""
    if not is_shared:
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
    own, *others = itertools.starmap(
        slice, itertools.pairwise(len(matrices) * n // threads for n in range(threads + 1))
    )
    if not others:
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
