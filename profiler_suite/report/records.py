"""A document's main table as flat rows, all with the same keys."""

from typing import Any

from profiler_suite.config.overrides import label
from profiler_suite.results import AnyDocument
from profiler_suite.results.analysis import Analysis
from profiler_suite.results.common import Memory, Timing
from profiler_suite.results.comparison import Comparison, Gate
from profiler_suite.results.inspection import Inspection
from profiler_suite.results.race import Race
from profiler_suite.results.sweep import Sweep

Record = dict[str, Any]


def records(document: AnyDocument) -> list[Record]:
    if isinstance(document, Inspection):
        op_fields = "name", "calls", "self_cpu_us", "total_cpu_us", "self_device_us", "total_device_us", "shapes"
        return [
            _fields(trace, "path", "rank") | _fields(op, *op_fields) for trace in document.traces for op in trace.ops
        ]
    if isinstance(document, Comparison):
        return _comparison(document)
    if isinstance(document, Sweep):
        return [
            {"optimizer": row.optimizer}
            | {key: label(value) if value is None else _flat(value) for key, value in row.values.items()}
            | {"status": row.status}
            | _cost(row.time, row.memory)
            | _fields(row, "bottleneck", "pareto", "error")
            for row in document.points
        ]
    if isinstance(document, Race):
        return [
            _fields(one, "name", "verdict", "lr", "steps_to_target", "iteration_ms", "seconds_to_target", "speedup")
            | dict(zip(("speedup_low", "speedup_high"), one.speedup_ci or (None, None), strict=True))
            | {key: _flat(one.values.get(key)) for key in document.vary}
            | {"error": one.error}
            for one in document.optimizers
        ]
    if isinstance(document, Analysis):
        return [
            _fields(one, "name", "status", "period")
            | _cost(one.time, one.memory)
            | _fields(one, "training_step_share", "gpu_utilization", "error")
            for one in document.optimizers
        ]
    return [
        _fields(one, "name", "status", "period")
        | _cost(one.time, one.memory)
        | {"rank_total_bytes": one.per_rank and one.per_rank.total_bytes}
        | {"rank_peak_bytes": one.per_rank and one.per_rank.peak_bytes}
        | _fields(one, "fits", "room_bytes", "largest_batch", "error")
        for one in document.optimizers
    ]


def _flat(value: Any) -> Any:
    return value if value is None or type(value) in (bool, int, float) else label(value)


def _fields(source: object, *names: str) -> Record:
    return {name: None if source is None else getattr(source, name) for name in names}


def _cost(time: Timing | None, memory: Memory | None) -> Record:
    low, high = time.amortized_ci_ms if time else (None, None)
    return (
        _fields(time, "amortized_ms")
        | {"ci_low_ms": low, "ci_high_ms": high}
        | _fields(time, "plain_ms", "refresh_ms")
        | _fields(memory, "state_bytes", "peak_bytes")
    )


def _comparison(document: Comparison) -> list[Record]:
    if document.verdict is None:
        return [
            _fields(op, "name", "shapes", "change", "base_ms", "new_ms", "base_calls", "new_calls")
            for op in document.ops
        ]
    return [
        _fields(one, "name", "verdict", "base_ms", "new_ms", "time_ratio")
        | dict(zip(("time_ratio_low", "time_ratio_high"), one.time_ratio_ci or (None, None), strict=True))
        | {"memory_ratio": one.memory_ratio, "reasons": "; ".join(one.reasons)}
        | _fields(one, *(("same_results", "update_error") if isinstance(document, Gate) else ()))
        for one in document.optimizers
    ]
