"""The results of `compare` and `gate`."""

from typing import Literal

from msgspec import Struct

from profiler_suite.results.common import Document, Memory, ResultsCheck

Verdict = Literal["regressed", "improved", "unchanged", "inconclusive"]


class Change(Struct, kw_only=True):
    """A phase, a source line, or an op with one set of input shapes, on both sides."""

    name: str
    shapes: str | None = None
    change: Literal["grew", "shrank", "appeared", "vanished"]
    base_ms: float
    new_ms: float
    base_calls: float | None = None
    new_calls: float | None = None
    code: str | None = None  # of a line, whose name is its "file:line"


class StepChange(Struct, kw_only=True):
    """A step of the loop, or one call of an optimizer, in two traces. Each pair is the base's and the new one's."""

    name: str
    base_ms: float | None
    new_ms: float | None
    base_name: str | None = None  # where another optimizer had its place
    calls: tuple[float, float] | None = None  # in a step
    host_ms: tuple[float, float] | None = None
    busy_ms: tuple[float, float] | None = None
    communication_ms: tuple[float, float] | None = None
    exposed_communication_ms: tuple[float, float] | None = None
    moved_out_ms: float = 0.0  # negative: into it
    moved: list[str] = []
    caveats: list[str] = []  # why the two figures may not be alike


class OptimizerComparison(ResultsCheck, kw_only=True):
    """One optimizer on both sides, with its verdict."""

    name: str
    verdict: Verdict
    time_ratio: float | None = None
    time_ratio_ci: tuple[float, float] | None = None
    memory_ratio: float | None = None
    reasons: list[str] = []
    base_ms: float | None = None
    new_ms: float | None = None
    base_ci_ms: tuple[float, float] | None = None
    new_ci_ms: tuple[float, float] | None = None
    base_memory: Memory | None = None
    new_memory: Memory | None = None
    op_calls: tuple[float, float] | None = None
    waited_share: float = 0.0  # for a core, on the side that waited longer
    pair_ratios: list[float] = []
    phases: list[Change] = []
    ops: list[Change] = []
    lines: list[Change] = []
    settings: list[str] = []  # that differ, as "key: base → new"


class Comparison(Document, kw_only=True, tag="compare"):
    """The result of `compare`."""

    verdict: Verdict | None  # None for two trace files
    base: str
    new: str
    optimizers: list[OptimizerComparison] = []
    time_tolerance: float = 0.10
    memory_tolerance: float = 0.05
    notes: list[str] = []
    # For traces.
    step: StepChange | None = None
    steps_seen: tuple[int, int] | None = None
    optimizer_steps: list[StepChange] = []
    ranks: list[StepChange] = []
    ops: list[Change] = []
    kernels: list[Change] = []


class Gate(Comparison, kw_only=True, tag="gate"):
    """The result of `gate`."""

    imported: dict[str, list[str]] = {}  # for each side, the files it imported from its own tree
