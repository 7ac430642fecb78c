import errno
import json
import os
import shutil

import filelock
import pytest
from helpers import DATA, RELEASED

from profiler_suite.results import store

needs_links = pytest.mark.skipif(os.name == "nt", reason="needs links")


@pytest.mark.parametrize("name", ["baseline.json", "results.json"])
@pytest.mark.parametrize("theirs", ["report.md", "report.html"])
def test_results_saved_among_the_users_files_overwrite_none(name, theirs, cli, tmp_path):
    shutil.copy(DATA / "run-v1/results.json", name)
    (tmp_path / theirs).write_text("mine")
    outcome = cli("report", name)
    assert (outcome.code, "--out" in outcome.err, "Cause" in outcome.out) == (0, True, True)
    assert ({path.name for path in tmp_path.iterdir()}, (tmp_path / theirs).read_text()) == ({name, theirs}, "mine")


def test_a_loose_file_replaces_its_own_report_but_not_that_of_a_run(cli, tmp_path):
    shutil.copy(DATA / "run-v1/results.json", "baseline.json")
    assert "Wrote" in cli("report", "baseline.json").err
    first = (tmp_path / "report.md").read_text()
    assert "Wrote" in cli("report", "baseline.json", "--top-k", "1").err
    second = (tmp_path / "report.md").read_text()
    assert (first != second, list(tmp_path.rglob("*.bak"))) == (True, [])
    shutil.copy("baseline.json", "results.json")
    assert "nothing was written" in cli("report", "baseline.json").err
    assert (tmp_path / "report.md").read_text() == second


@needs_links
@pytest.mark.parametrize("link", ["chrome/sgd.trace.json", "chrome", "chrome/extra", "timelines.json"])
def test_a_copy_follows_no_link(link, five, cli, tmp_path):
    run, secret = shutil.copytree(five[1], tmp_path / "run"), tmp_path / "secret"
    secret.mkdir()
    (secret / "sgd.trace.json").write_text('{"SECRET": []}')
    if (run / link).exists():
        (run / link).rename(tmp_path / "moved")
    (run / link).symlink_to(secret if link == "chrome" else secret / "sgd.trace.json")
    outcome = cli("report", run, "--out", "copy")
    files = [path for path in (tmp_path / "copy").rglob("*") if path.is_file()]
    assert not [path for path in files if path.is_symlink() or b"SECRET" in path.read_bytes()]
    assert (outcome.code, "behind a link" in outcome.err) == (0, link in ("chrome", "chrome/sgd.trace.json"))
    assert (tmp_path / "copy/chrome/adagrad.trace.json").exists() == (link != "chrome")


def test_a_copy_takes_no_file_that_the_results_name_outside_their_traces(cli, tmp_path):
    document = store.load(DATA / "run-v1")
    for result, name in zip(document.optimizers, ("../secret.txt", "secret.txt"), strict=False):
        result.trace = name
    store.save(document, tmp_path / "run")
    for folder in (tmp_path, tmp_path / "run"):
        (folder / "secret.txt").write_text("mine")
    assert cli("report", "run", "--out", "deep/copy").code == 0
    assert not list(tmp_path.glob("deep/**/secret.txt"))


@needs_links
def test_rendering_in_place_writes_through_no_link(cli, tmp_path):
    run, outside = shutil.copytree(RELEASED / "run", tmp_path / "run"), tmp_path / "outside"
    outside.mkdir()
    for name in ("plots", "tensorboard"):
        (run / name).symlink_to(outside)
    (run / "report.md").symlink_to(outside / "report.md")
    assert (cli("report", run).code, list(outside.iterdir()), (run / "report.md").is_file()) == (0, [], True)


@pytest.mark.parametrize("number", [errno.EACCES, errno.EROFS])
def test_a_read_only_run_is_still_printed(number, cli, tmp_path, monkeypatch):
    def refuse(*_, **__):  # root may write anywhere
        raise OSError(number, os.strerror(number))

    monkeypatch.setattr(filelock.FileLock, "acquire", refuse)
    outcome = cli("report", shutil.copytree(DATA / "run-v1", tmp_path / "run"), "--json")
    assert (outcome.code, json.loads(outcome.out)["kind"], "nothing was written" in outcome.err) == (0, "analyze", True)


def test_a_copy_inside_the_run_works_unless_it_lies_among_the_runs_own_files(cli, tmp_path):
    run = shutil.copytree(RELEASED / "run", tmp_path / "run")
    assert "own files" in cli("report", run, "--out", run / "chrome/copy").refusal()
    assert "not a folder" in cli("report", run, "--out", run / "results.json").refusal()
    assert cli("report", run, "--out", run / "copy").code == 0
    assert store.load(run / "copy") == store.load(run)
