import csv
import json

import pytest
from helpers import write_config

from profiler_suite import store
from profiler_suite.jobs import sweep
from profiler_suite.results.common import Timing


def test_a_sweep_survives_a_failed_point_and_resumes_after_an_interruption(cli, tmp_path, monkeypatch):
    config, measured, real = write_config(tmp_path, optimizers=["adagrad"]), [], sweep.measure_config

    def interrupt_once(config, *rest):
        measured.append(config.workload.shapes[0].shape[0])
        if measured == [8, 32]:
            raise KeyboardInterrupt
        return real(config, *rest)

    monkeypatch.setattr(sweep, "measure_config", interrupt_once)
    command = "sweep", "--config", config, "--vary", "workload.shapes.0.size=8,0,32,9999999"
    assert cli(*command).code == 130
    assert cli(*command).code == 3
    assert measured == [8, 32, 32, 9999999]
    (folder,) = (tmp_path / "traces").iterdir()
    rows = list(csv.DictReader((folder / "sweep.csv").read_text().splitlines()))
    assert [(row["status"], row["state_bytes"]) for row in rows] == [
        ("ok", "512"),
        ("failed", ""),
        ("ok", "8192"),
        ("failed", ""),
    ]
    assert store.load(folder).trends[0].exponent is not None
    assert {path.name for path in (folder / "plots").iterdir()} == {"cost-1.svg", "pareto.svg"}
    assert "--force" in cli("sweep", "--config", config, "--vary", "seed=1,2", "--out", folder).refusal()


def test_a_misspelt_key_is_refused_before_any_point(cli, tmp_path):
    outcome = cli("sweep", "--config", write_config(tmp_path), "--vary", "defaults.epsilom=1,2")
    assert "did you mean 'epsilon'" in outcome.refusal()


def test_an_estimate_prices_a_model_that_could_never_be_allocated(cli, tmp_path):
    blocks = 10**6 * 4
    config = write_config(
        tmp_path,
        workload={"shapes": [{"shape": [64, 33], "count": 10**6}]},
        defaults={"max_preconditioner_dim": 32, "precondition_frequency": 100},
        optimizers=["root_inverse_shampoo", {"target": "torch.optim.SGD"}],
    )
    outcome = cli("estimate", "--config", config, "--ranks", 8, "--json", "--out", "run")
    (result,) = json.loads(outcome.out)["optimizers"]
    state_elements = blocks // 2 * (32 * 32 + 4 * 32 * 32 + 32 + 2 * (32 * 32 + 1))
    assert result["memory"]["state_bytes"] == 4 * state_elements == 8 * result["ranks"]["slowest_state_bytes"]
    assert {tuple(block["shape"]): block["count"] for block in result["blocks"]} == {
        (32, 32): blocks / 2,
        (32, 1): blocks / 2,
    }
    assert abs(8 * result["ranks"]["slowest_ms"] / result["time"]["amortized_ms"] - 1) < 1e-6
    assert result["ranks"]["gathered_bytes"] == 4 * 64 * 33 * 10**6
    report = (tmp_path / "run/report.md").read_text()
    assert all(phrase in report for phrase in ("is an estimate for this device", "leaves out", "`SGD` is left out"))


def test_an_estimate_prices_each_setting_that_changes_an_optimizer(cli, tmp_path):
    config = write_config(tmp_path, optimizers=["sgd", "root_inverse_shampoo"])
    outcome = cli("estimate", "--config", config, "--vary", "defaults.max_preconditioner_dim=8,16", "--json")
    assert {one["name"]: one["memory"]["state_bytes"] / 4 for one in json.loads(outcome.out)["optimizers"]} == {
        "sgd": 256,
        "root_inverse_shampoo 8": 4 * (64 + 4 * 64),
        "root_inverse_shampoo 16": 256 + 4 * 256,
    }
    assert "only the optimizers' options" in cli("estimate", "--config", config, "--vary", "seed=1,2").refusal()


@pytest.mark.parametrize(("spread", "warns"), [(1.01, False), (3, True)])
def test_an_estimate_says_when_noise_swamps_it(cli, tmp_path, monkeypatch, spread, warns):
    timing = Timing(plain_ms=1, refresh_ms=None, amortized_ms=1, amortized_ci_ms=(1, spread), total_s=1)
    monkeypatch.setattr("profiler_suite.jobs.estimate.summarize", lambda *args, **options: timing)
    printed = cli("estimate", "--config", write_config(tmp_path, optimizers=["sgd"])).out
    assert ("uncertain" in printed, "too noisy" in printed) == (warns, warns)
