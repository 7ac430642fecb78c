"""The built-ins' arithmetic, state and failures."""

import copy
import io
import json
import math
from collections import Counter

import pytest
import torch
from helpers import DATA
from hypothesis import given
from hypothesis import strategies as st
from torch.overrides import TorchFunctionMode

from profiler_suite import ConfigError, PreconditionerValueError, build_optimizer, inspect_trace
from profiler_suite.preconditioners import shampoo, stacks
from profiler_suite.preconditioners.blocking import block_slices, block_state_bytes, count_blocks, merge_axes
from profiler_suite.preconditioners.options import PRECONDITIONERS, resolve_options

VECTORS = sorted((DATA / "vectors").glob("*.json"))
SHAMPOOS = PRECONDITIONERS[2:]
OPTIONS = {"max_preconditioner_dim": 4, "precondition_frequency": 2, "epsilon": 1e-3, "betas": (0.9, 0.99)}


def parameters(shapes=((4, 4), (6, 4), (4, 4), (3,), (2, 3, 4)), dtype=torch.float64):
    generator = torch.Generator().manual_seed(0)
    return [torch.nn.Parameter(torch.randn(shape, generator=generator).to(dtype)) for shape in shapes]


def take_steps(optimizer, params, steps, has_grad=lambda step, index: True):
    for step in steps:
        generator = torch.Generator().manual_seed(step)
        for index, param in enumerate(params):
            grad = torch.randn(param.shape, generator=generator).to(param.dtype)
            param.grad = grad if has_grad(step, index) else None
        optimizer.step()


@pytest.mark.parametrize("batch_blocks", [True, False])
@pytest.mark.parametrize("path", VECTORS, ids=lambda path: path.stem)
def test_matches_the_reference_and_leaves_gradients_alone(path, batch_blocks):
    case = json.loads(path.read_text())

    def tensors(values):
        return [None if value is None else torch.tensor(value, dtype=torch.float64) for value in values]

    params = [torch.nn.Parameter(value) for value in tensors(case["params"])]
    optimizer = build_optimizer(case["preconditioner"], params, **case["options"], batch_blocks=batch_blocks)
    for grads, expected in zip(case["grads"], case["expected"], strict=True):
        for param, grad in zip(params, tensors(grads), strict=True):
            param.grad = grad
        optimizer.step()
        torch.testing.assert_close([p.data for p in params], tensors(expected), rtol=case["rtol"], atol=case["atol"])
        torch.testing.assert_close([p.grad for p in params], tensors(grads), rtol=0, atol=0)


@pytest.mark.parametrize(
    ("shape", "max_dim", "merged"),
    [((), 4, (1,)), ((3, 4), 12, (12,)), ((2, 3, 1, 4), 6, (6, 4)), ((128, 64, 3, 3), 512, (128, 64, 9))],
)
def test_merges_axes_from_the_last(shape, max_dim, merged):
    assert merge_axes(shape, max_dim) == merged


@given(st.lists(st.integers(1, 9), max_size=4).map(tuple), st.integers(1, 12))
def test_counted_blocks_are_the_listed_ones_and_cover_the_parameter(shape, max_dim):
    listed = [tuple(s.stop - s.start for s in cut) for cut in block_slices(merge_axes(shape, max_dim), max_dim)]
    assert count_blocks(shape, max_dim) == Counter(listed)
    assert sum(map(math.prod, listed)) == math.prod(shape)


@pytest.mark.parametrize("name", PRECONDITIONERS)
def test_trains_a_model(name):
    torch.manual_seed(0)
    model = torch.nn.Sequential(torch.nn.Linear(8, 16), torch.nn.Tanh(), torch.nn.Linear(16, 1))
    inputs = torch.randn(64, 8)
    optimizer = build_optimizer(name, model.parameters(), lr=0.05, max_preconditioner_dim=16, epsilon=1e-6)

    def closure():
        optimizer.zero_grad()
        loss = (model(inputs) - inputs[:, :1]).square().mean()
        loss.backward()
        return loss

    losses = [optimizer.step(closure).item() for _ in range(80)]
    assert losses[-1] < losses[0] / 5


@pytest.mark.parametrize("method", ["eigh", "qr"])
@pytest.mark.parametrize(("dtype", "tolerance"), [(torch.float64, 1e-9), (torch.float32, 1e-3), (torch.bfloat16, 0.05)])
def test_momentum_in_the_eigenbasis_gives_the_same_steps(method, dtype, tolerance, monkeypatch):
    results = []
    for _ in range(2):
        params = parameters(dtype=dtype)
        optimizer = build_optimizer("eigenvalue_corrected_shampoo", params, **OPTIONS, method=method)
        take_steps(optimizer, params, range(60), lambda step, index: (step + index) % 7 > 0)
        results.append(params)
        monkeypatch.setattr(shampoo, "_filters_in_eigenbasis", lambda batch: False)
    torch.testing.assert_close(*results, rtol=0, atol=tolerance)


