"""Stepping a new optimizer on seeded gradients, and keeping a sketch of every update."""

import contextlib
import hashlib
import math
import pickle
import random
import time
from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import Any

import msgspec
import numpy as np
import torch
from torch import Tensor
from torch.utils._python_dispatch import TorchDispatchMode

from profiler_suite.measure.parameters import single_tensors
from profiler_suite.measure.protocol import (
    SHRUNK_LENGTHS,
    Job,
    OptimizerAssignment,
    ReplayInputs,
    ReplayPlan,
    TooSlow,
    Updates,
)
from profiler_suite.text import rough_duration
from profiler_suite.worker.building import build_parts
from profiler_suite.worker.parts import LearningRates, Part
from profiler_suite.worker.seeding import seed_everything
from profiler_suite.worker.stepper import SendHeartbeat
from profiler_suite.worker.workloads.gradients import BuiltWorkload
from profiler_suite.worker.workloads.sources import WEIGHT_SCALE

SKETCHED_VALUES = 4_000_000  # in one replay
MIN_BUCKETS = 15
MAX_BUCKETS = 511
FIRST_STEPS = 32  # they show whether the optimizer draws random numbers, and how long the replay will take
ELEMENTS_AT_ONCE = 2**18
SMALL_ELEMENTS = 2**14

SHORTEST_CORNER = 2
DRIFT = 0.5  # the part of a gradient that every step shares; methods such as Prodigy stand still without one
MAGNIFIED_WEIGHTS = 1e4
MAGNIFIED_RATE = 0.1

# Positions count from 0. Settings take few values, since compiled code may be compiled again for each.
NEW_TENSORS_EVERY = 4  # in the other steps the gradients are overwritten in place
RATE_FACTORS = (1.0, 0.5, 0.2)
RATE_STEPS = 3
BETA_POWERS = (1.0, 1.5)
BETA_STEPS = 7
BETA_NAMES = ("betas", "beta", "beta1", "beta2", "momentum")
LATE_UNTIL = 2  # the second tensor joins late
UNUSED_UNTIL = 13  # and so does any that the workload leaves out
SKIPPING = (10, 12, 15)  # in each, a third of the tensors have no gradient
ZEROS_FROM = 22
ZERO_RATE_AT = 33
SPIKE_AT = 50
SPIKE = 30.0
EVENTS = {
    1: "the gradient tensors are first overwritten in place there",
    RATE_STEPS: "the learning rate first changes there",
    NEW_TENSORS_EVERY: "the gradient tensors are first replaced there",
    BETA_STEPS: "the betas and the momentum first change there",
    **dict.fromkeys((ZEROS_FROM, ZEROS_FROM + 1), "some gradients are all zero there"),
    ZERO_RATE_AT + 1: "the learning rate was 0 in the step before",
    SPIKE_AT: f"the gradients are {SPIKE:g} times larger there",
}
aten = torch.ops.aten


