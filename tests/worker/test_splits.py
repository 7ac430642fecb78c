"""Optimizers made of parts, against the same set-ups built by hand."""

import copy
import dataclasses
import math
import pydoc_data.topics
import time

import planted
import pytest
import torch
from ruamel.yaml import YAML
from simulated import built
from torch import nn

from profiler_suite import ConfigError, build_optimizer
from profiler_suite.config.presets import PRESETS
from profiler_suite.measure.protocol import BadInput, WorkerFailure
from profiler_suite.worker.calls import WorkerSession

MIXED = {"target": "planted.Mixed"}
TRANSFORMER = {"model": "transformer", "options": {"width": 16, "layers": 2, "vocab": 32, "context": 4}}


def warmed(optimizer, workload, **config):
    session, job = built(optimizer, workload, clock=time.perf_counter, **config)
    return session, job, session.warm_up()


def bytes_in(optimizer):
    return sum(value.nbytes for state in optimizer.state.values() for value in state.values())


@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
@pytest.mark.parametrize("name", PRESETS)
def test_a_presets_state_is_that_of_the_set_up_built_by_hand(name, dtype):
    session, job, _ = warmed(name, TRANSFORMER, dtype=dtype)
    named = copy.deepcopy(session.stepper.workload.named)
    hidden = [param for key, param in named.items() if name != "adamw" and key.startswith("blocks") and param.ndim == 2]
    optimizers = [
        torch.optim.AdamW([param for param in named.values() if all(param is not matrix for matrix in hidden)])
    ]
    if hidden:
        spec = job.optimizer
        optimizers.insert(
            0,
            build_optimizer(spec.preconditioner, hidden, **spec.options)
            if spec.preconditioner
            else torch.optim.Muon(hidden),
        )
    for param in named.values():
        param.grad = torch.ones_like(param)
    for optimizer in optimizers:
        optimizer.step()
    estimated = [memory.state_bytes for memory in WorkerSession().estimate_memory(job, "cpu", 10**9)]
    assert session.final_state().by_part == list(map(bytes_in, optimizers)) == estimated


def loss_after_training(name, parts):
    """Of a model that predicts the next byte of some prose from the last four."""
    torch.manual_seed(0)
    model = nn.Sequential(nn.Embedding(128, 12), nn.Flatten(), nn.Linear(48, 48), nn.GELU(), nn.Linear(48, 128))
    windows = torch.tensor(list(pydoc_data.topics.topics["execmodel"].encode("ascii", "ignore")[:500])).unfold(0, 5, 1)
    stepper = built(name, model)[0].stepper
    for _ in range(200):
        model.zero_grad()
        (loss := nn.functional.cross_entropy(model(windows[:, :4]), windows[:, 4])).backward()
        for part in stepper.parts[parts]:
            part.step()
    return loss.item()


@pytest.mark.parametrize("name", PRESETS)
def test_a_presets_defaults_train_and_its_first_part_does_its_share(name):
    loss, without_it = loss_after_training(name, slice(None)), loss_after_training(name, slice(1, None))
    assert loss < min(0.5 * math.log(128), without_it - 0.2)


def test_muon_steps_kernels_and_experts_as_the_matrices_that_they_hold():
    session, job = built("muon", MIXED)
    named, muon = session.stepper.workload.named, session.stepper.parts[0]
    assert muon.tensors == ["conv.weight", "experts.up", "layer.weight"]
    session.stepper.workload.refill()
    twins = {}
    for name, split in (("conv.weight", lambda tensor: [tensor.flatten(1)]), ("experts.up", torch.unbind)):
        twins[name] = [nn.Parameter(matrix.detach().clone()) for matrix in split(named[name])]
        for twin, grad in zip(twins[name], split(named[name].grad), strict=True):
            twin.grad = grad.clone()
    before = {name: named[name].detach().clone() for name in twins}
    torch.optim.Muon([twin for group in twins.values() for twin in group], **job.optimizer.options).step()
    muon.step()
    for name, group in twins.items():
        expected = torch.stack(group).reshape(before[name].shape) - before[name]
        assert (named[name] - before[name] - expected).norm() < 0.05 * expected.norm()  # it works in bfloat16
    session.stepper.step()
    assert session.final_state().by_tensor["experts.up"] == named["experts.up"].nbytes


