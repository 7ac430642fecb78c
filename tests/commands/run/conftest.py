import types
from unittest.mock import Mock

import pytest
from simulated import CLOCK


@pytest.fixture
def simulated_clock(monkeypatch, request):
    clock = types.SimpleNamespace(perf_counter=CLOCK, perf_counter_ns=lambda: round(CLOCK.seconds * 1e9))
    for module in ("worker.instruments.line_probe", "commands.run.stopwatch", "commands.run.recorder"):
        monkeypatch.setattr(f"profiler_suite.{module}.time", clock)
    # The clock's own module lies in this project too, and would have all the time.
    monkeypatch.setattr(
        "profiler_suite.commands.run.step_probes.OptimizerCode", lambda *_: Mock(contains=str(request.path).__eq__)
    )


@pytest.fixture(autouse=True)
def _no_full_collections(monkeypatch):
    """Among all that the tests have imported, each takes half a second."""
    monkeypatch.setattr("profiler_suite.commands.run.recorder._collect_garbage", lambda: None)


@pytest.fixture
def no_files(monkeypatch):
    monkeypatch.setattr("profiler_suite.report.publish.render", lambda *_, **__: None)
    monkeypatch.setattr("profiler_suite.commands.run.summary.machine_ceilings", lambda *_: None)
