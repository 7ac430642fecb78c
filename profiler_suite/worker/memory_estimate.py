"""The memory of each entry of a job, without allocating its model."""

import math
from collections.abc import Callable
from dataclasses import replace

import msgspec
import torch

from profiler_suite import text
from profiler_suite.config.schema import ITEM_BYTES
from profiler_suite.measure.block_counts import count_pieces, count_side_by_side, state_bytes, weight_bytes
from profiler_suite.measure.protocol import MemoryEstimate, OptimizerAssignment, TensorMemory
from profiler_suite.measure.selection import by_kind, count_tensors, first_tensors
from profiler_suite.preconditioners import stacks
from profiler_suite.preconditioners.blocking import largest_tensor
from profiler_suite.results.analysis import Parameter
from profiler_suite.results.common import Ceilings
from profiler_suite.worker.dry_run import DryRun, DryRunMemory, DryRunSetup, MemoryUnknown
from profiler_suite.worker.instruments.tally import StepWork
from profiler_suite.worker.refusal import explain_refusal
from profiler_suite.worker.small_scale_run import (
    HASTENED_PERIOD,
    SmallScaleRun,
    is_as_much_work,
    run_at_small_scale,
    shrunk,
)

MAX_WHOLE_OPS = 120_000  # about five seconds on the meta device
MAX_WHOLE_REAL_BYTES = 32_000_000
MAX_WHOLE_TENSORS = 5000
MAX_STACKED = 256
STATE_TOLERANCE = 0.02  # what may belong to no tensor, before the state cannot be divided among ranks
OP_SECONDS = 5e-6

Weigh = Callable[[list[Parameter]], DryRunMemory]


def estimate_assignment(bench: DryRunSetup, share: OptimizerAssignment) -> MemoryEstimate | str:
    """Or why it cannot be told."""
    try:
        return _built_in(bench, share) if share.spec.preconditioner else _foreign(bench, share)
    except MemoryUnknown as reason:
        return str(reason)


def refusal_of(bench: DryRunSetup) -> str | None:
    """After a failure: the entry that keeps some tensors from the optimizer, if it refuses only those."""
    job = bench.job
    if count_tensors(job.workload_info.parameters) > MAX_WHOLE_TENSORS:
        return None
    small = bench.workload(list(map(shrunk, job.workload_info.parameters)), bench.device)
    return explain_refusal(job, small, HASTENED_PERIOD, bench.heartbeat)


def _weigher(bench: DryRunSetup, rehearsal: SmallScaleRun) -> Weigh:
    def weigh(tensors: list[Parameter]) -> DryRunMemory:
        if rehearsal.works_on_meta:
            try:
                return DryRun(bench, rehearsal.spec, tensors, rehearsal.answers, True, rehearsal.jumps).weigh(
                    rehearsal.steps
                )
            except MemoryUnknown:
                raise
            except Exception:  # a large tensor may take a path that the small ones did not
                rehearsal.works_on_meta = False
        try:
            if 3 * weight_bytes(tensors) > bench.limit_bytes:
                raise MemoryError
            return DryRun(bench, rehearsal.spec, tensors, rehearsal.answers, False, rehearsal.jumps).weigh(
                rehearsal.steps
            )
        except (MemoryError, RuntimeError) as error:
            if not isinstance(error, MemoryError | torch.OutOfMemoryError) and "allocate memory" not in str(error):
                raise
            largest = text.shape(max(tensors, key=lambda one: one.elements).shape)
            raise MemoryUnknown(f"it needs real tensors, and a step on {largest} does not fit in memory here") from None

    return weigh


