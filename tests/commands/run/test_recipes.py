"""The recipes in the docs, on the real libraries."""

import re
import shlex
import sys

import pytest
from helpers import PROFSUITE, TESTS, by_name
from scripts import TORCHRUN, finish, start

from profiler_suite.results import store

pytestmark = pytest.mark.training
PAGE = (TESTS.parent / "docs/training.md").read_text(encoding="utf-8")
RECIPES = dict(re.findall(r"^#+ ([^\n]*)\n(?:(?!^#).)*?^```python\n(.*?)^```", PAGE, re.M | re.S))
SEEDED = "import torch\ntorch.manual_seed(0)\n"
WEIGHTS = """
shards = (getattr(param, "_local_tensor", param) for param in model.parameters())
with open(f"weights{__import__('os').environ.get('RANK', '')}", "w") as file:
    print([shard.tolist() for shard in shards], file=file)
"""
LINEAR_STATE = 2 * 4 * (32 * 32 + 32) + 2 * 4


def followed(folder, recipe, argument=None):
    """The result of the recipe's own command, once its weights have proved to be those of a plain run."""
    source = SEEDED + RECIPES[recipe] + WEIGHTS
    launcher, *words = shlex.split(RECIPES[recipe].splitlines()[0].removeprefix("# "))
    if launcher == "torchrun":
        ours, plain = [*TORCHRUN[:3], *words[:-1], argument], [*TORCHRUN, "train.py", argument]
    else:
        ours, plain = [*PROFSUITE, *words], [sys.executable, "train.py"]
    processes = {folder / name: start(folder / name, source, command) for name, command in (("a", ours), ("b", plain))}
    done, plain = (finish(process, path) for path, process in processes.items())
    assert (done.code, plain.code, done.files()) == (0, 0, plain.files()), done.err + plain.err
    trace = store.load(min(done.folder.glob("*/*/results.json")).parent).traces[0]
    (step,), times = trace.optimizer_steps, trace.training
    assert (times.steps_seen, step.calls, step.period) == (40, 20, 1)
    assert min(times.forward_ms, times.backward_ms, times.optimizer_ms, times.other_ms) > 0
    assert not {"aten::addmm", "aten::mm"} & by_name(step.ops).keys()
    return step, times


@pytest.mark.parametrize("recipe", ["Lightning", "Hugging Face Trainer", "Accelerate", "torch.compile"])
def test_a_library_trains_as_ever_and_its_optimizer_is_told_from_the_passes(tmp_path, recipe):
    step, times = followed(tmp_path, recipe)
    assert (step.name, bool(step.lines)) == ("Optimizer.step#AdamW.step", recipe != "torch.compile")
    assert bool(times.clipping_ms) == (recipe in ("Lightning", "Hugging Face Trainer"))
    assert times.state_bytes == LINEAR_STATE or recipe == "Hugging Face Trainer"


@pytest.mark.parametrize("sharding", ["ddp", "zero", "fsdp2"])
def test_two_ranks_train_as_ever_and_each_counts_its_own_share(tmp_path, sharding):
    step, times = followed(tmp_path, "DDP, ZeRO and FSDP2", sharding)
    assert ("c10d::broadcast_" in by_name(step.ops), "Zero" in step.name) == (sharding == "zero",) * 2
    assert times.state_bytes == pytest.approx(LINEAR_STATE * (2 if sharding == "ddp" else 1), rel=0.05)
    if sharding == "fsdp2":
        lerp = by_name(step.ops)["aten::lerp_"]
        assert (lerp.calls, max(inputs.dims[0] for inputs in lerp.inputs)) == (pytest.approx(4), [16, 32])


def test_watch_takes_a_list_and_accelerates_wrapper(tmp_path):
    prepared, loop = RECIPES["Accelerate"].split("for batch in batches:")
    source = (
        RECIPES["watch"] + prepared + "with profiler_suite.watch(optimizer, out='out'):\n  for batch in batches:" + loop
    )
    done = finish(start(tmp_path, source, [sys.executable, "train.py"]), tmp_path)
    assert (done.code, done.trace.training.steps_seen, done.trace.training.state_bytes) == (0, 40, LINEAR_STATE)
    (both,) = store.load(next(tmp_path.glob("traces/*"))).traces
    assert {step.name.split("#")[1] for step in both.optimizer_steps} == {"Muon.step", "AdamW.step"}
