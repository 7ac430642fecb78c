"""What `run` and `watch` time of a training loop."""

from msgspec import Struct


class NamedTime(Struct, kw_only=True):
    """A named part of a longer time."""

    name: str
    ms: float


class OwnWork(Struct, kw_only=True):
    """An optimizer's hook, or another of its methods than `step`."""

    name: str  # "Class.function"
    ms: float  # an iteration
    inside: str | None = None  # the pass that it runs in


class SlowCall(Struct, kw_only=True):
    """The calls of one built-in function from one line."""

    name: str
    location: str  # "file:line"
    ms: float


class TrainingTimes(Struct, kw_only=True):
    """Means over a script's unprofiled iterations. Evaluation is no part of an iteration."""

    steps_seen: int
    steps_timed: int
    steps_profiled: int
    iteration_ms: float | None = None
    forward_ms: float | None = None
    backward_ms: float | None = None
    optimizer_ms: float | None = None
    optimizer_work: list[OwnWork] = []  # the parts of `optimizer_ms` outside `step`, costliest first
    first_step_ms: float | None = None  # of the optimizers, which no mean holds
    first_step_call: SlowCall | None = None  # the slowest
    is_first_step_compiled: bool = False
    clipping_ms: float | None = None
    other_ms: float | None = None
    evaluation_ms: float | None = None
    other_parts: list[NamedTime] = []  # what is known of `other_ms`, costliest first
    backward_wait_share: float | None = None  # of the profiled backward passes, spent waiting for other ranks
    optimizer_samples_ms: list[float] = []  # in a long run, each is the mean of many iterations
    sample_steps: list[int] = []
    state_bytes: int | None = None
    steps_disturbed: int = 0  # they waited for a core, and are not among `steps_timed`
    waited_share: float | None = None  # of the reported times, spent waiting for a core, where that is too much
    profiler_overhead: float | None = None
