import math
import random
from collections import Counter

import pytest
from hypothesis import given
from hypothesis import strategies as st

from profiler_suite.diagnose.scaling import fit_exponent, mark_pareto_front
from profiler_suite.jobs.estimate import spread
from profiler_suite.jobs.gate import MIN_PAIRS
from profiler_suite.measure.timing import median_interval, summarize
from profiler_suite.results.analysis import Sample, Schedule, Turn
from profiler_suite.results.common import Memory, Timing
from profiler_suite.results.estimate import BlockCost
from profiler_suite.results.sweep import SweepRow
from profiler_suite.verdicts.ratios import Conditions, paired_ratio, stored_ratio, time_verdict


def timing(ms, spread=0.02):
    interval = (ms * (1 - spread), ms * (1 + spread))
    return Timing(plain_ms=ms, refresh_ms=None, amortized_ms=ms, amortized_ci_ms=interval, total_s=1)


@given(st.integers(2, 1000), st.floats(0.01, 100), st.floats(1, 50))
def test_amortized_time_weights_the_refresh_by_the_period(period, plain, ratio):
    samples = [Sample(1, 9 * plain, False), *[Sample(2, plain, False)] * 4, Sample(3, plain * ratio, True)]
    result = summarize([Turn(samples=samples, probe_ms=1)] * 3, Schedule(period=period, refresh_share=1 / period))
    assert result.amortized_ms == pytest.approx(((period - 1) * plain + plain * ratio) / period)


def test_compilation_is_reported_apart():
    result = summarize([Turn(samples=[Sample(9, 4, False)], probe_ms=1)], Schedule(), [23_000, 900, 5, 4])
    assert (result.amortized_ms, result.first_step_ms, result.startup_ms) == (4, 23_000, 23_900)


@pytest.mark.parametrize("rounds", [6, 10, 20])
def test_the_interval_covers_the_median_of_skewed_noise(rounds):
    rng = random.Random(rounds)
    intervals = [median_interval([rng.lognormvariate(0, 1) for _ in range(rounds)]) for _ in range(2000)]
    assert 0.945 < sum(low <= 1 <= high for low, high in intervals) / 2000 < 0.99


def simulated_gates(true_ratio, deviation, runs=400):
    rng, verdicts = random.Random(0), Counter()
    for _ in range(runs):
        ratios, verdict = [], "inconclusive"
        while verdict == "inconclusive" and len(ratios) < 40:
            ratios.append(true_ratio * rng.lognormvariate(0, deviation))
            if len(ratios) >= MIN_PAIRS:
                verdict = time_verdict(paired_ratio(ratios), 0.10)
        verdicts[verdict] += 1 / runs
    return verdicts


@pytest.mark.parametrize("deviation", [0.02, 0.08])
def test_a_gate_that_looks_after_every_pair_neither_cries_wolf_nor_sleeps(deviation):
    assert simulated_gates(1.0, deviation)["regressed"] == 0
    assert simulated_gates(1.10, deviation)["regressed"] < 0.05
    assert simulated_gates(1.2, deviation)["regressed"] > 0.97
    assert simulated_gates(0.7, deviation)["improved"] > 0.97


def test_stored_runs_on_a_machine_of_changing_speed_raise_no_false_alarm():
    rng, verdicts = random.Random(0), Counter()
    for true_ratio in (1, 2) * 500:
        speeds = [rng.uniform(1, 1.85) for _ in range(2)]
        base, new = (
            timing(speed * cost * rng.lognormvariate(0, 0.05))
            for speed, cost in zip(speeds, (1, true_ratio), strict=True)
        )
        ratio = stored_ratio(base, new, *(Conditions(speed, speed) for speed in speeds))
        verdicts[true_ratio, time_verdict(ratio, 0.10)] += 1
    assert verdicts[1, "regressed"] == 0
    # Where the machine's speed changed greatly, even a doubling is left undecided, but never denied.
    assert verdicts[2, "regressed"] > 425
    assert verdicts[2, "regressed"] + verdicts[2, "inconclusive"] == 500


@pytest.mark.parametrize(
    ("now", "verdict"),
    [
        (Conditions(1, 1, 1), "regressed"),
        (Conditions(1.3, 1.3, 1), "inconclusive"),  # a busy machine, which may slow the step more than the probe
        (Conditions(1, 1, 0.6), "inconclusive"),  # a load that missed the probe and the fastest step
    ],
)
def test_a_slower_stored_run_is_not_blamed_on_the_code_if_the_machine_could_explain_it(now, verdict):
    assert time_verdict(stored_ratio(timing(1), timing(1.8), Conditions(), now), 0.10) == verdict


@given(st.floats(-3, 3), st.floats(0.1, 10))
def test_a_power_law_gives_its_exponent(exponent, scale):
    sizes = [16, 64, 256]
    assert fit_exponent(sizes, [scale * size**exponent for size in sizes])[0] == pytest.approx(exponent, abs=1e-9)


@given(st.lists(st.tuples(st.integers(1, 9), st.integers(1, 9)), unique=True))
def test_the_pareto_front_is_the_points_that_nothing_beats(costs):
    rows = [
        SweepRow(values={}, optimizer="x", status="ok", time=timing(t), memory=Memory(state_bytes=m)) for t, m in costs
    ]
    mark_pareto_front(rows)
    assert [row.pareto for row in rows] == [sum(t <= a and m <= b for t, m in costs) == 1 for a, b in costs]


@given(st.lists(st.tuples(st.integers(1, 40), st.integers(1, 16)), min_size=1, max_size=5), st.integers(1, 9))
def test_spreading_equals_placing_one_block_at_a_time(kinds, ranks):
    blocks = [BlockCost(shape=(1,), count=n, measured=1, amortized_ms=n * ms, state_bytes=n * ms) for n, ms in kinds]
    loads = [0] * ranks
    for ms in sorted((ms for n, ms in kinds for _ in range(n)), reverse=True):
        loads[loads.index(min(loads))] += ms
    result = spread(blocks, ranks, 100)
    assert math.isclose(result.slowest_ms, max(loads))
    assert (result.largest_state_bytes, result.gathered_bytes) == (max(loads), 100 * (ranks > 1))
