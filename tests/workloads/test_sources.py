import json

import pytest
import torch
from safetensors.torch import save_file

from profiler_suite.config.load import ConfigSource
from profiler_suite.workloads.sources import _build_target, build_workload, describe

CPU = torch.device("cpu")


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
            built.forward_backward()
            gradients.append(built.params[-1].grad.clone())
    assert gradients[0].dtype == getattr(torch, dtype)
    assert not torch.equal(gradients[0], gradients[1])
    assert torch.equal(torch.stack(gradients[:2]), torch.stack(gradients[2:]))


def test_a_loss_function_makes_its_tensors_on_the_models_device():
    config = ConfigSource.open({"workload": {"target": "planted.model_that_makes_its_batch"}}).resolve()
    model, loss = _build_target(config, torch.device("meta"))
    seen = []
    model.register_forward_pre_hook(lambda module, inputs: seen.append(inputs[0].device.type))
    loss()
    assert seen == ["meta"]
