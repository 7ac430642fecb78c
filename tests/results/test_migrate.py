"""Runs of the first release, in shapes that the stored ones do not have."""

import csv
import json
import shutil
from pathlib import Path

import pytest
from helpers import DATA, RELEASED


def stored(kind):
    return json.loads((RELEASED / kind / "results.json").read_text())


@pytest.fixture
def report(cli):
    """Render a document, and check that the migrated copy reads the same."""

    def render(document):
        Path("old.json").write_text(json.dumps(document))
        assert cli("report", "old.json", "--out", "run").code == 0
        assert cli("report", "run", "--out", "copy").code == 0
        assert Path("copy/report.md").read_bytes() == Path("run/report.md").read_bytes()
        return Path("run/report.md").read_text(encoding="utf-8")

    return render


def test_an_optimizer_without_a_finding_names_its_costliest_op(report):
    document = stored("analyze")
    optimizer = document["optimizers"][0]
    optimizer["findings"] = []
    shown = report(document)
    assert f"Its costliest op is `{optimizer['ops'][0]['name']}`" in shown
    assert "bottleneck is unknown" not in shown


def test_two_traces_without_a_step_show_their_ops(report):
    op = {"name": "aten::mm", "change": "grew", "base_ms": 1, "new_ms": 2}
    shown = report(stored("compare") | {"verdict": None, "optimizers": [], "ops": [op]})
    assert "| `aten::mm` | grew | – | 1.00 ms | 2.00 ms |" in shown


@pytest.mark.parametrize(("has_steps", "basis"), [(True, "Per step"), (False, "For the whole recording")])
def test_ranks_get_their_basis_but_no_count_of_slowest_steps(has_steps, basis, cli, report):
    document = json.loads(cli("inspect", shutil.copytree(DATA / "ranks/late", "late"), "--json").out)
    del document["rank_steps"], document["rank_clock"]
    for row, trace in zip(document["ranks"], document["traces"], strict=True):
        del row["steps_slowest"]
        trace["steps"] = trace["steps"] if has_steps else []
        trace["findings"] = []  # a straggler's has its own count
    shown = report(document)
    assert basis in shown
    assert ("only as a mean over" if has_steps else "no steps at all") in shown


@pytest.mark.parametrize(("key", "is_noted"), [("workload.shapes.0.count", True), ("defaults.lr", False)])
def test_a_sweep_keeps_its_pareto_marks_and_says_if_some_are_missing(key, is_noted, report):
    document = stored("sweep")
    beaten, best = document["points"]
    document["vary"][key] = [1, 2]
    document["points"] = [
        row
        | {"values": row["values"] | {key: size}, "pareto": row is best and size == 1}
        | {"memory": {"state_bytes": 1000 * size}}
        for size in (1, 2)
        for row in (beaten, best)
    ]
    shown = report(document)
    in_csv = [row["pareto"] for row in csv.DictReader(Path("run/sweep.csv").read_text().splitlines())]
    assert (in_csv, shown.count("| yes |")) == (["false", "true", "false", "false"], 1)
    assert ("no point of any workload beats" in shown) == is_noted
