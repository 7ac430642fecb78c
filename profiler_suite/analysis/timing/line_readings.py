"""What is seen of a step's source lines, as plain values."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import NamedTuple

from profiler_suite.analysis.timing.readings import Reading


class SourceLine(NamedTuple):
    file: str
    line: int
    function: str
    first: int  # of the function
    last: int


NO_LINE = SourceLine("", 0, "", 0, 0)  # for time with no own code around it, as when a whole step is compiled


@dataclass(frozen=True)
class LineReading(Reading[SourceLine]):
    """Where the profiler ran beside the tracer there are `ops`; on the CPU the lines then have no times."""

    compiled: frozenset[SourceLine] = frozenset()  # those that call compiled code
    ops_ms: Mapping[SourceLine, Mapping[str, float]] = field(default_factory=dict)
