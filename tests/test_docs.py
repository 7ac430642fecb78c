"""The examples in the docs are run as they are written."""

import json
import os
import re
import shlex
import subprocess
import sys
from pathlib import Path

import nbclient
import nbformat
import pytest
from helpers import TESTS, write_config
from ruamel.yaml import YAML

import profiler_suite
from profiler_suite.cli import cli as commands
from profiler_suite.config.load import ConfigSource

ROOT = TESTS.parent
PAGES = [ROOT / "README.md", ROOT / "CHANGELOG.md", *sorted((ROOT / "docs").glob("*.md"))]


def examples(page, language):
    return re.findall(rf"^```{language}\n(.*?)^```", (ROOT / page).read_text(encoding="utf-8"), re.M | re.S)


def test_the_shell_examples_run(cli):
    lines = "".join(examples("docs/commands.md", "sh") + examples("docs/traces.md", "sh")).splitlines()
    assert lines
    for line in lines:
        assert cli(*shlex.split(line)[1:]).code == 0, line


def test_the_python_example_runs(tmp_path):
    code = examples("docs/python.md", "python")[0]
    (tmp_path / "example.py").write_text(code)
    done = subprocess.run([sys.executable, "example.py"], cwd=tmp_path, capture_output=True, text=True, check=False)
    assert done.stdout.split()[1:] == ["unchanged"], done.stderr


@pytest.mark.heavy
def test_the_notebook_example_runs_in_a_jupyter_kernel(tmp_path):
    setup, analyze = examples("docs/python.md", "python")[1].split("analysis = ")
    cells = [
        setup + "before = [param.detach().clone() for param in model.parameters()]",
        "analysis = " + analyze,
        examples("docs/python.md", "python")[2],
        "assert all(map(torch.equal, before, model.parameters()))\n"
        "assert all(param.grad is None and not param.is_shared() for param in model.parameters())\n"
        "assert [result.status for result in analysis.optimizers] == ['ok'] * 3",
    ]
    notebook = nbformat.v4.new_notebook(cells=list(map(nbformat.v4.new_code_cell, cells)))
    nbclient.execute(notebook, cwd=tmp_path, kernel_name="python3")
    shown, frame = (notebook.cells[index].outputs[-1]["data"] for index in (1, 2))
    assert all(piece in shown["text/html"] for piece in ("<table", "<svg", "SignSGD"))
    assert len(shown["text/plain"]) < 200
    assert all(piece in frame["text/html"] for piece in ("amortized_ms", "state_bytes", "SignSGD"))


@pytest.mark.training
def test_the_race_example_runs(cli, tmp_path):
    for name, language in (("mine.py", "python"), ("mine.yaml", "yaml")):
        (tmp_path / name).write_text(examples("docs/race.md", language)[0])
    result = json.loads(cli("race", "--config", "mine.yaml", "--set", "race.steps=30", "--json").out)
    assert all(racer["speedup"] for racer in result["optimizers"])
    assert not [note for note in result["notes"] if "seed" in note]


def test_the_config_examples_are_valid(tmp_path):
    for text in examples("docs/config.md", "yaml"):
        (tmp_path / "c.yaml").write_text(text)
        assert ConfigSource.open(tmp_path / "c.yaml").resolve().optimizers


def test_every_command_line_in_the_docs_and_the_help_parses():
    helps = [command.help for command in (commands, *commands.commands.values())]
    assert all("Examples:" in text for text in helps)
    for text in [*helps, *(page.read_text(encoding="utf-8") for page in PAGES)]:
        for name, rest in re.findall(r"^ *profsuite (\w+)([^#\n]*)", text, re.M):
            if name in commands.commands:
                assert commands.commands[name].make_context(name, shlex.split(rest)).params


def test_every_command_flag_and_python_name_is_documented():
    manual = "".join(page.read_text(encoding="utf-8") for page in PAGES if page.name != "CHANGELOG.md")
    params = [param for command in commands.commands.values() for param in command.params]
    flags = {flag for param in params if not getattr(param, "hidden", False) for flag in param.opts}
    names = {*commands.commands, *profiler_suite.__all__, *(flag for flag in flags if flag.startswith("--"))}
    assert names - set(re.findall(r"[\w-]+", manual)) == set()


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_somewhere(page):
    for path, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", page.read_text(encoding="utf-8")):
        target = page.parent / path if path else page
        assert target.exists()
        if anchor:
            headings = re.findall(r"^#+ (.*)", target.read_text(encoding="utf-8"), re.M)
            assert anchor in [re.sub(r"[^\w -]", "", heading).lower().replace(" ", "-") for heading in headings]


@pytest.mark.skipif(os.name == "nt", reason="the workflow's steps are bash")
def test_the_github_workflows_steps_run_in_a_clone(tmp_path):
    (origin := tmp_path / "origin").mkdir()
    write_config(origin, optimizers=["sgd"])
    identity = "-c user.name=t -c user.email=t@example.invalid"
    subprocess.run(
        f"git init -b main && git add . && git {identity} commit -m base && git clone . ../clone",
        shell=True,
        cwd=origin,
        check=True,
    )
    steps = YAML(typ="safe").load(examples("docs/regressions.md", "yaml")[0])["jobs"]["gate"]["steps"]
    environment = os.environ | {
        "PATH": f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}",
        "GITHUB_BASE_REF": "main",
        "RUNNER_TEMP": str(tmp_path),
        "GITHUB_STEP_SUMMARY": str(tmp_path / "summary.md"),
    }
    gate, summary = (step["run"] for step in steps[-2:])
    subprocess.run(
        f"{gate} --budget 5 --time-tolerance 500% && {summary}",
        shell=True,
        cwd=tmp_path / "clone",
        env=environment,
        check=True,
    )
    verdict = json.loads((tmp_path / "verdict/results.json").read_text())["verdict"]
    assert f"**{verdict.capitalize()}:" in (tmp_path / "summary.md").read_text()
