"""What the planner and a worker say to each other."""

import abc
import math
from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import numpy as np

from profiler_suite.analysis.events.retiming import OpReading
from profiler_suite.analysis.timing.line_readings import LineReading
from profiler_suite.commands.race.rate_scaling import Rates
from profiler_suite.commands.race.schedule import TrialRequest
from profiler_suite.config.schema import Config, OptimizerSpec
from profiler_suite.errors import ProfsuiteError
from profiler_suite.measure.layers import FrozenTensor
from profiler_suite.results.analysis import Parameter, RolesFrom, Schedule, Turn
from profiler_suite.results.common import Ceilings, Environment
from profiler_suite.results.race import RaceTrial, TextFacts

# Importing, building a model and exporting a trace are not steps, so a short step limit does not apply to them.
SETUP_TIMEOUT_S = 600.0
SHRUNK_LENGTHS = 8, 12, 16
LESS_SHRUNK_LENGTHS = 128, 136, 144  # Adafactor's factoring and 8-bit states begin by such sizes


@dataclass(frozen=True)
class SourceTree:
    """A source tree that must supply a worker's code, and the other side's, which must not."""

    root: Path
    other: Path | None
    folder: Path  # the current folder's counterpart


@dataclass(frozen=True)
class PassSegment:
    """The ops of a forward or backward pass that lie in one layer, or between two."""

    layer: str
    is_backward: bool
    activation_bytes: int  # at their highest: all that the passes hold, except the parameters' finished gradients
    peak_bytes: int  # the same with those gradients


@dataclass(frozen=True)
class WorkloadInfo:
    """What a first worker found, so that torch stays out of the planner."""

    environment: Environment
    parameters: list[Parameter]
    ceilings: Ceilings
    free_device_bytes: int | None
    roles_from: RolesFrom = "shapes"
    notes: list[str] = field(default_factory=list)  # where the workload differs from its source
    text: TextFacts | None = None
    gpus: int = 0
    frozen: list[FrozenTensor] = field(default_factory=list)
    passes: list[PassSegment] | None = None  # counted only where they may be too large to run
    data_files: list[str] = field(default_factory=list)  # these two only where a probe was asked for
    first_losses: list[float] = field(default_factory=list)


@dataclass(frozen=True)
class OptimizerAssignment:
    """One entry of a config, and the parameters that it steps."""

    spec: OptimizerSpec
    parameters: list[Parameter]


@dataclass(frozen=True)
class TensorMemory:
    """What one more tensor costs an optimizer."""

    state_bytes: int
    row_bytes: int  # of that state: shaped like the tensor, so that FSDP cuts it too
    scalar_bytes: int  # and what every rank would keep
    alone_bytes: int  # of temporaries
    beside_another_bytes: int  # a loop may still hold the last tensor's
    is_whole: bool  # its update needs more than some of its rows
    period_s: float = 0.0  # a guess at the time of all the steps of a period
    one_row_bytes: int | None = None  # of temporaries, for a stack whose matrices are stepped each by itself


@dataclass(frozen=True)
class MemoryEstimate:
    """What one entry's optimizer holds in a step."""

    state_bytes: int
    kept_bytes: int  # work buffers, which stay between steps
    passing_bytes: int  # the peak of all other temporaries
    tensors: dict[str, TensorMemory]  # by parameter
    state_adds_up: bool = True
    work_adds_up: bool | None = True  # None: it cannot be built on a part of the model
    period: int = 1
    watched_steps: int | None = None  # None: its code is known to make no state later

    @property
    def takes_all_at_once(self) -> bool:
        """As foreach does: its temporaries go with the model's size, and not with one tensor's."""
        return self.passing_bytes > 1.5 * max(own.beside_another_bytes for own in self.tensors.values())


@dataclass(frozen=True)
class Job:
    """One optimizer to measure, in one worker."""

    config: Config
    optimizer: OptimizerSpec
    workload_info: WorkloadInfo
    assignments: list[OptimizerAssignment]
    tree: SourceTree | None = None
    schedules: list[Schedule] | None = None  # known from an earlier process, so there is no need to watch again
    is_sample: bool = False  # its parameters stand for a model's, and a built-in's are blocks already
    keeps_freed_memory: bool = False
    memory: list[MemoryEstimate] | None = None  # of each share, once it is weighed


@dataclass(frozen=True)
class PartInfo:
    """One of the optimizers that a job steps in order."""

    name: str
    share: int  # its position in the job
    optimizer: str
    tensors: list[str] | None  # None: it does not say which it holds
    settings: dict[str, Any]
    remedy_settings: dict[str, Any]  # the options that a remedy could change
    unwatched_period: int = 0  # its options suggest one that was too long to watch


@dataclass(frozen=True)
class WarmUp:
    step_ms: list[float]
    warnings: list[str]
    parts: list[PartInfo]


@dataclass(frozen=True)
class TurnResult:
    turn: Turn
    schedules: list[Schedule]  # each turn sharpens the share of an irregular refresh


@dataclass(frozen=True)
class FinalState:
    by_part: list[int]  # bytes of state
    by_tensor: dict[str, int]
    scratch_bytes: int
    without_gradient: list[str] = field(default_factory=list)  # tensors that the loss never reached
    imported: list[str] = field(default_factory=list)  # from a gate's tree
    module_files: list[str] = field(default_factory=list)
    tf32: bool | None = None
    refresh_retries: int = 0  # since the warm-up


