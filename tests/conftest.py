import errno
import os
import signal
from dataclasses import dataclass
from pathlib import Path

import pytest
from helpers import QUICK
from hypothesis import settings

import profiler_suite
from profiler_suite.cli import invoke

pytest.register_assert_rewrite("invariants")
settings.register_profile("seeded", derandomize=True, deadline=None, max_examples=60, database=None)
settings.load_profile("seeded")


def pytest_addoption(parser):
    parser.addoption("--update-snapshots", action="store_true", help="Rewrite the reports' snapshots.")


def pytest_configure():
    # A shell starts a background command with SIGINT ignored, which the processes that tests interrupt would inherit.
    signal.signal(signal.SIGINT, signal.default_int_handler)
    os.environ.pop("COLUMNS", None)  # readline sets it
    os.environ["PROFSUITE_IGNORE_BUSY"] = "1"  # the tests run beside each other
    os.environ["PROFSUITE_PRELOAD_COMPILER"] = "1"  # and share one fork server


@pytest.fixture(scope="session", autouse=True)
def _own_cache(tmp_path_factory):
    os.environ["XDG_CACHE_HOME"] = str(tmp_path_factory.mktemp("cache"))


@dataclass
class Outcome:
    code: int
    out: str
    err: str

    def refusal(self):
        """The one line of a refused command."""
        errors = [line for line in self.err.splitlines() if line.startswith("Error: ")]
        assert (self.code, len(errors), self.out) == (2, 1, ""), self.err
        assert self.err.rstrip().endswith(errors[0])
        return errors[0]


@pytest.fixture
def cli(capsys, tmp_path, monkeypatch):
    """Runs a command in this process, so that all tests share one fork server, from an empty folder."""
    monkeypatch.chdir(tmp_path)

    def run(*args):
        capsys.readouterr()
        return Outcome(invoke(list(map(str, args))), *capsys.readouterr())

    return run


@pytest.fixture
def full_disk(monkeypatch):
    """For this process's files; a worker still writes its trace."""

    def write_bytes(path, content):
        raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))

    monkeypatch.setattr(Path, "write_bytes", write_bytes)


@pytest.fixture(scope="session")
def five(tmp_path_factory):
    """The built-ins on a tiny transformer: the analysis and its folder."""
    folder = tmp_path_factory.mktemp("logs") / "five"
    config = {
        "name": "five",
        "device": "cpu",
        "workload": {"model": "transformer", "options": {"width": 32, "layers": 1, "vocab": 64, "context": 8}},
        "defaults": {"precondition_frequency": 10, "max_preconditioner_dim": 64},
        "measure": QUICK,
    }
    return profiler_suite.analyze(config, out=folder), folder
