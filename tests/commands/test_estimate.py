import json
import math
import os
import shlex
import subprocess
from dataclasses import replace

import pytest
from helpers import PROFSUITE, QUICK, TESTS, by_name, write_config
from hypothesis import given
from hypothesis import strategies as st
from simulated import CLOCK

from profiler_suite import estimate, text
from profiler_suite.analysis.timing.annealing import Annealing
from profiler_suite.commands.estimate import sampling
from profiler_suite.commands.estimate.extrapolation import add_time, assign_blocks_to_ranks, memory_result
from profiler_suite.commands.estimate.fit import Cluster
from profiler_suite.commands.estimate.sampling import Untimed, choose_sample, sample_job
from profiler_suite.config.load import ConfigSource
from profiler_suite.declared import byte_count
from profiler_suite.measure.jobs import job_for
from profiler_suite.measure.measurement import Measurement
from profiler_suite.measure.optimizer_result import timed_result
from profiler_suite.results import store
from profiler_suite.results.common import Ceilings, Timing
from profiler_suite.results.estimate import BlockCost
from profiler_suite.worker.calls import WorkerSession


@given(st.lists(st.tuples(st.integers(1, 40), st.integers(1, 16)), min_size=1, max_size=5), st.integers(1, 9))
def test_spreading_equals_placing_one_block_at_a_time(kinds, ranks):
    blocks = [BlockCost(shape=(1,), count=n, measured=1, amortized_ms=n * ms, state_bytes=n * ms) for n, ms in kinds]
    loads = [0] * ranks
    for ms in sorted((ms for n, ms in kinds for _ in range(n)), reverse=True):
        loads[loads.index(min(loads))] += ms
    result = assign_blocks_to_ranks(blocks, ranks, 100)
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
    job = job_for(config, config.optimizers[0], WorkerSession().describe_workload(config, with_ceilings=False))
    sample = choose_sample(replace(job, memory=[None]))
    assert {tensor.shape: tensor.count for group in sample for tensor in group.tensors} == measured
    assert {group.scale for group in sample} == {1}