def replay(
    job: Job,
    workload: BuiltWorkload,
    plan: ReplayPlan,
    inputs: ReplayInputs,
    device: torch.device,
    heartbeat: SendHeartbeat,
) -> Updates:
    """Build the job's optimizers, take the plan's steps on these inputs, and return a sketch of each update."""
    params = [workload.named[name] for name in plan.tensors]
    gradients = SeededGradients(workload, params, inputs, plan)
    if plan.is_shrunk:
        torch.set_num_threads(1)
    seed_everything(inputs.seed, device)
    parts = build_parts(_planned(job, plan), workload)
    watches_passes = any(part.hooks_layers for part in parts)
    scheduler = SettingsScheduler(parts, inputs)
    events = dict(EVENTS)

    buckets = min(MAX_BUCKETS, max(MIN_BUCKETS, SKETCHED_VALUES // (len(plan.steps) * len(params))))
    sketch = Sketcher(buckets, device)
    draws_random = False
    began = time.monotonic()
    was_missing = set(range(len(params)))  # any change shows in the first step, so that one proves no cause
    weights = [[sketch(param) for param in params]]
    with torch.compiler.set_stance("force_eager") if plan.is_long else contextlib.nullcontext():
        for position, step in enumerate(plan.steps):
            heartbeat(job.config.measure.timeout_s)
            if watches_passes:
                workload.drop_gradients()
                workload.forward_backward()
            gradients.refill(position)
            scheduler.step(position)
            if (missing := {index for index, param in enumerate(params) if param.grad is None}) - was_missing:
                events[position] = "some tensors have no gradient there"
            was_missing = missing
            seed_everything(inputs.seed + step, device)
            generators = _generator_states(device) if position < FIRST_STEPS else None
            with _perturbing(gradients.perturbations) if inputs.perturbation else contextlib.nullcontext():
                _step(parts, step)
            draws_random |= generators is not None and generators != _generator_states(device)
            weights.append([sketch(param) for param in params])
            if position == FIRST_STEPS and not inputs.perturbation:
                _check_duration(plan, (time.monotonic() - began) / FIRST_STEPS)

    sketches = np.array(weights)
    last_places = np.array([torch.finfo(param.dtype).eps for param in params])
    with np.errstate(all="ignore"):  # the weights may have diverged
        last_place = last_places * np.linalg.norm(sketches[1:], axis=-1)
        return Updates(np.diff(sketches, axis=0), last_place, draws_random, gradients.start, events)


def _check_duration(plan: ReplayPlan, step_s: float) -> None:
    if (seconds := step_s * len(plan.steps)) > plan.limit_s:
        raise TooSlow(f"{len(plan.steps):,} steps would take about {rough_duration(seconds)}; raise --budget")


def _planned(job: Job, plan: ReplayPlan) -> Job:
    """Cut the job to the plan's tensors. On shrunken ones, a built-in's usual blocks would flatten every matrix."""
    assignments = []
    wanted = set(plan.tensors)
    for assignment in job.assignments:
        spec = assignment.spec
        tensors = single_tensors(assignment.parameters)
        if plan.is_shrunk and (options := spec.built_in_options()):
            limit = min(options.max_preconditioner_dim, SHRUNK_LENGTHS[-1])
            spec = msgspec.structs.replace(spec, options=spec.options | {"max_preconditioner_dim": limit})
        assignments.append(OptimizerAssignment(spec, [tensor for tensor in tensors if tensor.name in wanted]))
    return replace(job, assignments=assignments)


def _step(parts: list[Part], step: int) -> None:
    for part in parts:
        part.skip_to(step)
        part.step()


@contextlib.contextmanager
def _perturbing(generator: torch.Generator) -> Iterator[None]:
    with torch.compiler.set_stance("force_eager"), PerturbedCasts(generator):  # compiled code hides its casts
        yield


def _generator_states(device: torch.device) -> list[object]:
    states = [torch.get_rng_state(), *([torch.cuda.get_rng_state(device)] if device.type == "cuda" else [])]
    return [random.getstate(), pickle.dumps(np.random.get_state()), *(state.numpy().tobytes() for state in states)]


class Sketcher:
    """Reduces a tensor to a few numbers, so that two processes can compare theirs without exchanging them.

    It sums the elements into buckets, with fixed random signs. That is linear, and keeps lengths on average.
    """

    def __init__(self, buckets: int, device: torch.device) -> None:
        self._buckets = buckets
        bits = torch.randint(2, (ELEMENTS_AT_ONCE // buckets * buckets,), generator=torch.Generator().manual_seed(0))
        self._signs = (2.0 * bits - 1).to(device, torch.float64)
        self._small_signs = self._signs[:SMALL_ELEMENTS].cpu().numpy()
        self._small_buckets = np.arange(SMALL_ELEMENTS) % buckets

    def __call__(self, tensor: Tensor) -> np.ndarray:
        if (size := tensor.numel()) <= SMALL_ELEMENTS:  # the same sums in fewer calls, for a long replay's sake
            values = tensor.detach().to("cpu", torch.float64).numpy().ravel()
            return np.bincount(self._small_buckets[:size], values * self._small_signs[:size], self._buckets)
        sums = self._signs.new_zeros(self._buckets)
        for index, chunk in enumerate(tensor.detach().reshape(-1).split(len(self._signs))):
            signed = torch.nn.functional.pad(chunk * self._signs[: len(chunk)], (0, -len(chunk) % self._buckets))
            # The chunks share their signs, so equal ones must not land in the same buckets.
            sums += signed.view(-1, self._buckets).sum(dim=0).roll(index)
        return sums.cpu().numpy()


class SeededGradients:
    """Sets the initial weights, and then each step's gradients. Equal workloads get equal ones."""

    def __init__(self, workload: BuiltWorkload, params: list[Tensor], inputs: ReplayInputs, plan: ReplayPlan) -> None:
        device = params[0].device
        self._params = params
        self._inputs = inputs
        self._generator = torch.Generator(device).manual_seed(inputs.seed)
        self.perturbations = torch.Generator(device).manual_seed(inputs.perturbation)
        workload.forward_backward()
        real_gradients = [param.grad for param in params]
        workload.drop_gradients()
        self._is_sparse = [grad is not None and grad.is_sparse for grad in real_gradients]
        is_known = workload.has_passes and inputs.uses_workload
        self._is_unused = [is_known and grad is None for grad in real_gradients]
        # Zero rows stay zero in the first step, such as those of unseen tokens, or all of LoRA's first factor.
        uses_masks = is_known and inputs.has_extremes and not inputs.of_full_rank
        self._first_masks: list[Tensor | None] = []
        digest = hashlib.sha256(bytes(self._is_unused))
        for index, (param, grad) in enumerate(zip(params, real_gradients, strict=True)):
            cut = tuple(map(slice, plan.shape_of(index, param.shape)))
            self._set_weights(index, param, param.data[cut])
            mask = None
            if uses_masks and grad is not None and not grad.is_sparse:
                mask = _nonzero_rows(grad)[cut]
            self._first_masks.append(mask)
            for tensor in (param.data, *([] if mask is None else [mask])):
                digest.update(tensor.contiguous().view(-1).view(torch.uint8).cpu().numpy().data)
        self.start = digest.digest()
        self._drifts = [DRIFT * self._noise(param) for param in params]
        self._buffers = [torch.empty_like(param) for param in params]

    def _set_weights(self, index: int, param: Tensor, initial: Tensor) -> None:
        inputs = self._inputs
        dtype = torch.float64 if inputs.in_float64 else initial.dtype
        param.data = initial.to(dtype, copy=initial.shape != param.shape)
        if not inputs.uses_workload:
            param.data.copy_(WEIGHT_SCALE * self._noise(param))
        if inputs.magnifies:
            param.data.mul_(MAGNIFIED_WEIGHTS)
        if inputs.zeroes_some_weights and inputs.has_extremes and index % 3 == 2:
            param.data.zero_()

    def _noise(self, param: Tensor) -> Tensor:
        return torch.randn(param.shape, generator=self._generator, device=param.device, dtype=torch.float32)

    def is_missing(self, index: int, position: int) -> bool:
        if self._is_unused[index] and (position < UNUSED_UNTIL or not self._inputs.joins_late):
            return True
        if position < LATE_UNTIL:
            return index == 1 and self._inputs.joins_late
        is_spared = index == 0 and len(self._params) > 2  # so that one tensor's count of steps is the replay's
        return position == SKIPPING[index % len(SKIPPING)] and self._inputs.skips_gradients and not is_spared

    def refill(self, position: int) -> None:
        for index, (param, drift) in enumerate(zip(self._params, self._drifts, strict=True)):
            values = self._noise(param).add_(drift).mul_(self._inputs.gradient_scale)
            if position == 0 and (mask := self._first_masks[index]) is not None:
                values *= mask
            if self._inputs.has_extremes and (position == SPIKE_AT or position == ZEROS_FROM + index % 2):
                values *= SPIKE if position == SPIKE_AT else 0
            if position % NEW_TENSORS_EVERY == 0 or self._buffers[index].shape != param.shape:
                self._buffers[index] = torch.empty_like(param)
            grad = self._buffers[index].copy_(_corner(values) if self._inputs.of_full_rank else values)
            if self._inputs.perturbation:
                grad.copy_(perturbed(grad, grad.dtype, self.perturbations))
            if self._is_sparse[index]:
                grad[self._noise(param[:, 0]) > 0] = 0
                grad = grad.to_sparse(1)
            param.grad = None if self.is_missing(index, position) else grad


def _nonzero_rows(grad: Tensor) -> Tensor:
    """Return a mask of the rows that are not all zero. Rounding decides whether a single element is."""
    return grad.any(dim=tuple(range(1, grad.ndim)), keepdim=True) if grad.ndim > 1 else grad.any().expand(grad.shape)


def _corner(values: Tensor) -> Tensor:
    """Zero all but a square corner, since a factor of lower rank has eigenvectors that only rounding decides."""
    matrix = values.view(len(values) if values.ndim > 1 else 1, -1)
    side = max(min(matrix.shape), SHORTEST_CORNER)
    matrix[side:] = 0
    matrix[:, side:] = 0
    return values


class SettingsScheduler:
    """Changes the rates, betas and momentum in the optimizers' groups, as torch's schedulers do."""

    def __init__(self, parts: Sequence[Part], inputs: ReplayInputs) -> None:
        self._parts = parts
        self._rates = LearningRates(parts)
        self._factor = 1.0
        self._power = 1.0
        self._has_extremes = inputs.has_extremes
        self._suspended: list[float] = []
        if inputs.magnifies and (rates := self._rates.read()):
            self._rates.multiply(10 ** max(0, round(math.log10(MAGNIFIED_RATE / max(rates)))))
        self._betas = [{name: group[name] for name in BETA_NAMES if name in group} for group in self._groups()]

    def _groups(self) -> list[dict[str, Any]]:
        return [group for part in self._parts for group in getattr(part.optimizer, "param_groups", None) or ()]

    def step(self, position: int) -> None:
        factor = RATE_FACTORS[position // RATE_STEPS % len(RATE_FACTORS)]
        if self._has_extremes and position == ZERO_RATE_AT + 1:
            self._rates.write(self._suspended)
        self._rates.multiply(factor / self._factor)
        self._factor = factor
        if self._has_extremes and position == ZERO_RATE_AT:  # as in the first step of a warm-up
            self._suspended = self._rates.read()
            self._rates.multiply(0)
        if (power := BETA_POWERS[position // BETA_STEPS % len(BETA_POWERS)]) != self._power:
            self._power = power
            for group, betas in zip(self._groups(), self._betas, strict=False):
                group.update({name: _to_the_power(value, power) for name, value in betas.items()})


def _to_the_power(value: Any, power: float) -> Any:
    if type(value) in (list, tuple):
        return type(value)(_to_the_power(item, power) for item in value)
    is_number = isinstance(value, float) or (isinstance(value, Tensor) and value.numel() == 1)
    return value**power if is_number and 0 < value < 1 else value


def perturbed(tensor: Tensor, dtype: torch.dtype, generator: torch.Generator) -> Tensor:
    """Return the tensor with each element moved at random, by up to one unit in the last place of `dtype`."""
    noise = torch.empty(tensor.shape, dtype=tensor.dtype, device=generator.device).uniform_(-1, 1, generator=generator)
    return tensor.addcmul(tensor, noise.to(tensor.device), value=torch.finfo(dtype).eps)


class PerturbedCasts(TorchDispatchMode):
    """Perturbs each tensor on its way to a narrower float, as Muon's gradients go to bfloat16.

    A change to the gradients alone would be rounded away there, and the optimizer would seem far steadier than it is.
    """

    def __init__(self, generator: torch.Generator) -> None:
        super().__init__()
        self._generator = generator

    def __torch_dispatch__(self, op: Any, types: Any, args: tuple[Any, ...] = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if op is aten._to_copy.default:
            args = (self._towards(args[0], kwargs.get("dtype")), *args[1:])
        elif op is aten.copy_.default:
            args = (args[0], self._towards(args[1], args[0].dtype), *args[2:])
        elif op is aten._foreach_copy_.default:
            sources = [self._towards(source, target.dtype) for target, source in zip(*args[:2], strict=True)]
            args = (args[0], sources, *args[2:])
        return op(*args, **kwargs)

    def _towards(self, source: Any, dtype: torch.dtype | None) -> Any:
        """Perturb a tensor if `dtype` is a narrower float. One of a single element may be a counter, and is left."""
        is_dense = isinstance(source, Tensor) and source.layout == torch.strided and source.numel() > 1
        if is_dense and source.is_floating_point() and dtype and dtype.is_floating_point:
            return perturbed(source, dtype, self._generator) if dtype.itemsize < source.dtype.itemsize else source
        return source
