"""The result of `estimate`."""

from msgspec import Struct

from profiler_suite.config.schema import Config
from profiler_suite.results.common import Document, Environment, Memory, PartResult, Status, Timing


class BlockCost(Struct, kw_only=True):
    shape: tuple[int, ...]
    count: int
    measured: int
    amortized_ms: float  # of all `count` blocks
    state_bytes: int
    part: str | None = None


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
    parts: list[PartResult] = []


class Estimate(Document, kw_only=True, tag="estimate"):
    optimizers: list[OptimizerEstimate]
    config: Config
    environment: Environment
    parameter_count: int
    notes: list[str] = []
    interrupted: bool = False
