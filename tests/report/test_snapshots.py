"""The wording of each kind of report. After a deliberate change, run pytest with --update-snapshots."""

import shutil
from pathlib import Path

import pytest
from helpers import DATA, RELEASED_RUNS, run_id


@pytest.fixture
def check_snapshot(request):
    def check(report, name):
        snapshot = Path(__file__).parent / f"snapshots/{name}.md"
        if request.config.getoption("--update-snapshots"):
            snapshot.write_bytes(report.read_bytes())
        assert report.read_bytes().decode().splitlines() == snapshot.read_bytes().decode().splitlines()

    return check


@pytest.mark.parametrize("run", [*RELEASED_RUNS, DATA / "estimate-fit"], ids=run_id)
def test_a_stored_run_reads_as_its_snapshot(run, cli, tmp_path, check_snapshot):
    cli("report", shutil.copytree(run, tmp_path / "run"))
    check_snapshot(tmp_path / "run/report.md", run_id(run))


@pytest.mark.parametrize("args", [("inspect", "late"), ("compare", "even", "late")], ids=lambda args: args[0])
def test_the_traces_of_two_ranks_read_as_their_snapshot(args, cli, tmp_path, check_snapshot):
    shutil.copytree(DATA / "ranks", tmp_path, dirs_exist_ok=True)
    cli(*args, "--out", "run")
    check_snapshot(tmp_path / "run/report.md", f"ranks-{args[0]}")
