"""The full window: a few steps of each kind under torch.profiler, with shapes and memory. It is the stored trace."""

import contextlib
import math
import sys
from pathlib import Path

import msgspec
import torch
from torch.profiler import profile, record_function

from profiler_suite.analysis.timing.step_times import StepTimes
from profiler_suite.measure.pacing import window_plain_steps
from profiler_suite.results.analysis import Sample, Turn
from profiler_suite.text import slug
from profiler_suite.trace.categories import STEP_MARKER
from profiler_suite.trace.metadata import METADATA_KEY, Recorded
from profiler_suite.trace.scopes import OPTIMIZER_STEP, scope_of
from profiler_suite.worker.instruments.profiler import (
    is_compiled,
    new_profile,
    start_profile,
    stop_and_export,
    unrecorded,
)
from profiler_suite.worker.stepper import Observer, Stepper
from profiler_suite.worker.windows import observed_steps, with_part_scopes

MAX_WINDOWS = 3
RETRY_ABOVE_RATIO = 1.25
RETRY_WITHIN_S = 0.3


def record_trace(stepper: Stepper, path: Path, unprofiled_ms: float, shapes: bool) -> None:
    """A window that a noisy moment has slowed is recorded again, if that is cheap, and the fastest is kept.

    Not on CUDA, where noise does not slow kernels, and every session risks losing some.
    """
    began = stepper.clock()
    best_ms = math.inf
    schedules = stepper.schedules
    for _ in range(MAX_WINDOWS if stepper.device.type == "cpu" else 1):
        profiler, samples = _record_window(stepper, unprofiled_ms, shapes)
        times = StepTimes([Turn(samples=samples, probe_ms=0)], schedules)
        (window_ms,) = times.by_round()
        stepper.heartbeat(None)
        if window_ms < best_ms:
            recorded = Recorded(
                schedules=schedules,
                kinds=[sample.due for sample in samples],
                costliest=times.costliest_refresh() or 0,
                whole_step=_whole_scope(stepper) if len(stepper.parts) > 1 else None,
                ceilings=stepper.job.workload_info.ceilings,
            )
            profiler.add_metadata_json(METADATA_KEY, msgspec.json.encode(recorded).decode())
            stop_and_export(profiler, path)
            best_ms = window_ms
        else:
            profiler.stop()
        if best_ms < RETRY_ABOVE_RATIO * unprofiled_ms or stepper.clock() - began > RETRY_WITHIN_S:
            return


def _record_window(stepper: Stepper, unprofiled_ms: float, shapes: bool) -> tuple[profile, list[Sample]]:
    on_cuda = stepper.device.type == "cuda"
    plain_wanted = window_plain_steps(stepper.schedules, len(stepper.workload.params), unprofiled_ms)
    _lead_in(stepper, plain_wanted, on_cuda)

    scope = _whole_scope(stepper)
    profiler = start_profile(on_cuda, shapes)
    observer = Observer(
        iteration=lambda: record_function(f"{STEP_MARKER}{stepper.steps + 1}"),
        set_up=lambda: unrecorded(profiler, on_cuda),
        step=(lambda: record_function(scope)) if scope else None,
    )
    threads = sys.modules.get("profiler_suite.preconditioners.threads")  # a gate may have replaced or unloaded it
    with threads.unshared_refreshes() if threads else contextlib.nullcontext():
        steps = observed_steps(stepper, with_part_scopes(stepper, observer), plain_wanted, every_step=True)
        return profiler, list(steps)


def _lead_in(stepper: Stepper, plain_wanted: int, on_cuda: bool) -> None:
    """Steps under a profiler whose record is dropped.

    They warm the profiler up. And on the CPU it reports only frees of tensors that it saw being made, so a foreign
    optimizer, which may replace its state at a refresh, goes through a whole period here. The window then ends on one.
    """
    with new_profile(on_cuda), record_function("warm-up"):
        stepper.probe()
    schedules = [schedule for part in stepper.parts if part.replaces_state for schedule in part.schedules]
    longest = max(schedules, key=lambda schedule: schedule.period, default=None)
    remaining = longest.period if longest else 0
    if longest and longest.regular and longest.period > 1:
        through_refresh = (longest.offset - stepper.steps - 1) % longest.period + 1
        remaining = through_refresh + max(0, longest.period - 1 - plain_wanted)
    for _ in range(remaining):
        with contextlib.nullcontext() if on_cuda else new_profile(on_cuda=False, shapes=False):
            stepper.step()


def _whole_scope(stepper: Stepper) -> str | None:
    """torch adds one only to a single optimizer that ran its constructor, which wrappers often do not."""
    if len(stepper.parts) > 1:
        return f"{OPTIMIZER_STEP}{slug(stepper.job.optimizer.name)}.step"
    optimizer = stepper.parts[0].optimizer
    is_hooked = isinstance(optimizer, torch.optim.Optimizer) and getattr(type(optimizer).step, "hooked", False)
    if is_hooked and not is_compiled(optimizer.step) and "step" not in vars(optimizer):
        return None
    return scope_of(optimizer)
