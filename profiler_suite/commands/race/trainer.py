"""A race's side of a worker: one trial, from the initial weights, on batches that no optimizer can change."""

import contextlib
import math
import statistics
from collections.abc import Iterator, Sequence
from dataclasses import replace

import torch

from profiler_suite.commands.race.schedule import (
    STAND_IN_BATCHES,
    RaceSetup,
    Rates,
    TrialRequest,
    TrialResult,
    curve_steps,
    rate_factor,
    should_stop_early,
)
from profiler_suite.config.schema import SOMETHING_TO_LEARN, OptimizerSpec
from profiler_suite.errors import ConfigError, InputError
from profiler_suite.measure.protocol import RATE_NAMES, BadInput, Job, derive_seed
from profiler_suite.results.race import RaceTrial
from profiler_suite.worker import isolation
from profiler_suite.worker.building import build_parts
from profiler_suite.worker.calls import WorkerSession
from profiler_suite.worker.learning_rates import LearningRates, is_rate
from profiler_suite.worker.parts import Part
from profiler_suite.worker.seeding import seed_everything
from profiler_suite.worker.stepper import Stepper
from profiler_suite.worker.workloads.gradients import ModelGradients, Workload
from profiler_suite.worker.workloads.targets import import_target, signature_of


def prepare(session: WorkerSession, job: Job) -> RaceSetup:
    """Build the job, and find its rates and its initial loss."""
    session.build(job)
    try:
        return _Trainer(session.built).prepare()
    except Exception as error:
        failure = session.failure(error)
        if isinstance(error, InputError):
            raise BadInput(str(failure)) from None
        raise BadInput(f"workload: its loss failed: {failure}; fix that first") from None


def run_trial(session: WorkerSession, job: Job, rates: Rates, request: TrialRequest) -> TrialResult:
    """Build the job and train it. The job has the trial's seed, and its rates as far as options set them."""
    session.build(job)
    with session.explaining_refusals():
        return TrialResult(_Trainer(session.built).train(rates, request), isolation.module_files())


class _Trainer:
    """Trains and validates the workload of a job that is built."""

    def __init__(self, stepper: Stepper) -> None:
        if not isinstance(stepper.workload, ModelGradients):
            problem = "it gives no loss function, or its weights are on the meta device, so its gradients are noise"
            raise ConfigError(f"workload.target: {problem}; {SOMETHING_TO_LEARN}")
        self._stepper = stepper
        self._workload = stepper.workload
        self._config = stepper.job.config

    def prepare(self) -> RaceSetup:
        stepper = self._stepper
        initial_loss = self._validate()
        loss = self._workload.loss()
        resident_bytes = stepper.resident_bytes()
        loss.backward()
        if not math.isfinite(initial_loss):
            raise ConfigError(f"workload: its loss is {initial_loss} before any step; fix that first")
        rates = _find_rates(stepper.job, self._workload, stepper.parts)
        has_validation_loss = self._workload.validation_loss is not None
        return RaceSetup(rates, initial_loss, has_validation_loss, resident_bytes, isolation.module_files())

    def train(self, rates: Rates, request: TrialRequest) -> RaceTrial:
        plan = request.plan
        learning_rates = LearningRates(self._stepper.parts)
        trial = RaceTrial(optimizer=self._stepper.job.optimizer.name, plan=plan, outcome="diverged")
        learning_rates.write([rate * plan.scale for rate in rates.groups])
        factor = 1.0
        recent = list[float]()
        recorded_steps = set(curve_steps(plan.steps))
        for step in range(1, plan.steps + 1):
            learning_rates.multiply(rate_factor(plan, step) / factor)
            factor = rate_factor(plan, step)
            recent.append(self._step())
            if not math.isfinite(recent[-1]):
                return trial
            if step == 1:
                trial.first_loss = recent[0]
            if step in recorded_steps:
                trial.training_losses.append((step, sum(loss / len(recent) for loss in recent)))
                recent.clear()
                if should_stop_early([loss for _, loss in trial.training_losses], request.best_curve):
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
        """Take one training step, unless its loss is not finite, and return that loss."""
        stepper = self._stepper
        stepper.heartbeat(self._config.measure.timeout_s)
        # Whatever the optimizer drew, the batch and the dropout are those of this seed and step.
        seed_everything(derive_seed(self._config.seed, stepper.steps), stepper.device)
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
        seed_everything(derive_seed("validation"), self._stepper.device)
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
        modes = [(submodule, submodule.training) for submodule in module.modules()]
        module.eval()
        yield
        for submodule, was_training in modes:  # parents come first, and some children are kept in evaluation mode
            submodule.train(was_training)


def _find_rates(job: Job, workload: Workload, parts: Sequence[Part]) -> Rates:
    """Read the optimizer's rates, and build it again at half of them to see whether its options set them all."""
    rates = Rates([_rate_option(assignment.spec) for assignment in job.assignments], LearningRates(parts).read())
    specs = rates.scaled(job.optimizer, 1 / 2).chain()
    halved = [replace(assignment, spec=spec) for assignment, spec in zip(job.assignments, specs, strict=False)]
    with contextlib.suppress(Exception):
        moved = LearningRates(build_parts(replace(job, assignments=halved), workload)).read()
        if all(math.isclose(2 * new, old, rel_tol=1e-6) for new, old in zip(moved, rates.groups, strict=True)):
            return rates
    return replace(rates, options_suffice=False)


def _rate_option(spec: OptimizerSpec) -> tuple[str, float] | None:
    if built_in := spec.built_in_options():
        return "lr", built_in.lr
    assert spec.target is not None
    values = {
        parameter.name: parameter.default for parameter in signature_of(import_target(spec.target)) or ()
    } | spec.options
    return next(((name, float(values[name])) for name in RATE_NAMES if is_rate(values.get(name))), None)
