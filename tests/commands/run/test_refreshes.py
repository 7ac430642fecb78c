"""Refreshes that are rare, random, annealed or only in the first step, on a clock that only the loop advances."""

import inspect
import random
import sys
import time

import pytest
import torch
from helpers import by_name, ids
from simulated import CLOCK

from profiler_suite.commands.inspect.report_training import training_points

pytestmark = pytest.mark.usefixtures("simulated_traces", "no_files")


class Optimizer(torch.optim.Optimizer):
    """A step takes 2 ms, and those in `refreshes` 100 ms more."""

    def __init__(self, refreshes, has_op=True, **options):
        super().__init__([torch.zeros(2)], options)
        self.refreshes, self.has_op, self.calls = set(refreshes), has_op, 0

    def step(self):
        self.calls += 1
        self.param_groups[0]["params"][0].add_(1)
        if self.calls in self.refreshes:
            self.has_op and torch.linalg.eigh(torch.eye(3))
            CLOCK.spend(100)
        CLOCK.spend(2)


@pytest.fixture
def run(watched):
    def run_steps(optimizer, count, **options):
        trace = watched(optimizer, lambda _: optimizer.step(), count, **{"skip": 5, "steps": 20} | options)
        assert not any("skip" in warning for warning in trace.warnings)
        return trace, trace.optimizer_steps[0]

    return run_steps


@pytest.mark.parametrize(
    ("first", "count", "options"),
    [(1, 130, {}), (60, 190, {}), (17, 150, {}), (40, 170, {}), (60, 80, {"update_proj_gap": 60})],
    ids=["from step 1", "from step 0", "one in the window", "at any offset", "named by an option"],
)
def test_a_rare_refresh_is_profiled_unasked_and_weighted_by_its_period(run, first, count, options):
    trace, step = run(Optimizer(range(first, 999, 60), **options), count)
    assert (step.period, by_name(step.ops)["aten::linalg_eigh"].calls) == (60, pytest.approx(1 / 60))
    assert (trace.training.optimizer_ms, step.ranked_ms) == pytest.approx((2 + 100 / 60,) * 2)
    assert (trace.training.steps_profiled, trace.partial, "refresh_dominates" in ids(trace)) == (20, False, True)


@pytest.mark.parametrize("seed", range(6))
def test_random_refreshes_get_their_share_of_the_whole_run_and_no_period(run, seed):
    coin = random.Random(seed)
    refreshes = [call for call in range(1, 401) if coin.random() < 0.1]
    trace, step = run(Optimizer(refreshes), 400, steps=10)
    assert trace.training.optimizer_ms == pytest.approx(2 + 100 * len(refreshes) / 400, rel=0.12)
    assert (step.ranked_ms, step.lines[0].code) == (pytest.approx(trace.training.optimizer_ms), "CLOCK.spend(100)")
    assert ("no fixed period" in step.period_note, "drift" in ids(trace)) == (True, False)


def test_two_refreshes_make_no_period(run):
    trace, step = run(Optimizer([10, 60]), 100)
    assert (step.period, trace.training.optimizer_ms) == (None, pytest.approx(4, rel=0.1))


def test_a_period_that_the_window_shows_by_chance_is_refuted(run):
    _, step = run(Optimizer([9, 16, 23, 47, 52, 81, 90]), 100)
    assert "no fixed period" in step.period_note


def test_annealed_refreshes_are_a_drift_and_a_plain_step_is_profiled(run):
    coin = random.Random(0)
    refreshes = [call for call in range(1, 501) if coin.random() < max(0.05, 0.97 ** (call - 60))]
    trace, step = run(Optimizer(refreshes), 500)
    assert trace.training.optimizer_ms == pytest.approx(2 + 100 * len(refreshes) / 500, rel=0.1)
    assert (step.ranked_ms, step.plain_ms) == pytest.approx((trace.training.optimizer_ms, 2))
    assert "become rarer" in next(finding.message for finding in trace.findings if finding.id == "drift")


def test_a_refresh_that_calls_no_op_is_timed_and_not_given_to_other_ops(run):
    trace, step = run(Optimizer(range(40, 999, 40), has_op=False), 300)
    assert (step.period, trace.training.optimizer_ms) == (40, pytest.approx(4.5))
    assert (step.ranked_ms, step.remainder_ms) == pytest.approx((2, 2.5))
    assert step.calls == trace.training.steps_profiled  # slow steps with the usual ops are not added to the trace


def test_the_first_steps_slowest_call_is_named_with_its_line(run):
    class Sleeping(Optimizer):
        def step(self):
            self.calls or time.sleep(0.05)
            super().step()

    call = run(Sleeping([1]), 30)[0].training.first_step_call
    line = inspect.unwrap(Sleeping.step).__code__.co_firstlineno + 1
    assert (call.name, call.location.endswith(f"test_refreshes.py:{line}"), sys.getprofile()) == ("sleep", True, None)


@pytest.mark.parametrize("refreshes", [[1], []])
def test_a_costly_first_step_is_named_and_is_in_no_mean(run, refreshes):
    trace, step = run(Optimizer(refreshes), 52)
    said = [point for point in training_points(trace.training) if "first step took 102 ms" in point and "50%" in point]
    assert (len(said), trace.training.optimizer_ms, step.period) == (len(refreshes), pytest.approx(2), 1)