@dataclass(frozen=True)
class RaceSetup:
    """What a race must know of an optimizer and its workload before the first trial."""

    rates: Rates
    initial_loss: float
    has_validation_loss: bool
    resident_bytes: int  # of its process, with the activations
    module_files: list[str]


@dataclass(frozen=True)
class TrialResult:
    trial: RaceTrial
    module_files: list[str] = field(default_factory=list)


@dataclass(frozen=True)
class ReplayInputs:
    """The weights and the seeded gradients of a replay."""

    gradient_scale: float
    zeroes_some_weights: bool = False
    magnifies: bool = False  # the weights and the rate, so that a term such as weight decay stands out
    skips_gradients: bool = True  # now and then, besides those that the workload itself leaves out
    joins_late: bool = True  # some tensors get their first gradient after the others
    has_extremes: bool = True  # zero gradients and weights, a spike, and a rate of 0
    uses_workload: bool = True  # for the initial weights, and for where its gradients are missing or zero
    in_float64: bool = False
    of_full_rank: bool = False  # gradients fill only a square corner of a matrix, and the start of a vector
    seed: int = 0
    nudge: int = 0  # above 0, the seed by which the gradients are moved in their last place


@dataclass(frozen=True)
class ReplayPlan:
    """Which steps a replay takes, and on which tensors."""

    tensors: tuple[str, ...]
    steps: tuple[int, ...]  # a built-in's count jumps over any gap
    is_long: bool = False  # compiled code then runs eagerly
    is_shrunk: bool = False
    shrunk_less: tuple[int, ...] = ()  # positions among the tensors, for paths that only large ones take
    limit_s: float = math.inf

    def shape_of(self, position: int, shape: Sequence[int]) -> tuple[int, ...]:
        """A tensor's shape in the replay. Its long axes keep their order of size."""
        if not self.is_shrunk:
            return tuple(shape)
        lengths = LESS_SHRUNK_LENGTHS if position in self.shrunk_less else SHRUNK_LENGTHS
        shrunk = dict(zip(sorted({length for length in shape if length > lengths[0]}), lengths, strict=False))
        return tuple(min(length, shrunk.get(length, lengths[-1])) for length in shape)


@dataclass(frozen=True)
class Updates:
    sketches: np.ndarray  # of each update, by step and tensor
    last_place: np.ndarray  # by step and tensor: the length of an update that moves every weight by one unit there
    draws_random: bool = False
    start: bytes = b""  # a digest of what was taken from the workload
    events: dict[int, str] = field(default_factory=dict)  # by position: what is new in that step


class WorkerCalls(abc.ABC):
    """What the planner can ask of a worker. After `enter` comes one of those above `build`, or it and the rest."""

    @abc.abstractmethod
    def enter(self, tree: SourceTree | None) -> None:
        """Make users' code importable."""

    @abc.abstractmethod
    def describe_workload(
        self, config: Config, with_ceilings: bool, with_passes: bool = False, probe_batches: int = 0
    ) -> WorkloadInfo:
        """With `probe_batches`, it also notes what would show a change in the workload's data."""

    @abc.abstractmethod
    def count_passes(self, config: Config, device_type: str) -> list[PassSegment] | str:
        """What the forward and backward pass hold on such a device, or why that cannot be told."""

    @abc.abstractmethod
    def enrol(self, job: Job) -> RaceSetup: ...

    @abc.abstractmethod
    def train(self, job: Job, rates: Rates, heat: TrialRequest) -> TrialResult:
        """The job has the trial's seed, and its rates as far as options set them."""

    @abc.abstractmethod
    def estimate_memory(self, job: Job, device_type: str, limit_bytes: int) -> list[MemoryEstimate | str]:
        """Each share's load on such a device, or why it cannot be told. Real tensors stay within the limit."""

    @abc.abstractmethod
    def replay(self, job: Job, plan: ReplayPlan, feed: ReplayInputs) -> Updates: ...

    @abc.abstractmethod
    def build(self, job: Job) -> None: ...

    @abc.abstractmethod
    def warm_up(self) -> WarmUp: ...

    @abc.abstractmethod
    def turn(self) -> TurnResult: ...

    @abc.abstractmethod
    def light_window(self, round_: int, unprofiled_ms: float | None) -> list[OpReading]:
        """With no time to plan it by, the window is a single step, which shows how many events a step has."""

    @abc.abstractmethod
    def line_window(self, round_: int, unprofiled_ms: float, with_ops: bool) -> list[LineReading]: ...

    @abc.abstractmethod
    def profile(self, path: Path, unprofiled_ms: float, shapes: bool = True) -> str | None:
        """Why the trace could not be written, if so. The timings hold all the same."""

    @abc.abstractmethod
    def final_state(self) -> FinalState: ...


@dataclass(frozen=True)
class Heartbeat:
    """Sent between steps, with the seconds to wait for the next sign of life."""

    limit_s: float


class WorkerFailure(ProfsuiteError):
    """A call failed, and the worker has ended."""


class BadInput(WorkerFailure):
    """The config asks for something that cannot be built."""


class WrongTree(BadInput):
    """One side of a gate imported the other's code."""


class NonFinite(WorkerFailure):
    """The parameters or the state hold NaN or infinity."""


class TooSlow(WorkerFailure):
    """A replay would not end within its limit."""


class Hung(WorkerFailure):
    """It gave no sign of life within its time limit."""
