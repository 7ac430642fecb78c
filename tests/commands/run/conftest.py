import types
from unittest.mock import Mock

import numpy as np
import pytest
from simulated import CLOCK

from profiler_suite import watch
from profiler_suite.analysis.events.unprofiled import EventCost, _laid_out
from profiler_suite.commands.run import hooks, recorder, step_probes, summary
from profiler_suite.preconditioners.scope import Scope
from profiler_suite.trace.reader import read_trace
from profiler_suite.worker.instruments import profiler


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
def watched(tmp_path):
    def watch_loop(optimizers, iteration, count, **options):
        with watch(optimizers, **{"skip": 2, "steps": 4} | options, out=tmp_path) as result:
            for number in range(1, count + 1):
                iteration(number)
        return result.result.traces[0]

    return watch_loop


@pytest.fixture
def no_files(monkeypatch):
    monkeypatch.setattr("profiler_suite.report.publish.render", lambda *_, **__: None)
    monkeypatch.setattr("profiler_suite.commands.run.summary.machine_ceilings", lambda *_: None)


@pytest.fixture
def simulated_traces(simulated_clock, monkeypatch):
    """Put the clock's time into the profiles too, as scopes."""
    spend = CLOCK.spend

    def spend_in_a_scope(ms):
        with Scope(f"spend {ms}"):
            pass
        spend(ms)

    def stretched(trace):
        ms = np.array([float(name[6:]) if name.startswith("spend ") else 0 for name in trace.names])[trace.host.name]
        return _laid_out(trace, np.where(ms > 0, ms * 1e6, 1).astype(np.int64))

    monkeypatch.setattr(CLOCK, "spend", spend_in_a_scope)
    for module in (recorder, summary, profiler):
        monkeypatch.setattr(module, "read_trace", lambda *args, **kwargs: stretched(read_trace(*args, **kwargs)))
    monkeypatch.setattr(summary, "measure_event_cost", lambda full: EventCost(0, 0, 0))
    monkeypatch.setattr(step_probes, "measure_event_cost", lambda full: EventCost(0, 0, 0))


@pytest.fixture(autouse=True)
def _no_hooks_from_earlier_tests():
    """Hooks stay in place once code was compiled with them, and a later `watch` would take them over."""
    while hooks._LEFT_IN_PLACE:
        hooks._LEFT_IN_PLACE.pop()._patches.close()
