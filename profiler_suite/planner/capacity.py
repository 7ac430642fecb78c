"""Whether a workload fits in memory, worked out before anything is allocated."""

import contextlib
import math
from pathlib import Path

import psutil

from profiler_suite.config.schema import ITEM_BYTES
from profiler_suite.errors import ConfigError
from profiler_suite.planner.pieces import count_pieces, is_known, state_bytes
from profiler_suite.preconditioners.blocking import largest_tensor
from profiler_suite.protocol import Job
from profiler_suite.results.analysis import Parameter
from profiler_suite.text import size

PROCESS_BYTES = {"cpu": 150_000_000, "cuda": 600_000_000}
BYTES_PER_TENSOR = 2000  # its Python objects, and those of its gradient and state
WORK_BUFFERS = 8  # each as large as a block or its largest factor
# For a foreign optimizer, in multiples of its parameters. They only decide whether to take turns.
ASSUMED_STATE_PER_PARAMETER, ASSUMED_TEMPORARIES = 5, 1
USABLE_SHARE = 0.85


def available_bytes() -> int:
    available = int(psutil.virtual_memory().available)
    for limit in ("/sys/fs/cgroup/memory.max", "/sys/fs/cgroup/memory/memory.limit_in_bytes"):  # in a container
        with contextlib.suppress(OSError, ValueError):
            available = min(available, int(Path(limit).read_text()))
    return available


def weight_bytes(parameters: list[Parameter]) -> int:
    return sum(parameter.elements * ITEM_BYTES[parameter.dtype] for parameter in parameters)


def _known_state_bytes(job: Job) -> int:
    return sum(state_bytes(share) or 0 for share in job.shares)


def _certain_bytes(job: Job) -> int:
    parameters = job.survey.parameters
    needed = weight_bytes(parameters) * (3 if job.config.workload.model else 2) + _known_state_bytes(job)
    needed += BYTES_PER_TENSOR * sum(parameter.count for parameter in parameters)
    largest = 0
    for share in job.shares:
        if options := share.spec.built_in_options():
            blocks = count_pieces(share)
            largest = max(largest, *(largest_tensor(block, bool(options.method)) for block, _ in blocks))
            needed += BYTES_PER_TENSOR * blocks.total()
    return needed + WORK_BUFFERS * 4 * largest


def _assumed_bytes(job: Job) -> int:
    unknown = [parameter for share in job.shares if not is_known(share) for parameter in share.parameters]
    foreign_bytes = sum(weight_bytes(share.parameters) for share in job.shares if share.spec.target)
    return ASSUMED_TEMPORARIES * foreign_bytes + ASSUMED_STATE_PER_PARAMETER * weight_bytes(unknown)


def copies_that_fit(job: Job, resident_bytes: int) -> int:
    """In the host's memory, where one held so much before it had gradients and state."""
    needed = resident_bytes + _certain_bytes(job) + _assumed_bytes(job)
    return max(1, int(USABLE_SHARE * available_bytes() // needed))


def fit_together(jobs: list[Job], limit_bytes: int | None = None) -> bool:
    """Whether the jobs can all be alive at once. Raises if one cannot run even alone."""
    on_device = jobs[0].survey.free_device_bytes
    available = available_bytes() if on_device is None else on_device
    total = 0
    for job in jobs:
        needed = _certain_bytes(job)
        if needed > available:
            state = _known_state_bytes(job)
            raise ConfigError(
                f"{job.optimizer.name} needs {size(needed)} of memory"
                f"{f' ({size(state)} of it state)' if state else ''}, and {size(available)} is available; "
                "shrink the workload or max_preconditioner_dim, or use 'profsuite estimate'"
            )
        total += needed + _assumed_bytes(job) + PROCESS_BYTES["cpu" if on_device is None else "cuda"]
    return total <= min(USABLE_SHARE * available, limit_bytes or math.inf)
