import functools
import json

import pytest
import torch
from safetensors.torch import save_file
from torch.utils.data import DataLoader, random_split

from profiler_suite.config.load import ConfigSource
from profiler_suite.worker.workloads.sources import build_task, build_workload, describe

CPU = torch.device("cpu")


def resolve(workload, **rest):
    return ConfigSource.open({"workload": workload, **rest}).resolve()


def test_tied_weights_count_once_and_frozen_ones_not_at_all():
    assert [p.name for p in describe(resolve({"target": "planted.tied_and_frozen_model"}), CPU).parameters] == [
        "first.weight"
    ]


@pytest.mark.filterwarnings("ignore:Sparse")
@pytest.mark.parametrize("layout", [torch.sparse_coo, torch.sparse_csr])
def test_a_sparse_buffer_counts_by_its_values(layout):
    model = torch.nn.Linear(2, 2)
    model.register_buffer("adjacency", torch.eye(100).to_sparse(layout=layout))
    assert [tensor.n_bytes for tensor in describe(resolve({"target": model}), CPU).frozen] == [400]


def test_a_checkpoint_gives_its_float_shapes(tmp_path):
    tensors = {"w": torch.zeros(3, 5).half(), "ids": torch.arange(4), "bn.running_mean": torch.zeros(3)}
    save_file(tensors, tmp_path / "m.safetensors", metadata={"format": "pt"})
    for path in (tmp_path / "m.safetensors", tmp_path):
        assert [(p.name, p.shape) for p in describe(resolve({"checkpoint": str(path)}), CPU).parameters] == [
            ("w", (3, 5))
        ]


def checkpoint(folder, **files):
    for name, tensors in files.items():
        save_file(
            {key: torch.zeros(shape, dtype=dtype) for key, (shape, dtype) in tensors.items()},
            folder / f"{name}.safetensors",
        )
    return describe(resolve({"checkpoint": str(folder)}), CPU)


@pytest.mark.parametrize("has_index", [True, False])
def test_a_consolidated_file_beside_its_shards_is_not_counted(tmp_path, has_index):
    matrix = (4, 4), torch.bfloat16
    if has_index:
        index = {"weight_map": {"a": "first.safetensors", "b": "second.safetensors"}}
        (tmp_path / "model.safetensors.index.json").write_text(json.dumps(index))
    description = checkpoint(
        tmp_path, first={"a": matrix}, second={"b": matrix}, consolidated={"x": matrix, "y": matrix}
    )
    assert [parameter.name for parameter in description.parameters] == ["a", "b"]
    assert "`consolidated.safetensors`" in description.notes[0]
    assert "own dtype is bfloat16, but every figure is for float32" in description.notes[1]


def test_the_index_of_a_half_precision_variant_is_passed_over(tmp_path):
    for index, shard in (("index", "full"), ("index.fp16", "half")):
        weight_map = {"weight_map": {"w": f"{shard}.safetensors"}}
        (tmp_path / f"unet.safetensors.{index}.json").write_text(json.dumps(weight_map))
    description = checkpoint(tmp_path, full={"gate_mask": ((4,), torch.float)}, half={"w": ((4,), torch.half)})
    assert [parameter.name for parameter in description.parameters] == ["gate_mask"]


def test_packed_integer_weights_are_left_out_with_their_scales_and_named(tmp_path):
    tensors = {"q.qweight": ((8, 4), torch.int32), "q.scales": ((2, 4), torch.half), "norm.weight": ((4,), torch.float)}
    description = checkpoint(tmp_path, model=tensors | {"position_ids": ((1, 9), torch.long)})
    assert [parameter.name for parameter in description.parameters] == ["norm.weight"]
    (note,) = description.notes
    assert "1 tensor of packed integer weights (128 B), such as `q.qweight`" in note


@pytest.mark.parametrize(("tied", "roles"), [(True, ["embedding"]), (False, ["head", "embedding"])])
def test_a_head_stored_as_a_copy_counts_once_if_the_config_ties_it(tmp_path, tied, roles):
    (tmp_path / "config.json").write_text(json.dumps({"tie_word_embeddings": tied}))
    table = (9, 4), torch.float
    description = checkpoint(tmp_path, model={"model.embed_tokens.weight": table, "lm_head.weight": table})
    assert [parameter.role for parameter in description.parameters] == roles


@pytest.mark.parametrize(("dtype", "notes"), [(None, 0), ("float32", 0), ("bfloat16", 1)])
def test_casting_a_module_to_another_dtype_is_noted(dtype, notes):
    assert len(describe(resolve({"target": "planted.Mixed"}, dtype=dtype), CPU).notes) == notes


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
    config = resolve(workload, dtype=dtype)
    gradients = []
    for _ in range(2):
        built = build_workload(config, describe(config, CPU).parameters, CPU)
        for _ in range(2):
            built.refill()
            built.forward_backward()
            gradients.append(built.params[-1].grad.clone())
    assert gradients[0].dtype == getattr(torch, dtype)
    assert not torch.equal(gradients[0], gradients[1])
    assert torch.equal(torch.stack(gradients[:2]), torch.stack(gradients[2:]))


def test_a_loss_function_makes_its_tensors_on_the_models_device():
    config = ConfigSource.open({"workload": {"target": "planted.model_that_makes_its_batch"}}).resolve()
    model, loss, _ = build_task(config, torch.device("meta"))
    devices = []
    model.register_forward_pre_hook(lambda module, inputs: devices.append(inputs[0].device.type))
    loss()
    assert devices == ["meta"]


def loading_task(split=False, **options):
    """Each batch holds the indices that were drawn. A default device that samplers obeyed would give them no values."""
    data = random_split(range(8), [6, 2])[0] if split else range(6)
    model = torch.nn.Linear(1, 1)
    model.drawn = []

    def loss():
        model.drawn += list(DataLoader(data, batch_size=2, shuffle=True, collate_fn=where_collated, **options))
        return model(torch.ones(1))

    return model, loss


def where_collated(indices):
    return indices, torch.empty(0).device.type


@pytest.mark.parametrize(
    "options",
    [{}, {"split": True}, {"generator": torch.Generator()}, {"num_workers": 1}],
    ids=lambda each: str([*each]),
)
def test_a_target_may_shuffle_its_data_while_another_device_is_the_default(options):
    task = build_task(resolve({"target": functools.partial(loading_task, **options)}), torch.device("meta"))
    assert task.loss().is_meta
    assert len({index for indices, _ in task.module.drawn for index in indices}) == 6
    assert {device for _, device in task.module.drawn} == {"cpu" if "num_workers" in options else "meta"}
