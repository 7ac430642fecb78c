import errno
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
from helpers import DATA, write_config

from profiler_suite import InputError
from profiler_suite.files import write_file
from profiler_suite.report.publish import RunFolder
from profiler_suite.results import store


def test_a_folder_that_is_taken_or_unwritable_is_refused(cli, tmp_path, five):
    config = write_config(tmp_path)
    assert "--force" in cli("analyze", "--config", config, "--out", five[1]).refusal()
    assert "cannot write" in cli("analyze", "--config", config, "--out", config / "below-a-file").refusal()
    with RunFolder(tmp_path / "busy", ""):
        assert "another run" in cli("analyze", "--config", config, "--out", "busy", "--force").refusal()
    with RunFolder(None, "same") as first, RunFolder(None, "same") as second:
        assert first.path != second.path


def test_a_full_disk_leaves_the_earlier_file_and_no_half_of_a_new_one(tmp_path, monkeypatch):
    def fill_disk(path, content):
        path.write_text("half")
        raise OSError(errno.ENOSPC, "No space left on device")

    (tmp_path / "f").write_text("earlier")
    monkeypatch.setattr(Path, "write_bytes", fill_disk)
    with pytest.raises(InputError, match="No space left"):
        write_file(tmp_path / "f", "new")
    assert [path.read_text() for path in tmp_path.iterdir()] == ["earlier"]


def test_force_replaces_a_run_and_spares_the_users_own_files(five, cli, tmp_path):
    run = shutil.copytree(five[1], tmp_path / "run")
    (run / "plots/loss.svg").write_text("mine")
    assert cli("inspect", DATA / "damaged/base.json", "--out", run, "--force").code == 0
    assert (run / "plots/loss.svg").read_text() == "mine"
    assert not (run / "chrome").exists()
    assert [path.name for path in (run / "tensorboard").iterdir()] == ["base"]


def test_a_report_never_replaces_its_own_input(cli, tmp_path):
    run = shutil.copytree(DATA / "run-v1", tmp_path / "run")
    assert "being compared" in cli("compare", run, run, "--out", run, "--force").refusal()
    assert store.load(run).kind == "analyze"


def test_the_lock_of_a_killed_run_does_not_hold_the_folder(tmp_path):
    claim = "import os; from profiler_suite.report.publish import RunFolder; "
    claim += f"held = RunFolder({str(tmp_path)!r}, ''); os._exit(9)"
    assert subprocess.run([sys.executable, "-c", claim], check=False).returncode == 9
    assert list(tmp_path.iterdir())
    with RunFolder(tmp_path, ""):
        pass
    assert not list(tmp_path.iterdir())
