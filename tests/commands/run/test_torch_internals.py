"""A private name that torch drops costs only the feature that uses it."""

import ast
import sys
from pathlib import Path

import pytest
from helpers import PROFSUITE
from scripts import finish, start

import profiler_suite
from profiler_suite.results import store
from profiler_suite.worker.instruments.torch_internals import FRAME_SKIPPING, SAFE_PROFILING, Internal, missing

# This torch cannot train, compile or profile without these, so they are only hidden from our look-up.
NEEDED_BY_TORCH = {
    *FRAME_SKIPPING,
    Internal.COMPILE_COUNTERS,
    Internal.PROFILER_ENABLED,
    Internal.PREPARE_TRACE,
    Internal.ON_PROFILER_START,
    Internal.ANY_PROFILER_ENABLED,
    Internal.STEP_DECORATOR,
    Internal.RUN_BACKWARD,
    Internal.NEXT_BATCH,
    Internal.COMPILE_CONTEXT,
    Internal.COMPILED_CODE,
    Internal.TRACED_MODULE_CALL,
    Internal.EAGER_MODULE_CALL,
    Internal.COMPILED_MODULE_CALL,
}
WARNED_OF = {
    *SAFE_PROFILING,
    *FRAME_SKIPPING,
    Internal.ANY_PROFILER_ENABLED,
    Internal.RUN_BACKWARD,
    Internal.NEXT_BATCH,
    Internal.AUTOGRAD_NODE_COUNT,
    Internal.COMPILE_CONTEXT,
    Internal.COMPILE_COUNTERS,
}
# A fork for each name, since importing torch takes most of a run's time.
EACH_IN_TURN = """
import gc, os, pkgutil, runpy, sys
os.environ["OMP_NUM_THREADS"] = "1"
import torch._dynamo, torch._inductor.config, profiler_suite.report.publish
gc.freeze()

def remove(path, resolve=pkgutil.resolve_name):
    if path in {hidden!r}:
        pkgutil.resolve_name = lambda name: resolve("torch.absent" if name == path else name)
    else:
        owner, _, name = path.rpartition(".")
        delattr(resolve(owner), name)

for path in {paths!r}:
    if not os.fork():
        os.mkdir(path)
        os.chdir(path)
        os.dup2(os.open("stderr", os.O_WRONLY | os.O_CREAT), 2)
        if path != "plain":
            remove(path)
            sys.argv[1:] = ["run", "--skip", "2", "--steps", "3", "--out", "out", "../loop.py"]
            runpy.run_module("profiler_suite", run_name="__main__")
        else:
            runpy.run_path("../loop.py")
        break
    print(path, os.wait()[1], flush=True)
"""
LOOP = """
import torch
torch.manual_seed(0)
model, head = torch.nn.Linear(8, 8), torch.compile(torch.nn.Tanh(), backend="eager")
optimizer = torch.optim.SGD(model.parameters(), lr=0.1, momentum=0.9)
for batch in torch.utils.data.DataLoader(torch.randn(80, 8), batch_size=4):
    optimizer.zero_grad()
    head(model(batch)).square().mean().backward()
    torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
    optimizer.step()
with open("weights", "w") as file:
    print(model.weight.tolist(), file=file)
"""


@pytest.fixture(scope="module")
def runs(tmp_path_factory):
    """The folder that holds a run without each name, and the exit status of each."""
    folder = tmp_path_factory.mktemp("internals")
    (folder / "loop.py").write_text(LOOP)
    source = EACH_IN_TURN.format(paths=["plain", *map(str, Internal)], hidden=list(map(str, NEEDED_BY_TORCH)))
    out, _ = start(folder, source, [sys.executable, "train.py"]).communicate(timeout=600)
    return folder, dict(map(str.split, out.splitlines()))


@pytest.mark.training
@pytest.mark.parametrize("path", Internal)
def test_training_and_the_rest_of_the_report_go_on_without(runs, path):
    folder, statuses = runs
    stderr = (folder / path / "stderr").read_text()
    assert (statuses[path], "Traceback" in stderr) == ("0", False), stderr
    assert (folder / path / "weights").read_text() == (folder / "plain/weights").read_text()
    if path is Internal.STEP_DECORATOR:
        assert f"lacks {path}; use profiler_suite.watch" in stderr
        return
    (trace,) = store.load(folder / path / "out").traces
    times = trace.training
    assert times.steps_seen == 20
    assert times.forward_ms and times.clipping_ms and times.optimizer_ms
    assert bool(times.backward_ms) == (path is not Internal.RUN_BACKWARD)
    assert [bool(step.ops and step.lines) for step in trace.optimizer_steps] == (
        [] if path in SAFE_PROFILING else [True]
    )
    assert any(f"lacks {path}" in warning for warning in trace.warnings) == (path in WARNED_OF)


@pytest.mark.training
def test_a_compiled_function_without_its_hooks_still_trains(tmp_path):
    # Only our own code fails to see them, since torch reads them too.
    hide = """
import sys, torch._dynamo
def hooks(context):
    if "profiler_suite" in sys._getframe(1).f_globals["__name__"]:
        raise AttributeError("enter_exit_hooks")
    return []
torch._dynamo.eval_frame.OptimizeContext.enter_exit_hooks = property(hooks, lambda *_: None)
"""
    source = hide + LOOP + "torch.compile(torch.nn.Tanh(), backend='eager')"
    done = finish(start(tmp_path, source, [*PROFSUITE, "run", "--out", "out", "train.py"]), tmp_path)
    assert (done.code, done.trace.training.steps_seen) == (0, 20)
    assert "lacks enter_exit_hooks" in done.trace.warnings[0]


def test_this_torch_has_every_name():
    assert missing(Internal) is None


def test_no_private_name_bypasses_the_table():
    package = Path(profiler_suite.__file__).parent
    instruments = ("profiler", "compiler", "line_probe", "optimizer_code", "event_cost", "op_counts")
    files = [*package.glob("commands/run/*.py"), *(package / f"worker/instruments/{name}.py" for name in instruments)]
    paths = set()
    for node in (node for file in files for node in ast.walk(ast.parse(file.read_text(encoding="utf-8")))):
        if isinstance(node, ast.ImportFrom):
            paths |= {f"{node.module}.{alias.name}" for alias in node.names}
        elif isinstance(node, ast.Attribute | ast.alias):
            paths.add(ast.unparse(node))
    private = {path for path in paths if path.startswith("torch.") and "._" in path.replace(".__", "")}
    assert private == {"torch._C", "torch._C.__file__"}  # the extension itself, only to quiet its log
