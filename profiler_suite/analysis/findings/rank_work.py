"""Rules about how an optimizer's work is divided among ranks: repeated on all, or heaped on one."""

import heapq
import statistics
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from profiler_suite import text
from profiler_suite.analysis.events.communication import collectives_in
from profiler_suite.analysis.findings.evidence import TRIVIAL_SHARE, Evidence, self_ms
from profiler_suite.analysis.ops.kinds import OpKind, op_kind
from profiler_suite.analysis.ops.shapes import first_operand
from profiler_suite.preconditioners.blocking import Shape
from profiler_suite.results.analysis import ParameterCost
from profiler_suite.results.common import Finding, Timing
from profiler_suite.results.inspection import OptimizerStep
from profiler_suite.trace.columns import Array
from profiler_suite.trace.event_arrays import lookup
from profiler_suite.trace.intervals import enclosing
from profiler_suite.trace.tree import Trace

STRAGGLER_RATIO = 1.15
SAME_WORK_RATIO = 1.5  # noise alone can slow one rank by more than the ratio above
COSTLY_SHARE = 0.25
SMALL_SHARE = 0.1  # of the bytes that are all-reduced, as DDP's broadcast of buffers is
MAX_SHAPES = 2
MIN_EXCESS_SHARE = 0.2
_MATRIX_KINDS = OpKind.PRODUCT, OpKind.DECOMPOSITION
_KEEPS_DATA_ALIKE = {"all_reduce", "barrier"}


@dataclass(frozen=True)
class MatrixWork:
    """The products and decompositions in one rank's amortized optimizer step."""

    ms: float
    step_ms: float
    calls: dict[tuple[str, str], float]  # by op and inputs
    by_shape: Counter[Shape]  # the time, by each call's first matrix
    is_on_whole_data: bool  # every rank has these inputs, and no result is sent to another


def matrix_work(trace: Trace, step: OptimizerStep, steps: Array, has_whole_gradients: bool | None = None) -> MatrixWork:
    """Describe an optimizer's matrix work. Unless it is given, the trace tells whether gradients are whole."""
    evidence = Evidence(step)
    ops = evidence.ops(*_MATRIX_KINDS)
    by_shape = Counter[Shape]()
    for inputs in (inputs for op in ops for inputs in op.inputs):
        for shape in [shape for shape in first_operand(inputs.dims) if len(shape) > 1][:1]:
            by_shape[tuple(shape[-2:])] += inputs.self_ms  # type: ignore[assignment]
    return MatrixWork(
        ms=self_ms(ops),
        step_ms=max(evidence.step_ms, step.ranked_ms),
        calls={(op.name, inputs.signature): round(inputs.calls, 3) for op in ops for inputs in op.inputs},
        by_shape=by_shape,
        is_on_whole_data=bool(ops) and _is_on_whole_data(trace, step, steps, has_whole_gradients),
    )


def _is_on_whole_data(trace: Trace, step: OptimizerStep, steps: Array, has_whole_gradients: bool | None) -> bool:
    """Tell from the collectives whether ranks repeat one another. Equal shapes alone may be an even division."""
    collectives, host = collectives_in(trace), trace.host
    began = lookup(host.start, collectives.launch)
    inside = enclosing(began, host.start[steps], host.end[steps]) >= 0
    kinds = np.array([message.kind for message in collectives.messages], str)
    if in_step := set(kinds[inside]) - _KEEPS_DATA_ALIKE:
        # Gathered inputs come before the work, and gathered results after it.
        work = host.start[trace.named(lambda name: op_kind(name) in _MATRIX_KINDS)]
        gathers = began[inside & (kinds == "all_gather")]
        spans = [
            [times[(start <= times) & (times < end)] for times in (gathers, work)]
            for start, end in zip(host.start[steps], host.end[steps], strict=True)
        ]
        return in_step == {"all_gather"} and all(
            len(done) and sent.min() < done.min() and sent.max() < done.max() for sent, done in spans if len(sent)
        )
    if has_whole_gradients is not None:
        return has_whole_gradients
    sizes = Counter[bool]()
    for message in collectives.messages:
        sizes[message.kind in _KEEPS_DATA_ALIKE] += message.input_bytes or 1
    return not step.subclass_dispatch and "all_reduce" in kinds and sizes[False] <= SMALL_SHARE * sizes[True]


def redundant_work(by_rank: Sequence[MatrixWork], ranks: int, how: str) -> Finding | None:
    """Detect the same costly matrix work on every rank. `how` names a way to divide it."""
    first = by_rank[0]
    if not all(work.is_on_whole_data and work.calls == first.calls for work in by_rank):
        return None
    ms = statistics.fmean(work.ms for work in by_rank)
    share = statistics.fmean(work.ms / work.step_ms for work in by_rank)
    if share < COSTLY_SHARE:
        return None
    return Finding(
        id="redundant_work",
        message=f"{'Both' if ranks == 2 else f'All {ranks:,}'} ranks do the same products and decompositions on the "
        f"same gradients: {text.duration(ms)} a step on each, or {text.percent(share)} of the optimizer's step.",
        remedy=f"Divide the matrices among the ranks and share the updates, {how}. At best that "
        f"{'halves this work' if ranks == 2 else f'leaves each 1/{ranks} of this work'}, to "
        f"{text.duration(ms / ranks)}, and it adds collectives. This does not change the results.",
        saving_ms=ms - ms / ranks,
        changes_results=False,
        evidence={"step_share": share, "ms": ms, "ranks": ranks},
    )


