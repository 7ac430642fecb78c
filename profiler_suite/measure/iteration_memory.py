"""The peak memory of the fullest rank over a training iteration: the two passes, the step, and `zero_grad`."""

import bisect
import itertools
import math
from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property

import numpy as np

from profiler_suite.config.schema import ITEM_BYTES
from profiler_suite.measure.layers import ROOT, layer_of
from profiler_suite.measure.protocol import Job, PassSegment
from profiler_suite.measure.sharding import AssignmentMemory, first_rows, step_memory
from profiler_suite.results.analysis import Parameter
from profiler_suite.results.estimate import RankMemory, Shard

MAX_RANKS = 1_000_000
TRIED_ONE_BY_ONE = 128  # another rank can deal the tensors a little worse
# Assumed for a GPU: the CUDA context with its libraries' workspaces, and the share that the allocator cannot use.
CONTEXT_BYTES, ALLOCATOR_SHARE = 1_000_000_000, 0.05
HALF_BYTES, MASTER_BYTES = 2, 4


@dataclass(frozen=True)
class Iteration:
    """One optimizer's iteration. Where its passes were not counted, every figure is a floor."""

    job: Job
    passes: Sequence[PassSegment] | None
    device_type: str = "cpu"

    def memory(self, shard: Shard = "none", ranks: int = 1) -> RankMemory | None:
        """None if the optimizer's state would have to be divided, and cannot be."""
        if (step := step_memory(self.weighed, shard, ranks)) is None:
            return None
        by_rows = ranks if shard == "all" else 1
        weights = sum(
            one.count * first_rows(self._bytes(one), one.shape, by_rows) for one in self.job.workload_info.parameters
        )
        frozen = sum(
            first_rows(t.n_bytes, t.shape, 1 if t.is_buffer else by_rows) for t in self.job.workload_info.frozen
        )
        buckets = weights if ranks > 1 and by_rows == 1 else 0
        in_passes, gathered = self._sharded_passes(weights) if by_rows > 1 else (self._whole_passes(), 0)
        masters = MASTER_BYTES * step.stepped_elements * self.job.config.has_master_weights
        # A master's float32 gradient takes the place of its weight's half one.
        passing = step.passing_bytes + masters * (MASTER_BYTES - HALF_BYTES) // MASTER_BYTES
        lasting = weights + frozen + buckets + step.kept_bytes + masters + step.state_bytes
        peaks = lasting + np.maximum(in_passes, weights + passing + step.gathered_bytes)
        rank = int(np.argmax(peaks))
        state = int(step.state_bytes[rank])
        temporary = step.kept_bytes + int(passing[rank])
        activations = self.passes and max(segment.activation_bytes for segment in self.passes)
        accumulating = max(peaks[rank], lasting[rank] + weights + gathered + (activations or 0))
        return RankMemory(
            parameter_bytes=weights,
            gradient_bytes=weights,
            state_bytes=state,
            temporary_bytes=temporary,
            total_bytes=2 * weights + state + temporary,
            frozen_bytes=frozen,
            master_bytes=int(masters[rank]),
            communication_bytes=buckets + max(gathered, step.gathered_bytes),
            activation_bytes=activations or None,
            reserve_bytes=self._reserve(peaks[rank]),
            peak_bytes=int(peaks[rank]) + self._reserve(peaks[rank]),
            accumulating_bytes=int(accumulating) + self._reserve(accumulating),
        )

    def fits(self, device_bytes: int, shard: Shard, ranks: int) -> bool:
        """Whether all that is known of it fits."""
        memory = self.memory(shard, ranks)
        return memory is not None and memory.peak_bytes <= device_bytes

    def fewest_ranks(self, device_bytes: int, shard: Shard) -> int | None:
        """None if no number of ranks would fit, or if that cannot be told."""

        def fits(ranks: int) -> bool:
            return self.fits(device_bytes, shard, ranks)

        if fits(1):
            return 1
        if not fits(MAX_RANKS):
            return None
        found = bisect.bisect_left(range(MAX_RANKS), True, lo=2, key=fits)
        return next(filter(fits, range(2, min(found, TRIED_ONE_BY_ONE))), found)

    @property
    def weighed(self) -> AssignmentMemory:
        assert self.job.memory is not None
        return list(zip(self.job.assignments, self.job.memory, strict=True))

    def _bytes(self, parameter: Parameter) -> int:
        """Of one tensor, as the passes use it."""
        item_bytes = HALF_BYTES if self.job.config.has_master_weights else ITEM_BYTES[parameter.dtype]
        return math.prod(parameter.shape) * item_bytes

    def _reserve(self, tensor_bytes: float) -> int:
        return CONTEXT_BYTES + int(ALLOCATOR_SHARE * tensor_bytes) if self.device_type == "cuda" else 0

    def _whole_passes(self) -> int:
        return max((segment.peak_bytes for segment in self.passes or ()), default=0)

    def _sharded_passes(self, own_gradient_bytes: int) -> tuple[int, int]:
        """The passes' peak under FSDP, and the most that FSDP itself holds in them."""
        moments = self._fsdp_moments
        share = own_gradient_bytes / sum(one.count * self._bytes(one) for one in self.job.workload_info.parameters)
        peak = max(moment.held + moment.gathered + int(share * moment.reduced) for moment in moments)
        return peak, max(moment.gathered for moment in moments)

    @cached_property
    def _fsdp_moments(self) -> "list[_Moment]":
        weights, gradients = Counter[str](), Counter[str]()
        workload_info = self.job.workload_info
        if workload_info.roles_from == "shapes":  # nothing says which share a layer, so each is taken for one
            largest = max(map(self._bytes, workload_info.parameters))
            return [_Moment(0, 2 * largest, 0)]
        for parameter in workload_info.parameters:
            gradients[layer_of(parameter.name)] += self._bytes(parameter)
        for tensor in (tensor for tensor in workload_info.frozen if not tensor.is_buffer):
            weights[layer_of(tensor.name)] += tensor.n_bytes
        weights.update(gradients)
        passes = self.passes or _without_activations(weights, gradients)
        return list(_moments(passes, weights, gradients, buffers=2 if self.device_type == "cpu" else 1))


