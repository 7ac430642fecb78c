"""Whether a workload fits in memory, worked out before anything is allocated."""

import contextlib
import math
from dataclasses import replace

import psutil

from profiler_suite.cgroups import memory_left
from profiler_suite.config.schema import ADAMW, MUON
from profiler_suite.errors import TooLargeError
from profiler_suite.measure.block_counts import count_pieces, state_bytes, weight_bytes
from profiler_suite.measure.iteration_memory import Iteration
from profiler_suite.measure.protocol import Job, MemoryEstimate, WorkerCalls, WorkerFailure
from profiler_suite.measure.selection import count_tensors
from profiler_suite.measure.worker_process import Worker
from profiler_suite.preconditioners.blocking import largest_tensor
from profiler_suite.results.estimate import RankMemory
from profiler_suite.text import size

PROCESS_BYTES = {"cpu": 150_000_000, "cuda": 600_000_000}
HOST_BYTES_WITH_CUDA = 1_000_000_000  # assumed of a process, with its context and libraries
BYTES_PER_TENSOR = 2000  # its Python objects, and those of its gradient and state
WORK_BUFFERS = 8  # each as large as a block or its largest factor
# A foreign optimizer's state and temporaries until it is weighed, in multiples of its parameters.
ASSUMED_MULTIPLES = {ADAMW: 3, MUON: 2}
ASSUMED_OTHERWISE = 6
WEIGHED_FROM = 0.1  # of the memory. Weighing takes a second or two, so smaller jobs go by what is assumed
USABLE_SHARE = 0.85


def available_bytes() -> int:
    return int(min(psutil.virtual_memory().available, memory_left()))


def available_to(job: Job) -> int:
    on_device = job.workload_info.free_device_bytes
    return available_bytes() if on_device is None else on_device


def estimate_memory(job: Job, device_type: str) -> list[MemoryEstimate | str]:
    """For each share its load on such a device, or why that cannot be told."""
    with Worker() as worker:
        worker.call(WorkerCalls.enter, job.tree)
        return worker.call(WorkerCalls.estimate_memory, job, device_type, int(USABLE_SHARE * available_to(job)))


def accepted(jobs: list[Job]) -> list[Job]:
    """With the large ones weighed. Raises if one cannot run even alone."""
    weighed = []
    for job in map(_weighed_if_large, jobs):
        if _least_bytes(job) + _measuring_bytes(job) > (available := available_to(job)):
            raise TooLargeError(f"{job.optimizer.name} needs {_needs(job, available)}, and {size(available)} is free")
        if (needed := _host_bytes_beside_device(job)) > (available := available_bytes()):
            raise TooLargeError(f"{job.optimizer.name} needs {size(needed)} on the host, and {size(available)} is free")
        weighed.append(job)
    return weighed


def _host_bytes_beside_device(job: Job) -> int:
    """A built-in model is made on the host, in float32, and then moved."""
    if job.workload_info.free_device_bytes is None:
        return 0
    is_moved = job.config.workload.model is not None and not job.is_sample
    return HOST_BYTES_WITH_CUDA + is_moved * 4 * sum(parameter.elements for parameter in job.workload_info.parameters)


def _weighed_if_large(job: Job) -> Job:
    if job.memory or job.is_sample or _assumed_bytes(job) < WEIGHED_FROM * available_to(job):
        return job
    with contextlib.suppress(WorkerFailure):  # measuring it will say why
        loads = estimate_memory(job, job.workload_info.environment.device_type)
        if len(known := [load for load in loads if isinstance(load, MemoryEstimate)]) == len(loads):
            return replace(job, memory=known)
    return job


def _memory(job: Job) -> RankMemory | None:
    return Iteration(job, job.workload_info.passes).memory() if job.memory else None


def _measuring_bytes(job: Job) -> int:
    """A model's first weights are kept, to start every step from."""
    parameters = job.workload_info.parameters
    blocks = sum(count_pieces(share).total() for share in job.assignments if share.spec.preconditioner)
    keeps_weights = job.config.workload.batch_size is not None and not job.is_sample
    return keeps_weights * weight_bytes(parameters) + BYTES_PER_TENSOR * (count_tensors(parameters) + blocks)


def _least_bytes(job: Job) -> int:
    """Frozen weights and activations count only where measuring allocates them."""
    passes = job.workload_info.passes
    if memory := _memory(job):
        return memory.peak_bytes if passes else memory.total_bytes + (memory.master_bytes or 0)
    weights = weight_bytes(job.workload_info.parameters)
    state = sum(state_bytes(share) or 0 for share in job.assignments)
    if not passes:
        return 2 * weights + state
    frozen = sum(tensor.n_bytes for tensor in job.workload_info.frozen)
    return weights + frozen + state + max(segment.peak_bytes for segment in passes)


def _assumed_bytes(job: Job) -> int:
    needed = _least_bytes(job) + _measuring_bytes(job)
    for share in () if job.memory else job.assignments:
        if options := share.spec.built_in_options():
            largest = max(largest_tensor(block, bool(options.method)) for block, _ in count_pieces(share))
            needed += WORK_BUFFERS * 4 * largest
        else:
            needed += ASSUMED_MULTIPLES.get(share.spec.target or "", ASSUMED_OTHERWISE) * weight_bytes(share.parameters)
    return needed


def copies_that_fit(job: Job, resident_bytes: int) -> int:
    """In the host's memory, where one held so much before it had gradients and state."""
    return max(1, int(USABLE_SHARE * available_bytes() // (resident_bytes + _assumed_bytes(job))))


def fit_together(jobs: list[Job], limit_bytes: int | None = None) -> bool:
    """Whether the jobs can all be alive at once. `limit_bytes` spares a CPU's memory, and not a device's."""
    total = sum(_assumed_bytes(job) + PROCESS_BYTES[job.workload_info.environment.device_type] for job in jobs)
    if jobs[0].workload_info.free_device_bytes is not None:
        on_host = sum(map(_host_bytes_beside_device, jobs))
        return total <= USABLE_SHARE * available_to(jobs[0]) and on_host <= USABLE_SHARE * available_bytes()
    return total <= min(USABLE_SHARE * available_to(jobs[0]), limit_bytes or math.inf)


def _needs(job: Job, available: int) -> str:
    needs = f"at least {size(_least_bytes(job))}"
    if job.workload_info.passes:
        needs += f" at a batch of {job.config.workload.batch:,}"
    elif memory := _memory(job):
        needs = (
            f"{size(memory.total_bytes)} ({size(memory.parameter_bytes)} of parameters, as much of gradients, "
            f"{size(memory.state_bytes)} of state and {size(memory.temporary_bytes)} of temporaries)"
        )
    return needs + f", with {size(_measuring_bytes(job))} more to measure it" * (_least_bytes(job) <= available)