def _excess(slow: Counter[Shape], others: Sequence[Counter[Shape]]) -> list[Shape]:
    """Return the shapes on which one rank spends most beyond the others' mean."""
    more = {shape: ms - statistics.fmean(other[shape] for other in others) for shape, ms in slow.items()}
    least = MIN_EXCESS_SHARE * sum(ms for ms in more.values() if ms > 0)
    return [shape for shape in sorted(more, key=more.__getitem__, reverse=True)[:MAX_SHAPES] if more[shape] > least]


def extra_matrices(by_rank: Sequence[MatrixWork], slow: int) -> str:
    """Name the shapes of the matrices on which a rank works more than the others, if their work differs."""
    others = [work for position, work in enumerate(by_rank) if position != slow]
    if all(work.calls == by_rank[slow].calls for work in others):
        return ""
    shapes = _excess(by_rank[slow].by_shape, [work.by_shape for work in others])
    return f" Its extra work is on {text.listed(list(map(text.shape, shapes)))} matrices." if shapes else ""


@dataclass(frozen=True)
class RankCost:
    """What one rank computes in a timed step."""

    compute_ms: float
    parameters: list[ParameterCost]  # those that it steps, or all if its optimizer divides them by itself
    work: MatrixWork


def uneven_ranks(by_rank: Sequence[RankCost], step: Timing, has_whole_tensors: bool) -> Finding | None:
    """Detect a rank that computes far longer than the others. `has_whole_tensors`: each tensor has one owner."""
    slow = max(range(len(by_rank)), key=lambda rank: by_rank[rank].compute_ms)
    own, others = by_rank[slow], [cost for rank, cost in enumerate(by_rank) if rank != slow]
    usual_ms = statistics.fmean(cost.compute_ms for cost in others)
    is_alike = all(cost.work.calls == own.work.calls and _sizes(cost) == _sizes(own) for cost in others)
    if own.compute_ms < (SAME_WORK_RATIO if is_alike else STRAGGLER_RATIO) * usual_ms:
        return None
    even_ms = statistics.fmean(cost.compute_ms for cost in by_rank)
    low_ms, high_ms = step.amortized_ci_ms
    trivial_ms = TRIVIAL_SHARE * step.amortized_ms
    if own.compute_ms - even_ms < trivial_ms or own.compute_ms - usual_ms < (high_ms - low_ms) / 2:
        return None
    message = (
        f"Rank {slow} computes for {text.duration(own.compute_ms)} a step, against the others' mean of "
        f"{text.duration(usual_ms)}."
    )
    if not is_alike:
        message += _extra_tensors(own, others) or extra_matrices([cost.work for cost in by_rank], slow)
    balanced_ms = min(own.compute_ms, _balanced_ms(by_rank)) if has_whole_tensors and not is_alike else even_ms
    remedy = f"Assign the tensors by their cost: a balanced assignment would take {text.duration(balanced_ms)}."
    changes_results: bool | None = False
    if is_alike:
        remedy = "Its tensors are like the others', so look at its device, or at code that only it runs. "
        remedy += f"Even ranks would take {text.duration(even_ms)}."
        changes_results = None
    elif own.compute_ms - balanced_ms < trivial_ms:
        remedy = "No assignment of whole tensors does better. Cut the largest among the ranks: "
        remedy += f"an even division would take {text.duration(even_ms)}."
        balanced_ms, changes_results = even_ms, None
    return Finding(
        id="straggler",
        message=message,
        remedy=remedy + " This does not change the results." * (changes_results is False),
        saving_ms=own.compute_ms - balanced_ms,
        changes_results=changes_results,
        evidence={"rank": slow, "own_work_ms": own.compute_ms, "others_ms": usual_ms, "balanced_ms": balanced_ms},
    )


def _sizes(cost: RankCost) -> Counter[Shape]:
    return Counter(parameter.shape for parameter in cost.parameters)


def _tensor_ms(cost: RankCost) -> list[float]:
    """Divide a rank's time among its parameters: as the profile does, or else by their size."""
    weights = [parameter.ms or 0.0 for parameter in cost.parameters]
    if not any(weights):
        weights = [float(parameter.count * np.prod(parameter.shape)) for parameter in cost.parameters]
    total = sum(weights)
    return [cost.compute_ms * weight / total for weight in weights]


def _extra_tensors(slow: RankCost, others: Sequence[RankCost]) -> str:
    def by_shape(cost: RankCost) -> Counter[Shape]:
        totals = Counter[Shape]()
        for parameter, ms in zip(cost.parameters, _tensor_ms(cost), strict=True):
            totals[parameter.shape] += ms  # type: ignore[assignment]
        return totals

    knows_tensors = any(_sizes(cost) != _sizes(slow) for cost in others) or any(each.ms for each in slow.parameters)
    named = [
        text.listed([text.code(each.name) for each in slow.parameters if each.shape == shape])
        + f" ({text.shape(shape)})"
        for shape in _excess(by_shape(slow), list(map(by_shape, others)))
    ]
    return f" The excess is on {'; '.join(named)}." if named and knows_tensors else ""


def _balanced_ms(by_rank: Sequence[RankCost]) -> float:
    """Return the slowest rank's time if each tensor, costliest first, went to the rank with the least work."""
    loads = [0.0] * len(by_rank)
    for ms in sorted((ms for cost in by_rank for ms in _tensor_ms(cost)), reverse=True):
        heapq.heapreplace(loads, loads[0] + ms)
    return max(loads)
