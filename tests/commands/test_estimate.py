import json
import math

import pytest
from helpers import QUICK, by_name, write_config
from hypothesis import given
from hypothesis import strategies as st

from profiler_suite import estimate
from profiler_suite.config.load import ConfigSource
from profiler_suite.experiments.sampling import choose_sample, spread
from profiler_suite.planner.shares import job_for
from profiler_suite.results.common import Timing
from profiler_suite.results.estimate import BlockCost
from profiler_suite.worker.session import Session


@given(st.lists(st.tuples(st.integers(1, 40), st.integers(1, 16)), min_size=1, max_size=5), st.integers(1, 9))
def test_spreading_equals_placing_one_block_at_a_time(kinds, ranks):
    blocks = [BlockCost(shape=(1,), count=n, measured=1, amortized_ms=n * ms, state_bytes=n * ms) for n, ms in kinds]
    loads = [0] * ranks
    for ms in sorted((ms for n, ms in kinds for _ in range(n)), reverse=True):
        loads[loads.index(min(loads))] += ms
    result = spread(blocks, ranks, 100)
    assert math.isclose(result.slowest_ms, max(loads))
    assert (result.largest_state_bytes, result.gathered_bytes) == (max(loads), 100 * (ranks > 1))


@pytest.mark.parametrize(
    ("shape", "measured"),
    [([8, 32], {(8, 16): 10}), ([32, 8], {(8, 8): 20}), ([8, 19], {(8, 16): 5, (8, 3): 5}), ([32], {(8,): 20})],
)
def test_a_samples_blocks_lie_in_memory_as_the_models_do(shape, measured):
    entry = {"name": "sgd", "options": {"max_preconditioner_dim": 8}}
    document = {"device": "cpu", "workload": {"shapes": [{"shape": shape, "count": 5}]}, "optimizers": [entry]}
    config = ConfigSource.open(document).resolve()
    sample = choose_sample(job_for(config, config.optimizers[0], Session().survey(config, with_ceilings=False)))
    assert {one.measured.shape: one.measured.count for one in sample} == measured
    assert {one.scale for one in sample} == {1}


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
    monkeypatch.setattr("profiler_suite.timing.summary.StepTimes.timing", lambda *args: timing)
    printed = cli("estimate", "--config", write_config(tmp_path, optimizers=["sgd"])).out
    assert ("uncertain" in printed, "too noisy" in printed) == (warns, warns)


def test_an_estimate_prices_the_presets_part_by_part_with_exact_state(tmp_path):
    shapes = [{"shape": [16, 8], "count": 1000}, {"shape": [3, 8, 40], "count": 10}, [2**24]]
    config = {"device": "cpu", "workload": {"shapes": shapes}, "optimizers": ["muon", "soap"], "measure": QUICK}
    results = by_name(estimate(config, out=tmp_path, ranks=2).optimizers)
    adamw_bytes = 2 * 4 * 2**24 + 4
    assert [(part.name, part.tensors, part.state_bytes) for part in results["muon"].parts] == [
        ("muon", 1010, 4 * (1000 * 16 * 8 + 10 * 3 * 8 * 40)),
        ("adamw", 1, adamw_bytes),
    ]
    assert {block.shape: block.count for block in results["muon"].blocks} == {(16, 8): 1000, (8, 40): 30, (2**24,): 1}
    assert [part.period for part in results["soap"].parts] == [10, 1]
    assert "every matrix is assumed" in (tmp_path / "report.md").read_text()


def test_a_time_that_cannot_be_sampled_is_unknown_and_the_state_is_still_exact(cli, tmp_path):
    config = write_config(tmp_path, workload={"shapes": [[10**6, 10**6]]}, optimizers=["muon"])
    outcome = cli("estimate", "--config", config)
    assert outcome.code == 0
    assert "the state takes 4.00 TB with muon; the time is unknown" in outcome.out
