"""Measure the profiler's cost for each event, on this machine and just now."""

import time
from collections.abc import Callable

import numpy as np
import torch

from profiler_suite.analysis.events.unprofiled import EventCost
from profiler_suite.preconditioners.scope import Scope
from profiler_suite.trace.categories import Kind
from profiler_suite.worker.instruments.profiler import new_profile, stop_and_read

LOOPS = 15
REPEATS = 5
_EMPTY_OP = "aten::to"  # to its own dtype, so all of its time is the profiler's


@torch.no_grad()
def measure_event_cost(full: bool) -> EventCost:
    """Measure what the profiler adds to an op and to a scope; if `full`, with shapes and memory."""
    tensor = torch.zeros(4, 4, device="cpu", dtype=torch.float32)

    def call_ops() -> None:
        for _ in range(LOOPS):
            tensor.add_(tensor).to(torch.float32).t().mul(0.5)

    def open_scopes() -> None:
        for _ in range(LOOPS):
            with Scope("calibration"):
                pass

    plain_ns = [_typical_ns(work) for work in (call_ops, open_scopes)]
    profiler = new_profile(on_cuda=False, shapes=full, memory=full)
    profiler.start()
    ops_ns, scopes_ns = (_typical_ns(work) - ns for work, ns in zip((call_ops, open_scopes), plain_ns, strict=True))
    trace = stop_and_read(profiler)
    is_empty = trace.named(_EMPTY_OP.__eq__) & (trace.parent < 0)
    return EventCost(
        inside_ns=float(np.median(trace.self_ns[is_empty])),
        op_ns=max(0.0, ops_ns) * REPEATS / int((trace.host.kind == Kind.OP).sum()),
        scope_ns=max(0.0, scopes_ns) / LOOPS,
    )


def _typical_ns(work: Callable[[], None]) -> float:
    marks = [time.perf_counter_ns()]
    for _ in range(REPEATS):
        work()
        marks.append(time.perf_counter_ns())
    return float(np.median(np.diff(marks)))
