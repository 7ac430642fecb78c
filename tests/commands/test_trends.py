import sys

import pytest
from hypothesis import given
from hypothesis import strategies as st

from profiler_suite.commands.sweep.trends import fit_exponent, pareto_front
from profiler_suite.config.overrides import describe_values
from profiler_suite.results.common import Memory, Timing
from profiler_suite.results.sweep import SweepRow


def timing(ms, spread=0.02):
    interval = (ms * (1 - spread), ms * (1 + spread))
    return Timing(plain_ms=ms, refresh_ms=None, amortized_ms=ms, amortized_ci_ms=interval, total_s=1)


@given(st.floats(-3, 3), st.floats(0.1, 10))
def test_a_power_law_gives_its_exponent(exponent, scale):
    sizes = [16, 64, 256]
    assert fit_exponent(sizes, [scale * size**exponent for size in sizes])[0] == pytest.approx(exponent, abs=1e-9)


def test_a_fit_has_its_r_squared_without_the_slow_import_of_scipy_stats(monkeypatch):
    monkeypatch.setitem(sys.modules, "scipy.stats", None)
    assert fit_exponent([1, 2, 4], [1, 4, 4]) == pytest.approx((1, 0.75))


@given(st.lists(st.tuples(st.integers(1, 9), st.integers(1, 9)), unique=True))
def test_the_pareto_front_is_the_points_that_nothing_beats(costs):
    rows = [
        SweepRow(values={}, optimizer="x", status="ok", time=timing(t), memory=Memory(state_bytes=m)) for t, m in costs
    ]
    assert [row in pareto_front(rows) for row in rows] == [
        sum(t <= a and m <= b for t, m in costs) == 1 for a, b in costs
    ]


def test_varied_keys_that_end_alike_are_named_in_full():
    values = {"optimizers.a.options.lr": 1, "optimizers.b.options.lr": 2, "defaults.epsilon": 3}
    assert describe_values(values) == "optimizers.a.options.lr=1, optimizers.b.options.lr=2, epsilon=3"
