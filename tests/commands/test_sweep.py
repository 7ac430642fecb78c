import csv
import io

import pytest
from helpers import RELEASED, write_config
from hypothesis import example, given
from hypothesis import strategies as st

from profiler_suite.commands.sweep import api as sweep_api
from profiler_suite.commands.sweep.report import sweep_csv
from profiler_suite.results import store


def test_a_sweep_survives_a_failed_point_and_resumes_after_an_interruption(cli, tmp_path, monkeypatch):
    config, measured, real = write_config(tmp_path, optimizers=["adagrad"]), [], sweep_api.measure_config

    def interrupt_once(config, *rest, **options):
        measured.append(config.workload.shapes[0].shape[0])
        if measured == [8, 32]:
            raise KeyboardInterrupt
        return real(config, *rest, **options)

    monkeypatch.setattr(sweep_api, "measure_config", interrupt_once)
    command = "sweep", "--config", config, "--vary", "workload.shapes.0.size=8,0,32,9999999"
    assert cli(*command).code == 130
    assert cli(*command).code == 3
    assert measured == [8, 32, 32, 9999999]
    (folder,) = (tmp_path / "traces").iterdir()
    rows = list(csv.DictReader((folder / "sweep.csv").read_text().splitlines()))
    assert [(row["status"], row["state_bytes"]) for row in rows] == [
        ("ok", "512"),
        ("failed", ""),
        ("ok", "8192"),
        ("failed", ""),
    ]
    assert store.load(folder).trends[0].exponent is not None
    assert {path.name for path in (folder / "plots").iterdir()} == {"cost-1.svg"}  # workloads have no Pareto front
    assert "--force" in cli("sweep", "--config", config, "--vary", "seed=1,2", "--out", folder).refusal()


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

        def interrupt_the_second(config, *rest, real=sweep_api.measure_config, **options):
            if config.seed == 2:
                raise KeyboardInterrupt
            return real(config, *rest, **options)

        patch.setattr(sweep_api, "measure_config", interrupt_the_second)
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
