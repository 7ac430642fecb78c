"""A loop on a busy machine, and beside a rank whose profiler pauses."""

import pytest
import torch
from helpers import ids
from simulated import CLOCK

from profiler_suite.commands.run import busy, rank_pauses, recorder
from profiler_suite.report.presentation import compose
from profiler_suite.results.inspection import ScriptRun

pytestmark = pytest.mark.usefixtures("simulated_traces", "no_files")


class Optimizer(torch.optim.SGD):
    """A step takes 60 ms, and waits for `wait_ms` besides."""

    def __init__(self):
        super().__init__([param := torch.zeros(2)], lr=0.1)
        param.grad = torch.ones(2)

    def step(self, *, wait_ms=0):
        CLOCK.spend(60 + wait_ms)
        super().step()


@pytest.fixture
def beside_other_work(watched, monkeypatch):
    def run(is_disturbed, is_jobs_own=False):
        optimizer, waits = Optimizer(), []

        class CoreWait:
            def lap_ms(self):
                return sum(waits.pop() for _ in list(waits))

        def iteration(number):
            waits.append(90 * is_disturbed(number))
            optimizer.step(wait_ms=waits[-1])

        monkeypatch.setattr(busy, "CoreWait", CoreWait)
        monkeypatch.setattr(busy, "time", recorder.time)
        monkeypatch.setattr(busy.LoopWaits, "_cpu_times", lambda _: (CLOCK() * is_jobs_own, CLOCK() / 2))
        return watched(optimizer, iteration, 60)

    return run


def test_iterations_that_waited_for_a_core_are_dropped_where_enough_remain(beside_other_work):
    trace = beside_other_work(lambda number: number > 40)
    assert (trace.training.optimizer_ms, trace.training.steps_disturbed) == (pytest.approx(60), 20)
    assert (trace.optimizer_steps[0].ranked_ms, "busy_machine" in ids(trace)) == (pytest.approx(60), False)


def test_a_busy_machine_leads_the_report_and_nothing_is_ranked(beside_other_work):
    trace = beside_other_work(lambda _: True)
    assert ([finding.id for finding in trace.findings], trace.optimizer_steps, trace.ops) == (["busy_machine"], [], [])
    report = compose(ScriptRun(traces=[trace]))
    assert "waited for a core for 60%" in report.warnings[0]
    assert "If it were free" not in report.answer


def test_a_disturbed_window_leaves_the_times_and_no_cause(beside_other_work):
    trace = beside_other_work(lambda number: number < 8)
    assert ([finding.id for finding in trace.findings], trace.optimizer_steps) == (["busy_machine"], [])
    assert (trace.training.optimizer_ms, trace.training.waited_share) == (pytest.approx(60), None)


def test_waiting_for_the_jobs_own_processes_is_its_true_cost(beside_other_work):
    trace = beside_other_work(lambda _: True, is_jobs_own=True)
    assert (trace.optimizer_steps[0].ranked_ms, "busy_machine" in ids(trace)) == (pytest.approx(150), False)
    assert any("the job's own ranks or workers" in warning for warning in trace.warnings)


def test_an_iteration_is_not_timed_if_another_ranks_profiler_delayed_it(watched, monkeypatch):
    optimizer, store = Optimizer(), torch.distributed.HashStore()
    monkeypatch.setattr(torch.distributed.distributed_c10d, "_get_default_store", lambda: store)
    monkeypatch.setattr(rank_pauses, "is_distributed", lambda: True)
    monkeypatch.setattr(rank_pauses, "_recordings", iter([0, 0]))
    rank_pauses.RankPauses().announce(range(30, 32))

    def iteration(number):
        CLOCK.spend({30: 700, 31: 700, 40: 100}.get(number, 0))
        optimizer.step()

    times = watched(optimizer, iteration, 50).training
    assert times.other_ms * times.steps_timed == pytest.approx(100)
