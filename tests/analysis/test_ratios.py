import itertools
import math
import random
import statistics
from collections import Counter

import pytest
from helpers import DATA
from hypothesis import given
from hypothesis import strategies as st

from profiler_suite.analysis.ratios import (
    Conditions,
    is_within_noise,
    level_ranges,
    paired_ratio,
    pairs_to_tell,
    stored_ratio,
    time_verdict,
)
from profiler_suite.commands.compare.judge import Limits, judge
from profiler_suite.commands.gate.api import gate_is_over, inconclusive_advice
from profiler_suite.results import store
from profiler_suite.results.common import Timing


def timing(ms, spread=0.02):
    interval = (ms * (1 - spread), ms * (1 + spread))
    return Timing(plain_ms=ms, refresh_ms=None, amortized_ms=ms, amortized_ci_ms=interval, total_s=1)


def simulated_gates(true_ratio, deviation, runs=400):
    rng, verdicts = random.Random(0), Counter()
    for _ in range(runs):
        ratios = [true_ratio * rng.lognormvariate(0, deviation) for _ in range(40)]
        looks = ((pairs, time_verdict(paired_ratio(ratios[:pairs]), 0.10)) for pairs in range(2, 41))
        verdict = next(verdict for pairs, verdict in looks if gate_is_over(verdict, pairs, budget_spent=pairs / 39))
        verdicts[verdict] += 1 / runs
    return verdicts


@pytest.mark.parametrize("deviation", [0.02, 0.08])
def test_a_gate_that_looks_after_every_pair_has_few_false_alarms_and_few_misses(deviation):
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


@given(st.lists(st.floats(0.5, 2), min_size=2, max_size=4))
def test_the_pairs_that_are_asked_for_would_tell_at_the_same_spread(ratios):
    if needed := pairs_to_tell(ratios, 0.1):
        logs = [math.log(ratio) for ratio in ratios]
        steps = [n - (needed - 1) / 2 for n in range(needed)]
        alike = [math.exp(statistics.fmean(logs) + statistics.stdev(logs) * n / statistics.stdev(steps)) for n in steps]
        assert time_verdict(paired_ratio(alike), 0.1) != "inconclusive"


def test_a_gate_that_cannot_tell_says_so_and_what_would_let_it():
    side = store.load(DATA / "run-v1").optimizers[0]
    (reason,) = judge("a", side, side, paired_ratio([0.8, 1.2]), Limits()).reasons
    assert ("cannot tell" in reason, any(map(str.isdigit, reason))) == (True, False)
    assert "about 45 may tell; try --budget 230, or" in inconclusive_advice([0.8, 1.2], 0.1, 10, threads=2)
    assert "hardly" in inconclusive_advice([1.0, 1.21], 0.1, 10, threads=1)


@given(st.lists(st.tuples(st.floats(10, 40), st.floats(0.01, 0.5)), max_size=7))
def test_times_are_called_level_only_if_no_two_of_them_can_be_told_apart(figures):
    times = [timing(*figure) for figure in sorted(figures)]
    ranges = level_ranges(times)
    assert all(is_within_noise(times[a], times[b]) for run in ranges for a, b in itertools.combinations(run, 2))
    assert not any(set(first) <= set(second) for first, second in itertools.permutations(ranges, 2))
    for n, neighbours in enumerate(itertools.pairwise(times)):
        assert is_within_noise(*neighbours) == any(n in run and n + 1 in run for run in ranges)
