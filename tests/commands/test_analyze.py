import json
import linecache
import os
import signal
import subprocess
import time
from pathlib import Path

import psutil
import pytest
import torch
from helpers import PROFSUITE, QUICK, TESTS, by_name, ids, write_config

from profiler_suite import inspect_trace
from profiler_suite.analysis.findings.diagnose import main_finding
from profiler_suite.measure.block_counts import state_bytes
from profiler_suite.measure.protocol import OptimizerAssignment
from profiler_suite.results import store


def test_the_built_ins_are_timed_profiled_and_stored(five):
    analysis, folder = five
    assert store.load(folder) == analysis
    specs = by_name(analysis.config.optimizers)
    for result in analysis.optimizers:
        timing, is_shampoo = result.time, "shampoo" in result.name
        assert (result.status, result.period, result.gpu_utilization) == ("ok", 10 if is_shampoo else 1, None)
        refresh_ms = timing.refresh_ms if is_shampoo else timing.plain_ms
        assert timing.amortized_ms == pytest.approx(0.9 * timing.plain_ms + 0.1 * refresh_ms)
        assert result.memory.peak_bytes >= result.memory.state_bytes
        assert result.memory.allocations > 0 or not is_shampoo  # a decomposition allocates
        assert result.memory.state_bytes == state_bytes(OptimizerAssignment(specs[result.name], analysis.parameters))
        assert sum(cost.state_bytes for cost in result.parameters) == result.memory.state_bytes
        assert sum(phase.share for phase in result.phases) == pytest.approx(1)
        assert sum(op.self_ms for op in result.ops) + result.outside_ops_ms == pytest.approx(result.ranked_ms)
        assert result.ranked_ms + result.remainder_ms == pytest.approx(timing.amortized_ms)
        assert result.adds_up != any("cannot be reconciled" in warning for warning in result.warnings)
        assert all(op.self_ci_ms[0] <= op.self_ms <= op.self_ci_ms[1] for op in result.ops)
        assert all(Path(line.file).parent.name == "preconditioners" for line in result.lines)
        assert all(line.code.startswith(linecache.getline(line.file, line.line).split()[0]) for line in result.lines)
        assert main_finding(result.findings).location in {line.location for line in result.lines}
        assert all(op.name.startswith("aten::") and "backward" not in op.name for op in result.ops)
        assert 0 < result.training_step_share < 1
        assert json.loads((folder / result.trace).read_text())["traceEvents"]
    assert "batch_blocks: true" in (folder / "report.md").read_text()
    assert str(folder) not in (folder / "results.json").read_text()


def test_split_optimizers_are_reported_part_by_part(cli, tmp_path):
    workload = {"model": "transformer", "options": {"width": 16, "layers": 1, "vocab": 32, "context": 4}}
    two_periods = {
        "name": "two",
        "preconditioner": "shampoo",
        "options": {"precondition_frequency": 1000},
        "rest": {"name": "root_inverse_shampoo", "options": {"precondition_frequency": 4}},
    }
    config = write_config(
        tmp_path, workload=workload, optimizers=["adamw", "muon", two_periods], defaults={"max_preconditioner_dim": 64}
    )
    outcome = cli("analyze", "--config", config, "--out", "run", "--details")
    results = by_name(store.load(tmp_path / "run").optimizers)
    assert (outcome.code, results["adamw"].parts) == (0, [])
    for result in (results["muon"], results["two"]):
        assert [part.tensors for part in result.parts] == [4, 12]
        assert sum(part.state_bytes for part in result.parts) == result.memory.state_bytes
        assert sum(cost.state_bytes for cost in result.parameters) == result.memory.state_bytes
    assert [part.period for part in results["two"].parts] == [1000, 4]
    # Matrices decomposed in a step: two for each of the 4 hidden tensors; and two tables, and 10 vectors.
    eigh = by_name(results["two"].ops)["aten::_linalg_eigh"]
    assert sum(inputs.calls * inputs.dims[0][0] for inputs in eigh.inputs) == pytest.approx(8 / 1000 + (2 + 1 + 10) / 4)
    assert by_name(results["muon"].ops)["aten::addmm"].calls == 4 * 10
    assert all(
        phrase in " ".join(outcome.out.split())
        for phrase in ("ns_steps: 5", "tables tokens and positions", "It has 2 refreshes")
    )
    (step,) = inspect_trace(tmp_path / "run" / results["two"].trace).traces[0].optimizer_steps
    assert step.profiled_ms == results["two"].profiled_ms


