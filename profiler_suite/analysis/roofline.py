"""The former home of these names."""

from profiler_suite.analysis.op_work import (
    ANY_DTYPE,
    COMPUTE_FLOPS_PER_BYTE,
    Calls,
    add_rates,
    best_observed,
    ideal_ms,
    modelled,
    peak_gflops,
    rate_of,
)

__all__ = [
    "ANY_DTYPE",
    "COMPUTE_FLOPS_PER_BYTE",
    "Calls",
    "add_rates",
    "best_observed",
    "ideal_ms",
    "modelled",
    "peak_gflops",
    "rate_of",
]
