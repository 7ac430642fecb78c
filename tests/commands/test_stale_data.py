"""`race` and `sweep` reuse nothing that was measured on other data."""

import os

import pytest
import torch
from helpers import QUICK

import profiler_suite


def task(source):
    """The validation loss never changes, and neither does the training loss at the initial weights."""
    labels = torch.load("labels.pt") if source == "file" else torch.tensor(list(map(int, os.environ["LABELS"])))
    inputs, model = torch.eye(4), torch.nn.Linear(4, 4)
    torch.nn.init.zeros_(model.weight), torch.nn.init.zeros_(model.bias)
    loss = torch.nn.functional.cross_entropy
    return model, lambda: loss(model(inputs), labels), lambda: loss(model(inputs), torch.arange(4))


def turns_to_nan():
    model, calls = torch.nn.Linear(4, 1), iter(range(10**6))

    def loss():
        return model(torch.ones(4)).square().sum() * (torch.nan if next(calls) == 8 else 1)

    return model, loss, lambda: model(torch.ones(4)).square().sum()


def config_for(target, **options):
    workload = {"target": f"{__name__}.{target}", "options": options}
    return {
        "device": "cpu",
        "workload": workload,
        "optimizers": ["adamw"],
        "measure": QUICK,
        "race": {"steps": 10, "seeds": 1},
    }


@pytest.mark.parametrize(
    ("command", "source", "reason"),
    [
        ("sweep", "file", "labels.pt` has changed"),
        ("sweep", "environment", "data has changed"),
        pytest.param("race", "file", "labels.pt` has changed", marks=pytest.mark.training),
        pytest.param("race", "environment", "data has changed", marks=pytest.mark.training),
    ],
)
def test_stored_work_is_reused_until_the_data_changes(tmp_path, monkeypatch, command, source, reason):
    monkeypatch.chdir(tmp_path)

    def run(labels):
        torch.save(torch.tensor(list(map(int, labels))), "labels.pt")
        monkeypatch.setenv("LABELS", labels)
        if command == "race":
            result = profiler_suite.race(config_for("task", source=source), out="out")
            return result.reused_trials > 0, reason in " ".join(result.notes)
        result = profiler_suite.sweep(config_for("task", source=source), {"seed": [1]}, out="out")
        return result.reused_points > 0, reason in " ".join(result.notes)

    assert [run(labels) for labels in ("0123", "0123", "0122")] == [(False, False), (True, False), (False, True)]


@pytest.mark.training
def test_a_loss_that_turns_to_nan_is_named(tmp_path):
    (baseline,) = profiler_suite.race(config_for("turns_to_nan"), out=tmp_path).optimizers
    assert (baseline.verdict, "turned to NaN" in baseline.error, "accuracy" in baseline.error) == (
        "failed",
        True,
        False,
    )
