"""The parts of a training iteration, and the records of iterations that findings are drawn from."""

from dataclasses import dataclass
from enum import StrEnum

STARTUP_STEPS = 3


class Activity(StrEnum):
    """A label for the time of a training loop. Any other label is an optimizer's scope."""

    FORWARD = "forward"
    BACKWARD = "backward"
    CLIPPING = "clipping"
    OPTIMIZER = "optimizer"
    EVALUATION = "evaluation"
    DATA = "waiting for data"
    ZERO_GRAD = "zero_grad"
    COMPILED = "compiled code"
    CLOSURE = "closure"
    BEFORE_BACKWARD = "before backward"  # from the model's return, so mostly the loss
    REST = "rest"
    OURS = "set-up"


@dataclass
class Recompiles:
    """How many of the steps compiled again after start-up, and the time that those took."""

    steps: int = 0
    of_steps: int = 0
    ms: float = 0.0


@dataclass
class IterationGroup:
    """Timed iterations that follow one another."""

    step: int  # of the first
    count: int
    optimizer_ms: float  # in all
    fastest_ms: dict[str, float]  # of forward, backward, clipping, the optimizers and the rest

    def extend(self, later: "IterationGroup") -> "IterationGroup":
        """Take in the iterations that follow, and return this group."""
        self.count += later.count
        self.optimizer_ms += later.optimizer_ms
        self.fastest_ms = {part: min(ms, later.fastest_ms[part]) for part, ms in self.fastest_ms.items()}
        return self
