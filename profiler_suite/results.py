"""Everything that profsuite stores or prints as JSON. docs/results-format.md describes the fields.

Stored runs must open in every later release: add fields with defaults, and never rename or remove one.
"""

import math
from typing import Any, Literal

from msgspec import Struct, field

from profiler_suite.config.schema import Config

SCHEMA_VERSION = 1

Verdict = Literal["regressed", "improved", "unchanged", "inconclusive"]
Status = Literal["ok", "failed", "invalid"]


class Finding(Struct, kw_only=True):
    id: str
    message: str
    remedy: str
    saving_ms: float | None = None  # an upper bound, per amortized step
    measured_speedup: float | None = None
    changes_results: bool | None = None  # None: the remedy leaves the optimizer alone, or it depends
    evidence: dict[str, float] = {}


class Ceilings(Struct, kw_only=True):
    matmul_gflops: dict[str, float] = {}  # by dtype
    memory_gbps: float | None = None
    cache_gbps: float | None = None


class Rate(Struct, kw_only=True):
    """What an op achieved, counting the time of the ops inside it."""

    bound: Literal["compute", "memory"]
    gflops: float
    gbps: float
    ceiling_share: float | None = None
    approximate: bool = False


class OpInputs(Struct, kw_only=True):
    """The calls of one op that had the same input shapes."""

    dims: list[Any] | None
    types: list[str]
    calls: float
    self_ms: float
    total_ms: float
    fastest_ms: float  # of one call, with the ops inside it


class Op(Struct, kw_only=True):
    name: str
    calls: float
    self_ms: float
    share: float
    phase: str = "other"  # where most of its time goes
    phase_share: float = 1.0
    inputs: list[OpInputs] = []
    rate: Rate | None = None


class Phase(Struct, kw_only=True):
    name: str
    ms: float
    share: float


class Wait(Struct, kw_only=True):
    op: str
    calls: float
    ms: float


class Breakdown(Struct, kw_only=True):
    """Where the time of one profiled, amortized step goes. `ops` and `outside_ops_ms` add up to `ranked_ms`."""

    ranked_by: Literal["cpu", "device"] = "cpu"
    ranked_ms: float = 0.0
    profiled_ms: float = 0.0  # on a device: the step's own work there, and the device's idle time meanwhile
    outside_ops_ms: float = 0.0
    device_busy_ms: float | None = None
    launches: float = 0.0
    phases: list[Phase] = []
    ops: list[Op] = []
    host_waits: list[Wait] = []
    block_ms: dict[str, float] = {}  # built-ins only: time by block shape


class Timing(Struct, kw_only=True):
    plain_ms: float
    refresh_ms: float | None
    amortized_ms: float
    amortized_ci_ms: tuple[float, float]
    total_s: float | None
    first_step_ms: float | None = None
    startup_ms: float | None = None  # early steps that took far longer than steady ones, as compiling does


class Memory(Struct, kw_only=True):
    state_bytes: int
    peak_bytes: int | None = None  # state, work buffers and temporaries; not parameters or gradients
    allocations: float | None = None  # per amortized step


class Sample(Struct, array_like=True):
    step: int
    ms: float
    refresh: bool
    forward_backward_ms: float | None = None
    part_ms: list[float] | None = None  # `estimate` only: time by block shape


class Turn(Struct, kw_only=True):
    """One optimizer's steps in one round."""

    samples: list[Sample]
    probe_ms: float
    live_bytes: int = 0
    resident_bytes: int = 0
    moved: bool = True
    finite: bool = True


class Schedule(Struct, kw_only=True):
    """Which steps refresh. Steps count from 1; regular refreshes fall where step % period == offset."""

    period: int = 1
    offset: int = 0
    refresh_share: float = 0.0
    regular: bool = True
    source: Literal["options", "ops", "time", "stated"] = "ops"
    steady_from: int = 1
    watched_steps: int = 0
    refreshes_seen: int = 0
    known: bool = True  # False: too few refreshes were seen to tell the period


class Parameter(Struct, kw_only=True):
    """A trainable tensor, or `count` equal ones."""

    name: str
    shape: tuple[int, ...]
    count: int = 1
    dtype: str = "float32"

    @property
    def elements(self) -> int:
        return math.prod(self.shape) * self.count


class ParameterCost(Struct, kw_only=True):
    name: str
    shape: tuple[int, ...]
    count: int = 1
    ms: float | None = None
    state_bytes: int | None = None


class Trial(Struct, kw_only=True):
    """A remedy, measured in turns with the original."""

    findings: list[str]
    settings: dict[str, Any]
    changes_results: bool
    config_lines: str
    speedup: float | None = None
    speedup_ci: tuple[float, float] | None = None
    state_bytes_change: int | None = None
    peak_bytes_change: int | None = None
    outcome: Literal["helped", "did not help", "inconclusive", "failed"] = "failed"
    error: str | None = None


