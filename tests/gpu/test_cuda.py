import pytest
import torch
from helpers import QUICK, write_config

from profiler_suite import analyze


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
