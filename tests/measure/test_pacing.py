import itertools

import pytest
from hypothesis import example, given, settings
from hypothesis import strategies as st

from profiler_suite.analysis.timing.step_times import StepTimes
from profiler_suite.measure.pacing import (
    LIGHT_WINDOWS,
    parts_to_skip,
    rounds_are_enough,
    turn_is_over,
    window_is_complete,
)
from profiler_suite.results.analysis import Sample, Schedule, Turn


@pytest.mark.parametrize(("budgets_spent", "rounds"), [(1.1, 5), (9, 3)])
def test_rounds_end_sooner_when_the_budget_is_long_past(budgets_spent, rounds):
    assert next(n for n in itertools.count() if rounds_are_enough(n, budgets_spent)) == rounds
    assert not rounds_are_enough(1000, 0.9)


FOREIGN = st.tuples(st.integers(2, 40), st.integers(0, 39), st.integers(1, 100), st.just(False))
BUILT_IN = st.tuples(st.integers(2, 12) | st.just(1000), st.integers(0, 999), st.integers(1, 100), st.just(True))


@settings(max_examples=500)
@given(st.lists(FOREIGN | BUILT_IN, min_size=1, max_size=3), st.sampled_from([None, 1, 2, 3, 4]))
@example([(1000, 0, 50, True), (4, 0, 9, True)], 3)
@example([(2, 0, 5, False), (1000, 0, 50, True)], 1)
def test_a_short_turn_or_window_gives_the_true_mean_whatever_the_periods(refreshes, window_plain_steps):
    """Each is a period, where its counter starts, its cost, and whether it is a built-in's, which can be skipped to."""
    schedules = [
        Schedule(period=period, refresh_share=1 / period, part=part, source="options" if built_in else "ops")
        for part, (period, _, _, built_in) in enumerate(refreshes)
    ]

    def is_over():
        if window_plain_steps:
            return window_is_complete(samples, schedules, window_plain_steps)
        return samples and turn_is_over(samples, schedules, elapsed_s=1)

    counters, samples = [start for _, start, _, _ in refreshes], []
    while not is_over():
        for part in parts_to_skip(samples, schedules, window_plain_steps or 5):
            counters[part] += (-counters[part] - 1) % schedules[part].period
        counters = [counter + 1 for counter in counters]
        due = tuple(part for part, counter in enumerate(counters) if counter % schedules[part].period == 0)
        samples.append(Sample(len(samples), 1 + sum(refreshes[part][2] for part in due), bool(due), due=due))
    timing = StepTimes([Turn(samples=samples, probe_ms=1)], schedules).timing()
    assert timing.amortized_ms == pytest.approx(1 + sum(ms / period for period, _, ms, _ in refreshes))
    assert len(samples) <= 4 * sum(6 if built_in else period for period, _, _, built_in in refreshes) + 15


@pytest.mark.parametrize(("window_s", "rounds"), [(0.01, list(range(12))), (0.4, [0, 1, 8, 12, 16]), (9, [0])])
def test_windows_are_spread_over_the_rounds_and_are_fewer_the_more_they_cost(window_s, rounds):
    taken = []
    for number in range(20):
        if LIGHT_WINDOWS.wants_another(
            len(taken), window_s * len(taken), 0.099 * (number + 1), budget_s=2, optimizers=1
        ):
            taken.append(number)
    assert taken == rounds
