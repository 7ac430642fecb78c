"""One of the optimizers that a job steps in order. Built-in and foreign ones differ only behind `Part`."""

import abc
import math
from typing import Any

import msgspec
import torch

from profiler_suite.config.schema import OptimizerSpec
from profiler_suite.preconditioners.options import Options
from profiler_suite.results.analysis import Schedule
from profiler_suite.workloads.targets import accepted_options, import_target

_REMEDY_OPTIONS = ("foreach", "fused", "precondition_frequency", "max_preconditioner_dim")


class Part(abc.ABC):
    needs_watching: bool  # only its steps can tell its schedule
    replaces_state: bool  # it may free tensors that an earlier step made

    def __init__(self, name: str, share: int, spec: OptimizerSpec, optimizer: Any) -> None:
        self.name, self.share, self.spec, self.optimizer = name, share, spec, optimizer
        self.schedules = [Schedule(source="options")]

    def step(self) -> None:
        self.optimizer.step()

    def state_of(self, param: torch.Tensor) -> list[Any]:
        return [getattr(self.optimizer, "state", {}).get(param)]

    @abc.abstractmethod
    def refreshed(self, step: int, ms: float) -> list[int]:
        """Which of its schedules refreshed in the step just taken, which was the job's `step`th and took it `ms`."""

    @abc.abstractmethod
    def skip_to_refresh(self, plain_steps: int = 0) -> None:
        """Bring the next refresh this near, if that can be done, so that a rare one is as quick to measure as any."""

    @abc.abstractmethod
    def remedy_settings(self, device: torch.device) -> dict[str, Any]:
        """The options that a remedy could change, with their present values."""


class BuiltInPart(Part):
    needs_watching = replaces_state = False

    def __init__(self, name: str, share: int, spec: OptimizerSpec, optimizer: Any, options: Options) -> None:
        super().__init__(name, share, spec, optimizer)
        self._options, period = options, options.precondition_frequency
        if options.method:
            self.schedules = [
                Schedule(period=period, refresh_share=1 / period, steady_from=options.start_step, source="options")
            ]

    def refreshed(self, step: int, ms: float) -> list[int]:
        return [0] if self._options.method and self._options.refreshes_at(self.optimizer.steps_taken) else []

    def skip_to_refresh(self, plain_steps: int = 0) -> None:
        options, following = self._options, self.optimizer.steps_taken + 1
        has_started = following > options.start_step
        until = -following % options.precondition_frequency if has_started else options.start_step - following
        self.optimizer.steps_taken += max(0, until - plain_steps)

    def remedy_settings(self, device: torch.device) -> dict[str, Any]:
        options = self._options
        return msgspec.structs.asdict(options) if options.method else {"batch_blocks": options.batch_blocks}


class ForeignPart(Part):
    needs_watching = replaces_state = True

    def __init__(self, name: str, share: int, spec: OptimizerSpec, optimizer: Any) -> None:
        super().__init__(name, share, spec, optimizer)
        self.refresh_above_ms = math.inf  # tells irregular refreshes by their time
        if callable(getattr(optimizer, "train", None)):
            optimizer.train()  # schedule-free optimizers refuse to step otherwise

    def refreshed(self, step: int, ms: float) -> list[int]:
        refreshing = [(index, one) for index, one in enumerate(self.schedules) if one.refresh_share]
        on_the_beat = [index for index, one in refreshing if one.regular and step % one.period == one.offset]
        return on_the_beat or [index for index, one in refreshing if not one.regular and ms > self.refresh_above_ms]

    def skip_to_refresh(self, plain_steps: int = 0) -> None:
        """Its counter is its own."""

    def remedy_settings(self, device: torch.device) -> dict[str, Any]:
        assert self.spec.target is not None
        defaults = accepted_options(import_target(self.spec.target)) or {}
        given = getattr(self.optimizer, "defaults", {}) | self.spec.options
        named = {name: given.get(name, defaults.get(name)) for name in _REMEDY_OPTIONS if name in defaults | given}
        if device.type == "cuda" and named.get("foreach", False) is None:
            named["foreach"] = True  # torch's default there
        return {name: value for name, value in named.items() if value is None or isinstance(value, int)}