def test_an_estimate_covers_a_model_that_could_never_be_allocated(cli, tmp_path):
    blocks = 10**6 * 4
    config = write_config(
        tmp_path,
        workload={"shapes": [{"shape": [64, 33], "count": 10**6}]},
        defaults={"max_preconditioner_dim": 32, "precondition_frequency": 100},
        optimizers=["root_inverse_shampoo"],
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
    assert all(phrase in report for phrase in ("is an estimate for this device", "leaves out"))


def test_an_estimate_has_a_row_for_each_setting_that_changes_an_optimizer(cli, tmp_path):
    config = write_config(tmp_path, optimizers=["sgd", "root_inverse_shampoo"])
    outcome = cli("estimate", "--config", config, "--vary", "defaults.max_preconditioner_dim=8,16", "--json")
    assert {row["name"]: row["memory"]["state_bytes"] / 4 for row in json.loads(outcome.out)["optimizers"]} == {
        "sgd": 256,
        "root_inverse_shampoo 8": 4 * (64 + 4 * 64),
        "root_inverse_shampoo 16": 256 + 4 * 256,
    }
    assert "only the optimizers' options" in cli("estimate", "--config", config, "--vary", "seed=1,2").refusal()


@pytest.mark.parametrize(("spread", "warns"), [(1.01, False), (3, True)])
def test_an_estimate_says_when_noise_swamps_it(cli, tmp_path, monkeypatch, spread, warns):
    timing = Timing(plain_ms=1, refresh_ms=None, amortized_ms=1, amortized_ci_ms=(1, spread), total_s=1)
    monkeypatch.setattr("profiler_suite.analysis.timing.step_times.StepTimes.timing", lambda *args: timing)
    printed = cli("estimate", "--config", write_config(tmp_path, optimizers=["sgd"])).out
    assert ("uncertain" in printed, "too noisy" in printed) == (warns, warns)


def test_an_estimate_gives_the_presets_part_by_part_with_exact_state(tmp_path):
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
    said = " ".join(outcome.out.split())
    assert all(phrase in said for phrase in ("4.00 TB", "the time is unknown", "one of each shape would take"))


LLAMA_LAYER = [[4096, 4096], [1024, 4096], [14336, 4096], [4096]]
LLAMA = [{"shape": [128256, 4096], "count": 2}, [4096]]
LLAMA += [{"shape": shape, "count": 32 * count} for shape, count in zip(LLAMA_LAYER, (2, 2, 3, 2), strict=True)]


def test_memory_only_says_what_does_not_fit_and_how_many_ranks_it_needs(cli, tmp_path):
    muon = {"name": "muon", "parameters": ["hidden", "!shapes.0"]}
    config = write_config(tmp_path, workload={"shapes": LLAMA}, optimizers=["adamw", muon])
    flags = "--memory-only", "--ranks", 4, "--shard", "STATE", "--device-memory", "112 gb"
    outcome = cli("estimate", "--config", config, *flags, "--out", "run", "--details")
    results = by_name(store.load(tmp_path / "run").optimizers)
    held = {name: 2 * row.per_rank.parameter_bytes + row.memory.state_bytes for name, row in results.items()}
    assert {name: round(n_bytes / 1e9, 1) for name, n_bytes in held.items()} == {"adamw": 128.5, "muon": 100.6}
    assert [(row.fits, row.time) for row in (results["adamw"], results["muon"])] == [(False, None), (None, None)]
    assert results["adamw"].fewest_ranks == {"none": None, "state": 6, "all": 2}
    assert results["muon"].room_bytes == 112 * 10**9 - results["muon"].per_rank.peak_bytes
    said = " ".join(outcome.out.split())
    for part in ("adamw does not fit", "muon would fit is unknown", "6 ranks under ZeRO-1", "gather 27.9 GB"):
        assert part in said


def test_memory_can_be_planned_for_a_gpu_that_is_not_here(tmp_path):
    config = {"device": "cuda", "workload": {"shapes": LLAMA}, "optimizers": ["adamw"]}
    result = estimate(config, memory_only=True, device_memory="141GiB", out=tmp_path)
    (adamw,) = result.optimizers
    assert adamw.per_rank.temporary_bytes == pytest.approx(adamw.per_rank.parameter_bytes, rel=1e-3)
    assert (result.to_records()[0]["fits"], result.memory_for) == (False, "cuda")


@pytest.mark.parametrize(("size", "problem"), [("80", "give it a unit"), ("lots", "is not a size"), ("", "not a size")])
def test_a_device_memory_that_is_unclear_is_refused(cli, tmp_path, size, problem):
    assert problem in cli("estimate", "--config", write_config(tmp_path), "--device-memory", size).refusal()


@given(st.integers(1, 10**6), st.sampled_from(["", "k", "M", "g", "T"]), st.booleans(), st.sampled_from(["", " "]))
def test_a_size_is_read_in_decimal_or_binary_units(number, prefix, is_binary, gap):
    written = f"{number}{gap}{prefix}{'i' * (is_binary and bool(prefix))}B"
    assert byte_count(written) == number * (1024 if is_binary else 1000) ** " kMgT".index(prefix or " ")


MANY = {"shapes": [{"shape": [8, 8], "count": 200}]}


def job_with_memory(entry):
    config = ConfigSource.open({"device": "cpu", "workload": MANY, "optimizers": [entry]}).resolve()
    info = WorkerSession().describe_workload(config, with_ceilings=False)
    ceilings = Ceilings(memory_gbps=10, matmul_gflops={"float32": 100})
    job = job_for(config, config.optimizers[0], replace(info, ceilings=ceilings))
    return replace(job, memory=WorkerSession().estimate_memory(job, "cpu", 10**8))


def on_simulated_clock(job):
    session = WorkerSession(clock=CLOCK)
    session.build(job)
    measurement = Measurement(job, warm_up=session.warm_up())
    measurement.turns = [session.turn().turn for _ in range(3)]
    measurement.schedules = session.stepper.schedules
    measurement.final_state = session.final_state()
    return measurement


# A sample of 16 tensors predicts a quarter of its time for the check's 4, which take 4 ** (1 - power) times that.
@pytest.mark.parametrize(("power", "ratio"), [(1, None), (0.8, None), (1.2, None), (0.7, "1.5"), (1.3, "0.66")])
def test_a_sample_is_scaled_up_only_if_its_time_goes_with_its_size(monkeypatch, power, ratio):
    monkeypatch.setitem(sampling.SAMPLE_ELEMENTS, "diagonal", 16 * 64)
    job = job_with_memory({"target": "hard_to_estimate.PowerLaw", "options": {"power": power}})
    sample = choose_sample(job)
    measurement = on_simulated_clock(sample_job(job, sample))
    result = memory_result(job)
    if ratio:
        with pytest.raises(Untimed, match=f"does not add up.* took {ratio}"):
            add_time(result, job, sample, measurement, Cluster())
        return
    add_time(result, job, sample, measurement, Cluster())
    assert [(block.measured, block.count) for block in result.blocks] == [(16, 200)]
    assert result.time.amortized_ms == pytest.approx(200 / 16 * 16**power)


def test_a_busy_machine_leads_the_report_and_leaves_only_the_memory(cli, tmp_path, monkeypatch):
    monkeypatch.setattr("profiler_suite.results.common.BUSY_SHARE", -1)
    monkeypatch.setattr("profiler_suite.measure.pacing.MAX_RETAKES", 0)
    config = write_config(tmp_path, optimizers=["sgd", "adagrad"])
    outcome = cli("estimate", "--config", config, "--ranks", 2, "--out", "run")
    result = store.load(tmp_path / "run")
    assert (outcome.code, outcome.out.startswith("Warning: busy_machine"), " ms" in outcome.out) == (0, True, False)
    assert [(row.time, row.ranks, row.memory.state_bytes) for row in result.optimizers] == [
        (None, None, 2048),
        (None, None, 1024),
    ]


def test_annealed_refreshes_are_reported_at_the_models_scale(monkeypatch):
    monkeypatch.setitem(sampling.SAMPLE_ELEMENTS, "diagonal", 16 * 64)
    job = job_with_memory({"target": "hard_to_estimate.PowerLaw", "options": {"power": 1}})
    sample = choose_sample(job)
    measurement = on_simulated_clock(sample_job(job, sample))
    measurement.annealing = Annealing(True, 5000, early_ms=3 * timed_result(measurement).time.amortized_ms)
    add_time(result := memory_result(job), job, sample, measurement, Cluster())
    assert [finding.evidence["early_ms"] for finding in result.findings] == pytest.approx([3 * 200])


def test_a_period_that_no_option_names_is_found_from_the_ops():
    assert [
        memory.period for memory in job_with_memory({"target": "planted.Periodic", "options": {"every": 7}}).memory
    ] == [7]


def test_a_foreign_optimizer_that_cannot_be_timed_says_why(tmp_path, monkeypatch):
    monkeypatch.setitem(sampling.SAMPLE_ELEMENTS, "diagonal", 16 * 64)
    monkeypatch.setattr(sampling, "LIMIT_STEP_S", 0)
    config = {
        "device": "cpu",
        "workload": MANY,
        "optimizers": [{"target": "hard_to_estimate.Pairwise"}, {"target": "planted.Raises"}],
    }
    results = by_name(estimate(config, out=tmp_path).optimizers)
    assert (results["Pairwise"].time, "does not add up" in results["Pairwise"].unknown) == (None, True)
    assert results["Pairwise"].memory.state_bytes == 4 * 200 * 200 * 4 * 64
    assert (results["Raises"].status, "planted failure" in results["Raises"].error) == ("failed", True)


def test_an_optimizer_that_refuses_some_tensors_gets_the_entry_that_splits_it(cli, tmp_path):
    config = write_config(tmp_path, workload={"shapes": LLAMA}, optimizers=[{"target": "torch.optim.Muon"}])
    assert "split it, with this entry" in cli("estimate", "--config", config).refusal()


@pytest.mark.parametrize("optimizer", ["adamw", {"target": "torch.optim.Adafactor"}])
def test_analyze_refuses_with_estimates_figures_and_a_command_that_works(cli, tmp_path, optimizer):
    config = write_config(tmp_path, workload={"shapes": [[10**6, 10**6]]}, optimizers=[optimizer]).rename(
        "my model.yaml"
    )
    refusal = cli("analyze", "--config", config, "--set", "dtype=bfloat16").refusal()
    command = shlex.split(refusal[refusal.index("profsuite estimate") :])
    (result,) = json.loads(cli(*command[1:], "--memory-only", "--json").out)["optimizers"]
    assert result["per_rank"]["parameter_bytes"] == 2 * 10**12
    assert f"needs {text.size(result['per_rank']['total_bytes'])} (" in refusal


# As sitecustomize.py, this reaches every worker. torch itself keeps the modules, as it would after moving them.
HIDE_FROM_PROFSUITE = """
import builtins

def hiding(name, globals=None, *args, real=builtins.__import__, **kwargs):
    if name.startswith({hidden!r}) and (globals or {{}}).get("__name__", "").startswith("profiler_suite"):
        raise ModuleNotFoundError(f"No module named {{name!r}}")
    return real(name, globals, *args, **kwargs)

builtins.__import__ = hiding
"""


def run_without(hidden, folder, *args):
    """Run a command on a small model, as if torch had lost some modules, and return its exit code and result."""
    (folder / "sitecustomize.py").write_text(HIDE_FROM_PROFSUITE.format(hidden=hidden))
    config = write_config(folder, workload={"model": "mlp", "options": {"width": 8}}, optimizers=["adamw"])
    path = os.pathsep.join([str(folder), str(TESTS.parent)])
    command = [*PROFSUITE, *args, "--config", config, "--json"]
    done = subprocess.run(command, cwd=folder, env=os.environ | {"PYTHONPATH": path}, capture_output=True, check=False)
    return done.returncode, json.loads(done.stdout)


def test_without_fake_tensors_only_the_activations_are_unknown(tmp_path):
    code, result = run_without(("torch._subclasses",), tmp_path, "estimate", "--memory-only")
    assert (code, "torch._subclasses" in result["activations_unknown"]) == (0, True)
    assert result["optimizers"][0]["memory"]["state_bytes"] > 0


def test_analyze_works_without_the_private_modules_that_estimate_needs(tmp_path):
    hidden = "torch._subclasses", "torch.utils._python_dispatch"
    code, result = run_without(hidden, tmp_path, "analyze")
    assert (code, result["optimizers"][0]["status"]) == (0, "ok")
    code, result = run_without(hidden, tmp_path, "estimate", "--memory-only")
    assert (code, "_python_dispatch" in result["optimizers"][0]["error"]) == (3, True)
