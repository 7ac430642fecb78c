"""The Python API with objects in place of import paths."""

import collections
import functools
import threading

import numpy as np
import pytest
import torch
from helpers import QUICK, by_name

import profiler_suite
from profiler_suite import ConfigError, InputError
from profiler_suite.config.load import ConfigSource
from profiler_suite.results import store


def config(**rest):
    return {"device": "cpu", "measure": QUICK, "workload": {"shapes": [[4, 4]]}, "optimizers": ["sgd"]} | rest


def keeping(elements):
    """A class that no worker can import, as one from a cell is."""

    class Local(torch.optim.SGD):
        def __init__(self, params, dtype=torch.float32):
            super().__init__(params)
            self.kept = torch.zeros(elements, dtype=dtype)

    return Local


def test_live_objects_are_measured_on_copies_and_stored_as_names(tmp_path):
    model, batch = torch.nn.Sequential(torch.nn.Linear(4, 4), torch.nn.BatchNorm1d(4)), torch.randn(3, 4).double()
    before = {name: value.clone() for name, value in model.state_dict().items()}
    optimizers = [
        {"target": keeping(10), "options": {"dtype": torch.float64}},
        # It reaches the model through its closure, which must be the same copy as the workload's.
        {"name": "closure", "target": lambda params: torch.optim.Adagrad(model.parameters())},
        functools.partial(torch.optim.SGD, momentum=0.9),
    ]
    workload = model, lambda: model(batch).pow(3).sum()
    analysis = profiler_suite.analyze(
        config(workload=workload, optimizers=optimizers, dtype=torch.float64), out=tmp_path
    )
    state = {name: result.memory.state_bytes for name, result in by_name(analysis.optimizers).items()}
    assert state == {"Local": 80, "closure": 28 * 8 + 4 * 4, "SGD": 28 * 8}
    torch.testing.assert_close(model.state_dict(), before, rtol=0, atol=0)
    assert all(param.grad is None and not param.is_shared() for param in model.parameters())
    assert store.load(tmp_path) == analysis
    assert type(analysis.config.workload.target) is str


@pytest.mark.parametrize(
    "form", [lambda m: m, lambda m: {"target": m}, lambda m: {"model": m}, lambda m: {"target": [m, len]}]
)
def test_a_module_may_stand_as_the_workload_its_model_or_its_target(form):
    resolved = ConfigSource.open(config(workload=form(torch.nn.Linear(2, 2)))).resolve()
    assert resolved.workload.target == "torch.nn.modules.linear.Linear"


def test_the_same_module_and_loss_function_resolve_to_equal_configs():
    source = ConfigSource.open(config(workload=(torch.nn.Linear(2, 2), len)))
    assert source.resolve() == source.resolve()


def test_kinds_of_tuple_and_empty_values_are_read_as_the_plain_ones():
    betas = collections.namedtuple("Betas", "first second")(0.5, 0.9)
    entry = {"name": "sgd", "options": {"betas": betas, "grafting": {"type": None}}}
    workload = {"shapes": [torch.Size([4, 3])], "options": []}
    resolved = ConfigSource.open(config(workload=workload, optimizers=[entry])).resolve()
    options = resolved.optimizers[0].built_in_options()
    assert (resolved.workload.shapes[0].shape, options.betas, options.grafting) == ((4, 3), (0.5, 0.9), None)


def test_what_cannot_be_sent_to_a_worker_is_refused(tmp_path):
    model, lock = torch.nn.Linear(2, 2), threading.Lock()
    with pytest.raises(ConfigError, match=r"optimizer held: .*cannot pickle '_thread.lock'"):
        profiler_suite.analyze(config(optimizers=[{"name": "held", "target": lambda params: lock}]), out=tmp_path)
    with pytest.raises(ConfigError, match="not a built optimizer"):
        profiler_suite.analyze(config(optimizers=[torch.optim.SGD(model.parameters())]), out=tmp_path)
    with pytest.raises(ConfigError, match="a file's path or a mapping"):
        profiler_suite.analyze(model)


def test_a_sweep_never_reuses_the_points_of_a_class_that_may_have_been_redefined(tmp_path):
    def sweep(elements, **options):
        vary = {"workload.shapes.0.count": np.arange(1, 3)}
        return profiler_suite.sweep(config(optimizers=[keeping(elements)]), vary, out=tmp_path, **options)

    rows = sweep(10).to_records()
    assert [(row["workload.shapes.0.count"], row["state_bytes"]) for row in rows] == [(1, 40), (2, 40)]
    with pytest.raises(InputError, match="already holds a run"):
        sweep(20)


def test_gate_is_a_function_too(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "base").mkdir()
    result = profiler_suite.gate(config(optimizers=["soap"]), tmp_path / "base", budget=0.1, max_memory_bytes=1)
    assert (result.kind, result.verdict, [path.name for path in tmp_path.iterdir()]) == ("gate", "regressed", ["base"])


@pytest.mark.parametrize("vary", [{}, {"seed": 3}, {"seed": []}, {"device": "cpu"}])
def test_vary_needs_lists(vary):
    with pytest.raises(ConfigError, match="vary"):
        profiler_suite.sweep(config(), vary)
