"""The second pass: a few steps of each kind under torch.profiler."""

import math
import time
from pathlib import Path
from typing import Any

import msgspec
import torch
from torch.profiler import profile, record_function

from profiler_suite.instruments.profiler import new_profile, stop_and_export, unrecorded
from profiler_suite.results.analysis import Sample, Turn
from profiler_suite.timing.summary import round_times
from profiler_suite.trace.scopes import OPTIMIZER_STEP
from profiler_suite.worker.subject import Subject
from profiler_suite.worker.turns import IRREGULAR_PATIENCE_PERIODS

MAX_WINDOWS = 3
RETRY_ABOVE_RATIO = 1.25
RETRY_WITHIN_S = 0.6
PLAIN_STEPS = 4
MANY_TENSORS = 100  # with more, a step has so many events that two steps average them well
LONG_STEP_MS = 30  # and one does, if it is also too long for a single interruption to matter


def record_trace(subject: Subject, path: Path, unprofiled_ms: float) -> None:
    """A window that a noisy moment has slowed is recorded again, if that is cheap, and the fastest is kept."""
    began, best_ms = time.monotonic(), math.inf
    for _ in range(MAX_WINDOWS):
        profiler, samples = _record_window(subject, unprofiled_ms)
        schedule, window_ms = subject.schedule, round_times([Turn(samples=samples, probe_ms=0)], subject.schedule)[0]
        subject.beat(None)
        if window_ms < best_ms:
            refresh = [sample.refresh for sample in samples] if schedule.regular else None
            metadata = {"schedule": schedule, "refresh": refresh, "ceilings": subject.job.machine.ceilings}
            profiler.add_metadata_json("profsuite", msgspec.json.encode(metadata).decode())
            stop_and_export(profiler, path)
            best_ms = window_ms
        else:
            profiler.stop()
        if best_ms < RETRY_ABOVE_RATIO * unprofiled_ms or time.monotonic() - began > RETRY_WITHIN_S:
            return


def _record_window(subject: Subject, unprofiled_ms: float) -> tuple[profile, list[Sample]]:
    schedule, on_cuda = subject.schedule, subject.device.type == "cuda"
    plain_wanted = PLAIN_STEPS
    if len(subject.workload.params) > MANY_TENSORS:
        plain_wanted = 1 if unprofiled_ms > LONG_STEP_MS else 2
    if schedule.period > 1:
        plain_wanted = min(plain_wanted, max(2, schedule.period - 1))
    _lead_in(subject, plain_wanted, on_cuda)

    profiler, samples = new_profile(on_cuda), list[Sample]()
    profiler.start()
    while not _is_complete(subject, samples, plain_wanted):
        if sum(not sample.refresh for sample in samples) >= plain_wanted:
            subject.skip_to_refresh()
        samples.append(
            subject.step(
                scope=_missing_scope(subject.optimizer),
                around_iteration=lambda: record_function(f"ProfilerStep#{subject.steps + 1}"),
                unrecorded=lambda: unrecorded(profiler, on_cuda),
            )
        )
    return profiler, samples


def _lead_in(subject: Subject, plain_wanted: int, on_cuda: bool) -> None:
    """Steps under a profiler whose record is dropped.

    They warm the profiler up. And it reports only frees of tensors that it saw being made, so a foreign optimizer,
    which may replace its state at a refresh, goes through a whole period here. The window then ends on a refresh.
    """
    period, remaining = subject.schedule.period, 0 if subject.options else 1
    with new_profile(on_cuda), record_function("warm-up"):
        subject.probe()
    if subject.options is None and period > 1:
        due = subject.steps_until_refresh()
        remaining = period if due is None else due + 1 + max(0, period - 1 - plain_wanted)
    for _ in range(remaining):
        with new_profile(on_cuda, shapes=False):
            subject.step()


def _is_complete(subject: Subject, samples: list[Sample], plain_wanted: int) -> bool:
    schedule, refreshes = subject.schedule, sum(sample.refresh for sample in samples)
    if schedule.period == 1:
        return len(samples) >= plain_wanted
    if schedule.regular:
        return refreshes > 0 and len(samples) - refreshes >= plain_wanted
    # The profiler slows plain steps, so only a step that stands out from the others here is surely a refresh.
    times = [sample.ms for sample in samples]
    stands_out = len(times) > plain_wanted and refreshes > 0 and max(times) > 2.5 * min(times)
    return stands_out or len(times) >= IRREGULAR_PATIENCE_PERIODS * schedule.period


def _missing_scope(optimizer: Any) -> str | None:
    """torch adds this scope only to optimizers that ran its constructor, which wrappers often do not."""
    if isinstance(optimizer, torch.optim.Optimizer) and getattr(type(optimizer).step, "hooked", False):
        return None
    return f"{OPTIMIZER_STEP}{type(optimizer).__name__}.step"
