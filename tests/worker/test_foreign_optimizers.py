import time
from pathlib import Path

import pytest
from helpers import QUICK, by_name, ids, write_config
from simulated import measured

from profiler_suite import analyze, inspect_trace
from profiler_suite.analysis.findings.diagnose import main_finding
from profiler_suite.commands.analyze.verify import plan_trials
from profiler_suite.processes import heap_bytes

WEIGHT_BYTES = 2 * 256 * 256 * 4


@pytest.fixture(scope="module")
def foreign(tmp_path_factory):
    plain = ["ConsumesGradients", "HidesState", "Leaks", "LeaksBytes", "Copies"]
    optimizers = [
        *({"target": f"planted.{name}"} for name in plain),
        {"target": "torch.optim.AdamW"},
        {"target": "pytorch_optimizer.SOAP", "options": {"precondition_frequency": 7}},
        {"target": "pytorch_optimizer.ScalableShampoo", "options": {"preconditioning_compute_steps": 7}},
        {"name": "rare", "target": "planted.Periodic", "options": {"every": 300, "offset": 5}, "period": 300},
        {"name": "irregular", "target": "planted.Periodic", "options": {"chance": 0.05}},
        {
            "target": "planted.Nested",
            "options": {"inner": {"rate": {"_target_": "fractions.Fraction", "_args_": [1, 8]}}},
        },
    ]
    workload = {"shapes": [{"shape": [256, 256], "count": 2}]}
    config = {
        "device": "cpu",
        "workload": workload,
        "optimizers": optimizers,
        "measure": {"rounds": 10, "threads": 1, "seconds": 0.7},
    }
    folder = tmp_path_factory.mktemp("foreign")
    results = by_name(analyze(config, out=folder).optimizers)
    assert {result.status for result in results.values()} == {"ok"}
    return results, (folder / "report.md").read_text()


@pytest.mark.parametrize(
    ("name", "period", "offset"), [("SOAP", 7, 1), ("ScalableShampoo", 7, 0), ("rare", 300, 5), ("Copies", 1, 0)]
)
def test_the_period_and_its_offset_are_found(foreign, name, period, offset):
    result = foreign[0][name]
    assert (result.period, result.schedule.offset, [w for w in result.warnings if "period" in w]) == (
        period,
        offset,
        [],
    )
    assert f"watched up to step {result.schedule.watched_steps}" in foreign[1]


def test_a_foreign_refresh_is_weighted_by_its_period(foreign):
    eigh = by_name(foreign[0]["rare"].ops)["aten::_linalg_eigh"]
    assert (eigh.calls, eigh.phase) == (pytest.approx(2 / 300), "refresh")
    schedule = foreign[0]["irregular"].schedule
    assert not schedule.regular
    assert 0.04 < schedule.refresh_share < 0.25


def test_state_is_counted_wherever_it_is_kept_and_each_storage_once(foreign):
    assert foreign[0]["HidesState"].memory.state_bytes == 3 * WEIGHT_BYTES
    assert foreign[0]["AdamW"].memory.state_bytes == 2 * WEIGHT_BYTES + 2 * 4
    assert foreign[0]["ConsumesGradients"].memory.state_bytes == 0


def test_planted_faults_are_found_in_live_runs(foreign):
    results = foreign[0]
    assert next(f for f in results["Leaks"].findings if f.id == "leak").evidence["bytes_per_step"] == 40_000
    if heap_bytes():
        (leak,) = (finding for finding in results["LeaksBytes"].findings if finding.id == "leak")
        assert leak.evidence["bytes_per_step"] == pytest.approx(500_000, rel=0.1)
    assert "copy_overhead" in ids(results["Copies"])
    assert not ids(results["AdamW"]) & {"leak", "copy_overhead", "refresh_dominates", "oversized_factor"}


def test_a_slow_backward_op_is_found(tmp_path):
    config = {"workload": {"target": "planted.slow_backward_model"}, "optimizers": ["sgd"], "measure": QUICK}
    (result,) = analyze(config, out=tmp_path).optimizers
    assert "SlowGradientBackward" in next(f for f in result.findings if f.id == "slow_op").message
    assert {cost.name for cost in result.parameters} == {"weight", "bias"}


def test_a_package_under_src_is_found_without_installing_it(cli, tmp_path):
    (tmp_path / "src").mkdir()
    (tmp_path / "src/mine.py").write_text("from torch.optim import SGD")
    assert cli("analyze", "--config", write_config(tmp_path, optimizers=[{"target": "mine.SGD"}])).code == 0


def test_findings_point_into_a_public_optimizers_own_package(foreign):
    soap = foreign[0]["SOAP"]
    assert all("pytorch_optimizer" in Path(line.file).parts for line in soap.lines)
    assert "torch.linalg.qr" in max(soap.lines, key=lambda line: line.ops.get("aten::linalg_qr", 0)).code
    assert all(main_finding(foreign[0][name].findings).location for name in ("SOAP", "ScalableShampoo", "AdamW"))
    assert "No single cause" not in foreign[1]


def test_a_step_of_very_many_small_calls_is_profiled_without_shapes(tmp_path, monkeypatch, cli):
    monkeypatch.setattr("profiler_suite.report.tensorboard_files.MANY_CALLS", 0)
    monkeypatch.setattr("profiler_suite.measure.pacing.MIN_TINY_OPS_STEP_MS", 0)
    monkeypatch.setattr("profiler_suite.measure.pacing.has_many_tiny_ops", lambda events, ms: True)
    (result,) = analyze(
        write_config(tmp_path, optimizers=[{"target": "planted.Copies"}]), out=tmp_path / "run"
    ).optimizers
    assert (by_name(result.ops)["aten::index"].calls, result.ops[0].inputs[0].dims) == (2, None)
    assert result.lines and result.memory.peak_bytes
    (inspected,) = inspect_trace(tmp_path / "run" / result.trace).traces[0].optimizer_steps
    assert {op.name: op.calls for op in inspected.ops} == {op.name: op.calls for op in result.ops}
    assert not list(tmp_path.glob("run/tensorboard/*/*.gz"))
    assert (cli("report", "run").code, len(list(tmp_path.glob("run/tensorboard/*/*.gz")))) == (0, 1)


def test_the_option_that_sets_a_foreign_period_is_found_by_its_value():
    entry = {
        "target": "pytorch_optimizer.ScalableShampoo",
        "options": {"preconditioning_compute_steps": 7},
        "period": 7,
    }
    trials = plan_trials(*measured(entry, clock=time.perf_counter))
    assert {"optimizers.0.options.preconditioning_compute_steps": 28, "optimizers.0.period": None} in [
        v for _, v in trials
    ]