@pytest.mark.parametrize("grafting", ["none", "adam"])
@pytest.mark.parametrize("dtype", [torch.float64, torch.bfloat16, torch.float16])
@pytest.mark.parametrize("name", PRECONDITIONERS)
def test_resumes_exactly_from_saved_state(name, dtype, grafting):
    params = parameters(dtype=dtype)
    optimizer = build_optimizer(name, params, **OPTIONS, grafting=grafting)
    take_steps(optimizer, params, range(5))
    saved = io.BytesIO()
    torch.save(optimizer.state_dict(), saved)
    saved.seek(0)
    twins = copy.deepcopy(params)
    resumed = build_optimizer(name, twins)
    resumed.load_state_dict(torch.load(saved))
    take_steps(optimizer, params, range(5, 9))
    take_steps(resumed, twins, range(5, 9))
    torch.testing.assert_close(twins, params, rtol=0, atol=0)


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("name", SHAMPOOS)
def test_loading_never_casts_the_factors_of_half_weights(name):
    """From 2.16 on torch warns of such a cast. Before, it only wasted a copy."""
    params = parameters(dtype=torch.bfloat16)
    optimizer = build_optimizer(name, params, **OPTIONS)
    take_steps(optimizer, params, range(3))
    saved = copy.deepcopy(optimizer.state_dict())
    dtypes = set()

    class DtypeRecorder(TorchFunctionMode):
        def __torch_function__(self, function, types, args=(), kwargs=None):
            result = function(*args, **kwargs or {})
            if args and args[0] is saved["state"][0]["block_0.factor_0"] and isinstance(result, torch.Tensor):
                dtypes.add(result.dtype)
            return result

    with DtypeRecorder():
        optimizer.load_state_dict(saved)
    assert torch.bfloat16 not in dtypes
    torch.testing.assert_close(optimizer.state_dict()["state"], saved["state"], rtol=0, atol=0)


def test_a_deep_copy_goes_on_independently():
    params = parameters()
    optimizer = build_optimizer("root_inverse_shampoo", params, **OPTIONS)
    take_steps(optimizer, params, range(3))
    twins, twin = copy.deepcopy((params, optimizer))
    take_steps(optimizer, params, range(3, 6))
    take_steps(twin, twins, range(3, 6))
    torch.testing.assert_close(twins, params, rtol=0, atol=0)


@pytest.mark.parametrize("name", PRECONDITIONERS)
def test_stacking_changes_nothing_when_gradients_come_and_go(name, monkeypatch):
    monkeypatch.setitem(stacks.MAX_STACK_ELEMENTS, "cpu", 48)
    results = []
    for batch_blocks in (True, False):
        params = parameters([(4, 4)] * 5 + [(8, 4)])
        optimizer = build_optimizer(name, params, **OPTIONS, weight_decay=0.1, batch_blocks=batch_blocks)
        take_steps(optimizer, params, range(8), lambda step, index: index != 4 and (step + index) % 3 > 0)
        results.append(params)
    torch.testing.assert_close(*results)
    assert torch.equal(results[0][4], parameters([(4, 4)] * 5)[4])


def test_channels_last_and_unfrozen_parameters_are_updated():
    plain, strided = parameters([(5, 3, 2, 2), (4,)]), parameters([(5, 3, 2, 2), (4,)])
    strided[0].data = strided[0].data.contiguous(memory_format=torch.channels_last)
    strided[1].requires_grad_(False)
    for params in (plain, strided):
        optimizer = build_optimizer("root_inverse_shampoo", params, **OPTIONS)
        take_steps(optimizer, params, range(6), lambda step, index: index == 0 or step > 2)
    torch.testing.assert_close(strided, plain)


@pytest.mark.parametrize("dtype", [torch.float64, torch.float32, torch.bfloat16])
@pytest.mark.parametrize("name", PRECONDITIONERS)
def test_state_has_the_size_that_the_formula_gives(name, dtype):
    params, options = parameters(dtype=dtype), OPTIONS | {"grafting": "adagrad"}
    optimizer = build_optimizer(name, params, **options)
    take_steps(optimizer, params, range(1))
    assert sum(t.nbytes for state in optimizer.state.values() for t in state.values()) == sum(
        n * block_state_bytes(name, resolve_options(name, options), block, dtype.itemsize)
        for param in params
        for block, n in count_blocks(param.shape, 4).items()
    )


