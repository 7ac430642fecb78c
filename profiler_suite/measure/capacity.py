"""Whether a workload fits in memory, worked out before anything is allocated."""

import contextlib
import math
from collections import Counter
from dataclasses import replace

import psutil

from profiler_suite.config.schema import ADAMW, ITEM_BYTES, MUON
from profiler_suite.errors import TooLargeError
from profiler_suite.measure.block_counts import count_pieces, state_bytes
from profiler_suite.measure.iteration_memory import Iteration
from profiler_suite.measure.parameters import count_elements, count_tensors, weight_bytes
from profiler_suite.measure.protocol import Job, MemoryEstimate, WorkerFailure
from profiler_suite.measure.worker_process import Worker, WorkerSession
from profiler_suite.preconditioners.blocking import largest_tensor
from profiler_suite.processes import memory_left
from profiler_suite.results.estimate import RankMemory
from profiler_suite.text import size

PROCESS_BYTES = {"cpu": 150_000_000, "cuda": 600_000_000}
HOST_BYTES_WITH_CUDA = 1_000_000_000  # assumed of a process, with its context and libraries
BYTES_PER_TENSOR = 2000  # its Python objects, and those of its gradient and state
WORK_BUFFERS = 8  # each as large as a block or its largest factor
# A foreign optimizer's state and temporaries until they are estimated, in multiples of its parameters.
ASSUMED_MULTIPLES = {ADAMW: 3, MUON: 2}
ASSUMED_OTHERWISE = 6
ESTIMATED_FROM = 0.1  # of the memory. An estimate takes a second or two, so smaller jobs go by what is assumed
USABLE_SHARE = 0.85


def available_bytes() -> int:
    """Return the host's free memory, within any container's limit."""
    return int(min(psutil.virtual_memory().available, memory_left()))


def available_to(job: Job) -> int:
    """Return the memory that is free for each of a job's ranks."""
    on_device = job.workload_info.free_device_bytes
    return available_bytes() // job.workload_info.local_ranks if on_device is None else on_device


def estimate_memory(job: Job, device_type: str) -> list[MemoryEstimate | str]:
    """Ask a new worker for each assignment's memory on such a device, or for why it is unknown."""
    with Worker(job.tree) as worker:
        return worker.call(WorkerSession.estimate_memory, job, device_type, int(USABLE_SHARE * available_to(job)))


def check_capacity(jobs: list[Job]) -> list[Job]:
    """Refuse a job that cannot run even alone. Return the jobs, the large ones with their memory estimated."""
    checked = []
    for job in map(_estimated_if_large, jobs):
        if _least_bytes(job) + _measuring_bytes(job) > (available := available_to(job)):
            raise TooLargeError(
                f"{job.optimizer.name} needs {_describe_need(job, available)}, and {size(available)} is free"
                + " for each rank" * (job.config.ranks > 1)
            )
        if (needed := _host_bytes_beside_device(job)) > (available := available_bytes()):
            raise TooLargeError(f"{job.optimizer.name} needs {size(needed)} on the host, and {size(available)} is free")
        checked.append(job)
    return checked


def _host_bytes_beside_device(job: Job) -> int:
    if job.workload_info.free_device_bytes is None:
        return 0
    each = HOST_BYTES_WITH_CUDA
    if job.config.workload.model and not job.is_sample:  # a built-in model is made on the host, and then moved
        each += ITEM_BYTES["float32"] * count_elements(job.workload_info.parameters)
    return each * job.workload_info.local_ranks


def _estimated_if_large(job: Job) -> Job:
    if job.memory or job.is_sample or _assumed_bytes(job) < ESTIMATED_FROM * available_to(job):
        return job
    with contextlib.suppress(WorkerFailure):  # measuring it will say why
        estimates = estimate_memory(job, job.workload_info.environment.device_type)
        if len(known := [estimate for estimate in estimates if isinstance(estimate, MemoryEstimate)]) == len(estimates):
            return replace(job, memory=known)
    return job


def _memory(job: Job) -> RankMemory | None:
    return Iteration(job, job.workload_info.passes).memory() if job.memory else None


