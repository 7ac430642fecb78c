"""Stepping a new optimizer on seeded gradients, and keeping a sketch of every update."""

import contextlib
import pickle
import random
import time
from collections.abc import Iterator
from dataclasses import replace

import msgspec
import numpy as np
import torch
from torch import Tensor

from profiler_suite.measure.protocol import (
    SHRUNK_LENGTHS,
    Job,
    OptimizerAssignment,
    ReplayInputs,
    ReplayPlan,
    TooSlow,
    Updates,
)
from profiler_suite.measure.selection import count_tensors, first_tensors
from profiler_suite.text import rough_duration
from profiler_suite.worker.building import build_parts
from profiler_suite.worker.parts import Part
from profiler_suite.worker.replay_inputs import EVENTS, PerturbedCasts, SeededGradients, SettingsScheduler
from profiler_suite.worker.seeding import seed_everything
from profiler_suite.worker.stepper import SendHeartbeat
from profiler_suite.worker.workloads.gradients import Workload
from profiler_suite.worker.workloads.modules import count_hooks

SKETCHED_VALUES = 4_000_000  # in one replay
MIN_BUCKETS = 15
MAX_BUCKETS = 511
FIRST_STEPS = 32  # they show whether the optimizer draws random numbers, and how long the replay will take
ELEMENTS_AT_ONCE = 2**18
SMALL_ELEMENTS = 2**14


def replay(
    job: Job, workload: Workload, plan: ReplayPlan, inputs: ReplayInputs, device: torch.device, heartbeat: SendHeartbeat
) -> Updates:
    """Build the job's optimizers, take the plan's steps on these inputs, and return a sketch of each update."""
    params = [workload.named[name] for name in plan.tensors]
    gradients = SeededGradients(workload, params, inputs, plan)
    if plan.is_shrunk:
        torch.set_num_threads(1)
    seed_everything(inputs.seed, device)
    earlier_hooks = count_hooks(workload.module)
    parts = build_parts(_planned(job, plan), workload)
    watches_passes = count_hooks(workload.module) > earlier_hooks  # as K-FAC does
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
    """Return the job on the plan's tensors alone.

    On shrunken ones a built-in gets smaller blocks, or it would flatten every matrix.
    """
    assignments = []
    wanted = set(plan.tensors)
    for assignment in job.assignments:
        spec = assignment.spec
        tensors = first_tensors(assignment.parameters, count_tensors(assignment.parameters))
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
