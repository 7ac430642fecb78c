"""What people expect of any torch optimizer. AdamW takes every test too, which shows that the contract is torch's."""

import copy
import io
import pickle
from collections import defaultdict

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from profiler_suite import ConfigError, build_optimizer
from profiler_suite.preconditioners.options import PRECONDITIONERS

OPTIONS = {"max_preconditioner_dim": 4, "precondition_frequency": 3, "epsilon": 1e-3, "grafting": "adam"}
every_optimizer = pytest.mark.parametrize("name", [*PRECONDITIONERS, "AdamW"])


def build(name, params, **options):
    options = {"lr": 0.125, "betas": (0.9, 0.99), "weight_decay": 0.0} | options
    return (
        torch.optim.AdamW(params, **options) if name == "AdamW" else build_optimizer(name, params, **OPTIONS | options)
    )


def parameter(shape=(8, 4)):
    return torch.nn.Parameter(torch.ones(shape, dtype=torch.float64))


def train(optimizer, params, steps):
    """A parameter's gradient depends only on the step's number."""
    for step in steps:
        optimizer.zero_grad()
        for param in params:
            param.grad = torch.randn(param.shape, dtype=param.dtype, generator=torch.Generator().manual_seed(step))
        optimizer.step()


def trained(name, steps, start=None, **options):
    param = parameter() if start is None else torch.nn.Parameter(start.detach().clone())
    train(build(name, [param], **options), [param], steps)
    return param


def through_a_file(state_dict):
    torch.save(state_dict, file := io.BytesIO())
    return torch.load(io.BytesIO(file.getvalue()))


def resumed(name, optimizer):
    groups = [{"params": copy.deepcopy(group["params"])} for group in optimizer.param_groups]
    (other := build(name, groups)).load_state_dict(through_a_file(optimizer.state_dict()))
    return other, [param for group in groups for param in group["params"]]


def replace_values(optimizer):
    for state in optimizer.state.values():
        state.update({key: value.clone() for key, value in state.items()})


def replace_data(optimizer):
    for state in optimizer.state.values():
        for value in state.values():
            value.data = value.data.clone()


def replace_mapping(optimizer):
    optimizer.state = defaultdict(dict, {param: copy.deepcopy(state) for param, state in optimizer.state.items()})


def load_own_state(optimizer):
    optimizer.load_state_dict(optimizer.state_dict())


@every_optimizer
@pytest.mark.parametrize("move", [replace_values, replace_data, replace_mapping, load_own_state])
def test_state_that_is_moved_between_steps_changes_nothing_and_is_saved_as_it_is_now(name, move):
    optimizer = build(name, [param := parameter()])
    for step in range(4):
        move(optimizer)
        train(optimizer, [param], [step])
    other, twins = resumed(name, optimizer)
    train(other, twins, range(4, 8))
    assert torch.equal(twins[0], trained(name, range(8)))


@every_optimizer
def test_the_next_step_uses_the_state_that_was_put_in(name):
    param, twin = parameter(), parameter()
    optimizer, other = build(name, [param]), build(name, [twin])
    train(optimizer, [param], range(4))
    train(other, [twin], range(10, 14))
    optimizer.state[param], param.data = copy.deepcopy(other.state[twin]), twin.data.clone()
    train(optimizer, [param], range(14, 18))
    assert torch.equal(param, trained(name, range(10, 18)))


@every_optimizer
@pytest.mark.parametrize("is_saved", [False, True])
@pytest.mark.parametrize(
    "forget",
    [lambda state, _: state.clear(), lambda state, param: state.pop(param), lambda state, param: state[param].clear()],
    ids=["all", "one", "emptied"],
)
def test_a_parameter_whose_state_was_cleared_starts_afresh(name, forget, is_saved):
    optimizer = build(name, params := [parameter(), parameter()])
    train(optimizer, params, range(7))
    forget(optimizer.state, params[1])
    optimizer, params = resumed(name, optimizer) if is_saved else (optimizer, params)
    expected = trained(name, range(7, 14), start=params[1])
    train(optimizer, params, range(7, 14))
    torch.testing.assert_close(params[1], expected)
    assert len(optimizer.state_dict()["state"]) == 2


@every_optimizer
@pytest.mark.parametrize("how", ["group", "copied group", "unfrozen", "first gradient"])
@pytest.mark.parametrize("saved_at", [None, 5, 15])
def test_a_parameter_that_joins_late_moves_as_under_a_new_optimizer(name, how, saved_at):
    params = [parameter(), parameter().requires_grad_(how != "unfrozen")]
    optimizer = build(name, params[:1] if "group" in how else params)
    for step in range(20):
        if step == saved_at:
            optimizer, twins = resumed(name, optimizer)
            params[: len(twins)] = twins
        if step == 13:
            params[1].requires_grad_()
        if step == 13 and "group" in how:
            optimizer.add_param_group((optimizer.param_groups[0] if "copied" in how else {}) | {"params": params[1:]})
        train(optimizer, params[: 1 + (step >= 13)], [step])
    torch.testing.assert_close(params, [trained(name, range(20)), trained(name, range(13, 20))])


