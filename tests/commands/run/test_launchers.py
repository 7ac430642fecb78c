"""Ranks that Lightning starts itself, on the loopback address."""

import psutil
import pytest
from scripts import run

from profiler_suite import inspect_trace
from profiler_suite.results import store

pytestmark = pytest.mark.training
SCRIPT = """
import os, pathlib, sys, lightning, torch

class Task(lightning.LightningModule):
    def __init__(self):
        super().__init__()
        self.model = torch.nn.Linear(8, 8)

    def training_step(self, batch):
        if self.global_step == 8 and sys.argv[1] == f"--fail={self.global_rank}":
            raise ValueError("planted failure")
        return self.model(batch).square().mean()

    def configure_optimizers(self):
        pathlib.Path(f"pid{self.global_rank}").write_text(str(os.getpid()))
        return torch.optim.AdamW(self.parameters())

trainer = lightning.Trainer(max_epochs=1, accelerator="cpu", strategy="ddp", devices=2, barebones=True)
trainer.fit(Task(), torch.utils.data.DataLoader(torch.randn(24, 8)))
"""


@pytest.mark.parametrize(("failing", "code", "steps"), [(None, 0, 12), (0, 1, 8)])
def test_every_rank_is_stored_and_none_is_left_running(failing, code, steps, tmp_path, monkeypatch):
    monkeypatch.setenv("MASTER_ADDR", "127.0.0.1")
    done = run(tmp_path, SCRIPT, "--skip", "2", "--steps", "3", "train.py", f"--fail={failing}")
    assert (done.code, psutil.pid_exists(int((tmp_path / "pid1").read_text()))) == (code, False), done.err
    for rank in (0, 1):
        (trace,) = store.load(tmp_path / f"out/rank{rank}").traces
        assert (trace.rank, trace.optimizer_steps[0].calls) == (rank, 3)
        assert trace.training.steps_seen in (steps, steps + 1)  # the failed step may count
    assert [row.rank for row in inspect_trace(tmp_path / "out").ranks] == [0, 1]
