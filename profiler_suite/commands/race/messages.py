"""What a race and the workers that run its trials send each other."""

from collections.abc import Sequence
from dataclasses import dataclass, field

import msgspec

from profiler_suite.config.schema import OptimizerSpec
from profiler_suite.results.race import RaceTrial, TrialPlan


@dataclass(frozen=True)
class Rates:
    """An optimizer's learning rates as the config has them. A race scales them all by one factor."""

    options: list[tuple[str, float] | None]  # for each entry of its chain, the option that sets its rate
    groups: list[float]  # the rate of each parameter group, once it is built
    options_suffice: bool = True  # scaling the options scales every group

    @property
    def reference_rate(self) -> float | None:
        """The rate that is placed on the search grid, or None if there is none to set."""
        return next(filter(None, [*self.groups, *(option[1] for option in self.options if option)]), None)

    @property
    def configured(self) -> float | None:
        """The rate to report, which is that of the first entry's option if it has one."""
        return (self.options[0][1] if self.options[0] else None) or self.reference_rate

    def scaled(self, spec: OptimizerSpec, scale: float, digits: int = 17, depth: int = 0) -> OptimizerSpec:
        """Return the spec with the rate option of each entry multiplied by `scale`, and rounded to `digits`."""
        if depth == len(self.options):
            return spec
        option = self.options[depth]
        return msgspec.structs.replace(
            spec,
            options=spec.options | ({option[0]: float(f"{option[1] * scale:.{digits}g}")} if option else {}),
            rest=spec.rest and self.scaled(spec.rest, scale, digits, depth + 1),
        )


@dataclass(frozen=True)
class RaceSetup:
    """What a race must know of an optimizer and its workload before the first trial."""

    rates: Rates
    initial_loss: float
    has_validation_loss: bool
    resident_bytes: int  # of its process, with the activations
    module_files: list[str]


@dataclass(frozen=True)
class TrialRequest:
    """A trial to run. `best_curve` is the training curve of the same optimizer's best trial so far."""

    plan: TrialPlan
    best_curve: Sequence[float] = ()


@dataclass(frozen=True)
class TrialResult:
    """A finished trial, and the files of the modules that it imported."""

    trial: RaceTrial
    module_files: list[str] = field(default_factory=list)
