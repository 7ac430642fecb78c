"""Accumulating half of a factor, and refreshing in threads, change the time and nothing else."""

import json
import math
import subprocess
import sys

import pytest
import torch
from helpers import by_name, write_config

from profiler_suite import PreconditionerValueError, analyze, build_optimizer
from profiler_suite.preconditioners import matrix_functions, shampoo

VARIANTS = [
    ("root_inverse_shampoo", "eigh"),
    ("root_inverse_shampoo", "coupled_newton"),
    ("eigendecomposed_shampoo", "eigh"),
    ("eigenvalue_corrected_shampoo", "qr"),
]


@pytest.fixture(autouse=True)
def _three_threads():
    usual = torch.get_num_threads()
    torch.set_num_threads(3)
    yield
    torch.set_num_threads(usual)


def trained(name, shapes, steps=7, **options):
    torch.manual_seed(0)
    params = [torch.nn.Parameter(torch.randn(shape, dtype=torch.float64)) for shape in shapes]
    optimizer = build_optimizer(
        name, params, precondition_frequency=3, epsilon=1e-3, max_preconditioner_dim=64, **options
    )
    for _ in range(steps):
        for param in params:
            param.grad = torch.randn_like(param)
        optimizer.step()
    return params, optimizer


@pytest.mark.parametrize("beta2", [1.0, 0.9])
@pytest.mark.parametrize(("name", "method"), VARIANTS)
def test_the_steps_and_the_saved_factors_are_those_of_the_plain_way(name, method, beta2, monkeypatch):
    monkeypatch.setattr(matrix_functions, "MIN_LENGTH", 30)
    monkeypatch.setattr(matrix_functions, "MIN_DEPTH", 30)
    shapes, options = [(61, 45)] * 7, {"method": method, "betas": (0.9, beta2)}
    params, optimizer = trained(name, shapes, **options)
    assert torch.get_num_threads() == 3
    monkeypatch.setattr(shampoo, "gains_from_panels", lambda rows: False)
    monkeypatch.setattr(shampoo, "threads_for", lambda matrices: 1)
    expected, plain = trained(name, shapes, **options)
    torch.testing.assert_close(params, expected, rtol=0, atol=1e-7)
    for key in ("block_0.factor_0", "block_0.factor_1"):
        torch.testing.assert_close(optimizer.state_dict()["state"][6][key], plain.state[expected[6]][key])


def test_an_error_in_another_threads_slice_is_raised_and_the_threads_come_back():
    params, optimizer = trained("root_inverse_shampoo", [(64, 64)] * 6, steps=2)
    params[-1].grad.fill_(math.nan)
    with pytest.raises(PreconditionerValueError):
        optimizer.step()
    assert torch.get_num_threads() == 3


def test_a_refresh_runs_in_inference_mode():
    with torch.inference_mode():
        params, _ = trained("root_inverse_shampoo", [(64, 64)] * 6)
    assert all(param.detach().isfinite().all() for param in params)


def test_anyones_profile_sees_a_scope_around_each_shared_refresh():
    _, optimizer = trained("root_inverse_shampoo", [(64, 64)] * 6, steps=2)
    with torch.profiler.profile(record_shapes=True) as profile:
        optimizer.step()
    assert [event.name for event in profile.events()].count("refresh, in threads") == 2


def test_the_stored_trace_holds_every_decomposition_and_its_memory(tmp_path):
    config = {"workload": {"shapes": [{"shape": [64, 64], "count": 6}]}, "defaults": {"precondition_frequency": 4}}
    path = write_config(tmp_path, **config, optimizers=["root_inverse_shampoo"], measure={"rounds": 3, "threads": 2})
    (result,) = analyze(path, out=tmp_path / "run").optimizers
    events = json.loads((tmp_path / "run" / result.trace).read_bytes())["traceEvents"]
    matrices = sum(event["args"]["Input Dims"][0][0] for event in events if event["name"] == "aten::_linalg_eigh")
    assert matrices == 12 * sum(event["name"] == "refresh" for event in events) > 0
    assert any(event["name"] == "[memory]" for event in events) and result.memory.allocations > 0
    assert by_name(result.ops)["aten::_linalg_eigh"].phase == "refresh"


WITHOUT_PRIVATE_NAMES = """
import torch, torch._dynamo
del torch.autograd._record_function_with_args_enter
from profiler_suite import build_optimizer
torch.set_num_threads(3)
params = [torch.nn.Parameter(torch.zeros(64, 64)) for _ in range(6)]
for param in params:
    param.grad = torch.eye(64)
with torch.profiler.profile() as profile:
    build_optimizer("root_inverse_shampoo", params).step()
assert all(param[0, 0] < 0 for param in params) and "refresh" in [event.name for event in profile.events()]
"""


def test_a_shampoo_steps_without_the_private_names_that_only_speed_it_up():
    subprocess.run([sys.executable, "-c", WITHOUT_PRIVATE_NAMES], check=True)
