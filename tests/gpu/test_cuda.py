"""These need a GPU. `make gpu-check DEVICE=cpu` runs them on the CPU, so that the tests themselves are tried."""

import os
import subprocess
import sys
from pathlib import Path

import pytest
import torch
from helpers import QUICK, write_config

from profiler_suite import analyze, inspect_trace

DEVICE = os.environ.get("PROFSUITE_TEST_DEVICE") or ("cuda" if torch.cuda.is_available() else None)
ON_CUDA = DEVICE != "cpu"
SIDE = 2048 if ON_CUDA else 64

pytestmark = pytest.mark.skipif(DEVICE is None, reason="needs a CUDA device")
only_cuda = pytest.mark.skipif(not ON_CUDA, reason="has no counterpart on the CPU")


class Periodic(torch.optim.Optimizer):
    def __init__(self, params, tf32=False):
        super().__init__(params, {})
        self.calls, torch.backends.cuda.matmul.allow_tf32 = 0, tf32

    @torch.no_grad()
    def step(self):
        self.calls += 1
        for param in self.param_groups[0]["params"]:
            param.sub_(param.grad @ param.grad.T, alpha=1e-6)
            if self.calls % 7 == 0:
                param.sub_(torch.linalg.qr(param.grad).Q, alpha=1e-3)


def analyzed(folder, **config):
    return analyze(write_config(folder, device=DEVICE, **config), out=folder / "run").optimizers


def test_ops_are_ranked_by_the_devices_time(tmp_path):
    workload, defaults = {"shapes": [{"shape": [SIDE // 4] * 2, "count": 4}]}, {"precondition_frequency": 5}
    for result in analyzed(tmp_path, workload=workload, defaults=defaults, measure=QUICK | {"cache": "cold"}):
        assert (result.status, result.ranked_by) == ("ok", "device" if ON_CUDA else "cpu")
        assert result.gpu_utilization > 0 if ON_CUDA else result.gpu_utilization is None
        assert bool(result.host_waits) == (ON_CUDA and "shampoo" in result.name)
        assert all(op.phase == "refresh" for op in result.ops if op.name in {wait.op for wait in result.host_waits})


def test_the_events_around_the_parts_account_for_the_step(tmp_path):
    workload = {"shapes": [{"shape": [SIDE, SIDE], "count": 8}, [SIDE]]}
    (result,) = analyzed(tmp_path, workload=workload, optimizers=["muon"])
    ratios = [sum(sample.part_ms) / sample.ms for turn in result.turns for sample in turn.samples]
    assert 0.8 < sorted(ratios)[len(ratios) // 2] <= 1


def test_a_foreign_optimizer_has_its_period_its_lines_its_kernels_and_its_tf32(tmp_path, monkeypatch):
    monkeypatch.syspath_prepend(Path(__file__).parent)
    entries = [{"name": str(tf32), "target": "test_cuda.Periodic", "options": {"tf32": tf32}} for tf32 in (False, True)]
    for result in analyzed(tmp_path, workload={"shapes": [[SIDE, SIDE]]}, optimizers=entries):
        assert (result.period, result.tf32) == (7, result.name == "True" if ON_CUDA else None)
        assert any("linalg.qr" in line.code for line in result.lines)
        assert not any("no kernel" in warning for warning in result.warnings)


SYNCHRONIZING = """
import sys, time, torch
x = torch.ones(2048, 2048, device=sys.argv[1])
with torch.profiler.profile(with_stack=True) as profile:
    for step in range(5):
        with torch.profiler.record_function(f"ProfilerStep#{step}"):
            (x @ x @ x).sum().item()
            time.sleep(0.001)
profile.export_chrome_trace(sys.argv[2])
"""


@only_cuda
def test_a_real_synchronization_is_named_as_a_cause_of_idle_time(tmp_path):
    subprocess.run([sys.executable, "-c", SYNCHRONIZING, DEVICE, tmp_path / "trace.json"], check=True)
    (trace,) = inspect_trace(tmp_path / "trace.json").traces
    (sync,) = (idle for idle in trace.idle_causes if idle.cause == "synchronization")
    assert sync.sources[0].op == "aten::item"
    assert sum(idle.us for idle in trace.idle_causes) == pytest.approx(trace.device_idle_us)
