"""What the presets need of the built-ins: matrices that stay matrices, and Muon in a chosen dtype."""

import math

import pytest
import torch
from helpers import by_name
from hypothesis import given
from hypothesis import strategies as st
from simulated import built

import profiler_suite
from profiler_suite.preconditioners.blocking import merge_axes
from profiler_suite.preconditioners.muon import Muon


@given(st.lists(st.integers(1, 12), max_size=5), st.integers(1, 2000))
def test_keeping_matrices_never_makes_a_vector_of_more_than_one_axis(shape, max_dim):
    merged = merge_axes(tuple(shape), max_dim, keep_matrices=True)
    assert math.prod(merged) == math.prod(shape)
    assert (len(merged) > 1) == (sum(length > 1 for length in shape) > 1)


def test_the_named_shampoos_keep_a_small_matrix_and_a_built_in_says_that_it_flattened_one(tmp_path):
    config = {"workload": {"shapes": [[8, 128]]}, "optimizers": ["shampoo", "root_inverse_shampoo"]}
    result = profiler_suite.estimate(config, memory_only=True, out=tmp_path)
    states = {name: row.memory.state_bytes // 4 for name, row in by_name(result.optimizers).items()}
    assert states == {"shampoo": 2 * 1024 + 2 * (8**2 + 128**2), "root_inverse_shampoo": 1024 + 2 * 1024**2}
    assert [
        "`root_inverse_shampoo` flattened 1 small matrix" in note for note in result.notes if "flatten" in note
    ] == [True]
    session, _ = built("shampoo", config["workload"])
    session.stepper.step()
    assert session.final_state().by_part == [4 * states["shampoo"]]


def test_a_saved_state_says_whether_matrices_were_kept():
    params = [torch.nn.Parameter(torch.ones(2, 3))]
    kept, flat = (
        profiler_suite.build_optimizer("root_inverse_shampoo", params, keep_matrices=keep) for keep in (True, False)
    )
    params[0].grad = torch.rand(2, 3)
    kept.step()
    assert "keep_matrices" not in flat.state_dict()["param_groups"][0]
    flat.load_state_dict(kept.state_dict())
    assert flat.state[params[0]]["block_0.factor_1"].shape == (3, 3)


def stepped(kind, shape, **options):
    torch.manual_seed(0)
    optimizer = kind([param := torch.nn.Parameter(torch.zeros(shape))], lr=0.1, **options)
    for _ in range(3):
        param.grad = torch.randn(shape)
        optimizer.step()
    return param.data


@pytest.mark.parametrize("shape", [(6, 20), (20, 6)])
@pytest.mark.parametrize("options", [{}, {"adjust_lr_fn": "match_rms_adamw", "nesterov": False, "ns_steps": 3}])
def test_muon_in_a_dtype_is_torchs(shape, options):
    theirs = stepped(torch.optim.Muon, shape, **options)
    torch.testing.assert_close(stepped(Muon, shape, dtype="bfloat16", **options), theirs)
    assert 0 < (stepped(Muon, shape, dtype="float32", **options) - theirs).norm() < 0.05 * theirs.norm()


def test_the_muon_set_up_takes_a_dtype():
    session, _ = built({"name": "muon", "options": {"dtype": "float32"}}, {"shapes": [[4, 6], [2, 4, 40]]})
    with torch.profiler.profile(record_shapes=True) as profile:
        session.stepper.step()
    products = [event for event in profile.profiler.kineto_results.events() if event.name() == "aten::mm"]
    assert ({dtype for event in products for dtype in event.dtypes()}, len(products)) == ({"float"}, 15)
