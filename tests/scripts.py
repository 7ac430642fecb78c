"""Running a training script twice at once: by Python, and under `profsuite run`."""

import subprocess
import sys
import textwrap
from dataclasses import dataclass
from pathlib import Path

from helpers import PROFSUITE

from profiler_suite.results import store

TORCHRUN = [sys.executable, "-m", "torch.distributed.run", "--standalone", "--nproc-per-node=2"]
SET_UP = """
import os, signal, sys, time, torch
torch.manual_seed(0)
model = torch.nn.Sequential(torch.nn.Linear(8, 8), torch.nn.Dropout(), torch.nn.Linear(8, 1))
optimizer = torch.optim.AdamW(model.parameters())

def train(steps):
    for _ in range(steps):
        optimizer.zero_grad()
        model(torch.randn(4, 8)).square().mean().backward()
        optimizer.step()
    print("weights", [param.sum().item().hex() for param in model.parameters()], flush=True)
"""


@dataclass
class Done:
    code: int
    out: str
    err: str
    folder: Path

    def files(self):
        return {path.name: path.read_bytes() for path in self.folder.iterdir() if path.is_file()}

    @property
    def trace(self):
        return store.load(self.folder / "out").traces[0]


def start(folder, source, command):
    folder.mkdir(exist_ok=True)
    (folder / "train.py").write_text(source)
    return subprocess.Popen(command, cwd=folder, text=True, stdout=subprocess.PIPE, stderr=subprocess.PIPE)


def finish(process, folder):
    try:
        out, err = process.communicate(timeout=120)
    finally:
        process.kill()
    return Done(process.returncode, out, err, folder)


def run(folder, source, *arguments):
    return finish(start(folder, source, [*PROFSUITE, "run", "--out", "out", *arguments]), folder)


def unharmed(folder, source, *options, set_up=SET_UP):
    """The outcome under `run`, which has the same output, files and exit code as Python's."""
    source = set_up + textwrap.dedent(source)
    plain = start(folder / "python", source, [sys.executable, "train.py"])
    ours, plain = run(folder / "run", source, *options, "train.py"), finish(plain, folder / "python")
    assert (ours.code, ours.out, ours.files()) == (plain.code, plain.out, plain.files()), ours.err
    assert plain.out, plain.err
    ours.plain = plain
    return ours
