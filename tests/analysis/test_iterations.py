import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from profiler_suite.analysis.findings.long_runs import late_slowdown
from profiler_suite.analysis.timing.iterations import STARTUP_STEPS, Activity
from profiler_suite.analysis.timing.periods import rare_period
from profiler_suite.commands.run.stopwatch import EndedIteration, IterationTotals

STEP = "Optimizer.step#SGD.step"
LABELS = [STEP, Activity.FORWARD, Activity.BACKWARD, Activity.EVALUATION, Activity.DATA, Activity.REST]
LAPS = st.lists(st.tuples(st.sampled_from(LABELS), st.floats(0.01, 100)), max_size=6)


def totals_of(iterations, is_coarse=lambda step: False):
    totals = IterationTotals()
    for step, laps in enumerate(iterations, STARTUP_STEPS + 1):
        for lap in laps:
            totals.add(*lap)
        totals.end(EndedIteration(step, {STEP: (step, 1)}, is_coarse=is_coarse(step)))
    return totals


@given(st.lists(LAPS, min_size=1, max_size=40), st.integers(1, 5))
def test_no_time_is_lost_or_made_up_however_iterations_are_coarsened_and_merged(iterations, every):
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr("profiler_suite.commands.run.stopwatch.MAX_GROUPS", 4)
        groups, mean_ms = totals_of(iterations, lambda step: step % every > 0).steady()
    laps = [lap for iteration in iterations for lap in iteration]
    assert (len(groups) <= 4, sum(group.count for group in groups)) == (True, len(iterations))
    assert sum(mean_ms.values()) * len(iterations) == pytest.approx(sum(ms for _, ms in laps))
    assert sum(group.optimizer_ms for group in groups) == pytest.approx(sum(ms for label, ms in laps if label == STEP))


def test_a_pause_in_a_coarse_iteration_is_not_spread_over_the_passes():
    iterations = [[(Activity.FORWARD, 10)], [(Activity.REST, 10)], [(Activity.REST, 310)]]
    _, mean_ms = totals_of(iterations, lambda step: step > 4).steady()
    assert (mean_ms[Activity.FORWARD], mean_ms[Activity.REST]) == (10, 100)


@pytest.mark.parametrize("part", [Activity.REST, Activity.DATA, Activity.FORWARD])
def test_coarse_timing_goes_on_only_if_the_pauses_that_were_seen_lie_in_the_rest(part):
    usual, coarse = [(Activity.FORWARD, 10)], [(Activity.REST, 310)]
    totals = totals_of([usual, [*usual, (part, 100)], usual, coarse, usual], lambda step: step == 7)
    assert totals.has_even_parts == (part is Activity.REST)


@pytest.mark.parametrize("seed", range(5))
@pytest.mark.parametrize(
    ("slower", "message"),
    [
        ([STEP], "The optimizer's"),
        ([Activity.DATA], "The time outside"),
        ([STEP, Activity.FORWARD, Activity.DATA], None),
    ],
    ids=["the optimizer", "the data", "the machine"],
)
def test_a_late_slowdown_is_one_parts_and_not_the_machines(seed, slower, message):
    noise = np.random.default_rng(seed).lognormal(0, 0.1, (2000, 3))
    labels = STEP, Activity.FORWARD, Activity.DATA
    iterations = [
        [(label, 5 * ms * (1 + 1.2 * (step > 1500 and label in slower))) for label, ms in zip(labels, row, strict=True)]
        for step, row in enumerate(noise)
    ]
    finding = late_slowdown(totals_of(iterations).groups)
    assert (finding and finding.message[: len(message or "")]) == message


@pytest.mark.parametrize("seed", range(20))
def test_a_rare_period_is_found_among_hiccups_which_alone_make_none(seed):
    random = np.random.default_rng(seed)
    ms = random.lognormal(0, 0.1, 1000) + 20 * random.random(1000) * (random.random(1000) < 0.02)
    ms[5:40] = np.nan
    assert rare_period(ms) is None
    ms[49::150] += 200
    assert rare_period(ms) == range(49, 1000, 150)
