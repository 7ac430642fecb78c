"""What a sweep shows: growth exponents, changes of bottleneck and the time-memory Pareto front."""

import itertools
import math
import statistics
from collections import defaultdict
from typing import Any

from profiler_suite.config.overrides import describe_values
from profiler_suite.results.sweep import SweepRow, Trend
from profiler_suite.text import label

_SETTINGS = ("defaults", "optimizers", "tf32")


def magnitude(value: Any) -> float | None:
    """Return a varied value's size: a positive number itself, the elements of a shape or of several, or else None."""
    if isinstance(value, dict) and "shape" in value:
        return (magnitude(value["shape"]) or 0) * value.get("count", 1) or None
    if isinstance(value, list) and value:
        parts = [magnitude(item) or 0 for item in value]
        if all(type(item) is int for item in value):
            return math.prod(parts) or None
        if all(isinstance(item, list | dict) for item in value):
            return sum(parts) or None
    return float(value) if type(value) in (int, float) and value > 0 else None


def fit_exponent(sizes: list[float], costs: list[float]) -> tuple[float | None, float | None]:
    """Return the slope of log cost against log size and, from three points up, the R² of that fit."""
    if len(set(sizes)) < 2:
        return None, None
    log_sizes = [math.log(size) for size in sizes]
    log_costs = [math.log(cost) for cost in costs]
    r_squared = (
        statistics.correlation(log_sizes, log_costs) ** 2 if len(sizes) > 2 and len(set(log_costs)) > 1 else None
    )
    return statistics.linear_regression(log_sizes, log_costs).slope, r_squared


def series(points: list[SweepRow], key: str) -> dict[tuple[str, str], list[SweepRow]]:
    """Return the measured points along one key, grouped by optimizer and by the other keys' values."""
    lines: dict[tuple[str, str], list[SweepRow]] = defaultdict(list)
    for row in sorted((row for row in points if row.time), key=lambda row: magnitude(row.values[key]) or 0):
        others = describe_values({name: value for name, value in row.values.items() if name != key})
        lines[row.optimizer, others].append(row)
    return lines


def trends(points: list[SweepRow], vary: dict[str, list[Any]]) -> list[Trend]:
    return [_trend(rows, key) for key in vary for rows in series(points, key).values()]


def _trend(rows: list[SweepRow], key: str) -> Trend:
    sized = [(size, row.time.amortized_ms) for row in rows if row.time and (size := magnitude(row.values[key]))]
    exponent, r_squared = fit_exponent([size for size, _ in sized], [ms for _, ms in sized])
    return Trend(
        optimizer=rows[0].optimizer,
        key=key,
        fixed={name: value for name, value in rows[0].values.items() if name != key},
        exponent=exponent,
        r_squared=r_squared,
        bottleneck_changes=[
            ", then ".join(f"{row.bottleneck or 'unclear'} at {label(row.values[key])}" for row in pair)
            for pair in itertools.pairwise(rows)
            if pair[0].bottleneck != pair[1].bottleneck
        ],
    )


def alternatives(points: list[SweepRow]) -> dict[tuple[str, str], list[SweepRow]]:
    """Group the measured points by optimizer and workload. Only within a group can a user choose between them."""
    groups: dict[tuple[str, str], list[SweepRow]] = defaultdict(list)
    for row in points:
        given = {key: value for key, value in row.values.items() if key.lower().split(".")[0] not in _SETTINGS}
        if row.time and row.memory:
            groups[row.optimizer, describe_values(given)].append(row)
    return groups


def pareto_front(points: list[SweepRow]) -> list[SweepRow]:
    """Return the points that none of their alternatives beats in both time and state."""
    front = []
    for rows in alternatives(points).values():
        lowest = math.inf
        costs = [(row.memory.state_bytes, row.time.amortized_ms, row) for row in rows if row.time and row.memory]
        for _, ms, row in sorted(costs, key=lambda cost: cost[:2]):
            if ms < lowest:
                front.append(row)
                lowest = ms
    return front
