"""What the line tracer records of a step, and how its marks tie a trace's ops to source lines."""

from collections import defaultdict
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np

from profiler_suite.analysis.timing.readings import Reading
from profiler_suite.results.common import OUTSIDE_OPS
from profiler_suite.trace.categories import Kind
from profiler_suite.trace.event_arrays import lookup
from profiler_suite.trace.scopes import with_compiled_graphs_as_ops
from profiler_suite.trace.tree import NS_PER_MS, Trace

MARK = "profsuite line "  # a scope recorded as a traced line ends; its number in the tracer's list follows


class SourceLine(NamedTuple):
    """A line of source, with the function that holds it."""

    file: str
    line: int
    function: str
    first: int  # of the function
    last: int


NO_LINE = SourceLine(
    "", 0, "", 0, 0
)  # for time with none of the optimizer's code around it, as when a whole step is compiled


@dataclass(frozen=True)
class LineReading(Reading[SourceLine]):
    """One traced step. Where the profiler ran too there are `ops_ms`; on the CPU the lines then have no times."""

    compiled: frozenset[SourceLine] = frozenset()  # those that call compiled code
    ops_ms: Mapping[SourceLine, Mapping[str, float]] = field(default_factory=dict)


def ops_by_mark(trace: Trace, on_device: bool) -> dict[int, dict[str, float]]:
    """Return, for each line, the milliseconds of each op that it called; on a device, of that op's kernels."""
    trace = with_compiled_graphs_as_ops(trace)
    host = trace.host
    marks = np.flatnonzero(trace.starting_with(MARK))
    marks = marks[np.argsort(host.start[marks], kind="stable")]
    if on_device:
        launched = trace.launch >= 0
        callers = trace.launch[launched]
        ops = trace.launching_op[launched]
        ns = trace.device.duration[launched]
    else:
        callers = ops = np.flatnonzero(host.kind == Kind.OP)
        ns = trace.self_ns[ops]
    following = np.searchsorted(host.start[marks], host.start[callers])
    inside = following < len(marks)
    pairs = np.stack([host.name[marks][following[inside]], lookup(host.name, ops[inside])])
    distinct, pair_of = np.unique(pairs, axis=1, return_inverse=True)
    total_ms = np.bincount(pair_of.ravel(), ns[inside]) / NS_PER_MS
    by_mark: dict[int, dict[str, float]] = defaultdict(dict)
    for (mark, op), ms in zip(distinct.T.tolist(), total_ms.tolist(), strict=True):
        by_mark[int(trace.names[mark].removeprefix(MARK))][trace.names[op] if op >= 0 else OUTSIDE_OPS] = ms
    return dict(by_mark)
