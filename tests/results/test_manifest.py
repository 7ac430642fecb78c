"""Which files in a folder are its run's: by the manifest, or worked out for a run that has none."""

import json
import shutil
from pathlib import Path

import pytest
from helpers import DATA, RELEASED, RELEASED_RUNS, run_id

from profiler_suite.results import store

TRACE = DATA / "damaged/base.json"
LISTED_RUNS = [run for run in RELEASED_RUNS if (run / "files.txt").exists()]
# Pieces of the pages and plots that both releases wrote.
STAND_INS = {
    ".html": """content="default-src 'none'; img-src data:; style-src 'unsafe-inline'; script-src 'sha256-""",
    ".svg": 'style="fill: none; stroke: #7d8590; stroke-width: 0.8"',
}
USERS = [
    "notes.txt",
    "chrome/mine.trace.json",
    "plots/per-rank.svg",
    "plots/mine.svg",
    "tensorboard/mine/mine.1.pt.trace.json.gz",
    "tensorboard/adamw/events.out.tfevents.1.host",
    "points/mine/results.json",
]


def files_in(folder):
    return {path.relative_to(folder) for path in folder.rglob("*") if path.is_file()}


def write(path, content):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(content)


@pytest.mark.parametrize("run", LISTED_RUNS, ids=run_id)
def test_the_files_of_a_released_run_are_told_from_the_users(run, tmp_path):
    written = set(map(Path, (run / "files.txt").read_text().split()))
    for file in written:
        write(tmp_path / file, STAND_INS.get(file.suffix, ""))
    shutil.copy(run / "results.json", tmp_path)
    for point in tmp_path.glob("points/*"):  # their results were not kept
        analysis = store.load(RELEASED / "analyze")
        analysis.config = store.load(run).config
        analysis.optimizers[0].trace = "chrome/root_inverse_shampoo.trace.json"
        store.save(analysis, point)
    for name in USERS:
        write(tmp_path / name, "mine")
    assert store.run_files(tmp_path) == written


@pytest.mark.parametrize("name", ["sweep", "race", "run"])
def test_the_manifest_lists_what_was_written_also_after_rendering_again(name, cli, tmp_path):
    assert cli("report", DATA / "released-214135e" / name, "--out", "run").code == 0
    for _ in range(2):
        listed = json.loads((tmp_path / "run" / store.MANIFEST).read_text())["files"]
        assert set(map(Path, [*listed, store.MANIFEST])) == files_in(tmp_path / "run")
        assert "Wrote" in cli("report", "run").err
    assert not list(tmp_path.rglob("*.bak"))


def test_a_manifest_cannot_claim_a_file_outside_or_one_that_no_run_writes(cli, tmp_path):
    assert cli("inspect", TRACE, "--out", "run").code == 0
    mine = [tmp_path / "report.md", tmp_path / "run/notes.txt", tmp_path / "run/other/results.json"]
    for path in mine:
        write(path, "mine")
    manifest = json.loads((tmp_path / "run" / store.MANIFEST).read_text())
    manifest["files"] += ["../report.md", str(mine[0]), "notes.txt", "other/results.json"]
    write(tmp_path / "run" / store.MANIFEST, json.dumps(manifest))
    assert cli("inspect", TRACE, "--out", "run", "--force").code == 0
    assert [path.read_text() for path in mine] == ["mine"] * 3


def test_a_manifest_does_not_speak_for_results_that_were_saved_over_its_own(cli, tmp_path):
    assert cli("report", RELEASED / "gate", "--out", "run").code == 0
    shutil.copy(RELEASED / "sweep/results.json", tmp_path / "run")
    (tmp_path / "run/timelines.json").unlink()
    for name in ("report.md", "report.html"):
        write(tmp_path / "run" / name, "mine")
    assert cli("inspect", TRACE, "--out", "run", "--force").code == 0
    assert (tmp_path / "run/report.md.bak").read_text() == "mine"


def test_the_users_plots_need_no_force_and_are_kept(cli, tmp_path):
    for name in ("loss", "times"):
        write(tmp_path / f"run/plots/{name}.svg", "mine")
    assert cli("report", RELEASED / "gate", "--out", "run").code == 0
    assert [(tmp_path / "run/plots" / name).read_text() for name in ("loss.svg", "times.svg.bak")] == ["mine"] * 2