@every_optimizer
@settings(max_examples=12)
@given(st.lists(st.just(0) | st.integers(11, 15), min_size=2, max_size=3))
def test_a_parameter_moves_alike_whenever_the_others_join(name, starts):
    optimizer = build(name, params := [parameter((4, 4)) for _ in starts])
    for step in range(17):
        train(optimizer, [param for param, start in zip(params, starts, strict=True) if step >= start], [step])
    torch.testing.assert_close(params[0], trained(name, range(starts[0], 17), start=parameter((4, 4))))


@every_optimizer
@pytest.mark.parametrize(
    "options",
    [
        {"lr": torch.tensor(0.125, dtype=torch.float64)},
        {"lr": torch.tensor([0.125], dtype=torch.float64)},
        {"lr": np.float64(0.125), "weight_decay": np.float32(0)},
        {"lr": np.float32(0.125)},
        {"betas": (torch.tensor(0.9, dtype=torch.float64), torch.tensor(0.99, dtype=torch.float64))},
    ],
    ids=str,
)
def test_an_option_may_be_a_tensor_or_a_numpy_number(name, options):
    optimizer = build(name, [{"params": [in_a_group := parameter()], **options}])
    train(optimizer, [in_a_group], range(4))
    expected = trained(name, range(4))
    torch.testing.assert_close([trained(name, range(4), **options), in_a_group], [expected] * 2, rtol=1e-6, atol=1e-6)


@every_optimizer
def test_a_learning_rate_follows_its_tensor_or_its_scheduler(name):
    by_tensor, by_scheduler, lr = parameter(), parameter(), torch.tensor(0.125, dtype=torch.float64)
    optimizer, other = build(name, [by_tensor], lr=lr), build(name, [by_scheduler])
    scheduler = torch.optim.lr_scheduler.ExponentialLR(other, 0.5)
    for step in range(4):
        train(optimizer, [by_tensor], [step])
        train(other, [by_scheduler], [step])
        lr *= 0.5
        scheduler.step()
    torch.testing.assert_close(by_tensor, by_scheduler)
    assert not torch.allclose(by_tensor, trained(name, range(4)))


@every_optimizer
def test_a_closure_runs_with_gradients_and_its_loss_is_returned(name):
    optimizer = build(name, [param := parameter()])
    assert optimizer.step(lambda: (loss := param.sum()).backward() or loss) == 32
    assert (param < 1).all()


@every_optimizer
def test_a_pickled_optimizer_goes_on_alike(name):
    optimizer = build(name, [param := parameter()])
    train(optimizer, [param], range(4))
    twin, other = pickle.loads(pickle.dumps((param, optimizer)))
    train(other, [twin], range(4, 8))
    assert torch.equal(twin, trained(name, range(8)))


@every_optimizer
def test_a_hook_may_unwrap_what_is_loaded(name):
    optimizer = build(name, [param := parameter()])
    train(optimizer, [param], range(4))
    other = build(name, [twin := copy.deepcopy(param)])
    other.register_load_state_dict_pre_hook(lambda _, checkpoint: checkpoint["optimizer"])
    other.load_state_dict({"optimizer": through_a_file(optimizer.state_dict())})
    train(other, [twin], range(4, 8))
    assert torch.equal(twin, trained(name, range(8)))


@every_optimizer
def test_a_checkpoint_of_other_groups_is_a_value_error(name):
    with pytest.raises(ValueError, match="group"):
        build(name, [parameter()]).load_state_dict(build(name, [parameter(), parameter()]).state_dict())


@pytest.mark.parametrize("name", PRECONDITIONERS)
@pytest.mark.parametrize("options", [{}, {"betas": (0.0, 0.99), "grafting": None}], ids=["momentum", "bare"])
def test_a_built_in_refuses_any_other_checkpoint_and_stays_as_it_was(name, options):
    """This is more than torch promises."""
    checkpoints = [torch.nn.Linear(2, 2).state_dict(), None]
    for origin, shape in [*((other, (8, 4)) for other in (*PRECONDITIONERS, "AdamW") if other != name), (name, (3, 3))]:
        own_options = {} if origin in (name, "AdamW") else options
        train(other := build(origin, params := [parameter(shape)], **own_options), params, range(4))
        checkpoints.append(other.state_dict())
    optimizer = build(name, [param := parameter()])
    for step, checkpoint in enumerate(checkpoints):
        with pytest.raises(ConfigError, match="; "):
            optimizer.load_state_dict(checkpoint)
        train(optimizer, [param], [step])
    assert torch.equal(param, trained(name, range(len(checkpoints))))


def test_a_refused_group_is_not_added():
    optimizer = build("sgd", [parameter()])
    with pytest.raises(ConfigError, match="lr"):
        optimizer.add_param_group({"params": [parameter()], "lr": -1})
    assert len(optimizer.param_groups) == 1


def test_a_parameter_that_misses_only_the_first_few_steps_keeps_its_groups_step_count():
    optimizer = build("root_inverse_shampoo", params := [parameter(), parameter()])
    train(optimizer, params[:1], range(4))
    train(optimizer, params, range(4, 6))
    assert not torch.equal(optimizer.state[params[1]]["block_0.root_0"], torch.eye(4))
    assert "steps_missed" not in optimizer.state_dict()["param_groups"][0]
