import time

import pytest
from helpers import write_config
from simulated import measured, scripted

from profiler_suite import analyze
from profiler_suite.commands.analyze.verify import judge_trial, plan_trials, verify_remedies
from profiler_suite.config.load import ConfigSource
from profiler_suite.measure.optimizer_result import timed_result
from profiler_suite.results import store
from profiler_suite.results.analysis import RemedyTrial


def test_verify_measures_each_remedy_and_its_lines_can_be_pasted(cli, tmp_path):
    workload, defaults = {"shapes": [{"shape": [8, 8], "count": 60}]}, {"batch_blocks": False}
    config = write_config(tmp_path, workload=workload, defaults=defaults, optimizers=["adagrad"])
    outcome = cli("analyze", "--config", config, "--verify", "--out", "run")
    (result,) = store.load(tmp_path / "run").optimizers
    (trial,) = result.trials
    assert (trial.settings, trial.changes_results, trial.state_bytes_change) == ({"batch_blocks": True}, False, 0)
    assert {finding.id: finding.measured_speedup for finding in result.findings}["dispatch_bound"] == trial.speedup
    assert trial.outcome in outcome.out
    assert (trial.same_results, trial.update_error < 1e-4) == (True, True)
    config.write_text("workload: {shapes: [[4]]}\n" + trial.config_lines)
    assert ConfigSource.open(config).resolve().optimizers[0].options == {"batch_blocks": True}


@pytest.mark.parametrize(
    ("rounds_ms", "outcome"), [([4, 5, 6], "helped"), ([4, 5, 20], "inconclusive"), ([10, 9.8, 9.8], "did not help")]
)
def test_a_trial_helped_only_if_every_round_agrees(rounds_ms, outcome):
    baseline, (_, tried) = measured(scripted(ms=10)), measured(scripted(ms=10))
    for turn, ms in zip(tried.turns, rounds_ms, strict=True):
        for sample in turn.samples:
            sample.ms = ms
    trial = RemedyTrial(findings=[], settings={}, changes_results=False, config_lines="")
    judge_trial(trial, baseline, (timed_result(tried), tried))
    low, high = trial.speedup_ci
    assert trial.outcome == outcome
    assert all(low - 1e-9 <= 10 / ms <= high + 1e-9 for ms in rounds_ms)


@pytest.mark.parametrize("busy", [0, 1], ids=["the original", "the remedy"])
def test_a_trial_on_a_busy_machine_has_no_speedup(busy):
    sides = measured(scripted(ms=10)), measured(scripted(ms=5))
    sides[busy][0].time.waited_share = 0.5
    trial = RemedyTrial(findings=[], settings={}, changes_results=False, config_lines="")
    judge_trial(trial, *sides)
    assert (trial.speedup, "busy" in trial.error) == (None, True)


def test_nothing_is_tried_for_an_optimizer_that_was_timed_on_a_busy_machine():
    result, measurement = measured(scripted(ms=10))
    result.time.waited_share = 0.5
    verify_remedies(result, measurement, measurement.job.config.measure, progress=None)
    assert (result.trials, "busy" in result.warnings[-1]) == ([], True)


def test_a_remedy_is_tried_on_the_part_that_it_is_about(tmp_path):
    rest = {"name": "adagrad", "options": {"batch_blocks": False}}
    workload = {"shapes": [[4, 4], {"shape": [8], "count": 60}]}
    config = write_config(
        tmp_path, workload=workload, optimizers=[{"name": "sgd", "parameters": "hidden", "rest": rest}]
    )
    (result,) = analyze(config, out=tmp_path / "run", verify=True).optimizers
    (trial,) = result.trials
    assert (trial.part, trial.settings, trial.error) == ("adagrad", {"batch_blocks": True}, None)
    config.write_text("workload: {shapes: [[4]]}\n" + trial.config_lines)
    (pasted,) = ConfigSource.open(config).resolve().optimizers
    assert (pasted.options, pasted.parameters, pasted.rest.options) == ({}, "hidden", {"batch_blocks": True})


@pytest.mark.training
def test_whether_a_setting_changes_the_results_is_measured(tmp_path):
    config = write_config(tmp_path, workload={"shapes": [[8, 12], [8]]}, optimizers=["muon"])
    (result,) = analyze(config, out=tmp_path / "run", verify=True).optimizers
    same = {next(iter(trial.settings)): (trial.same_results, trial.changes_results) for trial in result.trials}
    assert same == {"ns_steps": (False, True), "dtype": (True, False), "foreach": (True, False), "fused": (True, False)}
    assert "changed by" in (tmp_path / "run/report.md").read_text()


def test_every_setting_of_every_part_is_planned_whatever_the_findings():
    result, measurement = measured("muon", {"shapes": [[4, 4], [4]]}, clock=time.perf_counter)
    planned = [(trial.part, trial.settings, trial.findings) for trial, _ in plan_trials(result, measurement)]
    assert planned == [
        ("muon", {"dtype": "float32"}, []),
        ("muon", {"ns_steps": 3}, []),
        ("adamw", {"foreach": True}, []),
        ("adamw", {"fused": True}, []),
    ]
