"""Finding how an optimizer can be sharded, by stepping it on small tensors as one rank of a pretended group."""

import contextlib
import math
import time
from collections.abc import Collection
from dataclasses import replace
from itertools import chain, repeat

import msgspec
import torch
from torch.distributed.device_mesh import DeviceMesh

from profiler_suite.analysis.ops.kinds import is_communication
from profiler_suite.measure.parameters import first_tensors
from profiler_suite.measure.protocol import Job, OptimizerAssignment, RankPlace, Sharding
from profiler_suite.results.analysis import Parameter
from profiler_suite.worker.building import build_share
from profiler_suite.worker.instruments.op_counts import counting_ops
from profiler_suite.worker.period_hints import hints
from profiler_suite.worker.stepper import SendHeartbeat
from profiler_suite.worker.workloads.sources import bare_module, noise_workload

MAX_TENSORS = 2000
SMALL_AXIS = 8
MAX_ROWS = 1024
MIN_STEPS = 2
USUAL_STEPS = 32  # where no option hints at a period
MAX_SECONDS = 2.0


def shrunk_for(sharding: Sharding, parameters: list[Parameter], ranks: int) -> list[Parameter]:
    """Return small tensors like these. Where rows are cut, the ranks divide them evenly, as some optimizers need."""
    rows = min(MAX_ROWS, math.lcm(SMALL_AXIS, ranks)) if sharding.cuts_rows else SMALL_AXIS
    return [
        msgspec.structs.replace(tensor, shape=tuple(map(min, tensor.shape, chain([rows], repeat(SMALL_AXIS)))))
        for tensor in first_tensors(parameters, MAX_TENSORS)
    ]


def probe_sharding(
    job: Job, assignment: OptimizerAssignment, place: RankPlace, device: torch.device, heartbeat: SendHeartbeat
) -> Sharding:
    """Return whether the optimizer communicates by itself, and under FSDP whether it takes DTensors."""
    optimizers: list[object] = []

    def attempt(sharding: Sharding, briefly: bool) -> tuple[bool, bool]:
        """Return whether it stepped, and whether its own code called a collective."""
        works = communicates = False
        heartbeat(None)
        small = shrunk_for(sharding, assignment.parameters, place.ranks)
        with contextlib.suppress(Exception), torch.compiler.set_stance("force_eager"):  # the real run will say why
            module = bare_module(job.config, device) if assignment.spec.receives == "model" else None
            workload = noise_workload(small, device, job.config.seed, module)
            parts = build_share(job, 0, OptimizerAssignment(assignment.spec, small, sharding), workload, place)
            optimizers[:] = (part.optimizer for part in parts)
            hinted = [start + 2 * period for (_, period), start in (hints(part.optimizer) for part in parts)]
            deadline = time.monotonic() + MAX_SECONDS
            for step in range(MIN_STEPS if briefly else max(USUAL_STEPS, assignment.spec.period or 0, *hinted)):
                if communicates or (step >= MIN_STEPS and time.monotonic() > deadline):
                    break
                heartbeat(job.config.measure.timeout_s)
                workload.refill()
                if parts[0].share:
                    parts[0].share.refill()
                try:
                    with counting_ops() as ops:
                        for part in parts:
                            part.step()
                finally:  # what a pretended collective leaves in its output may make it fail
                    communicates = (
                        _asks_for_collective(ops) if sharding.as_dtensors else any(map(is_communication, ops))
                    )
            works = True
        return works, communicates

    works, is_own = attempt(Sharding(), briefly=False)
    # A scheme for replicas may accept DTensors, and would take its rows for the whole.
    if job.config.shard != "all" or (is_own and not _holds_mesh(optimizers)):
        return Sharding(is_own=is_own)
    on_dtensors = Sharding(cuts_rows=True, as_dtensors=True)
    takes_dtensors, gathers = attempt(on_dtensors, briefly=True)
    return replace(on_dtensors, is_own=is_own or gathers or not works) if takes_dtensors else Sharding(is_own=is_own)


def _holds_mesh(optimizers: list[object]) -> bool:
    return any(isinstance(value, DeviceMesh) for each in optimizers for value in getattr(each, "__dict__", {}).values())


def _asks_for_collective(ops: Collection[str]) -> bool:
    """Tell an optimizer's own calls, such as `full_tensor`, from the collectives that DTensor adds to plain code."""
    spaces = {op.partition("::")[0] for op in ops}
    return "Redistribute" in ops or ("c10d" in spaces and "_c10d_functional" not in spaces)
