"""Which ops a piece of work calls, seen without a profiler session.

On CUDA every session, even of the CPU alone, attaches CUPTI. That slows all later launches, and each one makes the
next lose more of its first kernels. torch's older profiler only listens to the dispatcher.
"""

import contextlib
from collections import Counter
from collections.abc import Iterator
from typing import Any

import torch

from profiler_suite.worker.instruments.torch_internals import Internal, find

_LEGACY_PROFILER = (
    Internal.START_LEGACY_PROFILER,
    Internal.STOP_LEGACY_PROFILER,
    Internal.PROFILER_CONFIG,
    Internal.SCOPE_KIND,
)


@contextlib.contextmanager
def counting_ops() -> Iterator[Counter[str]]:
    """Count the calls of each op in a block. The counter is filled in when the block ends."""
    counts = Counter[str]()
    autograd: Any = torch.autograd
    start, stop, config_type, scope_kind = map(find, _LEGACY_PROFILER)
    if not (start and stop and config_type and scope_kind):  # it is deprecated
        with autograd.profiler.profile(use_kineto=True) as profile:
            yield counts
        counts.update(event.name for event in profile.function_events if "::" in event.name)
        return
    no_extras = [False] * 5  # shapes, memory, stacks, FLOPs, modules
    start(autograd.ProfilerConfig(autograd.ProfilerState.CPU, *no_extras, config_type()))
    try:
        yield counts
    finally:
        events = [event for thread in stop() for event in thread]
    scope = int(scope_kind.USER_SCOPE.value)
    counts.update(event.name() for event in events if event.kind() == "push" and event.scope() != scope)
