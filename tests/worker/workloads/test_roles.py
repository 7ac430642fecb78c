import pytest
from hypothesis import given
from hypothesis import strategies as st
from torch import nn

from profiler_suite.worker.workloads.description import TensorName, find_roles
from profiler_suite.worker.workloads.models import Block, build_model
from profiler_suite.worker.workloads.modules import describe_module


def model(**layers):
    return nn.ModuleDict(layers)


def blocks():
    return nn.ModuleList([Block(8, 2, 16)])


@pytest.mark.parametrize(
    ("module", "not_hidden"),
    [
        (build_model("mlp", {"width": 8, "layers": 2, "inputs": 4, "classes": 3, "batch": 1}), {"head": "head"}),
        (nn.Sequential(nn.Linear(4, 4), nn.ReLU(), nn.Linear(4, 4)), {"2": "head"}),
        (model(z=nn.Linear(8, 50), a=nn.Embedding(50, 8), blocks=blocks()), {"z": "head", "a": "embedding"}),
        (model(a=nn.Embedding(50, 8), blocks=blocks(), y=nn.Linear(8, 3)), {"a": "embedding", "y": "head"}),
        (model(a=nn.Embedding(50, 8), layers=nn.ModuleList([nn.Linear(8, 8)])), {"a": "embedding"}),
        (model(embed=nn.Linear(3, 8), blocks=blocks()), {}),
        (
            model(value_head=nn.Linear(8, 1), policy_head=nn.Linear(8, 4), trunk=nn.Linear(8, 8)),
            {"value_head": "head", "policy_head": "head"},
        ),
        (model(classifier=nn.Sequential(nn.Linear(8, 8), nn.Linear(8, 2))), {"classifier.1": "head"}),
        (model(body=nn.Linear(8, 8), y=nn.Linear(8, 2).requires_grad_(False)), {}),
        (model(norm=nn.LayerNorm((4, 4)), blocks=blocks()), {"norm": "other"}),
    ],
)
def test_tables_and_heads_are_found_from_the_modules(module, not_hidden):
    matrices = [param for param in describe_module(module) if len(param.shape) > 1 and param.name.endswith("weight")]
    assert {
        param.name.removesuffix(".weight"): param.role for param in matrices if param.role != "hidden"
    } == not_hidden


@pytest.mark.parametrize(
    ("name", "shape", "role", "is_stack"),
    [
        ("tok_embeddings.weight", (9, 4), "embedding", False),
        ("transformer.wpe.weight", (9, 4), "embedding", False),
        ("pos_embed", (1, 9, 4), "embedding", False),
        ("cls_token", (1, 1, 4), "other", False),
        ("patch_embed.proj.weight", (8, 3, 4, 4), "hidden", False),
        ("output.weight", (9, 4), "head", False),
        ("embed_out.weight", (9, 4), "head", False),
        ("fc.weight", (9, 4), "head", False),
        ("layers.0.attention.output.weight", (4, 4), "hidden", False),
        ("layers.0.mlp.experts.down_proj", (8, 4, 6), "hidden", True),
        ("layers.0.mlp.experts.down_proj_bias", (8, 4), "other", False),
        ("encoder.conv1.weight", (8, 4, 3), "hidden", False),
    ],
)
def test_a_checkpoints_tensors_go_by_well_known_names(name, shape, role, is_stack):
    named = TensorName(name, shape)
    assert (find_roles([[named]], from_modules=False), named.is_stack) == ([role], is_stack)


WORDS = st.sampled_from(["head", "classifier", "0", "1", "layers", "embed", "weight", "bias", "", "dense"])
NAMED = st.builds(
    TensorName,
    st.lists(WORDS, min_size=1, max_size=4).map(".".join),
    st.lists(st.integers(1, 3), max_size=4).map(tuple),
)


@given(st.lists(NAMED, max_size=6), st.booleans())
def test_whatever_the_names_no_vector_is_hidden(tensors, from_modules):
    roles = find_roles([[named] for named in tensors], from_modules)
    assert all(role == "other" for named, role in zip(tensors, roles, strict=True) if len(named.shape) < 2)