class OptimizerResult(Breakdown, kw_only=True):
    name: str
    status: Status
    error: str | None = None
    period: int | None = None
    time: Timing | None = None
    memory: Memory | None = None
    gpu_utilization: float | None = None
    profiler_overhead: float | None = None
    trace: str | None = None
    findings: list[Finding] = []
    schedule: Schedule | None = None
    batch_blocks: bool | None = None
    forward_backward_ms: float | None = None
    training_step_share: float | None = None
    parameters: list[ParameterCost] = []
    trials: list[Trial] = []
    warnings: list[str] = []
    turns: list[Turn] = []


class Environment(Struct, kw_only=True):
    profsuite: str
    python: str
    torch: str
    system: str
    cpu: str
    cores: int
    threads: int
    device: str
    device_name: str
    cache_bytes: int


class Document(Struct, kw_only=True, tag_field="kind"):
    schema_version: int = SCHEMA_VERSION
    created: str = ""

    @property
    def kind(self) -> str:
        return str(self.__struct_config__.tag)


class Analysis(Document, kw_only=True, tag="analyze"):
    optimizers: list[OptimizerResult]
    config: Config
    environment: Environment
    parameters: list[Parameter]
    ceilings: Ceilings = field(default_factory=Ceilings)
    took_turns: bool = True
    interrupted: bool = False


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


class TrainingTimes(Struct, kw_only=True):
    """Means over a script's unprofiled iterations."""

    steps_seen: int
    steps_timed: int
    steps_profiled: int
    iteration_ms: float | None = None
    forward_ms: float | None = None
    backward_ms: float | None = None
    optimizer_ms: float | None = None
    optimizer_samples_ms: list[float] = []
    state_bytes: int | None = None
    profiler_overhead: float | None = None


class TraceResult(Struct, kw_only=True):
    path: str
    rank: int | None = None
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


class Change(Struct, kw_only=True):
    """A phase, or an op with one set of input shapes, on both sides."""

    name: str
    shapes: str | None = None
    change: Literal["grew", "shrank", "appeared", "vanished"]
    base_ms: float
    new_ms: float
    base_calls: float | None = None
    new_calls: float | None = None


class OptimizerComparison(Struct, kw_only=True):
    name: str
    verdict: Verdict
    time_ratio: float | None = None
    time_ratio_ci: tuple[float, float] | None = None
    memory_ratio: float | None = None
    reasons: list[str] = []
    base_ms: float | None = None
    new_ms: float | None = None
    base_memory: Memory | None = None
    new_memory: Memory | None = None
    op_calls: tuple[float, float] | None = None
    pair_ratios: list[float] = []
    phases: list[Change] = []
    ops: list[Change] = []


class Comparison(Document, kw_only=True, tag="compare"):
    verdict: Verdict | None  # None for two trace files
    base: str
    new: str
    optimizers: list[OptimizerComparison] = []
    time_tolerance: float = 0.10
    memory_tolerance: float = 0.05
    notes: list[str] = []
    ops: list[Change] = []


class Gate(Comparison, kw_only=True, tag="gate"):
    imported: dict[str, list[str]] = {}  # for each side, the files it imported from its own tree


class SweepRow(Struct, kw_only=True):
    values: dict[str, Any]
    optimizer: str
    status: Status
    error: str | None = None
    time: Timing | None = None
    memory: Memory | None = None
    bottleneck: str | None = None
    pareto: bool = False
    run: str | None = None


class Trend(Struct, kw_only=True):
    """One optimizer's cost along one key, with the other keys fixed."""

    optimizer: str
    key: str
    fixed: dict[str, Any]
    exponent: float | None
    r_squared: float | None
    bottleneck_changes: list[str] = []


class Sweep(Document, kw_only=True, tag="sweep"):
    config: Config
    vary: dict[str, list[Any]]
    points: list[SweepRow] = []
    trends: list[Trend] = []
    reused_points: int = 0
    interrupted: bool = False


class BlockCost(Struct, kw_only=True):
    shape: tuple[int, ...]
    count: int
    measured: int
    amortized_ms: float  # of all `count` blocks
    state_bytes: int


class RankEstimate(Struct, kw_only=True):
    ranks: int
    slowest_ms: float
    slowest_state_bytes: int
    largest_state_bytes: int
    gathered_bytes: int


class OptimizerEstimate(Struct, kw_only=True):
    name: str
    status: Status = "ok"
    error: str | None = None
    period: int | None = None
    time: Timing | None = None
    memory: Memory | None = None
    blocks: list[BlockCost] = []
    ranks: RankEstimate | None = None


class Estimate(Document, kw_only=True, tag="estimate"):
    optimizers: list[OptimizerEstimate]
    config: Config
    environment: Environment
    parameter_count: int
    notes: list[str] = []
    interrupted: bool = False


class Timeline(Struct, kw_only=True):
    """One step, for the HTML report. A span is (row, start µs, duration µs, index into `labels`, calls merged)."""

    title: str
    rows: list[str]
    labels: list[tuple[str, str, str]]  # name, shapes, phase
    spans: list[tuple[int, float, float, int, int]]
    note: str = ""


AnyDocument = Analysis | Inspection | ScriptRun | Comparison | Gate | Sweep | Estimate