@pytest.mark.parametrize("grafting", ["none", "adam"])
@pytest.mark.parametrize("name", SHAMPOOS)
def test_a_plain_step_allocates_next_to_nothing_and_never_reads_a_value(name, grafting):
    params = parameters([(64, 64)] * 8, torch.float32)
    optimizer = build_optimizer(name, params, precondition_frequency=5, max_preconditioner_dim=64, grafting=grafting)
    take_steps(optimizer, params, range(7))
    with torch.profiler.profile(profile_memory=True) as profile:
        optimizer.step()
    allocated = sum(max(event.self_cpu_memory_usage, 0) for event in profile.events())
    assert allocated < sum(param.nbytes for param in params) / 5
    assert "aten::_local_scalar_dense" not in {event.name for event in profile.events()}


@pytest.mark.parametrize("name", SHAMPOOS)
def test_the_memory_of_a_refresh_does_not_grow_with_the_model(name, monkeypatch, tmp_path):
    monkeypatch.setitem(stacks.MAX_STACK_ELEMENTS, "cpu", 4 * 32 * 32)
    peaks = []
    for tensors in (8, 40):
        params = parameters([(32, 32)] * tensors, torch.float32)
        optimizer = build_optimizer(name, params, max_preconditioner_dim=32)
        take_steps(optimizer, params, range(2))
        with torch.profiler.profile(profile_memory=True) as profile:
            optimizer.step()
        profile.export_chrome_trace(str(tmp_path / f"{tensors}.json"))
        peaks.append(inspect_trace(tmp_path / f"{tensors}.json").traces[0].memory[0].peak_bytes)
    assert peaks[0] == peaks[1] > 0


def failing_eigh(monkeypatch, fails):
    real = torch.linalg.eigh

    def eigh(matrices):
        if fails(matrices):
            raise torch.linalg.LinAlgError("did not converge")
        return real(matrices)

    monkeypatch.setattr(torch.linalg, "eigh", eigh)


def test_a_failed_eigh_is_retried_in_float64(monkeypatch):
    results = []
    for _ in range(2):
        params = parameters([(4, 4)] * 2, torch.float32)
        take_steps(build_optimizer("root_inverse_shampoo", params, **OPTIONS), params, range(10))
        results.append(params)
        failing_eigh(monkeypatch, lambda matrices: matrices.dtype == torch.float32)
    torch.testing.assert_close(*results, rtol=1e-3, atol=1e-3)


def test_running_out_of_memory_is_not_taken_for_a_failed_refresh(monkeypatch):
    def eigh(matrices):
        raise torch.OutOfMemoryError

    monkeypatch.setattr(torch.linalg, "eigh", eigh)
    params = parameters([(4, 4)] * 2, torch.float32)
    with pytest.raises(torch.OutOfMemoryError):
        take_steps(build_optimizer("root_inverse_shampoo", params), params, range(1))


def test_the_fourth_failed_refresh_in_a_row_raises(monkeypatch, caplog):
    failing_eigh(monkeypatch, lambda matrices: True)
    params = parameters([(4, 4)] * 2)
    optimizer = build_optimizer("root_inverse_shampoo", params, max_preconditioner_dim=4)
    take_steps(optimizer, params, range(3))
    assert "keeps its last result" in caplog.text
    assert torch.equal(optimizer.state[params[0]]["block_0.root_0"], torch.eye(4, dtype=torch.float64))
    with pytest.raises(ValueError, match="4 times in a row"):
        optimizer.step()


@pytest.mark.parametrize("name", SHAMPOOS)
def test_a_non_finite_factor_raises_at_the_refresh(name):
    params = parameters([(4, 4)])
    optimizer = build_optimizer(name, params, **OPTIONS)
    params[0].grad = torch.full_like(params[0], math.nan)
    optimizer.step()
    with pytest.raises(PreconditionerValueError):
        optimizer.step()


@pytest.mark.parametrize(
    "options",
    [{"lr": -1}, {"betas": (1, 1)}, {"epsilon": 0}, {"method": "qr"}, {"momentum": 1}, {"grafting": {"beta2": 0.9}}],
)
def test_impossible_options_are_refused(options):
    with pytest.raises(ConfigError, match=next(iter(options))):
        build_optimizer("root_inverse_shampoo", parameters(), **options)


def test_small_blocks_are_decomposed_in_batches_that_cusolver_takes(monkeypatch):
    eigh, batches = torch.linalg.eigh, []
    monkeypatch.setattr(torch.linalg, "eigh", lambda matrices: batches.append(len(matrices)) or eigh(matrices))
    params = parameters([(33_000,)])
    take_steps(build_optimizer(SHAMPOOS[0], params, max_preconditioner_dim=1, precondition_frequency=1), params, [0])
    assert max(batches) < 32_000 < sum(batches)
