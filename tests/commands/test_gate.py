import json
import subprocess
import sys

import pytest
from helpers import TESTS, by_name, write_config

from profiler_suite.measure.worker_process import Worker
from profiler_suite.results import store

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
    assert (optimizer["same_results"], optimizer["update_error"], optimizer["steps_compared"]) == (True, 0, 1100)


def test_an_editable_installs_import_hook_is_redirected(repository, tmp_path_factory):
    base = tmp_path_factory.mktemp("base")
    (base / "lib/mine").mkdir(parents=True)
    (base / "lib/mine/__init__.py").write_text("")
    code = f"""
import sys, importlib.util
from pathlib import Path
from profiler_suite.measure import protocol
from profiler_suite.worker import isolation
class Editable:
    def find_spec(self, name, path, target=None):
        if name == "mine":
            return importlib.util.spec_from_file_location(name, {str(repository / "lib/mine/__init__.py")!r})
sys.meta_path.append(Editable())
tree = protocol.SourceTree(Path({str(base)!r}), Path({str(repository)!r}), Path({str(base)!r}))
isolation.enter(tree)
import mine
print(isolation.check_imports(tree), importlib.util.find_spec("mine.core"))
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


@pytest.mark.parametrize(("flags", "code", "verdict"), [((), 0, "improved"), (("--same-results",), 1, "regressed")])
def test_a_leaner_optimizer_with_its_sign_flipped_is_said_to_differ(repository, cli, monkeypatch, flags, code, verdict):
    monkeypatch.syspath_prepend(repository / "lib")
    flip = "self.param_groups[0]['params'][0].grad.neg_()"
    (repository / "lib/mine/core.py").write_text(OPTIMIZER.format(size=10, extra=flip))
    outcome = cli("gate", "--config", "bench.yaml", "--base", "HEAD", "--time-tolerance", "9000%", "--out", "v", *flags)
    (result,) = store.load(repository / "v").optimizers
    assert (outcome.code, result.verdict, result.same_results) == (code, verdict, False)
    assert result.update_error == pytest.approx(2, rel=1e-3)
    assert "The results changed" in (repository / "v/report.md").read_text().partition("\n## ")[0]
    assert "first at step 1 in shapes.0" in outcome.out
