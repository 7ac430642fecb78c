"""Whether an optimizer's iteration fits a device, the largest batch that would, and the smallest change for a miss."""

import bisect
import itertools
from collections.abc import Iterator
from dataclasses import dataclass
from types import TracebackType
from typing import Any, Self, get_args

import msgspec

from profiler_suite.config.schema import MAX_BATCH, Config
from profiler_suite.planner.iteration_memory import Iteration
from profiler_suite.planner.worker_process import Worker
from profiler_suite.protocol import Job, PassSegment, WorkerCalls, WorkerFailure
from profiler_suite.results.estimate import OptimizerEstimate, Shard

SHARDS: tuple[Shard, ...] = get_args(Shard)  # each divides more than the one before


@dataclass(frozen=True)
class Cluster:
    ranks: int | None = None
    shard: Shard = "state"
    device_bytes: int | None = None


class Passes:
    """A workload's passes at any batch, from a worker that counts them while the optimizers are being weighed."""

    def __init__(self, config: Config, device_type: str) -> None:
        """`device_type` may be "auto"."""
        self._config, self._device_type = msgspec.structs.replace(config, optimizers=[]), device_type
        self._counted: dict[tuple[int | None, bool], list[PassSegment] | str] = {}
        self._worker: Worker | None = None
        source = config.workload
        self._own = source.batch_size, source.checkpointing
        if source.batch_size or source.target:
            self._worker = Worker()
            self._worker.call(WorkerCalls.enter, None)
            self._ask(*self._own)
        elif source.huggingface:
            self._counted[self._own] = "give a batch, as `workload.batch` and `workload.sequence`"
        else:
            self._counted[self._own] = (
                "give a batch, which needs the model itself, as a `huggingface` or `target` workload"
            )

    @property
    def unknown(self) -> str | None:
        """Why the config's own passes cannot be told."""
        if self._own not in self._counted:
            self._counted[self._own] = self._reply()
        return found if isinstance(found := self._counted[self._own], str) else None

    def at(self, batch: int | None, checkpointing: bool) -> list[PassSegment] | None:
        if self.unknown:
            return None
        if (batch, checkpointing) not in self._counted:
            self._ask(batch, checkpointing)
            self._counted[batch, checkpointing] = self._reply()
        return None if isinstance(found := self._counted[batch, checkpointing], str) else found

    def _ask(self, batch: int | None, checkpointing: bool) -> None:
        assert self._worker is not None
        source = msgspec.structs.replace(self._config.workload, checkpointing=checkpointing)
        config = msgspec.structs.replace(self._config, workload=source.with_batch(batch) if batch else source)
        self._worker.ask(WorkerCalls.count_passes, config, self._device_type)

    def _reply(self) -> list[PassSegment] | str:
        assert self._worker is not None
        try:
            reply: list[PassSegment] | str = self._worker.wait()
        except WorkerFailure as failure:
            return f"counting the passes failed: {failure}"
        return reply

    def __enter__(self) -> Self:
        return self

    def __exit__(self, kind: type | None, error: BaseException | None, traceback: TracebackType | None) -> None:
        if self._worker:
            self._worker.close()


def add_fit(result: OptimizerEstimate, job: Job, passes: Passes, cluster: Cluster, device_type: str) -> None:
    """Fill in a rank's memory and, if the device's is given, the verdict."""
    source = job.config.workload
    iteration = Iteration(job, passes.at(source.batch_size, source.checkpointing), device_type)
    result.per_rank = iteration.memory(cluster.shard, cluster.ranks or 1)
    if cluster.device_bytes is None:
        return
    result.fewest_ranks = {shard: iteration.fewest_ranks(cluster.device_bytes, shard) for shard in SHARDS}
    if result.per_rank is None:
        return
    result.room_bytes = cluster.device_bytes - result.per_rank.peak_bytes
    if iteration.passes is None:
        result.fits = False if result.room_bytes < 0 else None
        return
    result.fits = result.room_bytes >= 0
    search = _Search(job, passes, device_type, cluster.device_bytes, cluster.ranks or 1)
    result.largest_batch = search.largest_batch(cluster.shard, source.checkpointing)
    if not result.fits:
        result.smallest_change = next(search.changes(cluster.shard), None)


@dataclass(frozen=True)
class _Search:
    job: Job
    passes: Passes
    device_type: str
    device_bytes: int
    ranks: int

    def _iteration(self, batch: int | None, checkpointing: bool) -> Iteration | None:
        passes = self.passes.at(batch, checkpointing)
        return Iteration(self.job, passes, self.device_type) if passes else None

    def _fits(self, shard: Shard, batch: int | None, checkpointing: bool) -> bool:
        if not Iteration(self.job, None, self.device_type).fits(self.device_bytes, shard, self.ranks):
            return False  # without the time that counting takes
        iteration = self._iteration(batch, checkpointing)
        return iteration is not None and iteration.fits(self.device_bytes, shard, self.ranks)

    def largest_batch(self, shard: Shard, checkpointing: bool) -> int | None:
        """None where the workload chooses its own batch."""
        if not (batch := self.job.config.workload.batch_size):
            return None
        low, high = 0, batch
        while high <= MAX_BATCH and self._fits(shard, high, checkpointing):
            low, high = high, 2 * high
        between = range(low + 1, min(high, MAX_BATCH + 1))
        return low + bisect.bisect_left(between, True, key=lambda size: not self._fits(shard, size, checkpointing))

    def changes(self, shard: Shard) -> Iterator[dict[str, Any]]:
        """Those that would fit, the smallest first: fewer settings before more, and the same ranks before others."""
        source = self.job.config.workload
        can_checkpoint = bool(source.huggingface) and not source.checkpointing
        shardings = [{"shard": other} for other in SHARDS[SHARDS.index(shard) + 1 :] if self.ranks > 1]
        recomputing = [{}, *[{"checkpointing": True}] * can_checkpoint]
        settings: list[dict[str, Any]] = [{**a, **b} for b, a in itertools.product(recomputing, [{}, *shardings])]
        for count in (1, 2, 3):
            for change in (change for change in settings if len(change) == count):
                if self._fits(
                    change.get("shard", shard), source.batch_size, change.get("checkpointing", source.checkpointing)
                ):
                    yield change
            for change in (change for change in settings if len(change) == count - 1):
                if batch := self.largest_batch(
                    change.get("shard", shard), change.get("checkpointing", source.checkpointing)
                ):
                    yield change | {"batch": batch}
        smallest_batch = [{"batch": 1, **recomputing[-1]}] * ((source.batch_size or 1) > 1)
        for change in [*recomputing, *smallest_batch]:
            iteration = self._iteration(
                change.get("batch", source.batch_size), change.get("checkpointing", source.checkpointing)
            )
            needed = {other: iteration.fewest_ranks(self.device_bytes, other) for other in SHARDS if iteration}
            if ways := [(ranks, SHARDS.index(other)) for other, ranks in needed.items() if ranks]:
                yield change | {"ranks": min(ways)[0], "shard": SHARDS[min(ways)[1]]}