def _built_in(bench: DryRunSetup, share: OptimizerAssignment) -> MemoryEstimate:
    """Its state is arithmetic. Its work buffers are those of one full stack of each shape."""
    options = share.spec.built_in_options()
    assert options is not None
    soon = {"precondition_frequency": HASTENED_PERIOD, "start_preconditioning_step": -1}
    spec = msgspec.structs.replace(share.spec, options=share.spec.options | soon)
    side_by_side = count_side_by_side(share)
    sample = list[Parameter]()
    in_model = 0
    in_sample = 0
    for (shape, dtype), count in count_pieces(share).items():
        largest = largest_tensor(shape, bool(options.method))
        height = max(1, min(count, stacks.MAX_STACK_ELEMENTS["meta"] // largest)) if options.batch_blocks else 1
        blocks = min(height, MAX_STACKED)
        abreast = 2 if side_by_side[shape, dtype] else 1
        shape = (*shape[:-1], abreast * shape[-1])
        sample.append(Parameter(name=str(len(sample)), shape=shape, count=math.ceil(blocks / abreast), dtype=dtype))
        in_model, in_sample = max(in_model, height * largest), max(in_sample, blocks * largest)
    weight = _weigher(bench, run_at_small_scale(bench, OptimizerAssignment(spec, sample)))(sample)
    kept, passing = (n * in_model // in_sample for n in (weight.kept_bytes, weight.passing_bytes))
    tensors: dict[str, TensorMemory] = {}
    for kind in by_kind(share.parameters, by_name=False):
        state = state_bytes(OptimizerAssignment(spec, first_tensors(kind, 1))) or 0
        is_whole = bool(options.method)
        own = TensorMemory(state, 0 if is_whole else state, 0, passing, passing, is_whole)
        tensors |= dict.fromkeys((one.name for one in kind), own)
    return MemoryEstimate(state_bytes(share) or 0, kept, passing, tensors)


def _foreign(bench: DryRunSetup, share: OptimizerAssignment) -> MemoryEstimate:
    rehearsal = run_at_small_scale(bench, share)
    weigh = _weigher(bench, rehearsal)
    kinds = by_kind(share.parameters, by_name=share.spec.receives != "params")
    try:
        alone = [weigh(first_tensors(kind, 1)) for kind in kinds if rehearsal.takes_subsets]
        pairs = [
            weigh(first_tensors(kind, 2)) if count_tensors(kind) > 1 else None
            for kind in kinds
            if rehearsal.takes_subsets
        ]
    except MemoryUnknown:
        raise
    except Exception:  # a function that builds groups may need every kind of tensor
        alone = []
    if not alone:
        return _undivided(bench, share, rehearsal, _whole(share, weigh))

    load = _added_up(bench, rehearsal, kinds, alone, pairs)
    for kind, weight in zip(kinds, alone, strict=True):
        if kind[0].is_stack and weight.mixes_rows:
            load.tensors.update(_by_matrices(weigh, kind, weight, load.tensors[kind[0].name]))
    ops = sum(count_tensors(kind) * weight.ops for kind, weight in zip(kinds, alone, strict=True))
    is_quick = ops <= MAX_WHOLE_OPS and (
        rehearsal.works_on_meta or weight_bytes(share.parameters) <= MAX_WHOLE_REAL_BYTES
    )
    if not is_quick and rehearsal.state_adds_up and share.spec.receives == "params":
        return load
    whole = _whole(share, weigh)
    effort = sum(count_tensors(kind) * weight.effort for kind, weight in zip(kinds, alone, strict=True))
    return replace(
        load,
        state_bytes=whole.state_bytes,
        passing_bytes=whole.passing_bytes,
        state_adds_up=abs(whole.state_bytes - load.state_bytes) <= STATE_TOLERANCE * whole.state_bytes,
        work_adds_up=is_as_much_work(whole.effort, effort),
    )


def _by_matrices(
    weigh: Weigh, stacks: list[Parameter], whole: DryRunMemory, own: TensorMemory
) -> dict[str, TensorMemory]:
    """New loads for stacks whose matrices are stepped each by itself: the arithmetic then goes with their number."""
    first = first_tensors(stacks, 2)
    rows = stacks[0].shape[0]
    try:
        cut = weigh([msgspec.structs.replace(stack, shape=(1, *stack.shape[1:])) for stack in first])
    except Exception:  # it is then taken to need the whole stack
        return {}
    if rows * cut.flops != len(first) * whole.flops:
        return {}
    own = replace(own, row_bytes=own.state_bytes - own.scalar_bytes, one_row_bytes=cut.passing_bytes)
    return {stack.name: own for stack in stacks}


def _whole(share: OptimizerAssignment, weigh: Weigh) -> DryRunMemory:
    if count_tensors(share.parameters) > MAX_WHOLE_TENSORS:
        raise MemoryUnknown(f"it must be weighed on all its tensors at once, and they are over {MAX_WHOLE_TENSORS:,}")
    return weigh(share.parameters)


def _added_up(
    bench: DryRunSetup,
    rehearsal: SmallScaleRun,
    kinds: list[list[Parameter]],
    alone: list[DryRunMemory],
    pairs: list[DryRunMemory | None],
) -> MemoryEstimate:
    tensors = dict[str, TensorMemory]()
    state = rehearsal.fixed_bytes
    for kind, one, two in zip(kinds, alone, pairs, strict=True):
        count = count_tensors(kind)
        elements = math.prod(kind[0].shape)
        first = one.state_bytes - rehearsal.fixed_bytes
        further = two.state_bytes - one.state_bytes if two else first
        state += first + (count - 1) * further
        like_it = min(further, one.state_tensors[elements])
        if kind[0].is_stack and not like_it:  # it may be stepped as its matrices
            like_it = min(further, one.state_tensors[math.prod(kind[0].shape[-2:])])
        own = TensorMemory(
            state_bytes=further,
            row_bytes=like_it,
            scalar_bytes=min(further - like_it, one.state_tensors[1]),
            alone_bytes=one.passing_bytes,
            beside_another_bytes=(two or one).passing_bytes,
            is_whole=one.mixes_rows,
            period_s=_period_seconds(one.steps, rehearsal.period, bench.job.workload_info.ceilings),
        )
        tensors |= dict.fromkeys((member.name for member in kind), own)
    largest = max(tensors.values(), key=lambda own: own.alone_bytes)
    left_over = max(own.beside_another_bytes - own.alone_bytes for own in tensors.values())  # from the tensor before
    others = weight_bytes([one for kind in kinds for one in kind]) - max(
        weight_bytes(first_tensors(k, 1)) for k in kinds
    )
    return MemoryEstimate(
        state_bytes=state,
        kept_bytes=max(one.kept_bytes for one in alone),
        passing_bytes=largest.alone_bytes + max(left_over, round(rehearsal.passing_per_byte * others)),
        tensors=tensors,
        state_adds_up=rehearsal.state_adds_up,
        work_adds_up=rehearsal.work_adds_up,
        period=rehearsal.period,
        watched_steps=rehearsal.watched_steps,
    )


def _undivided(
    bench: DryRunSetup, share: OptimizerAssignment, rehearsal: SmallScaleRun, whole: DryRunMemory
) -> MemoryEstimate:
    """Each tensor is given its share by size, which is right for state that is shaped like the weights."""
    total = weight_bytes(share.parameters)
    like_weights = sum(whole.state_tensors[n] for n in {math.prod(one.shape) for one in share.parameters})
    seconds = _period_seconds(whole.steps, rehearsal.period, bench.job.workload_info.ceilings)
    tensors = {}
    for one in share.parameters:
        part = math.prod(one.shape) * ITEM_BYTES[one.dtype] / total
        state = round(part * whole.state_bytes)
        is_whole = whole.mixes_rows and len(one.shape) > 1
        tensors[one.name] = TensorMemory(
            state, state, 0, whole.passing_bytes, whole.passing_bytes, is_whole, part * seconds
        )
    adds_up = like_weights >= (1 - STATE_TOLERANCE) * whole.state_bytes
    sizes = whole.state_bytes, whole.kept_bytes, whole.passing_bytes
    return MemoryEstimate(*sizes, tensors, adds_up, None, rehearsal.period, rehearsal.watched_steps)


def _period_seconds(steps: list[StepWork], period: int, ceilings: Ceilings) -> float:
    """A guess from the machine's ceilings, which only sizes the sample that is timed."""
    if not ceilings.memory_gbps:
        return 0.0

    def seconds(work: StepWork) -> float:
        rates = ceilings.matmul_gflops
        products = sum(flops / rates.get(dtype, max(rates.values())) for dtype, flops in work.flops.items())
        return (products + work.moved_bytes / (ceilings.memory_gbps or 1)) / 1e9 + OP_SECONDS * work.ops

    each = [seconds(work) for work in steps[1:] or steps]
    return (period - 1) * min(each) + max(each)