@dataclass(frozen=True)
class _Moment:
    held: int  # by the passes: activations, and gradients that are still whole
    gathered: int  # by FSDP: whole layers, and the buffers of its collectives
    reduced: int  # of the gradients that have been divided among the ranks, before that


def _without_activations(weights: Counter[str], gradients: Counter[str]) -> list[PassSegment]:
    """A backward pass that holds nothing but the gradients so far."""
    layers = [layer for layer in reversed(weights) if layer != ROOT]
    so_far = itertools.accumulate(gradients[layer] for layer in layers)
    return [PassSegment(layer, True, 0, n_bytes) for layer, n_bytes in zip(layers, so_far, strict=True)]


def _moments(
    passes: Sequence[PassSegment], weights: Counter[str], gradients: Counter[str], buffers: int
) -> Iterator[_Moment]:
    """What FSDP2 holds in each segment, with `fully_shard` on every layer and on the root, which stays gathered.

    A collective needs so many `buffers` while it runs: gloo makes a copy, and NCCL does not.
    """
    ran = {segment.layer for segment in passes} - {ROOT}
    root, root_gradients = (sizes.total() - sum(sizes[layer] for layer in ran) for sizes in (weights, gradients))
    ahead = list(dict.fromkeys(s.layer for s in passes if s.is_backward and s.layer != ROOT))
    last_gathered = root
    reducing = 0
    reduced = 0
    current = ROOT
    first = next((weights[segment.layer] for segment in passes if segment.layer != ROOT), 0)
    yield _Moment(0, 2 * root + buffers * first, 0)
    for segment in passes:
        own = weights[segment.layer] if segment.layer != ROOT else 0
        if not segment.is_backward:  # a gather's buffer lives until the next one is done
            last_gathered = own or last_gathered
            yield _Moment(segment.peak_bytes, root + own + last_gathered, 0)
            continue
        if current not in (ROOT, segment.layer):  # and so does a reduction's
            reducing = gradients[current]
            current = ROOT
            reduced += reducing
        if segment.layer in ahead:
            ahead.remove(current := segment.layer)
        prefetched = weights[ahead[0]] if ahead else 0
        yield _Moment(segment.peak_bytes - reduced, root + own + prefetched + reducing, reduced)
    yield _Moment(0, (1 + buffers) * root_gradients, gradients.total() - root_gradients)
