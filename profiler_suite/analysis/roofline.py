"""Achieved rates, against what the machine can do."""

from collections.abc import Iterator
from dataclasses import dataclass

from profiler_suite.analysis.op_kinds import OpKind, op_kind
from profiler_suite.analysis.op_work import Work, work_of
from profiler_suite.results.common import Breakdown, Ceilings, Op, OpInputs, Rate

ANY_DTYPE = "any"
MIN_MODELLED_SHARE = 0.9  # of an op's time; with less, its rate is unknown
COMPUTE_FLOPS_PER_BYTE = 4  # decides the bound where the ceilings are unknown
RELIABLE_CALL_MS = 0.05


@dataclass(frozen=True)
class Calls:
    """The calls of one op on one set of shapes, with the work of each."""

    op: Op
    inputs: OpInputs
    work: Work

    @property
    def call_ms(self) -> float:
        return self.inputs.total_ms / self.inputs.calls

    @property
    def is_leaf(self) -> bool:
        return self.inputs.self_ms > self.inputs.total_ms / 2


def modelled(op: Op, list_dtype: str | None) -> Iterator[Calls]:
    """Yield the op's calls, by shapes, whose work is known."""
    for inputs in op.inputs:
        if inputs.calls and inputs.total_ms > 0 and (work := work_of(op.name, inputs.dims, inputs.types, list_dtype)):
            yield Calls(op, inputs, work)


def peak_gflops(ceilings: Ceilings, dtype: str) -> float | None:
    return ceilings.matmul_gflops.get(dtype) or ceilings.matmul_gflops.get(ANY_DTYPE)


def ideal_ms(work: Work, gflops: float | None, gbps: float | None) -> float | None:
    """Return the time of the work at the ceilings, or None if the one that binds is unknown."""
    if not (gflops if work.flops > COMPUTE_FLOPS_PER_BYTE * work.bytes else gbps):
        return None
    return max(work.flops / gflops if gflops else 0, work.bytes / gbps if gbps else 0) / 1e6


def rate_of(op: Op, ceilings: Ceilings, list_dtype: str | None) -> Rate | None:
    """Return the rates that an op achieved and its share of the ceiling; None if too little of it has a model."""
    groups = list(modelled(op, list_dtype))
    ms = sum(group.inputs.total_ms for group in groups)
    if not groups or ms < MIN_MODELLED_SHARE * sum(inputs.total_ms for inputs in op.inputs):
        return None
    flops = sum(group.work.flops * group.inputs.calls for group in groups)
    moved = sum(group.work.bytes * group.inputs.calls for group in groups)
    rate = Rate(
        bound="compute" if flops > COMPUTE_FLOPS_PER_BYTE * moved else "memory",
        gflops=flops / ms / 1e6,
        gbps=moved / ms / 1e6,
        approximate=any(group.work.approximate for group in groups),
    )
    gbps = ceilings.memory_gbps
    if gbps and ceilings.cache_gbps and rate.gbps > gbps:
        gbps = ceilings.cache_gbps
        rate.against_cache = rate.bound == "memory"  # its data must have been there
    ideals = [ideal_ms(group.work, peak_gflops(ceilings, group.work.dtype), gbps) for group in groups]
    if all(ideals):
        ideal = sum((call or 0) * group.inputs.calls for call, group in zip(ideals, groups, strict=True))
        rate.ceiling_share = ideal / ms
    return rate


def add_rates(step: Breakdown, ceilings: Ceilings, list_dtype: str | None) -> None:
    for op in step.ops:
        op.rate = rate_of(op, ceilings, list_dtype)


def best_observed(step: Breakdown) -> Ceilings:
    """Return the best rates in a trace. They are a floor for the machine's ceilings, never the base of a share."""
    best = Ceilings()
    for group in (group for op in step.ops for group in modelled(op, None)):
        if group.call_ms < RELIABLE_CALL_MS or group.work.approximate or not group.is_leaf:
            continue
        if op_kind(group.op.name) is OpKind.PRODUCT:
            so_far = best.matmul_gflops.get(group.work.dtype, 0)
            best.matmul_gflops[group.work.dtype] = max(so_far, group.work.flops / group.call_ms / 1e6)
        elif op_kind(group.op.name) is OpKind.ELEMENTWISE:
            best.memory_gbps = max(best.memory_gbps or 0, group.work.bytes / group.call_ms / 1e6)
    return best
