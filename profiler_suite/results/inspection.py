"""The results of `inspect` and `run`."""

import itertools

from msgspec import Struct

from profiler_suite.results.common import Breakdown, Ceilings, Document, Finding, Rate


class TraceOp(Struct, kw_only=True):
    name: str
    calls: int
    self_cpu_us: float
    total_cpu_us: float
    self_device_us: float
    total_device_us: float
    shapes: str | None = None
    rate: Rate | None = None


class Kernel(Struct, kw_only=True):
    name: str
    calls: int
    total_us: float


class DeviceUse(Struct, kw_only=True):
    device: str
    busy_us: float
    idle_us: float


class Allocations(Struct, kw_only=True):
    op: str
    calls: int
    bytes: int


class MemoryUse(Struct, kw_only=True):
    device: str
    peak_bytes: int  # above what was allocated when the recording began
    peak_total_bytes: int | None = None  # as a device's allocator counted
    by_op: list[Allocations] = []


class Step(Struct, kw_only=True):
    name: str
    total_cpu_us: float
    device_us: float


class OptimizerStep(Breakdown, kw_only=True):
    """Every call of one `Optimizer.step#…` scope."""

    name: str
    calls: int
    total_cpu_us: float
    device_us: float
    step_share: float | None = None
    device_share: float | None = None
    period: int | None = None
    period_note: str = ""
    plain_ms: float | None = None
    refresh_ms: float | None = None
    communication_ms: float | None = None  # a call: collectives, and waiting for them


class RestPart(Struct, kw_only=True):
    name: str
    ms: float


class TrainingTimes(Struct, kw_only=True):
    """Means over a script's unprofiled iterations. Evaluation is no part of an iteration."""

    steps_seen: int
    steps_timed: int
    steps_profiled: int
    iteration_ms: float | None = None
    forward_ms: float | None = None
    backward_ms: float | None = None
    optimizer_ms: float | None = None
    clipping_ms: float | None = None
    other_ms: float | None = None
    evaluation_ms: float | None = None
    other_parts: list[RestPart] = []  # what is known of `other_ms`, costliest first
    backward_wait_share: float | None = None  # of the profiled backward passes, spent waiting for other ranks
    optimizer_samples_ms: list[float] = []  # in a long run, each is the mean of many iterations
    sample_steps: list[int] = []
    state_bytes: int | None = None
    profiler_overhead: float | None = None


class TraceResult(Struct, kw_only=True):
    path: str
    rank: int | None = None
    world_size: int | None = None
    partial: bool = False
    warnings: list[str] = []
    period: int | None = None
    span_us: float = 0.0
    device_busy_us: float = 0.0
    device_idle_us: float = 0.0
    device_total_us: float = 0.0
    unattributed_device_us: float = 0.0
    communication_us: float = 0.0
    exposed_communication_us: float = 0.0
    backward_us: float = 0.0
    devices: list[DeviceUse] = []
    ops: list[TraceOp] = []
    scopes: list[TraceOp] = []
    runtime_calls: list[TraceOp] = []
    kernels: list[Kernel] = []
    transfers: list[Kernel] = []
    steps: list[Step] = []
    optimizer_steps: list[OptimizerStep] = []
    memory: list[MemoryUse] = []
    unknown_categories: dict[str, int] = {}
    findings: list[Finding] = []
    ceilings: Ceilings | None = None
    training: TrainingTimes | None = None

    def step_times_ms(self) -> list[float]:
        return [ms for _, ms in self.numbered_step_times()]

    def numbered_step_times(self) -> list[tuple[int, float]]:
        """The unprofiled optimizer steps where a script was timed, else the profiled steps."""
        if self.training is None:
            return list(enumerate((step.total_cpu_us / 1000 for step in self.steps), 1))
        steps = self.training.sample_steps or itertools.count(1)
        return list(zip(steps, self.training.optimizer_samples_ms, strict=False))


class RankRow(Struct, kw_only=True):
    """Times are per step, or for the whole recording where a rank has no step markers."""

    rank: int
    path: str
    step_us: float
    own_work_us: float
    exposed_communication_us: float
    optimizer_us: float


class Inspection(Document, kw_only=True, tag="inspect"):
    traces: list[TraceResult]
    ranks: list[RankRow] = []
    slowest_rank: int | None = None
    within: str | None = None
    top_k: int = 10
    warnings: list[str] = []


class ScriptRun(Inspection, kw_only=True, tag="run"):
    """An inspection of a window that profsuite recorded inside a training script."""
