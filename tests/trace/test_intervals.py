from hypothesis import given
from hypothesis import strategies as st

from profiler_suite.trace.intervals import IntervalSet

intervals = st.lists(st.tuples(st.integers(-30, 30), st.integers(0, 9)), max_size=12)


def both_ways(pairs):
    moments = {moment for start, length in pairs for moment in range(start, start + length)}
    return IntervalSet.of([start for start, _ in pairs], [start + length for start, length in pairs]), moments


@given(intervals, intervals)
def test_intervals_combine_as_sets_of_moments_do(first, second):
    (a, in_a), (b, in_b) = both_ways(first), both_ways(second)
    for result, moments in ((a & b, in_a & in_b), (a - b, in_a - in_b), (a | b, in_a | in_b)):
        assert result.start.tolist() == sorted(moment for moment in moments if moment - 1 not in moments)
        assert result.end.tolist() == sorted(moment + 1 for moment in moments if moment + 1 not in moments)
