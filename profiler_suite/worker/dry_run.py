"""One entry's optimizer, built on some tensors of its own and stepped under a tally."""

import math
import time
from collections import Counter
from dataclasses import dataclass, field, replace
from functools import cached_property

import torch
from torch import Tensor, nn

from profiler_suite.commands.race.trainer import seed_everything
from profiler_suite.config.schema import OptimizerSpec
from profiler_suite.errors import ProfsuiteError
from profiler_suite.measure.protocol import Job, OptimizerAssignment
from profiler_suite.results.analysis import Parameter
from profiler_suite.text import rough_duration
from profiler_suite.worker import counters
from profiler_suite.worker.building import build_share
from profiler_suite.worker.instruments.meta_device import OnMeta, RecordedValues
from profiler_suite.worker.instruments.state_counter import StateCounter, live_tensors
from profiler_suite.worker.instruments.tally import OpCounter, StepWork
from profiler_suite.worker.stepper import SendHeartbeat
from profiler_suite.worker.workloads.gradients import Workload
from profiler_suite.worker.workloads.modules import count_hooks
from profiler_suite.worker.workloads.sources import bare_module, noise_workload

META = torch.device("meta")
MAX_RUN_S = 300


class MemoryUnknown(ProfsuiteError):
    """Why an optimizer's memory cannot be told."""


@dataclass
class DryRunSetup:
    """What the dry runs of one job share."""

    job: Job
    device: torch.device  # for real tensors
    heartbeat: SendHeartbeat
    limit_bytes: float = math.inf  # of real tensors

    @cached_property
    def module(self) -> nn.Module | None:
        wants_it = any(share.spec.receives == "model" for share in self.job.assignments)
        return bare_module(self.job.config, self.device) if wants_it else None

    def workload(self, parameters: list[Parameter], device: torch.device) -> Workload:
        return noise_workload(parameters, device, self.job.config.seed, self.module)


@dataclass(frozen=True)
class DryRunMemory:
    state_bytes: int
    kept_bytes: int  # work buffers, which stay between steps
    passing_bytes: int
    state_tensors: Counter[int]  # bytes, by each tensor's number of elements
    steps: list[StepWork] = field(default_factory=list)

    @property
    def ops(self) -> int:
        return sum(work.ops for work in self.steps)

    @property
    def effort(self) -> int:
        """Bytes and flops in one sum, which is good only for comparing runs of one optimizer."""
        return sum(work.moved_bytes + work.flops.total() for work in self.steps)

    @property
    def flops(self) -> int:
        return sum(work.flops.total() for work in self.steps)

    @property
    def mixes_rows(self) -> bool:
        return any(work.mixes_rows for work in self.steps)


class DryRun:
    """On real tensors it notes the answers to `.item()`, and on the meta device it is given them."""

    def __init__(
        self,
        bench: DryRunSetup,
        spec: OptimizerSpec,
        parameters: list[Parameter],
        answers: RecordedValues,
        on_meta: bool,
        jumps: dict[int, int] | None = None,
    ) -> None:
        """`jumps` says after which of its steps the optimizer's counters move ahead, and by how much."""
        self.jumps = dict(jumps or {})
        self._bench = bench
        self._answers = answers
        self.tally = OpCounter(OnMeta(answers).run) if on_meta else OpCounter(answers.record, bench.limit_bytes)
        self.steps: list[StepWork] = []
        answers.step = 0
        module = bench.module
        seed_everything(bench.job.config.seed, bench.device)
        with self.tally:
            self._workload = bench.workload(parameters, META if on_meta else bench.device)
            self._fixed_bytes = self.tally.live_bytes
            hooks = count_hooks(module)
        self._earlier = live_tensors()
        with self.tally:
            job = replace(bench.job, is_sample=spec.preconditioner is not None)
            self.parts = build_share(job, 0, OptimizerAssignment(spec, parameters), self._workload)
        if count_hooks(module) > hooks:
            raise MemoryUnknown("it hooks into the forward and backward pass, which an estimate does not run")
        self._is_sparse = any(isinstance(part.optimizer, torch.optim.SparseAdam) for part in self.parts)

    def step(self) -> None:
        self._bench.heartbeat(self._bench.job.config.measure.timeout_s)
        self._answers.step += 1
        optimizers = [part.optimizer for part in self.parts]
        jump = self.jumps.get(self._answers.step)
        earlier = counters.read_numbers(optimizers) if jump else {}
        with self.tally:
            self._workload.refill()
            for param in self._workload.params if self._is_sparse else ():
                param.grad = _first_row(param)
            self.steps.append(work := StepWork())
            self.tally.work = work
            for part in self.parts:
                part.step()
            self.tally.work = StepWork()
        if jump:
            counters.advance(optimizers, earlier, jump)

    def weigh(self, steps: int = 0) -> DryRunMemory:
        """After so many steps in all."""
        while len(self.steps) < steps:
            began = time.monotonic()
            left = steps - len(self.steps) - 1
            self.step()
            if len(self.steps) > 1 and (seconds := left * (time.monotonic() - began)) > MAX_RUN_S:
                raise MemoryUnknown(f"the {steps:,} steps to its first refresh would take {rough_duration(seconds)}")
        counter = StateCounter(self._workload.params, self._earlier, with_meta=True)
        state = sum(counter.by_optimizer([part.optimizer for part in self.parts]))
        kept = counter.scratch_bytes
        passing = max(0, self.tally.peak_bytes - self._fixed_bytes - state - kept)
        return DryRunMemory(state, kept, passing, counter.by_elements, self.steps)


def _first_row(param: Tensor) -> Tensor:
    index = torch.zeros(1, 1, dtype=torch.long, device=param.device)
    return torch.sparse_coo_tensor(index, torch.ones_like(param[:1]), param.shape, check_invariants=False)
