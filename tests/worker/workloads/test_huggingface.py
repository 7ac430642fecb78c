import json

import pytest
import torch
from helpers import QUICK
from simulated import built

from profiler_suite import ConfigError, analyze, estimate
from profiler_suite.config.schema import Config, Workload
from profiler_suite.worker.workloads import huggingface
from profiler_suite.worker.workloads.description import TensorName, find_roles

pytestmark = pytest.mark.heavy

SMALL = {"hidden_size": 64, "intermediate_size": 96, "num_hidden_layers": 2, "num_attention_heads": 4, "vocab_size": 99}


@pytest.fixture(scope="module")
def transformers():
    import transformers

    return transformers


def saved(transformers, folder, architecture, **values):
    getattr(transformers, architecture).config_class(architectures=[architecture], **values).save_pretrained(folder)
    return str(folder)


def shapes_of(transformers, architecture, **values):
    model = getattr(transformers, architecture)
    with torch.device("meta"):
        return {name: tuple(param.shape) for name, param in model(model.config_class(**values)).named_parameters()}


def describe_architecture(name, options, dtype):
    return huggingface.describe_architecture(Config("", Workload(huggingface=name, options=options), [], dtype=dtype))


def described_shapes(folder, options):
    return {param.name: param.shape for param in describe_architecture(folder, options, "float32").parameters}


def test_a_config_gives_the_architecture_without_weights_and_says_its_own_dtype(tmp_path):
    config = {"model_type": "gpt2", "architectures": ["GPT2LMHeadModel"], "torch_dtype": "bfloat16"}
    (tmp_path / "config.json").write_text(json.dumps(config))
    description = describe_architecture(str(tmp_path / "config.json"), {}, "float32")
    assert sum(parameter.elements for parameter in description.parameters) == 124_439_808
    assert ["own dtype is bfloat16" in note for note in description.notes] == [True]


@pytest.mark.parametrize(
    ("architecture", "stored", "options"),
    [
        ("LlamaForCausalLM", SMALL, {"hidden_size": 32}),
        ("LlamaForCausalLM", SMALL, {"num_attention_heads": 8}),
        ("LlamaForCausalLM", SMALL | {"head_dim": 24, "num_key_value_heads": 2}, {"hidden_size": 32}),
        ("Qwen3ForCausalLM", SMALL | {"num_key_value_heads": 2}, {"num_hidden_layers": 5}),
        ("GPT2LMHeadModel", {"n_layer": 1}, {"hidden_size": 96}),
        ("BertForSequenceClassification", SMALL | {"num_labels": 3}, {"num_labels": 7}),
        ("MambaForCausalLM", {"hidden_size": 32, "num_hidden_layers": 1}, {"hidden_size": 64}),
    ],
)
def test_options_give_the_model_that_its_constructor_would(transformers, tmp_path, architecture, stored, options):
    folder = saved(transformers, tmp_path, architecture, **stored)
    assert described_shapes(folder, options) == shapes_of(transformers, architecture, **stored | options)


@pytest.mark.parametrize(
    ("published", "options", "heads"), [(False, {}, 1), (True, {}, 0), (False, {"num_layers": 2}, 1)]
)
def test_a_t5_has_a_head_of_its_own_if_it_is_published_so(tmp_path, published, options, heads):
    config = {"model_type": "t5", "architectures": ["T5ForConditionalGeneration"], "tie_word_embeddings": published}
    (tmp_path / "config.json").write_text(json.dumps(config))
    parameters = describe_architecture(str(tmp_path), options, "float32").parameters
    assert [param.role for param in parameters if param.shape == (32128, 512)] == ["embedding", *["head"] * heads]


@pytest.mark.parametrize("layers", [1, 5])
def test_a_models_own_layer_types_are_fitted_to_the_number_of_layers(transformers, tmp_path, layers):
    stored = SMALL | {"num_key_value_heads": 2, "use_sliding_window": True}
    folder = saved(
        transformers, tmp_path, "Qwen3ForCausalLM", layer_types=["sliding_attention", "full_attention"], **stored
    )
    expected = shapes_of(transformers, "Qwen3ForCausalLM", **stored | {"num_hidden_layers": layers})
    assert described_shapes(folder, {"num_hidden_layers": layers}) == expected


@pytest.mark.parametrize("options", [{"text_config": {"num_hidden_layers": 7}}, {"text_config.num_hidden_layers": 7}])
def test_options_reach_a_sub_config_and_leave_the_rest_of_it(transformers, tmp_path, options):
    architecture = "Gemma3ForConditionalGeneration"
    vision = {"num_hidden_layers": 1}
    folder = saved(transformers, tmp_path, architecture, text_config=SMALL, vision_config=vision)
    expected = shapes_of(transformers, architecture, text_config=SMALL | {"num_hidden_layers": 7}, vision_config=vision)
    assert described_shapes(folder, options) == expected
    with pytest.raises(ConfigError, match="text_config and vision_config each have one"):
        described_shapes(folder, {"num_hidden_layers": 7})
    with pytest.raises(ConfigError, match=r"text_config\.hiden_size.*did you mean 'hidden_size'"):
        described_shapes(folder, {"text_config": {"hiden_size": 7}})