@pytest.mark.parametrize(
    ("parameters", "picked"),
    [
        ("Hidden", ["conv.weight", "experts.up", "layer.weight"]),
        (["*.weight", "!last.*"], ["conv.weight", "layer.weight"]),
        ("last.weight", ["table.weight"]),
        (["!hidden", "!*bias"], ["table.weight"]),
        (["!experts.*", "hidden"], ["conv.weight", "layer.weight"]),
    ],
)
def test_patterns_pick_parameters_by_any_of_their_names(parameters, picked):
    first, rest = built({"name": "sgd", "parameters": parameters}, MIXED)[0].stepper.parts
    assert (first.tensors, len(rest.tensors), rest.name) == (picked, 7 - len(picked), "adamw")


def test_a_rest_may_split_again_and_one_with_nothing_left_is_dropped():
    rest = {"name": "sgd", "parameters": "*bias", "rest": {"name": "adagrad", "parameters": "*"}}
    parts = built({"name": "soap", "rest": rest}, MIXED)[0].stepper.parts
    assert [(part.name, len(part.tensors)) for part in parts] == [("soap", 3), ("sgd", 3), ("adagrad", 1)]


@pytest.mark.parametrize(
    ("entry", "workload", "expected"),
    [
        (
            {"name": "sgd", "parameters": ["conv.*", "blocks.*"]},
            MIXED,
            r"'blocks\.\*' matches no.*table.weight, conv.weight",
        ),
        ({"name": "sgd", "parameters": ["conv.*", "!*norm*"]}, MIXED, r"'\*norm\*' matches no"),
        ({"name": "sgd", "parameters": ["conv.*", "!conv.*"]}, MIXED, "exclude all"),
        ({"name": "soap", "rest": "muon"}, MIXED, "rest.parameters: no trainable parameter that is left"),
        ("muon", {"shapes": [[4]]}, "hidden matrix.*shapes.0"),
        ({"target": "planted.by_hand", "receives": "model"}, None, "receives: named_parameters"),
        ({"target": "builtins.list"}, None, "a list with a Parameter"),
    ],
)
def test_a_split_that_cannot_be_made_is_refused_with_real_names(entry, workload, expected):
    with pytest.raises((ConfigError, BadInput), match=expected):
        built(entry, workload)


def test_a_target_can_take_the_model_and_return_a_list():
    session, _, warm_up = warmed({"target": "planted.by_hand", "receives": "model", "options": {"lr": 0.5}}, MIXED)
    muon, adamw = warm_up.parts
    assert (muon.name, muon.tensors, muon.settings["lr"]) == ("Muon", ["layer.weight"], 0.5)
    assert (adamw.name, len(adamw.tensors), adamw.remedy_settings, warm_up.warnings) == ("AdamW", 6, {}, [])
    assert session.final_state().by_part == [bytes_in(part.optimizer) for part in session.stepper.parts]


def test_the_settings_in_force_are_read_from_the_groups_and_their_config_objects():
    graft = dataclasses.make_dataclass("Graft", ["beta2", "hook"])(0.5, print)

    def grouped(params):
        return torch.optim.SGD(
            [{"params": params[:1], "lr": 0.2, "graft": graft}, {"params": params[1:], "graft": graft}]
        )

    (part,) = warmed({"target": grouped}, {"shapes": [[4], [4, 4]]})[2].parts
    assert (part.settings["lr"], part.settings["momentum"]) == ({"by_group": [0.2, 0.001]}, 0)
    assert part.settings["graft"] == {"type": "Graft", "beta2": 0.5}


