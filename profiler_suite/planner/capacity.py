"""Whether a workload fits in memory, worked out before anything is allocated."""

import contextlib
import math
from collections import Counter
from pathlib import Path

import psutil

from profiler_suite.config.schema import ITEM_BYTES, OptimizerSpec
from profiler_suite.errors import ConfigError
from profiler_suite.preconditioners.blocking import Shape, block_state_bytes, count_blocks, largest_tensor
from profiler_suite.protocol import Job
from profiler_suite.results.analysis import Parameter
from profiler_suite.text import size

PROCESS_BYTES = {"cpu": 150_000_000, "cuda": 600_000_000}
BYTES_PER_TENSOR = 2000  # its Python objects, and those of its gradient and state
WORK_BUFFERS = 8  # each as large as a block or its largest factor
ASSUMED_STATE_PER_PARAMETER = 6  # for a foreign optimizer; it only decides whether to take turns
USABLE_SHARE = 0.85


def available_bytes() -> int:
    available = int(psutil.virtual_memory().available)
    for limit in ("/sys/fs/cgroup/memory.max", "/sys/fs/cgroup/memory/memory.limit_in_bytes"):  # in a container
        with contextlib.suppress(OSError, ValueError):
            available = min(available, int(Path(limit).read_text()))
    return available


def block_counts(parameters: list[Parameter], max_dim: int) -> Counter[tuple[Shape, str]]:
    counts: Counter[tuple[Shape, str]] = Counter()
    for parameter in parameters:
        for block, n in count_blocks(parameter.shape, max_dim).items():
            counts[block, parameter.dtype] += n * parameter.count
    return counts


def weight_bytes(parameters: list[Parameter]) -> int:
    return sum(parameter.elements * ITEM_BYTES[parameter.dtype] for parameter in parameters)


def state_bytes(spec: OptimizerSpec, parameters: list[Parameter]) -> int | None:
    """Exact for a built-in, and unknown otherwise."""
    options = spec.built_in_options()
    if options is None or spec.preconditioner is None:
        return None
    return sum(
        n * block_state_bytes(spec.preconditioner, options, block, ITEM_BYTES[dtype])
        for (block, dtype), n in block_counts(parameters, options.max_preconditioner_dim).items()
    )


def _known_state_bytes(job: Job) -> int:
    return sum(state_bytes(share.spec, share.parameters) or 0 for share in job.shares)


def _certain_bytes(job: Job) -> int:
    parameters = job.survey.parameters
    needed = weight_bytes(parameters) * (3 if job.config.workload.model else 2) + _known_state_bytes(job)
    needed += BYTES_PER_TENSOR * sum(parameter.count for parameter in parameters)
    largest = 0
    for share in job.shares:
        if options := share.spec.built_in_options():
            blocks = block_counts(share.parameters, options.max_preconditioner_dim)
            largest = max(largest, *(largest_tensor(block, bool(options.method)) for block, _ in blocks))
            needed += BYTES_PER_TENSOR * blocks.total()
    return needed + WORK_BUFFERS * 4 * largest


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
        total += needed + PROCESS_BYTES["cpu" if on_device is None else "cuda"]
        foreign = [parameter for share in job.shares if share.spec.target for parameter in share.parameters]
        total += ASSUMED_STATE_PER_PARAMETER * weight_bytes(foreign)
    return total <= min(USABLE_SHARE * available, limit_bytes or math.inf)
