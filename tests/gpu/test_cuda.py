import pytest
import torch
from helpers import QUICK, write_config

from profiler_suite import analyze, race


@pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a CUDA device")
def test_on_cuda_ops_are_ranked_by_device_time(tmp_path):
    config = write_config(
        tmp_path,
        device="cuda",
        workload={"shapes": [{"shape": [512, 512], "count": 4}]},
        defaults={"precondition_frequency": 5},
        measure=QUICK | {"cache": "cold"},
    )
    for result in analyze(config, out=tmp_path / "run").optimizers:
        assert (result.status, result.ranked_by) == ("ok", "device")
        assert 0 < result.gpu_utilization <= 1
        assert all(op.phase == "refresh" for op in result.ops if op.name in {wait.op for wait in result.host_waits})


@pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a CUDA device")
def test_on_cuda_the_events_around_the_parts_account_for_the_step(tmp_path):
    workload = {"shapes": [{"shape": [2048, 2048], "count": 8}, [2048]]}
    config = write_config(tmp_path, device="cuda", workload=workload, optimizers=["muon", "soap"])
    for result in analyze(config, out=tmp_path / "run").optimizers:
        ratios = [sum(sample.part_ms) / sample.ms for turn in result.turns for sample in turn.samples]
        assert 0.8 < sorted(ratios)[len(ratios) // 2] <= 1


@pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a CUDA device")
def test_on_cuda_a_twin_of_the_baseline_ties(tmp_path):
    optimizers = ["adamw", {"name": "twin", "target": "torch.optim.AdamW"}]
    config = write_config(tmp_path, device="cuda", workload={"model": "transformer"}, optimizers=optimizers)
    base, twin = race(config, out=tmp_path / "run", overrides={"race.steps": 100}).optimizers
    assert (base.verdict, twin.verdict) == ("baseline", "inconclusive")
    assert twin.steps_to_target == pytest.approx(base.steps_to_target, rel=0.1)
