import csv
import io
import itertools

import pytest
from helpers import RELEASED, write_config
from hypothesis import example, given
from hypothesis import strategies as st

from profiler_suite.commands.sweep import points
from profiler_suite.commands.sweep.report import sweep_csv
from profiler_suite.measure.measurement import RunningJob
from profiler_suite.results import store


def interrupt_at(monkeypatch, owner, name, call):
    """Raises Ctrl-C's exception in the place of one call."""
    real, calls = getattr(owner, name), itertools.count(1)

    def interrupting(*args):
        if next(calls) == call:
            raise KeyboardInterrupt
        return real(*args)

    monkeypatch.setattr(owner, name, interrupting)


def test_points_take_turns_survive_a_failed_one_and_resume_after_an_interruption(cli, tmp_path, monkeypatch):
    turns, take_turn = [], RunningJob.take_turn

    def note_turn(job):
        turns.append(job.measurement.job.config.workload.shapes[0].shape[0])
        take_turn(job)

    monkeypatch.setattr(RunningJob, "take_turn", note_turn)
    interrupt_at(monkeypatch, RunningJob, "profile", 2)
    config = write_config(tmp_path, optimizers=["adagrad"])
    command = "sweep", "--config", config, "--vary", "workload.shapes.0.size=8,0,32,9999999"
    assert (cli(*command).code, turns) == (130, [8, 32, 32, 8, 8, 32])
    resumed = cli(*command)
    assert (resumed.code, turns[6:], "same group" in resumed.out) == (3, [32, 32, 32], True)
    (folder,) = (tmp_path / "traces").iterdir()
    rows = list(csv.DictReader((folder / "sweep.csv").read_text().splitlines()))
    assert [(row["status"], row["state_bytes"]) for row in rows] == [
        ("ok", "512"),
        ("failed", ""),
        ("ok", "8192"),
        ("failed", ""),
    ]
    assert store.load(folder).trends[0].exponent is None
    assert {path.name for path in (folder / "plots").iterdir()} == {"cost-1.svg"}  # workloads have no Pareto front
    assert "--force" in cli("sweep", "--config", config, "--vary", "seed=1,2", "--out", folder).refusal()


def test_an_interruption_while_points_are_stored_loses_none(cli, tmp_path, monkeypatch):
    interrupt_at(monkeypatch, points, "save_provenance", 1)
    config = write_config(tmp_path, optimizers=["sgd"])
    assert cli("sweep", "--config", config, "--vary", "seed=1,2", "--out", "run").code == 130
    assert [(row.status, row.turn_group) for row in store.load(tmp_path / "run").points] == [("ok", 1)] * 2


def test_a_value_that_an_optimizer_refuses_fails_only_its_point(cli, tmp_path):
    config = write_config(tmp_path, optimizers=[{"name": "a", "target": "torch.optim.SGD", "options": {"lr": 1}}])
    assert cli("sweep", "--config", config, "--vary", "optimizers.a.options.lr=-1,0.1", "--out", "run").code == 3
    refused, measured = store.load(tmp_path / "run").points
    assert ("Invalid learning rate" in refused.error, measured.status) == (True, "ok")
    assert [path.name for path in (tmp_path / "run/points").iterdir()] == ["001"]


def test_a_busy_machine_leads_the_report_and_its_points_are_measured_again(cli, tmp_path, monkeypatch):
    config = write_config(tmp_path, optimizers=["adagrad"])
    command = "sweep", "--config", config, "--vary", "defaults.epsilon=0.1,0.2", "--out", "run"
    with monkeypatch.context() as patch:
        patch.setattr("profiler_suite.results.common.BUSY_SHARE", -1)
        patch.setattr("profiler_suite.measure.pacing.MAX_RETAKES", 0)
        assert cli(*command).out.startswith("Warning: busy_machine")
        assert [(row.bottleneck, row.pareto) for row in store.load(tmp_path / "run").points] == [(None, False)] * 2
    assert "2 stored points had to be measured again: the machine was busy" in cli(*command).out
    quiet = store.load(tmp_path / "run")
    assert (quiet.findings, any(row.pareto for row in quiet.points)) == ([], True)


