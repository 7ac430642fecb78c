"""The intervals' coverage, by seeded simulation."""

import math
import statistics

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from profiler_suite.analysis.timing.confidence import LASTING_SHARE, RUN_DEVIATION, median_interval, next_run_interval

RUNS = 1500


def simulated_runs(rounds, deviation, stalls):
    """Each run has a speed of its own, each round some noise, and a share of the rounds is stalled."""
    rng = np.random.default_rng(rounds)
    logs = rng.normal(0, math.hypot(RUN_DEVIATION, LASTING_SHARE * deviation), (RUNS, 1)) + rng.normal(
        0, deviation, (RUNS, rounds)
    )
    return 50 * np.exp(logs) * np.where(rng.random((RUNS, rounds)) < stalls, 3, 1)


@pytest.mark.parametrize("rounds", [2, 3, 5, 20])
@pytest.mark.parametrize(("deviation", "stalls"), [(0.03, 0), (0.1, 0), (0.15, 0), (0.08, 0.05)])
def test_an_interval_holds_the_next_runs_figure_about_as_often_as_it_says(rounds, deviation, stalls):
    runs = simulated_runs(rounds, deviation, stalls).tolist()
    figures = list(map(statistics.median, runs))
    intervals = map(next_run_interval, figures, runs)
    held = statistics.fmean(low <= later <= high for (low, high), later in zip(intervals, figures[1:], strict=False))
    assert held > 0.9
    assert held < 0.995 or deviation < 0.1  # steadier rounds than usual do not narrow it as far as they could


@pytest.mark.parametrize("rounds", [3, 5, 6, 12, 30])
def test_a_ratios_interval_holds_the_true_median(rounds):
    ratios = np.exp(np.random.default_rng(rounds).normal(0, 0.1, (RUNS, rounds))).tolist()
    assert statistics.fmean(low <= 1 <= high for low, high in map(median_interval, ratios)) > 0.93


@given(st.lists(st.floats(1e-3, 1e4), min_size=1, max_size=30))
def test_a_time_lies_in_the_middle_of_its_interval(rounds):
    low, high = next_run_interval(ms := statistics.median(rounds), rounds)
    assert low < ms < high
    assert ms / low == pytest.approx(high / ms)
