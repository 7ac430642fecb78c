"""The pieces from which each command makes the flat rows of `to_records()`."""

from typing import Any

from profiler_suite.config.overrides import label
from profiler_suite.results.common import Memory, Timing

Record = dict[str, Any]


def flat(value: Any) -> Any:
    """Return a config's value as a number, a string or None."""
    return value if value is None or type(value) in (bool, int, float) else label(value)


def fields(source: object, *names: str) -> Record:
    """Return the named attributes, or None for each if there is no source."""
    return {name: None if source is None else getattr(source, name) for name in names}


def interval_fields(ends: tuple[float, float] | None, low: str, high: str) -> Record:
    """Return an interval's ends under the two names."""
    return dict(zip((low, high), ends or (None, None), strict=True))


def cost_fields(time: Timing | None, memory: Memory | None) -> Record:
    """Return the columns for a step's time and an optimizer's memory."""
    return (
        fields(time, "amortized_ms")
        | interval_fields(time.amortized_ci_ms if time else None, "ci_low_ms", "ci_high_ms")
        | fields(time, "plain_ms", "refresh_ms")
        | fields(memory, "state_bytes", "peak_bytes")
    )
