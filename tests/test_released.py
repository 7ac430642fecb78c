"""What a released version stored must open whole."""

import json
import shutil

import pytest
import torch
from helpers import DATA, RELEASED, RELEASED_RUNS, run_id

import profiler_suite
from profiler_suite.config.load import ConfigSource
from profiler_suite.results import store

STATE_DICTS = {
    f"{path.parent.name}-{name}": case
    for path in sorted(DATA.glob("released-*/state_dicts.pt"))
    for name, case in torch.load(path).items()
}


def lost_values(stored, now, place="$"):
    """Where `now` lacks or changes something stored. Added fields, and added items of a sample, are no loss."""
    if isinstance(stored, dict) and isinstance(now, dict):
        return [
            loss
            for key, value in stored.items()
            for loss in (lost_values(value, now[key], f"{place}.{key}") if key in now else [f"{place}.{key}"])
        ]
    may_grow = place.rpartition(".")[0].endswith(".samples")
    if (
        isinstance(stored, list)
        and isinstance(now, list)
        and len(now[: len(stored) if may_grow else None]) == len(stored)
    ):
        return [loss for n, value in enumerate(stored) for loss in lost_values(value, now[n], f"{place}.{n}")]
    return [] if stored == now else [place]


def test_the_check_for_lost_values_sees_a_loss_and_allows_an_addition():
    stored = {"a": 1, "rows": [1, 2], "samples": [[1, 2]]}
    assert lost_values(stored, stored | {"b": 2, "samples": [[1, 2, 3]]}) == []
    assert lost_values(stored, {"rows": [1, 2, 3], "samples": [[1, 5]]}) == ["$.a", "$.rows", "$.samples.0.1"]


def test_a_config_resolves_as_it_did():
    stored = store.load(RELEASED / "analyze").config
    config = ConfigSource.open(RELEASED / "config.yaml").resolve({"name": stored.name})
    config.measure.seconds = config.measure.seconds_each
    assert config == stored


@pytest.mark.parametrize("run", [DATA / "run-v1", *RELEASED_RUNS], ids=run_id)
def test_a_stored_run_opens_whole(run, cli, tmp_path):
    outcome = cli("report", shutil.copytree(run, tmp_path / "run"), "--json")
    assert outcome.code == 0
    assert lost_values(json.loads((run / "results.json").read_text()), json.loads(outcome.out)) == []


@pytest.mark.parametrize("case", STATE_DICTS.values(), ids=STATE_DICTS)
def test_a_built_ins_saved_state_goes_on_with_the_same_results(case):
    params = [torch.nn.Parameter(value.clone()) for value in case["params"]]
    optimizer = profiler_suite.build_optimizer(case["preconditioner"], params)
    optimizer.load_state_dict(case["state_dict"])
    assert lost_values(case["state_dict"]["param_groups"], optimizer.state_dict()["param_groups"]) == []
    for grads in case["grads"]:
        for param, grad in zip(params, grads, strict=True):
            param.grad = grad
        optimizer.step()
    torch.testing.assert_close([param.data for param in params], case["expected"], rtol=1e-9, atol=1e-9)
