"""One trial of a race: training from the initial weights, on batches that no optimizer can change."""

import contextlib
import math
import random
import statistics
from collections.abc import Iterator

import numpy as np
import torch

from profiler_suite.commands.race.rate_scaling import Rates
from profiler_suite.commands.race.schedule import (
    STAND_IN_BATCHES,
    TrialRequest,
    curve_steps,
    is_hopeless,
    mixed_seed,
    rate_share,
)
from profiler_suite.config.schema import SOMETHING_TO_LEARN
from profiler_suite.errors import ConfigError
from profiler_suite.measure.protocol import RaceSetup
from profiler_suite.results.race import RaceTrial
from profiler_suite.worker import isolation
from profiler_suite.worker.learning_rates import LearningRates, find_rates
from profiler_suite.worker.stepper import Stepper
from profiler_suite.worker.workloads.gradients import ModelGradients


def seed_everything(seed: int, device: torch.device) -> None:
    random.seed(seed)
    np.random.seed(seed % 2**32)
    torch.default_generator.manual_seed(seed)  # torch.manual_seed would take longer than a small model's step
    if device.type == "cuda":
        torch.cuda.manual_seed(seed)


class Trainer:
    def __init__(self, stepper: Stepper) -> None:
        if not isinstance(stepper.workload, ModelGradients):
            problem = "it gives no loss function, or its weights are on the meta device, so its gradients are noise"
            raise ConfigError(f"workload.target: {problem}; {SOMETHING_TO_LEARN}")
        self._stepper = stepper
        self._workload = stepper.workload
        self._config = stepper.job.config

    def enrol(self) -> RaceSetup:
        stepper = self._stepper
        initial_loss = self._validate()
        loss = self._workload.loss()
        resident_bytes = stepper.resident_bytes()
        loss.backward()
        if not math.isfinite(initial_loss):
            raise ConfigError(f"workload: its loss is {initial_loss} before any step; fix that first")
        rates = find_rates(stepper.job, self._workload, stepper.parts)
        has_validation_loss = self._workload.validation_loss is not None
        return RaceSetup(rates, initial_loss, has_validation_loss, resident_bytes, isolation.module_files())

    def train(self, rates: Rates, heat: TrialRequest) -> RaceTrial:
        plan = heat.plan
        dials = LearningRates(self._stepper.parts)
        trial = RaceTrial(optimizer=self._stepper.job.optimizer.name, plan=plan, outcome="diverged")
        dials.write([rate * plan.scale for rate in rates.groups])
        share = 1.0
        recent = list[float]()
        on_the_curve = set(curve_steps(plan.steps))
        for step in range(1, plan.steps + 1):
            dials.multiply(rate_share(plan, step) / share)
            share = rate_share(plan, step)
            recent.append(self._step())
            if not math.isfinite(recent[-1]):
                return trial
            trial.first_loss = recent[0] if step == 1 else trial.first_loss
            if step in on_the_curve:
                trial.training_losses.append((step, sum(loss / len(recent) for loss in recent)))
                recent.clear()
                if is_hopeless([loss for _, loss in trial.training_losses], heat.to_beat):
                    trial.outcome = "stopped"
                    return trial
            if step == plan.steps or (plan.validate_every and step % plan.validate_every == 0):
                if not math.isfinite(loss := self._evaluate()):
                    return trial
                trial.validation_losses.append((step, loss))
        trial.outcome = "finished"
        trial.loss = trial.validation_losses[-1][1]
        return trial

    def _step(self) -> float:
        stepper = self._stepper
        stepper.heartbeat(self._config.measure.timeout_s)
        # Whatever the optimizer drew, the batch and the dropout are those of this seed and step.
        seed_everything(mixed_seed(self._config.seed, stepper.steps), stepper.device)
        self._workload.drop_gradients()
        loss = self._workload.loss()
        loss.backward()
        if math.isfinite(value := float(loss.item())):
            for part in stepper.parts:
                part.step()
        stepper.steps += 1
        return value

    def _evaluate(self) -> float:
        with contextlib.ExitStack() as modes:
            for part in self._stepper.parts:
                modes.enter_context(part.evaluating())
            return self._validate()

    def _validate(self) -> float:
        self._stepper.heartbeat(None)
        seed_everything(mixed_seed("validation"), self._stepper.device)
        with self._module_evaluating():
            if self._workload.validation_loss:
                with torch.no_grad():
                    return self._workload.validation_loss()
            # With gradients, which a training loss may need.
            return statistics.mean(float(self._workload.loss().item()) for _ in range(STAND_IN_BATCHES))

    @contextlib.contextmanager
    def _module_evaluating(self) -> Iterator[None]:
        module = self._workload.module
        assert module is not None
        modes = [(one, one.training) for one in module.modules()]
        module.eval()
        yield
        for one, was_training in modes:  # parents come first, and some children are kept in evaluation mode
            one.train(was_training)
