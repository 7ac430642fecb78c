"""What the rules may look at. A field is empty where that evidence does not exist."""

from collections.abc import Callable
from dataclasses import dataclass, field

from profiler_suite.analysis.findings.settings import Cause, CurrentSettings
from profiler_suite.analysis.op_kinds import OpKind, op_kind
from profiler_suite.results.analysis import ParameterCost
from profiler_suite.results.common import Breakdown, Ceilings, Line, Op, Timing
from profiler_suite.results.inspection import NearbyWait, StepSplit

TRIVIAL_SHARE = 0.05


@dataclass
class Evidence:
    step: Breakdown = field(default_factory=Breakdown)
    timing: Timing | None = None
    period: int | None = None
    ceilings: Ceilings = field(default_factory=Ceilings)
    observed: Ceilings = field(default_factory=Ceilings)
    list_dtype: str | None = None
    settings_for_cause: Callable[[Cause | None], CurrentSettings] = lambda cause: CurrentSettings()
    parameters: list[ParameterCost] = field(default_factory=list)
    parameter_bytes: int = 0
    communication_ms: float = 0.0
    split: StepSplit | None = None
    nearby_waits: list[NearbyWait] = field(default_factory=list)
    launching_share_of_idle: float = 1.0  # the rest has a cause that fewer calls would not touch
    torch_version: str | None = None
    optimizer: str = ""  # its class or the built-in's name; of the costliest part
    whole: str = "the step"  # what the shares are shares of, as messages name it

    @property
    def step_ms(self) -> float:
        if self.timing:
            return self.timing.amortized_ms
        return self.step.profiled_ms if self.step.remainder_ms is None else self.step.ranked_ms + self.step.remainder_ms

    @property
    def on_device(self) -> bool:
        return self.step.ranked_by == "device"

    @property
    def unseen_ms(self) -> float:
        """What the timed step takes on the CPU, and the profiled ones do not."""
        return 0.0 if self.on_device else max(0.0, self.step.remainder_ms or 0)

    def share(self, profiled_ms: float) -> float:
        """Of the whole step. On a device that includes its idle time, which the profiler would inflate."""
        whole = max(self.step_ms, self.step.ranked_ms) if self.on_device else self.step.ranked_ms + self.unseen_ms
        return profiled_ms / whole if whole else 0.0

    def ops(self, *kinds: OpKind) -> list[Op]:
        return [op for op in self.step.ops if op_kind(op.name) in kinds]

    @property
    def computes_factors(self) -> bool:
        return bool(self.ops(OpKind.DECOMPOSITION)) or any(phase.name == "refresh" for phase in self.step.phases)

    @property
    def refresh_share(self) -> float:
        if self.timing and self.timing.refresh_ms is not None and self.period != 1:
            return 1 - self.timing.plain_ms / self.timing.amortized_ms
        marked = (phase.ms for phase in self.step.phases if phase.name == "refresh")
        return self.share(next(marked, self_ms(self.ops(OpKind.DECOMPOSITION))))

    def line_with_most(self, amount: Callable[[Line], float]) -> Line | None:
        statements = (line for line in self.step.lines if not line.is_entry)
        return max((line for line in statements if amount(line) > 0), key=amount, default=None)

    def line_calling(self, ops: list[Op]) -> Line | None:
        """The one that spends most in these ops; or the costliest, if they lead and no line's ops are known."""
        if ops and not any(line.ops for line in self.step.lines) and self.step.ops[0] in ops:
            return self.line_with_most(lambda line: line.ms)
        return self.line_with_most(lambda line: sum(line.ops.get(op.name, 0) for op in ops))


def self_ms(ops: list[Op]) -> float:
    return sum(op.self_ms for op in ops)
