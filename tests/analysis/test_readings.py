"""Removing an instrument's cost, on synthetic readings whose true times are known."""

import pytest
from hypothesis import given
from hypothesis import strategies as st

from profiler_suite.analysis.timing.readings import Reading, correct_times, true_kind
from profiler_suite.analysis.timing.step_times import KindTime
from profiler_suite.results.analysis import Schedule

EVENT_MS = 0.001


def readings(true_ms, events, speeds, real_event_ms=EVENT_MS):
    """A round for each of the machine's speeds."""
    return [
        Reading(
            number,
            (),
            {row: speed * (ms + real_event_ms * events[row]) for row, ms in true_ms.items()},
            {row: speed * EVENT_MS * events[row] for row in true_ms},
        )
        for number, speed in enumerate(speeds)
    ]


def timed(ms, speeds):
    return KindTime(ms, {number: ms * speed for number, speed in enumerate(speeds)})


@given(st.floats(5, 50), st.floats(5, 50), st.floats(0.6, 2.5))
def test_products_and_tiny_calls_each_get_what_they_cost_alone(products_ms, tiny_ms, miscalibration):
    true_ms, events, speeds = (
        {"mm": products_ms, "add": tiny_ms},
        {"mm": 3, "add": 1000 * tiny_ms},
        [1, 1.8, 0.95, 1, 1],
    )
    corrected = correct_times(
        readings(true_ms, events, speeds, miscalibration * EVENT_MS), timed(products_ms + tiny_ms, speeds)
    )
    assert sum(corrected.ms.values()) == pytest.approx(products_ms + tiny_ms)
    assert corrected.ms["mm"] == pytest.approx(products_ms, rel=0.1)
    assert all(low <= corrected.ms[row] <= high for row, (low, high) in corrected.interval_ms.items())


def test_windows_in_a_slow_spell_are_held_against_the_rounds_beside_them():
    true_ms, events = {"mm": 10, "add": 10}, {"mm": 1, "add": 10_000}
    corrected = correct_times(readings(true_ms, events, [1.5] * 3), timed(20, [1.5] * 3 + [1] * 9))
    assert corrected.ms == pytest.approx(true_ms)


@pytest.mark.parametrize("shown_ms", [30, 4])
def test_a_step_that_differs_under_the_instrument_is_not_scaled_to_fit(shown_ms):
    corrected = correct_times(readings({"mm": shown_ms}, {"mm": 1}, [1, 1.05, 0.95]), timed(10, [1, 1.1, 0.9]))
    assert corrected.ms["mm"] == pytest.approx(shown_ms, rel=0.01)


def test_one_round_gives_no_interval_and_an_interrupted_one_does_not_move_a_row():
    steady = readings({"mm": 6, "add": 4}, {"mm": 0, "add": 0}, [1, 1])
    interrupted = Reading(2, (), {"mm": 6, "add": 400}, {})
    assert correct_times(steady[:1], timed(10, [1])).interval_ms == {}
    assert correct_times([*steady, interrupted], timed(10, [1, 1, 1])).ms == pytest.approx({"mm": 6, "add": 4})


def test_a_plain_step_that_the_instrument_slowed_is_not_taken_for_an_irregular_refresh():
    kinds, schedules = {(): timed(2, [1]), (0,): timed(10, [1])}, [Schedule(period=9, regular=False)]
    assert true_kind(Reading(0, (0,), {"add": 11}, {"add": 8}), kinds, schedules) == ()
    assert true_kind(Reading(0, (0,), {"add": 19}, {"add": 8}), kinds, schedules) == (0,)