@pytest.mark.parametrize("period", [1, 2, 3, 5, 1000])
def test_ops_are_per_amortized_step_for_any_frequency(period, cli, tmp_path):
    config = write_config(tmp_path, optimizers=["root_inverse_shampoo"], defaults={"max_preconditioner_dim": 16})
    outcome = cli("analyze", "--config", config, "--json", "--set", f"defaults.precondition_frequency={period}")
    (result,) = json.loads(outcome.out)["optimizers"]
    calls = {op["name"]: op["calls"] for op in result["ops"]}
    assert (outcome.code, result["period"], calls["aten::baddbmm_"]) == (0, period, 2)
    assert calls["aten::_linalg_eigh"] == pytest.approx(2 / period)
    assert "aten::normal_" not in calls
    assert next(tmp_path.glob(f"traces/bench-*/{result['trace']}")).stat().st_size < 1_000_000


@pytest.mark.parametrize(
    ("config", "expected"),
    [
        ({"workload": {"shapes": [{"shape": [4096, 4096], "count": 10**6}]}}, "needs 201 TB"),
        ({"optimizers": ["sgd", {"target": "torch.optim.Adamw"}]}, "did you mean 'AdamW'"),
        ({"optimizers": [{"target": "no_such_package.X"}]}, "no module 'no_such_package'"),
        ({"optimizers": [{"target": "torch.optim.SGD", "options": {"momentun": 1}}]}, "did you mean 'momentum'"),
        ({"optimizers": [{"target": "torch.optim.SGD", "options": {"lr": -1}}]}, "Invalid learning rate"),
        ({"workload": {"shapes": [[4, 4], [4]]}, "optimizers": [{"target": "torch.optim.Muon"}]}, "parameters: hidden"),
        ({"workload": {"target": "os.getcwd"}}, "return a module"),
        ({"workload": {"checkpoint": "bench.yaml"}}, "not a safetensors file"),
        pytest.param(
            {"device": "cuda"}, "--device cpu", marks=pytest.mark.skipif(torch.cuda.is_available(), reason="has a GPU")
        ),
    ],
)
def test_bad_input_is_refused_before_measuring_and_loses_nothing(config, expected, cli, tmp_path):
    (tmp_path / "run").mkdir()
    (tmp_path / "run/results.json").write_text("earlier")
    assert expected in cli("analyze", "--config", write_config(tmp_path, **config), "--out", "run", "--force").refusal()
    assert [(path.name, path.read_text()) for path in (tmp_path / "run").iterdir()] == [("results.json", "earlier")]


def test_a_result_that_cannot_be_written_is_still_printed(cli, tmp_path, full_disk):
    outcome = cli("analyze", "--config", write_config(tmp_path, optimizers=["sgd"]), "--out", "run", "--json")
    assert (outcome.code, json.loads(outcome.out)["optimizers"][0]["status"]) == (2, "ok")
    assert "No space left" in outcome.err.splitlines()[-1]
    assert not [path for path in tmp_path.glob("run/**/*") if path.is_file()]


def test_failures_keep_the_other_results_and_exit_with_3(cli, tmp_path):
    broken = [{"target": f"planted.{name}"} for name in ("Raises", "Killed", "Hangs", "NoOp", "NotANumber")]
    config = write_config(tmp_path, optimizers=["sgd", *broken], measure=QUICK | {"timeout_s": 2})
    outcome = cli("analyze", "--config", config, "--out", "run", "--json")
    results = by_name(store.load(tmp_path / "run").optimizers)
    assert (outcome.code, json.loads(outcome.out)["kind"], results["sgd"].status) == (3, "analyze", "ok")
    for name, cause in (("Raises", "planted failure"), ("Killed", "SIGKILL"), ("Hangs", "measure.timeout_s")):
        assert results[name].status == "failed"
        assert cause in results[name].error
    for name, finding in (("NoOp", "no_op_step"), ("NotANumber", "non_finite")):
        assert (results[name].status, ids(results[name]), results[name].time) == ("invalid", {finding}, None)


@pytest.mark.skipif(os.name == "nt", reason="needs process groups")
def test_ctrl_c_keeps_what_is_finished_and_leaves_no_process(tmp_path):
    optimizers = ["sgd", {"target": "planted.Signals"}]
    config = write_config(tmp_path, optimizers=optimizers, measure={"rounds": 10**6, "seconds": 10**6})
    command = [*PROFSUITE, "analyze", "--config", config, "--out", "run"]
    environment = os.environ | {"PYTHONPATH": str(TESTS)}
    with psutil.Popen(command, cwd=tmp_path, env=environment, start_new_session=True, stderr=subprocess.PIPE) as run:
        while run.poll() is None and not (tmp_path / "well-under-way").exists():
            time.sleep(0.05)
        children = run.children(recursive=True)
        os.killpg(run.pid, signal.SIGINT)
        assert b"Traceback" not in run.communicate()[1]
    assert run.returncode == 130
    assert len(children) >= 3
    assert not [child for child in children if child.is_running() and child.status() != psutil.STATUS_ZOMBIE]
    stored = store.load(tmp_path / "run")
    assert stored.interrupted
    assert by_name(stored.optimizers)["sgd"].time.amortized_ms > 0
