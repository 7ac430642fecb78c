"""`compare`, `gate` and the stored format."""

import json
import subprocess
import sys

import pytest
from helpers import DATA, TESTS, by_name, op, write_config, write_trace

from profiler_suite import compare, store
from profiler_suite.measure.process import Worker

STORED = DATA / "run-v1"
NAME = "root_inverse_shampoo"


def edited(tmp_path, edit):
    document = json.loads((STORED / "results.json").read_text())
    edit(document, next(result for result in document["optimizers"] if result["name"] == NAME))
    (tmp_path / "new.json").write_text(json.dumps(document))
    return tmp_path / "new.json"


def scale_time(result, factor, probe=1):
    timing = result["time"]
    timing |= {
        "amortized_ms": factor * timing["amortized_ms"],
        "amortized_ci_ms": [factor * ms for ms in timing["amortized_ci_ms"]],
    }
    for turn in result["turns"]:
        turn["probe_ms"] *= probe


@pytest.mark.parametrize(
    ("edit", "flags", "verdict", "code"),
    [
        (lambda d, r: None, [], "unchanged", 0),
        (lambda d, r: scale_time(r, 2), [], "regressed", 1),
        (lambda d, r: scale_time(r, 2), ["--time-tolerance", "300%"], "unchanged", 0),
        (lambda d, r: scale_time(r, 0.5), [], "improved", 0),
        (lambda d, r: scale_time(r, 1.12), [], "inconclusive", 0),
        (lambda d, r: scale_time(r, 1.12), ["--strict"], "inconclusive", 1),
        (lambda d, r: scale_time(r, 2, probe=2), [], "inconclusive", 0),
        (lambda d, r: r["memory"].update(state_bytes=int(1.08 * r["memory"]["state_bytes"])), [], "regressed", 1),
        (lambda d, r: r["memory"].update(peak_bytes=int(1.08 * r["memory"]["peak_bytes"])), [], "regressed", 1),
        (lambda d, r: r["memory"].update(peak_bytes=int(1.04 * r["memory"]["peak_bytes"])), [], "unchanged", 0),
        (lambda d, r: r.update(status="failed", error="boom", time=None), [], "regressed", 1),
        (lambda d, r: r.update(status="invalid", error="no work"), [], "regressed", 1),
        (lambda d, r: d["optimizers"].remove(r), [], "regressed", 1),
        (lambda d, r: (scale_time(r, 2), d["environment"].update(threads=64)), [], "inconclusive", 0),
        (lambda d, r: (scale_time(r, 2), d["environment"].update(torch="9")), ["--judge-time"], "regressed", 1),
        (lambda d, r: None, ["--max-step-ms", "0.001"], "regressed", 1),
        (lambda d, r: None, ["--max-memory", "1kB"], "regressed", 1),
        (lambda d, r: None, ["--max-memory", "1GiB", "--max-step-ms", "1e6"], "unchanged", 0),
    ],
)
def test_compare_judges_stored_runs(edit, flags, verdict, code, cli, tmp_path):
    outcome = cli("compare", STORED, edited(tmp_path, edit), "--json", *flags)
    assert (json.loads(outcome.out)["verdict"], outcome.code) == (verdict, code)


@pytest.mark.parametrize(
    ("edit", "expected"),
    [
        (lambda d, r: d["parameters"][0].update(shape=[7, 7]), "7×7: 0 against"),
        (lambda d, r: d["config"]["measure"].update(cache="cold"), "measure.cache is warm"),
        (lambda d, r: d.update(schema_version=2), "upgrade profsuite"),
        (lambda d, r: r.update(time="fast"), "damaged"),
        (lambda d, r: r["time"].update(amortized_ms=0), "damaged"),
        (lambda d, r: d.pop("environment"), "damaged"),
    ],
)
def test_incomparable_or_damaged_runs_are_refused(edit, expected, cli, tmp_path):
    assert expected in cli("compare", STORED, edited(tmp_path, edit)).refusal()


