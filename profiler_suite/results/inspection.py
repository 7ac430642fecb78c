"""The results of `inspect` and `run`."""

from typing import Literal

from msgspec import Struct

from profiler_suite.results.common import Breakdown, Ceilings, Document, Finding, Rate, Wait
from profiler_suite.results.training import NamedTime, TrainingTimes

IdleCause = Literal[
    "host_launch",
    "synchronization",
    "other_stream",
    "waiting_for_data",
    "graph_replay",
    "profiler",
    "between_kernels",
    "allocation",
    "compiling",
    "missing_kernels",
    "recording_edges",
    "outside_scope",
    "unknown",
]


class TraceOp(Struct, kw_only=True):
    """All the calls of one op, scope or runtime function in a trace."""

    name: str
    calls: int
    self_cpu_us: float
    total_cpu_us: float
    self_device_us: float
    total_device_us: float
    shapes: str | None = None
    rate: Rate | None = None
    inside: str | None = None  # for a runtime function, the op that holds most of its time


class Kernel(Struct, kw_only=True):
    """All the calls of one kernel, copy or memset."""

    name: str
    calls: int
    total_us: float


class DeviceUse(Struct, kw_only=True):
    """How long a device was busy and idle."""

    device: str
    busy_us: float
    idle_us: float


class Allocations(Struct, kw_only=True):
    """The memory that one op allocated."""

    op: str
    calls: int
    bytes: int


class MemoryUse(Struct, kw_only=True):
    """The memory that was allocated on one device."""

    device: str
    peak_bytes: int  # above what was allocated when the recording began
    peak_total_bytes: int | None = None  # as a device's allocator counted
    by_op: list[Allocations] = []


class Step(Struct, kw_only=True):
    """One profiled step of the training loop."""

    name: str
    total_cpu_us: float
    device_us: float


class IdleSource(Struct, kw_only=True):
    """What the host was doing while a device was idle."""

    place: str  # where the host was
    us: float
    op: str | None = None
    location: str | None = None


class IdleTime(Struct, kw_only=True):
    """A device's idle time that has one cause."""

    cause: IdleCause
    us: float
    sources: list[IdleSource] = []  # the largest


class Collective(Struct, kw_only=True):
    """All the collectives of one kind."""

    name: str
    calls: float = 0.0
    ms: float = 0.0
    hidden_ms: float = 0.0
    sized_calls: float = 0.0  # the calls whose bytes were recorded
    input_bytes: float | None = None
    output_bytes: float | None = None


class Cost(Struct, kw_only=True):
    """An op's or a kernel's own time in a step."""

    name: str
    calls: float
    us: float


class MeanStep(Struct, kw_only=True):
    """The mean of a trace's steps, under the profiler. Its fields mean what the trace's totals do."""

    steps: int
    us: float  # until both the host and the device have done its work
    device_busy_us: float
    device_idle_us: float
    device_total_us: float
    unattributed_device_us: float
    communication_us: float
    exposed_communication_us: float
    idle_causes: list[IdleTime]
    collective: str | None  # the costliest of each
    kernel: Cost | None
    op: Cost | None


class StepSplit(Struct, kw_only=True):
    """One amortized call of an optimizer, under the profiler."""

    compute_ms: float
    collective_ms: float
    hidden_ms: float  # of `collective_ms`, while anything computes
    earlier_collective_ms: float  # while only collectives run that were started outside it
    idle_ms: float  # while nothing runs; on the CPU, Python
    collectives: list[Collective] = []

    @property
    def exposed_ms(self) -> float:
        return max(0.0, self.collective_ms - self.hidden_ms)


class NearbyWait(Wait, kw_only=True):
    """A wait for the device just outside an optimizer, for each of its calls."""

    reason: str
    idle_ms: float = 0.0  # the device's idle time that follows from it


