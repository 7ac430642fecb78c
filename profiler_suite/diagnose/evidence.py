"""What the rules may look at. A field is empty where that evidence does not exist."""

from collections.abc import Callable
from dataclasses import dataclass, field

from profiler_suite.diagnose.families import Family, family
from profiler_suite.diagnose.settings import Knobs, as_yaml, settings_for
from profiler_suite.results.analysis import ParameterCost
from profiler_suite.results.common import Breakdown, Ceilings, Finding, Op, Timing
from profiler_suite.text import code

TRIVIAL_SHARE = 0.05
KEEPS_RESULTS = "This does not change the results, beyond round-off."
CHANGES_RESULTS = "This changes the results, so check convergence."


@dataclass
class Evidence:
    step: Breakdown = field(default_factory=Breakdown)
    timing: Timing | None = None
    period: int | None = None
    ceilings: Ceilings = field(default_factory=Ceilings)
    observed: Ceilings = field(default_factory=Ceilings)
    list_dtype: str | None = None
    knobs_for: Callable[[str], Knobs] = lambda finding: Knobs()
    parameters: list[ParameterCost] = field(default_factory=list)
    whole: str = "the step"  # what the shares are shares of, as messages name it

    @property
    def step_ms(self) -> float:
        return self.timing.amortized_ms if self.timing else self.step.profiled_ms

    @property
    def on_device(self) -> bool:
        return self.step.ranked_by == "device"

    def share(self, profiled_ms: float) -> float:
        """Of the whole step. On a device that includes its idle time, which the profiler would inflate."""
        whole = max(self.step_ms, self.step.ranked_ms) if self.on_device else self.step.ranked_ms
        return profiled_ms / whole if whole else 0.0

    def ops(self, *kinds: Family) -> list[Op]:
        return [op for op in self.step.ops if family(op.name) in kinds]

    def finding(
        self, id: str, message: str, remedy: str, changes_results: bool, saved_share: float, **evidence: float
    ) -> Finding:
        """`remedy` is the advice for an optimizer that has no setting for the purpose."""
        knobs = self.knobs_for(id)
        if settings := [setting for setting in settings_for(id, knobs) if not setting.needs_trial]:
            choices = " or ".join(f"`{as_yaml(setting.options)}`" for setting in settings)
            where = f" in its {code(knobs.part)} part" if knobs.part else ""
            remedy, changes_results = f"Set {choices}{where}.", settings[0].changes_results
        return Finding(
            id=id,
            message=message,
            remedy=f"{remedy} {CHANGES_RESULTS if changes_results else KEEPS_RESULTS}",
            saving_ms=min(1.0, saved_share) * self.step_ms,
            changes_results=changes_results,
            evidence=evidence,
        )


def self_ms(ops: list[Op]) -> float:
    return sum(op.self_ms for op in ops)
