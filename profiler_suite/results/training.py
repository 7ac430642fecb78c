"""What `run` and `watch` time of a training loop."""

from msgspec import Struct


class NamedTime(Struct, kw_only=True):
    """A named part of a longer time."""

    name: str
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
    clipping_ms: float | None = None
    other_ms: float | None = None
    evaluation_ms: float | None = None
    other_parts: list[NamedTime] = []  # what is known of `other_ms`, costliest first
    backward_wait_share: float | None = None  # of the profiled backward passes, spent waiting for other ranks
    optimizer_samples_ms: list[float] = []  # in a long run, each is the mean of many iterations
    sample_steps: list[int] = []
    state_bytes: int | None = None
    profiler_overhead: float | None = None
