"""A profiler's schedule repeats, and writes one trace for each rank in each of its cycles."""

from collections import defaultdict

from profiler_suite.analysis.trace_result import AnalyzedTrace
from profiler_suite.trace.tree import step_number


def longest_cycle(traces: list[AnalyzedTrace]) -> tuple[list[AnalyzedTrace], str | None]:
    """With a note on the choice. Traces that are not the cycles of one job are returned as they are."""
    cycles: dict[tuple[str, ...], list[AnalyzedTrace]] = defaultdict(list)
    for one in traces:
        cycles[tuple(step.name for step in one.result.steps)].append(one)
    ranks = [[one.result.rank for one in cycle] for cycle in cycles.values()]
    steps = [step for names in cycles for step in names]
    is_one_job = all(None not in own and len(own) == len(set(own)) and set(own) == set(ranks[0]) for own in ranks)
    if len(cycles) < 2 or () in cycles or len(set(steps)) < len(steps) or not is_one_job:
        return traces, None
    longest = max(cycles, key=lambda names: (len(names), step_number(names[0])))
    first = step_number(longest[0])
    last = step_number(longest[-1])
    return cycles[longest], f"each rank has {len(cycles):,} traces, of which steps {first} to {last} are compared"
