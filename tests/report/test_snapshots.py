"""The wording of each kind of report. After a deliberate change, run pytest with --update-snapshots."""

import shutil
from pathlib import Path

import pytest
from helpers import RELEASED_RUNS


@pytest.mark.parametrize("run", RELEASED_RUNS, ids=lambda run: run.name)
def test_a_stored_run_reads_as_its_snapshot(run, cli, tmp_path, request):
    cli("report", shutil.copytree(run, tmp_path / "run"))
    report, snapshot = (tmp_path / "run/report.md").read_bytes(), Path(__file__).parent / f"snapshots/{run.name}.md"
    if request.config.getoption("--update-snapshots"):
        snapshot.write_bytes(report)
    assert report.decode().splitlines() == snapshot.read_bytes().decode().splitlines()
