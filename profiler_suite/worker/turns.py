"""One optimizer's turn in a round: a few plain steps and a refresh, with no profiler."""

import time

import psutil
import torch

from profiler_suite.instruments.state import live_tensors, storages
from profiler_suite.results.analysis import Sample, Turn
from profiler_suite.worker.subject import Subject

PLAIN_STEPS = 5
SLOW_STEP_MS = 150  # above this, two plain steps are enough
MIN_TURN_S = 0.05
MAX_PLAIN_STEPS = 40
IRREGULAR_PATIENCE_PERIODS = 4
CLEAR_REFRESH_RATIO = 1.5


def take_turn(subject: Subject) -> Turn:
    probe_ms, began = subject.probe(), time.perf_counter()
    samples: list[Sample] = []
    plain: list[float] = []
    plain_in_a_row = 0
    while True:
        samples.append(sample := subject.step())
        plain_in_a_row = 0 if sample.refresh else plain_in_a_row + 1
        if not sample.refresh or subject.schedule.period == 1:
            plain.append(sample.ms)
        plain_wanted = 2 if min(plain, default=0) > SLOW_STEP_MS else PLAIN_STEPS
        long_enough = time.perf_counter() - began > MIN_TURN_S or len(plain) >= MAX_PLAIN_STEPS
        if len(plain) >= plain_wanted and long_enough and not _owes_refresh(subject, samples, len(plain)):
            break
        if not subject.schedule.regular and len(samples) > 50 * subject.schedule.period:
            break  # the machine has slowed until every step looks like a refresh
        if plain_in_a_row >= plain_wanted:
            subject.skip_to_refresh()
    probe_ms = (probe_ms + subject.probe()) / 2
    if not subject.schedule.regular and plain:
        _count_refreshes(subject, samples, min(plain))
    moved, finite = subject.check_parameters()
    return Turn(
        samples=samples,
        probe_ms=probe_ms,
        live_bytes=_live_bytes(subject.device),
        resident_bytes=psutil.Process().memory_info().rss,
        moved=moved,
        finite=finite,
    )


def _owes_refresh(subject: Subject, samples: list[Sample], plain: int) -> bool:
    schedule = subject.schedule
    if schedule.period == 1 or plain < len(samples):
        return False
    return schedule.regular or len(samples) < IRREGULAR_PATIENCE_PERIODS * schedule.period


def _count_refreshes(subject: Subject, samples: list[Sample], plain_ms: float) -> None:
    """Where refreshes stand well clear of plain steps, the timed steps sharpen the observed frequency."""
    schedule = subject.schedule
    if subject.refresh_above_ms > 2 * CLEAR_REFRESH_RATIO * plain_ms:
        steps = schedule.refreshes_seen / schedule.refresh_share + len(samples)
        schedule.refreshes_seen += sum(sample.refresh for sample in samples)
        schedule.refresh_share = schedule.refreshes_seen / steps
        schedule.period = max(2, round(1 / schedule.refresh_share))


def _live_bytes(device: torch.device) -> int:
    if device.type == "cuda":
        return torch.cuda.memory_allocated(device)
    # Views repeat a storage thousands of times in a stacked optimizer.
    distinct = {id(base): base for base in (t if t._base is None else t._base for t in live_tensors())}
    return sum(storages(distinct.values()).values())
