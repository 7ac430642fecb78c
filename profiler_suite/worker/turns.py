"""One optimizer's turn in a round: a few plain steps and each refresh, with no profiler."""

import psutil
import torch

from profiler_suite.instruments.state import live_tensors, storages
from profiler_suite.results.analysis import Sample, Turn
from profiler_suite.timing.pacing import parts_to_skip, turn_is_over, turn_plain_steps
from profiler_suite.worker.parts import ForeignPart
from profiler_suite.worker.stepper import Stepper

CLEAR_REFRESH_RATIO = 3  # of the threshold that tells a refresh, to the fastest step


def take_turn(stepper: Stepper) -> Turn:
    probe_ms, began, schedules = stepper.probe(), stepper.clock(), stepper.schedules
    samples = [stepper.step()]
    while not turn_is_over(samples, schedules, stepper.clock() - began):
        for position in parts_to_skip(samples, schedules, turn_plain_steps(samples, schedules)):
            stepper.parts[position].skip_to_refresh()
        samples.append(stepper.step())
    probe_ms = (probe_ms + stepper.probe()) / 2
    for position, part in enumerate(stepper.parts):
        if isinstance(part, ForeignPart):
            _count_irregular_refreshes(part, position, samples)
    moved, finite = stepper.check_parameters()
    return Turn(
        samples=samples,
        probe_ms=probe_ms,
        live_bytes=_live_bytes(stepper.device),
        resident_bytes=psutil.Process().memory_info().rss,
        moved=moved,
        finite=finite,
    )


def _count_irregular_refreshes(part: ForeignPart, position: int, samples: list[Sample]) -> None:
    """Where refreshes stand well clear of plain steps, the timed steps sharpen the observed frequency."""
    steps = [(sample.step, sample.ms_of(position)) for sample in samples]
    if part.refresh_above_ms <= CLEAR_REFRESH_RATIO * min(ms for _, ms in steps):
        return
    for index, schedule in enumerate(part.schedules):
        if not schedule.regular:
            counted = schedule.refreshes_seen / schedule.refresh_share + len(steps)
            schedule.refreshes_seen += sum(index in part.refreshed(step, ms) for step, ms in steps)
            schedule.refresh_share = schedule.refreshes_seen / counted
            schedule.period = max(2, round(1 / schedule.refresh_share))


def _live_bytes(device: torch.device) -> int:
    if device.type == "cuda":
        return torch.cuda.memory_allocated(device)
    # Views repeat a storage thousands of times in a stacked optimizer.
    distinct = {id(base): base for base in (t if t._base is None else t._base for t in live_tensors())}
    return sum(storages(distinct.values()).values())
