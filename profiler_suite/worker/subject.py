"""One optimizer on one workload, taking a step at a time."""

import contextlib
import importlib
import math
import random
from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from torch.profiler import record_function

from profiler_suite.errors import ConfigError
from profiler_suite.instruments.device import Probe, cache_flusher, time_ms
from profiler_suite.instruments.state import fingerprint, live_tensors
from profiler_suite.protocol import Job
from profiler_suite.results.analysis import Sample, Schedule
from profiler_suite.worker.block_sample import BlockSample
from profiler_suite.workloads.gradients import ModelGradients
from profiler_suite.workloads.sources import build_workload
from profiler_suite.workloads.targets import call_target, import_target

Around = Callable[[], contextlib.AbstractContextManager[Any]]


class Subject:
    def __init__(self, job: Job, device: torch.device, beat: Callable[[float | None], None]) -> None:
        self.job, self.device, self.beat = job, device, beat
        spec, config = job.optimizer, job.config
        random.seed(config.seed)
        np.random.seed(config.seed % 2**32)
        if spec.target:
            import_target(spec.target)
        self.workload = build_workload(config, job.machine.parameters, device)
        self.probe = Probe(device)
        is_cold = config.measure.cache == "cold"
        self._flush = cache_flusher(device, job.machine.environment.cache_bytes) if is_cold else None
        self.earlier = live_tensors()
        self.options = spec.built_in_options()
        self.optimizer = self._build_optimizer()
        self.steps = 0
        self.schedule = Schedule()
        self.refresh_above_ms = math.inf  # tells irregular refreshes by their time
        self._fingerprint = fingerprint(self.workload.params)
        self._moved, self._finite = False, True

    def _build_optimizer(self) -> Any:
        spec, params = self.job.optimizer, list(self.workload.params)
        if spec.preconditioner:
            if self.job.parameters_are_blocks:
                return BlockSample(spec.preconditioner, params, spec.options, self.device)
            # Looked up now, since a gate may have put another tree's preconditioners in place.
            module = importlib.import_module("profiler_suite.preconditioners.optimizer")
            return module.build_optimizer(spec.preconditioner, params, **spec.options)
        assert spec.target is not None
        optimizer = call_target(spec.target, params, options=spec.options)
        if not callable(getattr(optimizer, "step", None)):
            raise ConfigError(f"{spec.target} returned {type(optimizer).__name__}; it must return an optimizer")
        if callable(getattr(optimizer, "train", None)):
            optimizer.train()  # schedule-free optimizers refuse to step otherwise
        return optimizer

    def steps_until_refresh(self) -> int | None:
        """Plain steps before the next refresh, if that can be known."""
        if not self.schedule.refresh_share or not self.schedule.regular:
            return None
        if self.options is None:
            return (self.schedule.offset - self.steps - 1) % self.schedule.period
        following = self.optimizer.steps_taken + 1
        if following <= self.options.start_step:
            return int(self.options.start_step - following)
        return int(-following % self.options.precondition_frequency)

    def skip_to_refresh(self) -> None:
        """Move a built-in's step counter on, so that a rare refresh takes no longer to measure than a frequent one."""
        if self.options is not None:
            self.optimizer.steps_taken += self.steps_until_refresh() or 0

    def step(
        self,
        around_step: Around = contextlib.nullcontext,
        scope: str | None = None,
        around_iteration: Around = contextlib.nullcontext,
        unrecorded: Around = contextlib.nullcontext,
    ) -> Sample:
        """`scope` names a profiler scope around the step alone, without the timer's waits for the device."""
        self.beat(self.job.config.measure.timeout_s)
        due, workload, forward_backward_ms = self.steps_until_refresh(), self.workload, None
        with unrecorded():
            workload.refill()
            if self._flush and not isinstance(workload, ModelGradients):
                self._flush()
        with around_iteration():
            if isinstance(workload, ModelGradients):
                forward_backward_ms = time_ms(workload.forward_backward, self.device)
                if self._flush:
                    with unrecorded():
                        self._flush()
            take_step = record_function(scope)(self.optimizer.step) if scope else self.optimizer.step
            with around_step():
                ms = time_ms(take_step, self.device)
        if isinstance(workload, ModelGradients):
            with unrecorded():
                self._compare_parameters()  # before the next refill restores them
        self.steps += 1
        parts = self.optimizer.part_ms if isinstance(self.optimizer, BlockSample) else None
        return Sample(self.steps, ms, due == 0 or ms > self.refresh_above_ms, forward_backward_ms, parts)

    def _compare_parameters(self) -> list[float]:
        current = fingerprint(self.workload.params)
        self._moved |= current != self._fingerprint
        self._finite &= all(map(math.isfinite, current))
        return current

    def check_parameters(self) -> tuple[bool, bool]:
        """Whether the parameters have moved since the last check, and whether they have always been finite."""
        current = self._compare_parameters()
        if not isinstance(self.workload, ModelGradients):
            self._fingerprint = current
        moved, self._moved = self._moved, False
        return moved, self._finite
