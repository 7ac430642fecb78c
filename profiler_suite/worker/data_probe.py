"""What a workload's data is now, so that stored measurements are reused only if it has not changed."""

import contextlib
import os
import sys
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import torch

from profiler_suite.config.schema import Config
from profiler_suite.measure.protocol import derive_seed
from profiler_suite.worker.seeding import seed_everything
from profiler_suite.worker.stepper import SendHeartbeat
from profiler_suite.worker.workloads.gradients import ModelGradients
from profiler_suite.worker.workloads.sources import build_workload

_NOT_DATA = tuple(f"{folder}{os.sep}" for folder in (sys.prefix, sys.base_prefix, "/proc", "/sys", "/dev"))


@contextlib.contextmanager
def files_read(is_wanted: bool) -> Iterator[list[str]]:
    """Fill a list with the files that Python reads meanwhile. The hook stays, so the process must time nothing."""
    files = list[str]()
    modes = dict[str, int]()

    def note(event: str, args: tuple[Any, ...]) -> None:
        if event == "open" and not isinstance(args[0], int):
            path = os.path.abspath(os.fsdecode(args[0]))  # noqa: PTH100
            modes[path] = modes.get(path, 0) | args[2]

    if is_wanted:
        sys.addaudithook(note)
    yield files
    for path, mode in list(modes.items()):
        is_generated = mode & (os.O_WRONLY | os.O_RDWR) or "__pycache__" in path or "torchinductor_" in path
        if not is_generated and not path.startswith(_NOT_DATA) and Path(path).is_file():
            files.append(path)


def seeded_passes(workload: ModelGradients, seed: int, step: int, device: torch.device) -> float:
    """Run both passes on the batch and dropout of this seed and step, whatever was drawn before. Return the loss."""
    seed_everything(derive_seed(seed, step), device)
    workload.drop_gradients()
    (loss := workload.loss()).backward()
    return float(loss.item())


def first_losses(config: Config, device: torch.device, batches: int, heartbeat: SendHeartbeat) -> list[float]:
    """Return the loss and the gradient's size on a target's first batches, and then its validation loss.

    All are at its initial weights.
    They show a change in data that no file shows, as when a library reads it natively or from a server.
    """
    if not (batches and config.workload.target):
        return []
    seed_everything(config.seed, device)
    workload = build_workload(config, [], device)
    values = list[float]()
    if not isinstance(workload, ModelGradients):
        return values
    with contextlib.suppress(Exception):  # measuring it will say why
        for step in range(batches):
            heartbeat(config.measure.timeout_s)
            values.append(seeded_passes(workload, config.seed, step, device))
            values.append(sum(float(param.grad.abs().sum()) for param in workload.params if param.grad is not None))
        heartbeat(None)
        if workload.validation_loss:
            with torch.no_grad():
                values.append(workload.validation_loss())
    return values