class OptimizerStep(Breakdown, kw_only=True):
    """Every call of one `Optimizer.step#…` scope."""

    name: str
    calls: int
    total_cpu_us: float
    device_us: float
    host_ms: float | None = None  # an amortized call, under the profiler
    calls_per_step: float | None = None
    step_share: float | None = None
    device_share: float | None = None
    period: int | None = None
    period_note: str = ""
    plain_ms: float | None = None
    refresh_ms: float | None = None
    communication_ms: float | None = None  # a call: collectives, and waiting for them
    split: StepSplit | None = None
    nearby_waits: list[NearbyWait] = []
    tf32: bool = False  # going by the names of its kernels
    calls_missing_kernels: int = 0
    is_lower_bound: bool = False  # even the calls that its device times come from lack kernels


class FusedUpdate(Struct, kw_only=True):
    """An optimizer's update that runs inside the backward pass, with no call of `step`."""

    name: str
    ms: float  # in a step, or with no steps in all; on the device, if the trace has one
    costliest: str  # of its kernels or ops
    with_gradients: bool  # they compute gradients too, so the update alone takes less


class TraceResult(Struct, kw_only=True):
    """All that was found in one trace."""

    path: str
    rank: int | None = None
    world_size: int | None = None
    partial: bool = False
    warnings: list[str] = []
    notes: list[str] = []  # what was not recorded, and how to record it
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
    idle_causes: list[IdleTime] = []
    collectives: list[Collective] = []
    ops: list[TraceOp] = []
    scopes: list[TraceOp] = []
    runtime_calls: list[TraceOp] = []
    kernels: list[Kernel] = []
    transfers: list[Kernel] = []
    steps: list[Step] = []
    mean_step: MeanStep | None = None
    optimizer_steps: list[OptimizerStep] = []
    fused_updates: list[FusedUpdate] = []
    memory: list[MemoryUse] = []
    unknown_categories: dict[str, int] = {}
    findings: list[Finding] = []
    ceilings: Ceilings | None = None
    training: TrainingTimes | None = None

    def numbered_step_times(self) -> list[tuple[int, float]]:
        """Return each step's number and time: of a script's unprofiled optimizer steps, or else the profiled steps."""
        if self.training is None:
            return list(enumerate((step.total_cpu_us / 1000 for step in self.steps), 1))
        return list(zip(self.training.sample_steps, self.training.optimizer_samples_ms, strict=False))


class RankRow(Struct, kw_only=True):
    """One rank's times: per step, or for the whole recording where it has no steps."""

    rank: int
    path: str
    step_us: float
    own_work_us: float
    exposed_communication_us: float
    optimizer_us: float
    fused_update_us: float = 0.0
    transfer_us: float | None = None  # in the collectives that were found on other ranks too
    waiting_us: float | None = None
    unmatched_us: float = 0.0  # in the others
    steps_slowest: int = 0


class MatchedCollective(Struct, kw_only=True):
    """The collectives of one kind that were found on several ranks. Times are per step."""

    name: str
    group: str = ""
    calls: int
    transfer_us: float
    waiting_us: float  # the mean over its ranks
    last_rank: int  # the one that the others waited longest for
    times_last: int


class Inspection(Document, kw_only=True, tag="inspect"):
    """The result of `inspect`."""

    traces: list[TraceResult]
    ranks: list[RankRow] = []
    slowest_rank: int | None = None
    rank_clock: Literal["cpu", "device"] | None = None
    rank_steps: int | None = None  # how many steps the ranks were compared over
    rank_collectives: list[MatchedCollective] = []
    slowest_rank_excess: list[NamedTime] = []  # what it spends longer on than the others, in a step
    within: str | None = None
    top_k: int = 10
    warnings: list[str] = []


class ScriptRun(Inspection, kw_only=True, tag="run"):
    """An inspection of a window that profsuite recorded inside a training script."""

    script: str | None = None  # its path or "-m MODULE", without its arguments, which may hold secrets

    def trace_files(self) -> list[str]:
        return [trace.path for trace in self.traces]