def _measuring_bytes(job: Job) -> int:
    """Return what measuring adds: Python's objects, and a model's first weights, to start every step from."""
    parameters = job.workload_info.parameters
    blocks = sum(count_pieces(assignment).total() for assignment in job.assignments if assignment.spec.preconditioner)
    keeps_weights = job.config.workload.batch_size is not None and not job.is_sample
    return (weight_bytes(parameters) if keeps_weights else 0) + BYTES_PER_TENSOR * (count_tensors(parameters) + blocks)


def _least_bytes(job: Job) -> int:
    """Return the least that a job needs. Frozen weights and activations count only where measuring allocates them."""
    passes = job.workload_info.passes
    if memory := _memory(job):
        alone = memory.peak_bytes if passes else memory.total_bytes + (memory.master_bytes or 0)
        return alone - _on_other_ranks(job, memory.state_bytes)
    weights = weight_bytes(job.workload_info.parameters)
    state = sum(state_bytes(assignment) or 0 for assignment in job.assignments)
    state -= _on_other_ranks(job, state)
    if not passes:
        return 2 * weights + state
    frozen = sum(tensor.n_bytes for tensor in job.workload_info.frozen)
    return weights + frozen + state + max(segment.peak_bytes for segment in passes)


def _on_other_ranks(job: Job, state_bytes: int) -> int:
    """Return the most of an optimizer's state that a rank is spared. It still holds the whole model."""
    is_divided = job.config.shard != "none" or any(assignment.sharding.is_own for assignment in job.assignments)
    return state_bytes - state_bytes // job.config.ranks if is_divided else 0


def _assumed_bytes(job: Job) -> int:
    """Return what a job is likely to need, with a generous guess for whatever has not been estimated."""
    needed = _least_bytes(job) + _measuring_bytes(job)
    for assignment in () if job.memory else job.assignments:
        if options := assignment.spec.built_in_options():
            largest = max(largest_tensor(block, bool(options.method)) for block, _ in count_pieces(assignment))
            needed += WORK_BUFFERS * ITEM_BYTES["float32"] * largest
        else:
            needed += ASSUMED_MULTIPLES.get(assignment.spec.target or "", ASSUMED_OTHERWISE) * weight_bytes(
                assignment.parameters
            )
    return needed


def copies_that_fit(job: Job, resident_bytes: int) -> int:
    """Return how many copies of a job the host can hold, given the size of one before it had gradients and state."""
    return max(1, int(USABLE_SHARE * available_bytes() // (resident_bytes + _assumed_bytes(job))))


def fit_together(jobs: list[Job], limit_bytes: int | None = None) -> bool:
    """Return whether the jobs, on any devices, can all be alive at once. `limit_bytes` applies only on the CPU."""
    needed = Counter[str]()  # by device
    for job in jobs:
        environment = job.workload_info.environment
        sharing = job.workload_info.local_ranks if environment.device == "cpu" else 1
        needed[environment.device] += sharing * (_assumed_bytes(job) + PROCESS_BYTES[environment.device_type])
    free = {job.workload_info.environment.device: job.workload_info.free_device_bytes for job in jobs}
    on_cpu = sum(needed[device] for device, room in free.items() if room is None)
    return (
        all(room is None or needed[device] <= USABLE_SHARE * room for device, room in free.items())
        and on_cpu + sum(map(_host_bytes_beside_device, jobs)) <= USABLE_SHARE * available_bytes()
        and on_cpu <= (limit_bytes or math.inf)
    )


def _describe_need(job: Job, available: int) -> str:
    needs = f"at least {size(_least_bytes(job))}"
    if job.workload_info.passes:
        needs += f" at a batch of {job.config.workload.batch:,}"
    elif memory := _memory(job):
        needs = (
            f"{size(memory.total_bytes)} ({size(memory.parameter_bytes)} of parameters, as much of gradients, "
            f"{size(memory.state_bytes)} of state and {size(memory.temporary_bytes)} of temporaries)"
        )
    if _least_bytes(job) <= available:
        needs += f", with {size(_measuring_bytes(job))} more to measure it"
    return needs
