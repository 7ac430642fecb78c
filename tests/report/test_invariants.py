"""Every kind of result agrees with itself, from quiet and from noisy recordings."""

import copy
import dataclasses
import json
import random
import subprocess
import time

import pytest
from helpers import DATA, PROFSUITE, SHARED_TRACES, needs_shared, write_config
from invariants import check_invariants
from simulated import built

import profiler_suite
from profiler_suite.measure.measurement import Measurement
from profiler_suite.measure.optimizer_result import full_result
from profiler_suite.results import store
from profiler_suite.results.common import Breakdown, Finding, Timing
from profiler_suite.results.inspection import MeanStep, RankRow
from profiler_suite.results.training import TrainingTimes

TRAINING = """
import random, sys, time, torch
torch.set_num_threads(1)
model = torch.nn.Sequential(torch.nn.Linear(128, 128), torch.nn.Linear(128, 128))
stalls = random.Random(0)
def stall(*_):
    time.sleep(float(sys.argv[1]) * (stalls.random() < 0.2))

class Whitened(torch.optim.SGD):
    calls = 0
    def step(self):
        self.calls += 1
        if self.calls % 7 == 0:
            self.basis = torch.linalg.eigh(model[0].weight.grad @ model[0].weight.grad.T)
        stall()
        super().step()

optimizer = Whitened(model.parameters(), lr=1e-3)
model.register_forward_hook(stall)
for _ in range(150):
    model(torch.randn(32, 128)).square().mean().backward()
    optimizer.step()
    optimizer.zero_grad()
"""


def test_the_built_ins_results_agree_with_themselves(five):
    assert check_invariants(five[0]) == {Breakdown, type(five[0].optimizers[0]), Timing, Finding}


@pytest.fixture(scope="module")
def recording(tmp_path_factory):
    """Shampoo, measured in this process."""
    entry = {"preconditioner": "root_inverse_shampoo", "options": {"precondition_frequency": 5}}
    session, job = built(entry, {"shapes": [[96, 96], [96, 32], [96]]}, clock=time.perf_counter)
    measurement = Measurement(job, tmp_path_factory.mktemp("trace") / "trace.json", True, session.warm_up())
    for round_ in range(4):
        taken = session.turn()
        measurement.turns.append(taken.turn)
        measurement.op_readings += session.light_window(round_, 1)
        measurement.line_readings += session.line_window(round_, 1, with_ops=True)
    measurement.schedules, measurement.final_state = taken.schedules, session.final_state()
    measurement.profile = session.profile(measurement.trace_path, 1e6)
    return measurement


def with_noise(measurement, rng):
    """Give each step a speed of its own, and stall some of its rows. None of it shows as a wait for a core."""

    def noisy(rows):
        speed = rng.lognormvariate(0, 0.4)
        return {row: ms * speed + (rng.random() < 0.03) * rng.uniform(1, 20) for row, ms in rows.items()}

    turns = copy.deepcopy(measurement.turns)
    for sample in (sample for turn in turns for sample in turn.samples):
        sample.ms = noisy({0: sample.ms})[0]
    ops = [dataclasses.replace(read, shown_ms=noisy(read.shown_ms)) for read in measurement.op_readings]
    lines = [
        dataclasses.replace(
            read, shown_ms=noisy(read.shown_ms), ops_ms={line: noisy(its) for line, its in read.ops_ms.items()}
        )
        for read in measurement.line_readings
    ]
    return dataclasses.replace(measurement, turns=turns, op_readings=ops, line_readings=lines)


@pytest.mark.parametrize("seed", range(8))
def test_an_optimizers_result_agrees_with_itself_under_noise(recording, five, seed):
    result, _ = full_result(with_noise(recording, random.Random(seed)))
    analysis = copy.copy(five[0])
    analysis.optimizers = [result]
    assert result.lines and Breakdown in check_invariants(analysis)


def with_stalls(source, target, rng):
    """Copy a trace, with everything held up at a few moments."""
    document = json.loads(source.read_text())
    events = [event for event in document["traceEvents"] if event.get("ph") == "X"]
    first, last = min(event["ts"] for event in events), max(event["ts"] + event["dur"] for event in events)
    stalls = [(rng.uniform(first, last), rng.uniform(0, (last - first) / 3)) for _ in range(6)]
    for event in events:
        start, end = (ts + sum(us for at, us in stalls if at < ts) for ts in (event["ts"], event["ts"] + event["dur"]))
        event.update(ts=start, dur=end - start)
    target.write_text(json.dumps(document))


@pytest.mark.parametrize("seed", [None, *range(4)])
def test_ranks_and_their_comparison_agree_with_themselves(tmp_path, seed):
    folder = DATA / "ranks/late"
    if seed is not None:
        for source in sorted(folder.glob("*.json")):
            with_stalls(source, tmp_path / source.name, random.Random(f"{seed}{source.name}"))
        folder = tmp_path
    assert check_invariants(profiler_suite.inspect_trace(folder)) >= {RankRow, MeanStep}
    check_invariants(profiler_suite.compare(DATA / "ranks/even", folder))


@needs_shared
@pytest.mark.heavy
def test_the_public_traces_agree_with_themselves():
    traces = [path for kind in ("public", "muon", "shampoo") for path in (SHARED_TRACES / kind).rglob("*.json.gz")]
    assert len(traces) > 10
    for path in traces:
        check_invariants(profiler_suite.inspect_trace(path))


@pytest.mark.training
@pytest.mark.parametrize("stall_s", [0, 0.01])
def test_a_training_run_agrees_with_itself(tmp_path, stall_s):
    (tmp_path / "train.py").write_text(TRAINING)
    subprocess.run([*PROFSUITE, "run", "--out", "run", "train.py", str(stall_s)], cwd=tmp_path, check=True)
    assert check_invariants(store.load(tmp_path / "run")) >= {TrainingTimes, Breakdown, Finding}


@pytest.mark.training
@pytest.mark.parametrize("command", ["sweep", "estimate"])
def test_a_sweep_and_an_estimate_agree_with_themselves(tmp_path, command):
    config = write_config(tmp_path, optimizers=["root_inverse_shampoo"], workload={"shapes": [[64, 64]]})
    options = {"vary": {"defaults.precondition_frequency": [2, 8]}} if command == "sweep" else {}
    assert Timing in check_invariants(getattr(profiler_suite, command)(config, out=tmp_path / "run", **options))
