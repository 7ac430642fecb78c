import tempfile

import pytest
import torch

import profiler_suite
from profiler_suite import InputError
from profiler_suite.report.publish import RunFolder
from profiler_suite.results import store


def watched(out, meanwhile=lambda: None, **options):
    model = torch.nn.Linear(2, 2)
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
    with profiler_suite.watch(optimizer, skip=1, steps=2, out=out, **options) as watching:
        for _ in range(4):
            model(torch.ones(2)).sum().backward()
            optimizer.step()
        meanwhile()
    return watching.folder


def test_nothing_is_created_before_the_end_and_no_temporary_file_is_left(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (scratch := tmp_path / "scratch").mkdir()
    monkeypatch.setattr(tempfile, "tempdir", str(scratch))
    folder = watched(None, (tmp_path / "traces").mkdir)
    assert ((folder / "chrome/steps.trace.json").is_file(), list(scratch.glob("profsuite*"))) == (True, [])


def test_a_file_that_the_script_writes_over_an_earlier_runs_is_the_scripts(tmp_path):
    out = watched(tmp_path / "out")
    assert watched(out, force=True) == out
    folder = watched(out, lambda: (out / "report.md").write_text("mine"), force=True)
    assert (folder, (out / "report.md").read_text(), store.load(folder).kind) == (out / "profsuite", "mine", "run")


@pytest.mark.parametrize(
    ("name", "subfolder"), [("plots/loss.svg", ""), ("chrome/mine.trace.json", ""), ("plots/phases.svg", "profsuite")]
)
def test_the_run_steps_aside_only_for_a_file_that_it_would_replace(name, subfolder, tmp_path):
    (tmp_path / name).parent.mkdir()
    (tmp_path / name).write_text("mine")
    assert (watched(tmp_path), (tmp_path / name).read_text()) == (tmp_path / subfolder, "mine")


def test_a_folder_that_another_run_is_writing_to_loses_neither(tmp_path):
    with RunFolder(tmp_path, ""):
        assert watched(tmp_path) == tmp_path / "profsuite"


def test_a_folder_that_could_not_be_written_is_refused_before_the_training(tmp_path):
    (tmp_path / "file").touch()
    with pytest.raises(InputError, match="it is not a folder"):
        watched(tmp_path / "file/out", meanwhile=pytest.fail)