@pytest.mark.parametrize(
    ("architecture", "tables", "heads"),
    [
        ("LlamaForCausalLM", 1, 1),
        ("LlamaModel", 1, 0),
        ("GPT2LMHeadModel", 2, 0),
        ("MixtralForCausalLM", 1, 1),
        ("RobertaForSequenceClassification", 3, 1),
        ("BertModel", 3, 0),
        ("T5ForConditionalGeneration", 3, 0),
        ("ViTForImageClassification", 1, 1),
        ("ResNetForImageClassification", 0, 1),
        ("Gemma3ForConditionalGeneration", 2, 0),
    ],
)
def test_modules_and_names_agree_on_what_is_hidden(transformers, tmp_path, architecture, tables, heads):
    parameters = describe_architecture(saved(transformers, tmp_path, architecture), {}, "float32").parameters
    roles = [param.role for param in parameters]
    assert (roles.count("embedding"), roles.count("head")) == (tables, heads)
    assert find_roles([[TensorName(param.name, param.shape)] for param in parameters], from_modules=False) == roles


def test_a_target_can_receive_the_model_with_real_tied_parameters(transformers, tmp_path):
    workload = {"huggingface": saved(transformers, tmp_path, "LlamaForCausalLM", **SMALL, tie_word_embeddings=True)}
    stepper = built({"target": "planted.by_hand", "receives": "model"}, workload)[0].stepper
    stepper.step()
    model = stepper.workload.module
    assert model.lm_head.weight is model.model.embed_tokens.weight
    assert [len(part.tensors) for part in stepper.parts] == [1, len(stepper.workload.params) - 1]


LLAMA_8B = {
    "hidden_size": 4096,
    "intermediate_size": 14336,
    "num_hidden_layers": 32,
    "num_attention_heads": 32,
    "num_key_value_heads": 8,
    "vocab_size": 128256,
}
LORA = {"rank": 16, "modules": ["q_proj", "v_proj"]}


def estimated(folder, workload, device_memory="80GB", **config):
    document = {"workload": {"huggingface": str(folder), **workload}, "optimizers": ["adamw"], **config}
    result = estimate(document, memory_only=True, device_memory=device_memory, out=folder / "run", force=True)
    return result.optimizers[0]


def test_lora_on_8b_does_not_fit_where_its_frozen_weights_do_not(transformers, tmp_path):
    saved(transformers, tmp_path, "LlamaForCausalLM", **LLAMA_8B)
    result = estimated(tmp_path, {"lora": LORA}, "16GB", dtype="bfloat16")
    assert (result.fits, round(result.per_rank.frozen_bytes / 1e9, 2)) == (False, 16.06)
    assert result.per_rank.parameter_bytes == 4 * 32 * 16 * (3 * 4096 + 1024)


def test_a_gpus_attention_keeps_no_scores_even_with_dropout(transformers, tmp_path):
    saved(transformers, tmp_path, "GPT2LMHeadModel", n_layer=2, n_embd=32, n_head=4, n_positions=2048, vocab_size=50)
    scores = 2 * 4 * 2048**2 * 4
    on_gpu, on_cpu = (estimated(tmp_path, {"batch": 1, "sequence": 2048}, device=name) for name in ("auto", "cpu"))
    assert on_gpu.per_rank.activation_bytes < scores / 4 < scores < on_cpu.per_rank.activation_bytes


def test_the_smallest_change_may_be_checkpointing_and_then_fits(transformers, tmp_path):
    saved(transformers, tmp_path, "LlamaForCausalLM", **SMALL | {"num_hidden_layers": 12})
    workload = {"batch": 64, "sequence": 1024}
    missed = estimated(tmp_path, workload, "2GB")
    assert (missed.fits, missed.smallest_change) == (False, {"checkpointing": True})
    assert estimated(tmp_path, workload | missed.smallest_change, "2GB").fits


@pytest.mark.parametrize("precision", ["autocast", "master_weights"])
def test_analyze_runs_real_passes_on_a_batch(transformers, tmp_path, precision):
    workload = {"batch": 2, "sequence": 8, "checkpointing": True, "lora": LORA}
    workload["huggingface"] = saved(transformers, tmp_path, "LlamaForCausalLM", **SMALL)
    config = {"device": "cpu", "workload": workload, "optimizers": ["adamw"], "measure": QUICK}
    (result,) = analyze(config | {"mixed_precision": precision}, out=tmp_path / "run").optimizers
    assert (result.status, result.memory.state_bytes) == ("ok", 8 * (2 * 4 * 16 * 64 + 4))
    assert 0 < result.training_step_share < 1


def test_analyze_refuses_a_batch_that_would_not_fit(transformers, tmp_path):
    workload = {"huggingface": saved(transformers, tmp_path, "LlamaForCausalLM", **SMALL)}
    with pytest.raises(ConfigError, match="at a batch of 1,000,000"):
        analyze(
            {"workload": workload | {"batch": 10**6, "sequence": 2048}, "optimizers": ["adamw"]}, out=tmp_path / "r"
        )


@pytest.mark.parametrize(
    ("workload", "cause"),
    [
        ({"options": {"n_layer": -1}}, "n_layer: must be a whole number from 1"),
        ({"options": {"num_hidden_layers": 0}}, "must be a whole number from 1"),
        ({"options": {"n_layer": 10**9}}, "from 1 to 10,000"),
        ({"options": {"n_positions": -5}}, "must not be negative"),
        ({"options": {"use_cache": "no"}}, "must be true or false"),
        ({"batch": 1, "sequence": 2000}, "only 1,024 positions"),
        ({"lora": {"rank": 2, "modules": ["c_attn", "v_proj"]}}, "has no 'v_proj'; use some of: .*c_attn"),
    ],
)
def test_sizes_and_names_that_the_model_cannot_have_are_refused(transformers, tmp_path, workload, cause):
    folder = saved(transformers, tmp_path, "GPT2LMHeadModel")
    with pytest.raises(ConfigError, match=cause):
        built("adamw", workload | {"huggingface": folder})