def test_two_traces_give_an_op_diff_by_name_and_shape_without_a_verdict(tmp_path):
    base = [op("aten::mm", 1, 100, [8, 8]), op("aten::mm", 200, 50, [4, 4]), op("aten::add", 300, 30, [8])]
    new = [op("aten::mm", 1, 400, [8, 8]), op("aten::mm", 500, 50, [4, 4]), op("aten::copy_", 600, 90, [8])]
    result = compare(write_trace(tmp_path / "a.json", base), write_trace(tmp_path / "b.json", new))
    assert result.verdict is None
    assert [(change.name, change.shapes, change.change) for change in result.ops] == [
        ("aten::mm", "8×8", "grew"),
        ("aten::copy_", "8", "appeared"),
        ("aten::add", "8", "vanished"),
    ]


OPTIMIZER = """
import torch
from planted import Healthy
class Mine(Healthy):
    def __init__(self, params):
        super().__init__(params)
        self.buffer = torch.zeros({size})
    def before_step(self):
        {extra}
"""


@pytest.fixture
def repository(tmp_path):
    """Holds lib/mine, which can be imported only the way an editable install allows."""
    (tmp_path / "lib/mine").mkdir(parents=True)
    (tmp_path / "lib/mine/__init__.py").write_text("from mine.core import Mine")
    (tmp_path / "lib/mine/core.py").write_text(OPTIMIZER.format(size=10_000, extra="pass"))
    write_config(tmp_path, optimizers=[{"target": "mine.Mine"}])
    for command in ("init", "add .", "-c user.name=t -c user.email=t@example.invalid commit -m base"):
        subprocess.run(["git", *command.split()], cwd=tmp_path, check=True, capture_output=True)
    return tmp_path


def snapshot(folder):
    return {path: path.read_bytes() for path in folder.rglob("*") if path.is_file()}


def test_gate_runs_each_trees_own_code_and_leaves_the_checkout_alone(repository, cli, monkeypatch):
    monkeypatch.syspath_prepend(repository / "lib")
    (repository / "lib/mine/core.py").write_text(OPTIMIZER.format(size=10_800, extra="self.buffer.sort()"))
    before = snapshot(repository)
    outcome = cli("gate", "--config", "bench.yaml", "--base", "HEAD", "--json")
    result = json.loads(outcome.out)
    assert (outcome.code, result["verdict"], snapshot(repository)) == (1, "regressed", before)
    assert result["imported"]["base"] == result["imported"]["new"] == ["lib/mine/__init__.py", "lib/mine/core.py"]
    (optimizer,) = result["optimizers"]
    assert optimizer["memory_ratio"] >= 1.08
    assert ("aten::sort", "appeared") in [(change["name"], change["change"]) for change in optimizer["ops"]]
    assert len(optimizer["pair_ratios"]) >= 2


def test_an_editable_installs_import_hook_is_redirected(repository, tmp_path_factory):
    base = tmp_path_factory.mktemp("base")
    (base / "lib/mine").mkdir(parents=True)
    (base / "lib/mine/__init__.py").write_text("")
    code = f"""
import sys, importlib.util
from pathlib import Path
from profiler_suite.measure import isolation, protocol
class Editable:
    def find_spec(self, name, path, target=None):
        if name == "mine":
            return importlib.util.spec_from_file_location(name, {str(repository / "lib/mine/__init__.py")!r})
sys.meta_path.append(Editable())
tree = protocol.Tree(Path({str(base)!r}), Path({str(repository)!r}), Path({str(base)!r}))
isolation.enter(tree)
import mine
print(isolation.prove(tree), importlib.util.find_spec("mine.core"))
"""
    done = subprocess.run([sys.executable, "-c", code], cwd=TESTS, capture_output=True, text=True, check=True)
    assert done.stdout.strip() == "['lib/mine/__init__.py'] None"


def test_gate_calls_a_newly_broken_optimizer_a_regression(repository, cli, monkeypatch):
    monkeypatch.syspath_prepend(repository / "lib")
    (repository / "lib/mine/core.py").write_text("syntax error")
    outcome = cli("gate", "--config", "bench.yaml", "--base", "HEAD", "--out", "verdict")
    assert outcome.code == 1
    assert "SyntaxError" in by_name(store.load(repository / "verdict").optimizers)["Mine"].reasons[0]
    assert len((repository / "verdict/report.md").read_text()) < 2000


def test_gate_refuses_an_unknown_base_before_starting_a_worker(repository, cli, monkeypatch):
    monkeypatch.setattr(Worker, "__init__", None)
    assert "neither a folder nor a git revision" in cli("gate", "--config", "bench.yaml", "--base=--all").refusal()
