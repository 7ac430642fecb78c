import itertools
import math
import random

import pytest
from hypothesis import given
from hypothesis import strategies as st

from profiler_suite.analysis.timing.confidence import median_interval, next_run_interval
from profiler_suite.analysis.timing.step_times import StepTimes
from profiler_suite.results.analysis import Sample, Schedule, Turn


@given(st.integers(2, 1000), st.floats(0.01, 100), st.floats(1, 50))
def test_amortized_time_weights_the_refresh_by_the_period(period, plain, ratio):
    samples = [Sample(1, 9 * plain, False), *[Sample(2, plain, False)] * 4, Sample(3, plain * ratio, True, due=(0,))]
    result = StepTimes(
        [Turn(samples=samples, probe_ms=1)] * 3, [Schedule(period=period, refresh_share=1 / period)]
    ).timing()
    assert result.amortized_ms == pytest.approx(((period - 1) * plain + plain * ratio) / period)


def test_compilation_is_reported_apart():
    result = StepTimes([Turn(samples=[Sample(9, 4, False)], probe_ms=1)], [Schedule()]).timing([23_000, 900, 5, 4])
    assert (result.amortized_ms, result.first_step_ms, result.startup_ms) == (4, 23_000, 23_900)


@pytest.mark.parametrize("rounds", [6, 10, 20])
def test_the_interval_covers_the_median_of_skewed_noise(rounds):
    rng = random.Random(rounds)
    intervals = [median_interval([rng.lognormvariate(0, 1) for _ in range(rounds)]) for _ in range(2000)]
    assert 0.945 < sum(low <= 1 <= high for low, high in intervals) / 2000 < 0.99


@given(st.integers(6, 300))
def test_the_interval_is_the_narrowest_that_exact_arithmetic_allows(rounds):
    at_most = itertools.accumulate(math.comb(rounds, below) for below in range(rounds + 1))
    dropped = max(0, sum(40 * ways <= 2**rounds for ways in at_most) - 1)
    assert median_interval(range(rounds)) == (dropped, rounds - 1 - dropped)


@pytest.mark.parametrize(("rounds", "dropped"), [(2000, 955), (200_000, 99_561)])
def test_the_interval_of_very_many_rounds(rounds, dropped):
    assert median_interval(range(rounds)) == (dropped, rounds - 1 - dropped)


def test_the_interval_is_that_of_the_rounds_and_not_of_their_steps():
    turns = [Turn(samples=[Sample(1, ms, False)] * 2 + [Sample(3, 900, False)], probe_ms=1) for ms in range(1, 11)]
    timing = StepTimes(turns, [Schedule()]).timing()
    assert (timing.amortized_ms, timing.amortized_ci_ms) == (5.5, next_run_interval(5.5, range(1, 11)))
