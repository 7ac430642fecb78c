from hypothesis import given
from hypothesis import strategies as st

from profiler_suite.timing.periods import SeenStep, find_periods, periodic_spikes, schedule_of


@given(st.integers(2, 12), st.integers(0, 11), st.booleans())
def test_period_and_offset_are_found_from_the_ops(period, offset, same_ops):
    plain, refresh = SeenStep({"a": 5, "b": 5}, 1), SeenStep({"a": 5, "b" if same_ops else "c": 25}, 9)
    later = [refresh if n % period == offset % period else plain for n in range(2, 70)]
    (schedule,) = find_periods([SeenStep({"a": 5, "b": 5, "z": 40}, 9), *later]).schedules
    assert (schedule.period, schedule.offset, schedule.regular) == (period, offset % period, True)


def test_irregular_refreshes_are_weighted_as_observed():
    schedule = schedule_of([n in (2, 5, 11, 13, 19) for n in range(25)])
    assert (schedule.regular, schedule.refresh_share, schedule.period) == (False, 0.2, 5)


def test_only_spikes_on_a_beat_count_as_refreshes():
    assert periodic_spikes([5 if n % 6 == 2 else 1 for n in range(40)]) == [n % 6 == 2 for n in range(40)]
    assert not any(periodic_spikes([5 if n in (2, 7, 15, 19, 30) else 1 for n in range(40)]))
