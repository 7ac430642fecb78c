"""Which tensors, or which of their rows, each rank steps."""

import heapq
import math
from dataclasses import replace

import msgspec

from profiler_suite.measure.parameters import single_tensors
from profiler_suite.measure.protocol import Job, OptimizerAssignment


def owners(assignment: OptimizerAssignment, ranks: int) -> dict[str, int]:
    """Return the rank of each tensor that one rank steps whole: largest first, as in ZeroRedundancyOptimizer."""
    whole = [parameter for parameter in assignment.parameters if parameter.name in assignment.sharding.whole]
    tensors = sorted(single_tensors(whole), key=lambda tensor: -tensor.elements)
    loads = [(0, rank) for rank in range(min(ranks, len(tensors)))]
    owner = {}
    for tensor in tensors:
        elements, owner[tensor.name] = loads[0]
        heapq.heapreplace(loads, (elements + tensor.elements, owner[tensor.name]))
    return owner


def rows_of(length: int, rank: int, ranks: int) -> range:
    """Return a rank's rows, as FSDP2 cuts them. The last ranks may get fewer, or none."""
    each = math.ceil(length / ranks)
    return range(min(length, rank * each), min(length, (rank + 1) * each))


def share_of(assignment: OptimizerAssignment, rank: int, ranks: int) -> OptimizerAssignment:
    """Return the assignment with only what one rank steps. Rows of a tensor keep its name."""
    sharding = assignment.sharding
    if not sharding.gives_shares:
        return assignment
    owner = owners(assignment, ranks)
    share = []
    for parameter in assignment.parameters:
        if parameter.name in sharding.whole:
            share += [tensor for tensor in single_tensors([parameter]) if owner[tensor.name] == rank]
        elif not parameter.shape:
            share.append(parameter)
        elif (rows := len(rows_of(parameter.shape[0], rank, ranks))) or sharding.as_dtensors:
            share.append(msgspec.structs.replace(parameter, shape=(rows, *parameter.shape[1:])))
    return replace(assignment, parameters=share)


def job_on_rank(job: Job, rank: int) -> Job:
    """Return a job as one rank's figures see it: with that rank's share for its parameters."""
    assignments = [share_of(assignment, rank, job.config.ranks) for assignment in job.assignments]
    parameters = [parameter for assignment in assignments for parameter in assignment.parameters]
    return replace(job, assignments=assignments, workload_info=replace(job.workload_info, parameters=parameters))
