"""Which ops a piece of work calls, seen without a profiler session.

On CUDA every session, even of the CPU alone, attaches CUPTI. That slows all later launches, and each one makes the
next lose more of its first kernels. torch's older profiler only listens to the dispatcher.
"""

import contextlib
from collections import Counter
from collections.abc import Iterator
from typing import Any

import torch
from torch._C._profiler import RecordScope
from torch.profiler import _ExperimentalConfig


@contextlib.contextmanager
def counting_ops() -> Iterator[Counter[str]]:
    """The counts are filled in at the end."""
    counts = Counter[str]()
    autograd: Any = torch.autograd
    if not hasattr(autograd, "_enable_profiler_legacy"):  # it is deprecated
        with autograd.profiler.profile(use_kineto=True) as profile:
            yield counts
        counts.update(event.name for event in profile.function_events if "::" in event.name)
        return
    no_extras = [False] * 5  # shapes, memory, stacks, FLOPs, modules
    autograd._enable_profiler_legacy(
        autograd.ProfilerConfig(autograd.ProfilerState.CPU, *no_extras, _ExperimentalConfig())
    )
    try:
        yield counts
    finally:
        events = [event for thread in autograd._disable_profiler_legacy() for event in thread]
    scope = int(RecordScope.USER_SCOPE.value)
    counts.update(event.name() for event in events if event.kind() == "push" and event.scope() != scope)