def test_a_misspelt_key_is_refused_before_any_point(cli, tmp_path):
    outcome = cli("sweep", "--config", write_config(tmp_path), "--vary", "defaults.epsilom=1,2")
    assert "did you mean 'epsilon'" in outcome.refusal()


MINE = "import torch, helper\ndef build(params):\n    return torch.optim.SGD(params, momentum=helper.MOMENTUM)"


def test_a_stored_point_is_reused_only_with_the_same_code_versions_and_machine(cli, tmp_path, monkeypatch):
    (tmp_path / "mine.py").write_text(MINE)
    (tmp_path / "helper.py").write_text("MOMENTUM = 0")
    config, point = write_config(tmp_path, optimizers=[{"target": "mine.build"}]), tmp_path / "run/points/000"

    def again():
        outcome = cli("sweep", "--config", config, "--vary", "seed=1", "--out", "run")
        stored = store.load(tmp_path / "run")
        assert (outcome.code, list(tmp_path.glob("run/**/*.bak")), (point / "chrome/build.trace.json").exists()) == (
            0,
            [],
            True,
        )
        assert ("measured again" in outcome.out) == bool(stored.notes)
        return stored.reused_points, stored.points[0].memory.state_bytes, " ".join(stored.notes).partition(": ")[2]

    assert again() == (0, 0, "")
    (tmp_path / "mine.py").touch()
    assert again() == (1, 0, "")
    (tmp_path / "helper.py").write_text("MOMENTUM = 0.9")
    assert again() == (0, 1024, f"`{tmp_path.name}/helper.py` has changed.")
    stored = store.load(point)
    stored.environment.torch = "1.0"
    store.save(stored, point)
    assert again()[2].startswith("torch was `1.0`")
    monkeypatch.setattr("platform.node", lambda: "another")
    assert again() == (0, 1024, "this is another machine.")
    (point / store.PROVENANCE).unlink()  # as the released version left it
    assert again() == (0, 1024, "nothing says which code and data were measured.")
    (tmp_path / "mine").mkdir()
    (tmp_path / "mine/__init__.py").write_text(MINE.replace("helper.MOMENTUM", "0"))
    assert again() == (0, 0, "the code is now imported from another place.")


def test_a_sweep_that_replaces_a_run_resumes_beside_it(cli, tmp_path, monkeypatch):
    store.save(earlier := store.load(RELEASED / "sweep"), tmp_path / "run")
    command = "sweep", "--config", write_config(tmp_path, optimizers=["sgd"]), "--vary", "seed=1,2", "--out", "run"
    with monkeypatch.context() as patch:
        interrupt_at(patch, RunningJob, "profile", 2)
        assert (cli(*command, "--force").code, store.load(tmp_path / "run")) == (130, earlier)
    assert cli(*command).code == 0
    assert (store.load(tmp_path / "run").reused_points, len(store.load(tmp_path / "run").points)) == (1, 2)
    assert cli("report", "run", "--out", "copy").code == 0
    assert (tmp_path / "copy/points/001/chrome/sgd.trace.json").exists()


def cells(value):
    sweep = store.load(RELEASED / "sweep")
    sweep.points = sweep.points[:1]
    sweep.points[0].values, sweep.points[0].optimizer = {str(value): value}, str(value)
    header, row = csv.reader(io.StringIO(sweep_csv(sweep), newline=""))
    return header[1], row[0], row[1]


@given(st.sampled_from(["", " ", "\t"]), st.sampled_from("=+-@"), st.text("1.e+-=( ", max_size=5))
@example("", "-", "1+")
def test_a_name_is_never_a_formula_in_the_csv(space, sign, rest):
    name = f"{space}{sign}{rest}SUM()"
    assert cells(name) == (f"'{name}",) * 3


@pytest.mark.parametrize("number", [-1, -0.5, -1e-08, 3])
def test_a_number_stays_a_number_in_the_csv(number):
    assert [float(cell) for cell in cells(number)] == [number] * 3
