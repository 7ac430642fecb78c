"""Choosing how each entry of a job is divided among its ranks."""

import contextlib
from dataclasses import replace

from profiler_suite.measure.capacity import estimate_memory
from profiler_suite.measure.iteration_memory import needed_whole
from profiler_suite.measure.protocol import Job, MemoryEstimate, RankPlace, Sharding, WorkerFailure
from profiler_suite.measure.worker_process import Worker, WorkerSession


def probe(job: Job, place: RankPlace) -> list[Sharding]:
    """Return what each assignment's optimizer shows by itself. See `probe_sharding`."""
    if any(assignment.spec.target for assignment in job.assignments):
        with contextlib.suppress(WorkerFailure), Worker(job.tree) as worker:  # measuring it will say why
            return worker.call(WorkerSession.probe_sharding, job, place)
    return [Sharding()] * len(job.assignments)


def with_sharding(job: Job, place: RankPlace) -> Job:
    """Return the job with each assignment's sharding: the config's, unless its optimizer has a scheme of its own."""
    if job.config.ranks == 1 or job.is_sharded:
        return job
    assignments = []
    for assignment, sharding in zip(job.assignments, probe(job, place), strict=True):
        whole = frozenset(parameter.name for parameter in assignment.parameters)
        if job.config.shard == "all" and not sharding.is_own:
            alone = replace(job, assignments=[assignment])
            with contextlib.suppress(WorkerFailure):  # whatever is unknown, whole tensors give the right updates
                (memory,) = estimate_memory(alone, job.workload_info.environment.device_type)
                if isinstance(memory, MemoryEstimate):
                    whole = frozenset(parameter.name for parameter in needed_whole(replace(alone, memory=[memory])))
            sharding = Sharding(whole=whole, cuts_rows=True, as_dtensors=sharding.as_dtensors and not whole)
        elif job.config.shard == "state" and not sharding.is_own:
            sharding = Sharding(whole=whole)
        assignments.append(replace(assignment, sharding=sharding))
    return replace(job, assignments=assignments, is_sharded=True)
