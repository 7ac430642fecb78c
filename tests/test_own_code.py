"""Users' optimizers and models, through the same path as the built-ins."""

import json

import pytest
import torch
from helpers import QUICK, by_name, ids, write_config
from safetensors.torch import save_file

from profiler_suite import analyze, inspect_trace
from profiler_suite.config.load import ConfigSource
from profiler_suite.measure import state
from profiler_suite.measure.device import describe_environment
from profiler_suite.measure.profiling import record_trace
from profiler_suite.measure.protocol import Job, Machine
from profiler_suite.measure.subject import Subject
from profiler_suite.results.common import Ceilings
from profiler_suite.workloads.sources import _build_target, build_workload, describe

CPU = torch.device("cpu")
WEIGHT_BYTES = 2 * 256 * 256 * 4


@pytest.fixture(scope="module")
def foreign(tmp_path_factory):
    plain = ["ConsumesGradients", "HidesState", "Leaks", "Drifts", "Copies"]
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
    config = {"device": "cpu", "workload": workload, "optimizers": optimizers, "measure": {"rounds": 10, "threads": 1}}
    folder = tmp_path_factory.mktemp("foreign")
    results = by_name(analyze(config, out=folder).optimizers)
    assert {result.status for result in results.values()} == {"ok"}
    return results, (folder / "report.md").read_text()


@pytest.mark.parametrize(
    ("name", "period", "offset"), [("SOAP", 7, 1), ("ScalableShampoo", 7, 0), ("rare", 300, 5), ("AdamW", 1, 0)]
)
def test_the_period_and_its_offset_are_found(foreign, name, period, offset):
    result = foreign[0][name]
    assert (result.period, result.schedule.offset, result.warnings) == (period, offset, [])
    assert f"{result.schedule.watched_steps} steps were watched" in foreign[1]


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
    assert "drift" in ids(results["Drifts"])
    assert "copy_overhead" in ids(results["Copies"])
    assert not ids(results["AdamW"]) & {"leak", "copy_overhead", "refresh_dominates", "oversized_factor"}


def test_a_slow_backward_op_is_found(tmp_path):
    config = {"workload": {"target": "planted.slow_backward_model"}, "optimizers": ["sgd"], "measure": QUICK}
    (result,) = analyze(config, out=tmp_path).optimizers
    assert "SlowGradientBackward" in next(f for f in result.findings if f.id == "slow_op").message
    assert {cost.name for cost in result.parameters} == {"weight", "bias"}


def resolve(workload, **rest):
    return ConfigSource.open({"workload": workload, **rest}).resolve()


def test_tied_weights_count_once_and_frozen_ones_not_at_all():
    assert [p.name for p in describe(resolve({"target": "planted.tied_and_frozen_model"}), CPU)] == ["first.weight"]


def test_a_checkpoint_gives_its_float_shapes(tmp_path):
    tensors = {"w": torch.zeros(3, 5).half(), "ids": torch.arange(4), "bn.running_mean": torch.zeros(3)}
    save_file(tensors, tmp_path / "m.safetensors", metadata={"format": "pt"})
    for path in (tmp_path / "m.safetensors", tmp_path):
        assert [(p.name, p.shape) for p in describe(resolve({"checkpoint": str(path)}), CPU)] == [("w", (3, 5))]


def test_a_huggingface_config_gives_the_architecture_without_weights(tmp_path):
    (tmp_path / "config.json").write_text(json.dumps({"model_type": "gpt2", "architectures": ["GPT2LMHeadModel"]}))
    parameters = describe(resolve({"huggingface": str(tmp_path / "config.json")}), CPU)
    assert sum(parameter.elements for parameter in parameters) == 124_439_808


@pytest.mark.parametrize("dtype", ["float32", "bfloat16", "float16", "float64"])
@pytest.mark.parametrize(
    "workload",
    [
        {"shapes": [[6, 5]]},
        *({"model": name, "options": {"width": 8, "batch": 2}} for name in ("transformer", "mlp", "convnet")),
    ],
    ids=lambda workload: workload.get("model", "shapes"),
)
def test_every_build_has_the_same_weights_and_fresh_but_equal_gradients(workload, dtype):
    config, gradients = resolve(workload, dtype=dtype), []
    for _ in range(2):
        built = build_workload(config, describe(config, CPU), CPU)
        for _ in range(2):
            built.refill()
            getattr(built, "forward_backward", lambda: None)()
            gradients.append(built.params[-1].grad.clone())
    assert gradients[0].dtype == getattr(torch, dtype)
    assert not torch.equal(gradients[0], gradients[1])
    assert torch.equal(torch.stack(gradients[:2]), torch.stack(gradients[2:]))


def test_a_cold_cache_is_flushed_outside_the_step_with_twice_its_size():
    config, environment = resolve({"shapes": [[4]]}, measure={"cache": "cold"}), describe_environment(CPU)
    machine = Machine(environment, describe(config, CPU), Ceilings(), None)
    subject = Subject(Job(config, config.optimizers[0], machine), CPU, lambda limit: None)
    with torch.profiler.profile(record_shapes=True) as profile:
        subject.step()
    flush = next(event for event in profile.events() if event.name == "aten::sum")
    step = next(event for event in profile.events() if event.name.startswith("Optimizer.step"))
    assert 4 * flush.input_shapes[0][0] == 2 * environment.cache_bytes
    assert flush.time_range.end < step.time_range.start


def test_the_timers_waits_for_the_device_stay_out_of_a_wrappers_step(tmp_path, monkeypatch):
    monkeypatch.setattr("profiler_suite.measure.device.synchronize", lambda device: torch.eye(1))
    config = ConfigSource.open({"workload": {"shapes": [[4]]}, "optimizers": [{"target": "planted.Wrapper"}]}).resolve()
    machine = Machine(describe_environment(CPU), describe(config, CPU), Ceilings(), None)
    record_trace(Subject(Job(config, config.optimizers[0], machine), CPU, lambda _: None), tmp_path / "t.json", 1e6)
    (trace,) = inspect_trace(tmp_path / "t.json").traces
    assert "aten::eye" in by_name(trace.ops)
    assert {"aten::eye", "aten::mul_"} & set(by_name(trace.optimizer_steps[0].ops)) == {"aten::mul_"}


def test_a_loss_function_makes_its_tensors_on_the_models_device():
    config = ConfigSource.open({"workload": {"target": "planted.model_that_makes_its_batch"}}).resolve()
    model, loss = _build_target(config, torch.device("meta"))
    seen = []
    model.register_forward_pre_hook(lambda module, inputs: seen.append(inputs[0].device.type))
    loss()
    assert seen == ["meta"]


def test_checking_the_parameters_needs_little_memory(monkeypatch):
    monkeypatch.setattr(state, "SUM_ELEMENTS", 100)
    param = torch.ones(100, 100, dtype=torch.bfloat16)
    with torch.profiler.profile(profile_memory=True) as profile:
        assert state.fingerprint([param]) == [10_000]
    assert 0 < max(event.cpu_memory_usage for event in profile.events()) < param.nbytes / 10


def test_a_package_under_src_is_found_without_installing_it(cli, tmp_path):
    (tmp_path / "src").mkdir()
    (tmp_path / "src/mine.py").write_text("from torch.optim import SGD")
    assert cli("analyze", "--config", write_config(tmp_path, optimizers=[{"target": "mine.SGD"}])).code == 0
