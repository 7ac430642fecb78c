"""What a sweep shows: growth exponents, changes of bottleneck and the time-memory Pareto front."""

import itertools
import math
import statistics
from collections import defaultdict
from typing import Any

from profiler_suite.config.overrides import describe_values, label
from profiler_suite.results.sweep import SweepRow, Trend

_SETTINGS = ("defaults", "optimizers", "tf32")


def magnitude(value: Any) -> float | None:
    """A number as it is; a shape, or a list of shapes, as its elements; None for anything else."""
    if isinstance(value, dict) and "shape" in value:
        return (magnitude(value["shape"]) or 0) * value.get("count", 1) or None
    if isinstance(value, list) and value:
        parts = [magnitude(item) or 0 for item in value]
        return (
            math.prod(parts) if all(type(item) is int for item in value) else sum(parts) * _are_shapes(value)
        ) or None
    return float(value) if type(value) in (int, float) and value > 0 else None


def _are_shapes(items: list[Any]) -> bool:
    return all(isinstance(item, list | dict) for item in items)


def fit_exponent(sizes: list[float], costs: list[float]) -> tuple[float | None, float | None]:
    """The slope of log cost against log size, and, from three points up, how much of the variation it explains."""
    if len(set(sizes)) < 2:
        return None, None
    x, y = [math.log(size) for size in sizes], [math.log(cost) for cost in costs]
    fit = statistics.correlation(x, y) ** 2 if len(x) > 2 and len(set(y)) > 1 else None
    return statistics.linear_regression(x, y).slope, fit


def series(points: list[SweepRow], key: str) -> dict[tuple[str, str], list[SweepRow]]:
    """Measured points along one key, by optimizer and by the other keys' values."""
    lines: dict[tuple[str, str], list[SweepRow]] = defaultdict(list)
    for row in sorted((row for row in points if row.time), key=lambda row: magnitude(row.values[key]) or 0):
        others = describe_values({name: value for name, value in row.values.items() if name != key})
        lines[row.optimizer, others].append(row)
    return lines


def trends(points: list[SweepRow], vary: dict[str, list[Any]]) -> list[Trend]:
    found = []
    for key in vary:
        for (optimizer, _), rows in series(points, key).items():
            sized = [(size, r.time.amortized_ms) for r in rows if r.time and (size := magnitude(r.values[key]))]
            exponent, r_squared = fit_exponent([size for size, _ in sized], [ms for _, ms in sized])
            changes = [
                ", then ".join(f"{row.bottleneck or 'unclear'} at {label(row.values[key])}" for row in pair)
                for pair in itertools.pairwise(rows)
                if pair[0].bottleneck != pair[1].bottleneck
            ]
            fixed = {name: value for name, value in rows[0].values.items() if name != key}
            found.append(
                Trend(
                    optimizer=optimizer,
                    key=key,
                    fixed=fixed,
                    exponent=exponent,
                    r_squared=r_squared,
                    bottleneck_changes=changes,
                )
            )
    return found


def alternatives(points: list[SweepRow]) -> dict[tuple[str, str], list[SweepRow]]:
    """The measured points of each optimizer on each workload. Only they are choices that can be held together."""
    groups: dict[tuple[str, str], list[SweepRow]] = defaultdict(list)
    for row in points:
        given = {key: value for key, value in row.values.items() if key.lower().split(".")[0] not in _SETTINGS}
        if row.time and row.memory:
            groups[row.optimizer, describe_values(given)].append(row)
    return groups


def pareto_front(points: list[SweepRow]) -> list[SweepRow]:
    """The points that none of their alternatives beats in both time and state."""
    front = []
    for rows in alternatives(points).values():
        lowest = math.inf
        costs = [(r.memory.state_bytes, r.time.amortized_ms, r) for r in rows if r.time and r.memory]
        for _, ms, row in sorted(costs, key=lambda cost: cost[:2]):
            front += [row] * (ms < lowest)
            lowest = min(ms, lowest)
    return front
