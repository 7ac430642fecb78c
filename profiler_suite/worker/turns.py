"""One optimizer's turn in a round: a few plain steps and each refresh, with no profiler."""

import torch

from profiler_suite.measure.pacing import parts_to_skip, turn_is_over, turn_plain_steps
from profiler_suite.results.analysis import Turn
from profiler_suite.worker.instruments.state_counter import live_tensors, storages
from profiler_suite.worker.stepper import Stepper


def take_turn(stepper: Stepper) -> Turn:
    probe_ms = stepper.probe()
    began = stepper.clock()
    schedules = stepper.schedules
    samples = [stepper.step()]
    while not turn_is_over(samples, schedules, stepper.clock() - began):
        for position in parts_to_skip(samples, schedules, turn_plain_steps(samples, schedules)):
            stepper.parts[position].skip_to_refresh()
        samples.append(stepper.step())
    probe_ms = (probe_ms + stepper.probe()) / 2
    for position, part in enumerate(stepper.parts):
        part.learn_from([(sample.step, sample.ms_of(position)) for sample in samples])
    moved, finite = stepper.check_parameters()
    return Turn(
        samples=samples,
        probe_ms=probe_ms,
        live_bytes=_live_bytes(stepper.device),
        resident_bytes=stepper.resident_bytes(),
        moved=moved,
        finite=finite,
    )


def _live_bytes(device: torch.device) -> int:
    if device.type == "cuda":
        return torch.cuda.memory_allocated(device)
    # Views repeat a storage thousands of times in a stacked optimizer.
    distinct = {}
    for tensor in live_tensors():
        base = getattr(tensor, "_base", None)
        viewed = tensor if base is None else base
        distinct[id(viewed)] = viewed
    return sum(storages(distinct.values()).values())
