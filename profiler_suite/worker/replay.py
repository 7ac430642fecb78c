"""Stepping a new optimizer on seeded weights and gradients, and keeping a sketch of every update."""

import contextlib
import pickle
import random
from collections.abc import Iterator

import numpy as np
import torch
from torch import Tensor

from profiler_suite.instruments.rounding import NudgedNarrowing, nudged
from profiler_suite.instruments.sketches import Sketcher
from profiler_suite.protocol import Feed, Job, Updates
from profiler_suite.worker.building import build_parts
from profiler_suite.worker.parts import Part
from profiler_suite.worker.stepper import SignOfLife
from profiler_suite.worker.training import seed_everything
from profiler_suite.workloads.modules import count_hooks
from profiler_suite.workloads.sources import WEIGHT_SCALE
from profiler_suite.workloads.workload import Workload

SKETCHED_VALUES = 4_000_000  # in one replay
MIN_BUCKETS, MAX_BUCKETS = 15, 511
SHORTEST_CORNER = 2
DRIFT = 0.5  # the part of a gradient that every step shares; methods such as Prodigy stand still without one


class _Inputs:
    """They depend on nothing but the feed and each tensor's position and shape."""

    def __init__(self, params: list[Tensor], is_sparse: list[bool], feed: Feed, device: torch.device) -> None:
        self._params, self._is_sparse, self._feed = params, is_sparse, feed
        self._generator = torch.Generator(device).manual_seed(feed.seed)
        self.nudges = torch.Generator(device).manual_seed(feed.nudge)
        for param in params:
            param.data = param.data.double() if feed.in_float64 else param.data
            param.data.copy_(WEIGHT_SCALE * self._noise(param))
        self._drifts = [DRIFT * self._noise(param) for param in params]

    def _noise(self, param: Tensor) -> Tensor:
        return torch.randn(param.shape, generator=self._generator, device=param.device, dtype=torch.float32)

    def refill(self) -> None:
        for param, drift, is_sparse in zip(self._params, self._drifts, self._is_sparse, strict=True):
            values = self._noise(param).add_(drift).mul_(self._feed.gradient_scale)
            grad = torch.empty_like(param).copy_(_corner(values) if self._feed.of_full_rank else values)
            if self._feed.nudge:
                grad.copy_(nudged(grad, grad.dtype, self.nudges))
            if is_sparse:
                grad[self._noise(param[:, 0]) > 0] = 0
            param.grad = grad.to_sparse(1) if is_sparse else grad


def _corner(values: Tensor) -> Tensor:
    """The rest is set to zero. A factor of lower rank has eigenvectors that only rounding decides."""
    matrix = values.view(len(values) if values.ndim > 1 else 1, -1)
    side = max(min(matrix.shape), SHORTEST_CORNER)
    matrix[side:], matrix[:, side:] = 0, 0
    return values


def replay(
    job: Job,
    workload: Workload,
    tensors: list[str],
    steps: list[int],
    feed: Feed,
    device: torch.device,
    beat: SignOfLife,
) -> Updates:
    params = [workload.named[name] for name in tensors]
    workload.forward_backward()  # only to see which gradients are sparse
    inputs = _Inputs(params, [param.grad is not None and param.grad.is_sparse for param in params], feed, device)
    workload.drop_gradients()
    seed_everything(feed.seed, device)
    earlier_hooks, parts = count_hooks(workload.module), build_parts(job, workload)
    watches_passes = count_hooks(workload.module) > earlier_hooks  # as K-FAC does

    buckets = min(MAX_BUCKETS, max(MIN_BUCKETS, SKETCHED_VALUES // (len(steps) * len(params))))
    sketch, draws_random = Sketcher(buckets, device), False
    weights = [[sketch(param) for param in params]]
    for step in steps:
        beat(job.config.measure.timeout_s)
        if watches_passes:
            workload.drop_gradients()
            workload.forward_backward()
        inputs.refill()
        seed_everything(feed.seed + step, device)
        generators = _generator_states(device)
        with _nudging(inputs.nudges) if feed.nudge else contextlib.nullcontext():
            _step(parts, step)
        draws_random |= generators != _generator_states(device)
        weights.append([sketch(param) for param in params])

    sketches = np.array(weights)
    last_places = np.array([torch.finfo(param.dtype).eps for param in params])
    with np.errstate(all="ignore"):  # the weights may have diverged
        return Updates(np.diff(sketches, axis=0), last_places * np.linalg.norm(sketches[1:], axis=-1), draws_random)


def _step(parts: list[Part], step: int) -> None:
    for part in parts:
        part.skip_to(step)
        part.step()


@contextlib.contextmanager
def _nudging(generator: torch.Generator) -> Iterator[None]:
    with torch.compiler.set_stance("force_eager"), NudgedNarrowing(generator):  # compiled code hides its casts
        yield


def _generator_states(device: torch.device) -> list[object]:
    states = [torch.get_rng_state(), *([torch.cuda.get_rng_state(device)] if device.type == "cuda" else [])]
    return [random.getstate(), pickle.dumps(np.random.get_state()), *(state.numpy().tobytes() for state in states)]
