import json
import subprocess
import sys

import pytest
from helpers import by_name, write_config

from profiler_suite import analyze
from profiler_suite.measure import capacity, worker_process
from profiler_suite.measure.worker_process import Worker, WorkerSession
from profiler_suite.processes import COMPILER_VARIABLE


def test_optimizers_take_turns_in_alternating_order(tmp_path, monkeypatch):
    turns, call = [], Worker.ask

    def noting_turns(worker, function, *args, **kwargs):
        if function == WorkerSession.turn:
            turns.append(id(worker))
        return call(worker, function, *args, **kwargs)

    monkeypatch.setattr(Worker, "ask", noting_turns)
    analyze(write_config(tmp_path, optimizers=["sgd", "adagrad"]), out=tmp_path / "run")
    first, second = turns[:2]
    assert first != second
    assert turns == [first, second, second, first, first, second]


def test_workers_can_be_spawned_where_there_is_no_fork_server(tmp_path, monkeypatch):
    monkeypatch.setattr(worker_process, "START_METHOD", "spawn")
    monkeypatch.chdir(tmp_path)
    (tmp_path / "profile.py").write_text("raise SystemExit('a file of the user was taken for the standard module')")
    (result,) = analyze(write_config(tmp_path, optimizers=["adagrad"]), out=tmp_path / "run").optimizers
    assert (result.status, by_name(result.ops)["aten::sqrt"].calls) == ("ok", 1)


def test_optimizers_that_do_not_fit_together_run_in_sequence(tmp_path, monkeypatch):
    monkeypatch.setattr(capacity, "available_bytes", lambda: 200_000_000)
    analysis = analyze(write_config(tmp_path, optimizers=["sgd", "adagrad"]), out=tmp_path / "run")
    assert [result.status for result in analysis.optimizers] == ["ok", "ok"]
    assert "did not fit in memory together" in (tmp_path / "run/report.md").read_text()


SAYS_WHAT_IS_NOT_PRELOADED = """
import json, sys
from profiler_suite.worker.preload import COMPILER_MODULES
preloaded = set(sys.modules)
import profiler_suite.commands.race.trainer
print(json.dumps([sorted(set(COMPILER_MODULES) - preloaded), sorted(set(sys.modules) - preloaded)]))
"""


def test_the_fork_server_loads_every_module_that_it_names_and_all_that_a_races_trainer_needs():
    printed = subprocess.check_output([sys.executable, "-c", SAYS_WHAT_IS_NOT_PRELOADED], text=True)
    stale, left_for_the_trainer = json.loads(printed)
    assert stale == []
    # If another command started the fork server, every trial imports these.
    trainer = ["commands", "commands.race", "commands.race.schedule", "commands.race.trainer"]
    assert left_for_the_trainer == [f"profiler_suite.{module}" for module in trainer]


MEASURE_AND_LIST_MODULES = """
import sys
from pathlib import Path
from profiler_suite.config.load import ConfigSource
from profiler_suite.measure.side_by_side import measure_config
from profiler_suite.measure.worker_process import compiler_only_if_needed

config = ConfigSource.open(sys.argv[1]).resolve()
with compiler_only_if_needed(config):
    ((result, measurement),) = measure_config(config, Path.cwd()).optimizers
print(bool(result.ops and result.lines), any("_dynamo" in file for file in measurement.final_state.module_files))
"""


@pytest.mark.training
def test_built_ins_are_measured_without_importing_the_compiler(tmp_path, monkeypatch):
    monkeypatch.delenv(COMPILER_VARIABLE, raising=False)
    workload = {"model": "transformer", "options": {"width": 32, "layers": 1, "vocab": 64, "context": 8}}
    config = write_config(tmp_path, workload=workload, optimizers=["root_inverse_shampoo"])
    command = [sys.executable, "-c", MEASURE_AND_LIST_MODULES, config]
    assert subprocess.run(command, cwd=tmp_path, capture_output=True, text=True, check=True).stdout == "True False\n"
