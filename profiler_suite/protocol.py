"""What the planning process and a worker say to each other."""

from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from profiler_suite.config.schema import Config, OptimizerSpec
from profiler_suite.results.analysis import Parameter, Schedule
from profiler_suite.results.common import Ceilings, Environment

# Importing, building a model and exporting a trace are not steps, so a short step limit does not apply to them.
SETUP_TIMEOUT_S = 600.0


@dataclass(frozen=True)
class Tree:
    """A source tree that must supply a worker's code, and the other side's, which must not."""

    root: Path
    other: Path | None
    folder: Path  # the current folder's counterpart


@dataclass(frozen=True)
class Machine:
    environment: Environment
    parameters: list[Parameter]
    ceilings: Ceilings
    free_device_bytes: int | None


@dataclass(frozen=True)
class Job:
    config: Config
    optimizer: OptimizerSpec
    machine: Machine
    tree: Tree | None = None
    schedule: Schedule | None = None  # known from an earlier process, so there is no need to watch again
    parameters_are_blocks: bool = False


@dataclass(frozen=True)
class WarmUp:
    schedule: Schedule
    step_ms: list[float]
    warnings: list[str]
    settings: dict[str, Any]  # a foreign optimizer's options that a remedy could change


@dataclass(frozen=True)
class Footprint:
    state_bytes: int
    scratch_bytes: int
    by_parameter: list[int]
    imported: list[str] = field(default_factory=list)


@dataclass(frozen=True)
class Alive:
    """Sent between steps, with the seconds to wait for the next sign of life."""

    limit_s: float


class WorkerFailure(Exception):
    def __init__(self, message: str, bad_input: bool = False, non_finite: bool = False) -> None:
        super().__init__(message, bad_input, non_finite)
        self.message, self.bad_input, self.non_finite = message, bad_input, non_finite