def test_a_target_that_takes_the_model_sees_only_its_own_parameters():
    session, _ = built({"target": "planted.everything_in", "receives": "model", "parameters": "hidden"}, MIXED)
    assert [len(part.tensors) for part in session.stepper.parts] == [3, 4]
    assert len(list(session.stepper.workload.module.parameters())) == 7


def test_tensors_that_a_target_leaves_unstepped_are_named():
    (warning,) = warmed({"target": "planted.biases_only", "receives": "named_parameters"}, MIXED)[2].warnings
    assert "no optimizer steps `table.weight`, `conv.weight`, `experts.up` and 1 more" in warning


def test_a_stated_period_belongs_to_the_optimizer_in_a_list_that_refreshes():
    def pair(params):
        return [torch.optim.SGD(params[:1]), planted.Periodic(params[1:], every=6)]

    _, _, warm_up = outcome = warmed({"target": pair, "period": 6}, {"shapes": [[4], [4, 4]]})
    assert ([schedule.period for schedule in outcome[0].stepper.schedules], warm_up.warnings) == ([1, 6], [])


@pytest.mark.parametrize(
    ("entry", "workload", "failure", "parameters"),
    [
        ({"target": "torch.optim.Muon", "options": {"lr": 0.02}}, MIXED, BadInput, "hidden"),
        ({"target": "torch.optim.Muon", "parameters": "blocks.*"}, TRANSFORMER, BadInput, None),
        ({"target": "planted.MatricesOnly"}, TRANSFORMER, WorkerFailure, "hidden"),
        ({"target": "planted.MatricesOnly"}, MIXED, WorkerFailure, ["hidden", "!conv.weight", "!experts.up"]),
        ({"name": "adamw"}, {"target": "planted.sparse_model"}, WorkerFailure, ["!0.weight"]),
    ],
)
def test_an_optimizer_that_refuses_a_tensor_is_given_an_entry_that_works(entry, workload, failure, parameters):
    with pytest.raises(failure, match="refuses") as refusal:
        warmed(entry, workload)
    suggested = YAML(typ="safe").load(str(refusal.value).partition("with this entry: ")[2])
    assert parameters in (None, suggested["parameters"])
    assert entry.get("options", {}).items() <= suggested.get("options", {}).items()
    assert len(warmed(suggested, workload)[2].parts) == 2


def test_a_constructor_that_fails_on_some_tensors_fails_only_its_own_optimizer():
    def matrices_only(params):
        if any(param.ndim != 2 for param in params):
            raise NotImplementedError
        return torch.optim.SGD(params)

    with pytest.raises(WorkerFailure, match="refuses") as refusal:
        built({"target": matrices_only}, TRANSFORMER)
    assert not isinstance(refusal.value, BadInput)


def test_a_list_that_has_a_step_of_its_own_is_one_optimizer():
    class Chain(list):
        param_groups = ({"lr": 0.1},)

        def step(self):
            self[0].step()

    (part,) = warmed({"target": lambda params: Chain([torch.optim.SGD(params)])}, MIXED)[2].parts
    assert (part.optimizer, len(part.tensors)) == ("Chain", 7)


def with_scheduler(params):
    optimizer = torch.optim.SGD(params)
    return optimizer, torch.optim.lr_scheduler.StepLR(optimizer, 1)


@pytest.mark.parametrize(
    ("entry", "expected"),
    [
        ({"target": with_scheduler}, "a list with a scheduler"),
        ({"target": lambda params: []}, "an empty list"),
        ({"target": lambda model: torch.optim.SGD(model.parameters())}, "try receives: model"),
        ({"name": "adamw", "receives": "model"}, "try receives: params"),
    ],
)
def test_a_target_that_takes_or_returns_the_wrong_thing_is_told_so(entry, expected):
    with pytest.raises((ConfigError, WorkerFailure), match=expected):
        built(entry, MIXED)


def test_a_failure_that_no_tensor_explains_is_left_as_it_is():
    with pytest.raises(WorkerFailure, match=r"^RuntimeError: planted failure"):
        warmed({"target": "planted.Raises"}, MIXED)
