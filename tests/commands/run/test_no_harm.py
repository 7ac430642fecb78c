"""Under `run`, a script ends as it does without it. Each test is a kind of script that could come to harm."""

import json
import signal
import sys
import zipapp

import pytest
from helpers import PROFSUITE, ids
from scripts import SET_UP, TORCHRUN, finish, run, start, unharmed

from profiler_suite import inspect_trace
from profiler_suite.results import store

pytestmark = pytest.mark.training


def test_a_script_keeps_its_results_warnings_streams_and_view_of_the_process(tmp_path):
    set_up = "import os, sys\nos.environ['OMP_NUM_THREADS'] = '1'\nprint('torch' in sys.modules, sys.argv)\n" + SET_UP
    script = """
        import warnings
        model.register_forward_hook(lambda *_: warnings.warn("once"))
        train(45)
        print(torch.get_num_threads(), signal.getsignal(signal.SIGTERM), sorted(os.environ), torch.rand(1))
        print(sys.path[0] == os.getcwd(), __file__ == os.path.abspath("train.py"), __spec__, flush=True)
        sys.stdout = sys.stderr = open("log.txt", "w")
        print("the script's own log")
    """
    done = unharmed(tmp_path, script, set_up=set_up)
    assert (done.err.count("UserWarning: once"), "Memory block" in done.err, "USDT" in done.err) == (1, False, False)
    times = done.trace.training
    assert (times.steps_seen, times.steps_profiled, len(done.trace.steps)) == (45, 20, 20)
    assert ("of an iteration's" in done.err, done.err.splitlines().count("train.py")) == (True, 1)


def test_a_scripts_own_profiler_can_record_stacks_with_memory(tmp_path):
    script = """
        train(2)
        with torch.profiler.profile(with_stack=True, record_shapes=True, profile_memory=True):
            train(2)
        print("profiled")
    """
    assert "profiled" in unharmed(tmp_path, script).out


def test_threads_and_exit_handlers_can_pickle_the_scripts_classes_and_still_train(tmp_path):
    script = """
        import atexit, threading
        class Own(torch.nn.Linear): pass
        def late():
            threading.main_thread().join()
            train(30)
            torch.save(Own(2, 2), "thread.pt")
        threading.Thread(target=late).start()
        atexit.register(lambda: (torch.save(Own(2, 2), "final.pt"), print("saved")))
    """
    done = unharmed(tmp_path, script)
    assert {"thread.pt", "final.pt"} <= done.files().keys()
    assert (done.trace.training.steps_seen, done.trace.partial) == (30, False)


@pytest.mark.parametrize("arguments", [["-m", "package"], ["package.pyz"]], ids=["a package", "a zip application"])
def test_a_module_sees_what_python_shows_it_and_stays_main_for_its_exit_handlers(tmp_path, arguments):
    script = """
import atexit, pickle
class Settings: pass
atexit.register(lambda: print(pickle.dumps(Settings()), sys.argv))
print(__name__, __package__, __spec__.name, type(__loader__), *map(os.path.abspath, (__file__, sys.path[0])))
train(3)
"""
    (tmp_path / "package").mkdir()
    (tmp_path / "package/__main__.py").write_text(SET_UP + script)
    zipapp.create_archive(tmp_path / "package")
    plain = finish(start(tmp_path, "", [sys.executable, *arguments, "-x"]), tmp_path)
    done = run(tmp_path, "", *arguments, "-x")
    assert (done.code, done.out, done.trace.training.steps_seen) == (0, plain.out, 3)
    assert "Settings" in done.out


def test_a_failed_import_in_a_modules_package_is_the_scripts_own_error(tmp_path):
    (tmp_path / "package").mkdir()
    (tmp_path / "package/__init__.py").write_text("import absent")
    done = run(tmp_path, "", "-m", "package.train")
    assert (done.code, "ModuleNotFoundError: No module named 'absent'" in done.err) == (1, True)


def test_with_json_stdout_holds_only_the_document(tmp_path):
    done = run(tmp_path, SET_UP + "import atexit\natexit.register(print, 'late')\ntrain(8)", "--json", "train.py")
    assert (json.loads(done.out)["traces"][0]["training"]["steps_seen"], "late" in done.err) == (8, True)


def test_a_script_makes_and_keeps_its_own_files_in_our_folder(tmp_path):
    script = SET_UP + "train(30)\nos.makedirs('out', exist_ok=len(sys.argv) > 1)\n"
    script += "for name in ('results.json', 'report.md'): open(f'out/{name}', 'w').write('{}')"
    for arguments in (["train.py"], ["--force", "train.py", "again"]):
        done = run(tmp_path, script, *arguments)
        assert (done.code, len(done.out.splitlines())) == (0, 1), done.err
        assert {path.name for path in (tmp_path / "out").iterdir()} == {"results.json", "report.md", "profsuite"}
        assert [(tmp_path / "out" / name).read_text() for name in ("results.json", "report.md")] == ["{}"] * 2
        assert store.load(tmp_path / "out/profsuite").traces[0].training.steps_seen == 30
    assert "already holds a run" in run(tmp_path, script, "train.py").err


def test_a_log_that_is_never_closed_is_whole_and_gets_no_report(tmp_path):
    script = """
        log = open("loss.csv", "w")
        signal.signal(signal.SIGTERM, lambda *_: sys.exit(3))
        os.dup2(os.open("errors.txt", os.O_WRONLY | os.O_CREAT), 2)
        train(30)
        print("the last loss", file=log)
    """
    done = unharmed(tmp_path, script)
    assert (done.files()["loss.csv"], "Wrote" in done.err) == (b"the last loss\n", True)


def test_ctrl_c_ends_the_process_by_its_signal_and_keeps_the_record(tmp_path):
    done = unharmed(tmp_path, "train(30)\nprint('not yet flushed')\nos.kill(os.getpid(), signal.SIGINT)\ntime.sleep(9)")
    assert (done.code, done.err.count("Traceback"), done.trace.training.steps_seen) == (-signal.SIGINT, 1, 30)


def test_no_full_collection_is_left_to_fall_into_a_timed_step(tmp_path):
    script = """
import gc
def note(phase, info):
    if phase == "start" and info["generation"] == 2 and sys._getframe(1).f_code.co_name != "_collect_garbage":
        print("collected")
train(1); gc.callbacks.append(note); train(300); gc.callbacks.clear()
"""
    done = run(tmp_path, SET_UP + script, "train.py")
    assert ("collected" in done.out, done.trace.training.steps_seen) == (False, 301)


def test_a_failing_script_keeps_its_traceback_and_our_record(tmp_path):
    done = unharmed(tmp_path, "train(7)\ntorch.nn.Sequential(model)(torch.ones(3))")
    frames = [line for line in done.plain.err.splitlines() if "train.py" in line]
    assert [line.split(",")[1:] for line in done.err.splitlines() if 'train.py"' in line] == [
        line.split(",")[1:] for line in frames
    ]
    assert (done.code, "profiler_suite" in done.err, done.trace.optimizer_steps[0].calls) == (1, False, 2)
    assert "2 of 20 were profiled" in done.err


def test_steps_that_change_nothing_are_a_finding_and_leave_the_exit_code_alone(tmp_path):
    done = unharmed(tmp_path, "optimizer.param_groups[0]['lr'] = 0\ntrain(8)\nos._exit(0)")
    assert (done.code, "no_op_step" in ids(done.trace)) == (0, True)


def test_steps_inside_backward_make_one_iteration(tmp_path):
    script = """
        model = torch.nn.Sequential(*[torch.nn.Linear(8, 8) for _ in range(12)])
        each = {param: torch.optim.Adam([param]) for param in model.parameters()}
        for param in each:
            param.register_post_accumulate_grad_hook(lambda p: (each[p].step(), each[p].zero_grad())[0])
        for _ in range(20):
            model(torch.randn(4, 8)).square().mean().backward()
        print(model[0].weight.sum().item())
    """
    trace = unharmed(tmp_path, script, "--steps", "4").trace
    (step,) = trace.optimizer_steps
    assert (trace.training.steps_seen, step.calls, step.period, bool(step.lines)) == (20, 4 * 24, 1, True)


OWN_PROFILERS = {
    "waits": "schedule=torch.profiler.schedule(wait=10, warmup=1, active=3, repeat=1)",
    "records throughout": "",
}


@pytest.mark.parametrize(
    ("options", "before"), [*((options, 0) for options in OWN_PROFILERS.values()), ("", 9), ("", 30)]
)
def test_the_window_yields_to_the_scripts_own_profiler(tmp_path, options, before):
    script = f"""
        with torch.profiler.record_function("begun in our window"):
            train({before} // 2)
            outer = torch.profiler.record_function("ends in theirs").__enter__()
            train({before} - {before} // 2)
        with torch.profiler.profile({options}) as own:
            for _ in range(16):
                train(1)
                own.step()
            outer.__exit__(None, None, None)
        print(sorted((event.key, event.count) for event in own.key_averages()))
    """
    done = unharmed(tmp_path, script, "--skip", "2")
    assert done.trace.training.steps_profiled == max(0, min(20, before - 2))
    assert ("ours stood aside" in done.err) == (before < 22)


def test_forked_children_are_left_alone(tmp_path):
    script = """
        class Data(torch.utils.data.Dataset):
            __len__ = lambda self: 12
            def __getitem__(self, index):
                return torch.nn.Tanh()(torch.full((8,), index / 10))
        for epoch in range(3):
            for batch in torch.utils.data.DataLoader(Data(), batch_size=2, num_workers=1):
                model(batch).sum().backward()
                optimizer.step()
            if not (child := os.fork()):
                optimizer.step()
                sys.exit(5)
            print(os.waitpid(child, 0)[1], flush=True)
        train(10)
    """
    done = unharmed(tmp_path, script, set_up="import os\nos.environ['OMP_NUM_THREADS'] = '1'\n" + SET_UP)
    assert (done.trace.training.steps_seen, done.trace.partial, done.err.count("Wrote")) == (28, False, 1)
    assert "waiting for data" in [part.name for part in done.trace.training.other_parts]


COMPILED = {
    "model": "forward = compile(model)",
    "model in place": "model.compile(backend='aot_eager')",
    "function": "forward = compile(lambda x: model(x) * 2, fullgraph=True)",
    "step": "step = compile(step)",
    "step in place": "optimizer.step = compile(optimizer.step)",
    "step with no break": "optimizer = Plain(model.parameters())\nstep = compile(step, fullgraph=True)",
    "iteration": "iteration = compile(iteration)",
    "iteration with no break": "optimizer = Plain(model.parameters())\niteration = compile(iteration)",
}
COMPILING = """
import functools, torch, profiler_suite, contextlib
from torch._dynamo.utils import counters
compile = functools.partial(torch.compile, backend="aot_eager")
torch.manual_seed(0)
class Plain(torch.optim.Optimizer):
    def __init__(self, params): super().__init__(params, {{}})
    @torch.no_grad()
    def step(self):
        for param in self.param_groups[0]["params"]: param.add_(param.grad, alpha=-0.1)
def case():
    global model, optimizer, forward, step, iteration
    torch._dynamo.reset(); counters.clear()
    forward = model = torch.nn.Sequential(torch.nn.Linear(8, 8), torch.nn.Tanh())
    model[0].register_forward_hook(lambda *_: None)
    optimizer, step = torch.optim.AdamW(model.parameters()), lambda: optimizer.step()
    def iteration(inputs):
        optimizer.zero_grad()
        forward(inputs).square().mean().backward()
        torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        step()
    exec({variant!r}, globals())
def train(steps):
    for _ in range(steps): iteration(torch.randn(4, 8))
def compiled():
    print(counters["stats"]["unique_graphs"], sum(counters["graph_break"].values()), model[0].weight.sum().item())
"""


@pytest.mark.parametrize("variant", COMPILED.values(), ids=COMPILED)
def test_compiled_code_is_timed_with_no_more_breaks_or_graphs(tmp_path, variant):
    script = (
        COMPILING.format(variant=variant) + "case()\ntrain(4)\nwith torch.compiler.set_stance('fail_on_recompile'):"
    )
    trace = unharmed(tmp_path, "", "--steps", "4", set_up=script + "\n    train(16)\ncompiled()").trace
    (step,), times = trace.optimizer_steps, trace.training
    assert (times.steps_seen, step.calls, "recompiles" in ids(trace)) == (20, 4, False)
    assert times.forward_ms and times.backward_ms and times.optimizer_ms
    assert not {"aten::addmm", "aten::tanh"} & {op.name for op in step.ops}


WITH_HOOK_AND_METHODS = """
import io
class Own(torch.optim.Optimizer):
    def __init__(self, params):
        super().__init__(params, {})
        for param in self.param_groups[0]["params"]:
            param.register_post_accumulate_grad_hook(self._scale)
        model[0].register_forward_hook(self.watch_output)
    def _scale(self, param):
        param.grad.mul_(0.5)
    def watch_output(self, module, inputs, output):
        return output * 2
    def update(self, param):
        param.add_(param.grad, alpha=-0.01)
    def update_with_a_break(self, param):
        param.mul_(0.99)
        torch._dynamo.graph_break()
        param.mul_(0.99)
    @torch.no_grad()
    def step(self):
        first, *others = self.param_groups[0]["params"]
        self.update_with_a_break(first)
        for param in others:
            self.update(param)
optimizer = Own(model.parameters())
"""


@pytest.mark.parametrize("is_compiled", [False, True])
def test_an_optimizers_hooks_and_methods_change_no_weight_and_compile_no_more(tmp_path, is_compiled):
    compiling = "optimizer.step = torch.compile(optimizer.step, backend='eager')\n" * is_compiled
    ending = "train(30)\ntorch.save(model[2], io.BytesIO())\nprint(dict(torch._dynamo.utils.counters['stats']))"
    times = unharmed(tmp_path, WITH_HOOK_AND_METHODS + compiling + ending, "--steps=3").trace.training
    expected = {("Own._scale", "backward")} | (set() if is_compiled else {("Own.watch_output", "forward")})
    assert {(work.name, work.inside) for work in times.optimizer_work} >= expected


def test_watch_makes_nothing_compile_again_when_its_block_begins_or_ends(tmp_path):
    """Only a step that was compiled with no break, before any block, must be compiled again to be seen."""
    cases = [(name, early) for early in (3, 0) for name in sorted(COMPILED, key=lambda name: "no break" in name)]
    source = COMPILING.replace("{variant!r}", "variant").format()
    source += f"""
for name, early in {cases!r}:
        variant = {COMPILED!r}[name]
        case(); train(early); graphs = [counters["stats"]["unique_graphs"]]
        with profiler_suite.watch(optimizer, skip=30, out="out", force=True) as watched:
            train(6)
        graphs.append(counters["stats"]["unique_graphs"]); train(2)
        at_start, at_end = bool(early and graphs[1] - graphs[0]), counters["stats"]["unique_graphs"] - graphs[1]
        print(name, at_start, at_end, watched.result.traces[0].training.steps_seen)
"""
    done = finish(start(tmp_path, source, [sys.executable, "train.py"]), tmp_path)
    expected = [f"{name} {(name, early) == ('step with no break', 3)} 0 6" for name, early in cases]
    assert done.out.splitlines() == expected, done.err[-1000:]


def test_code_that_is_first_compiled_late_in_a_fast_loop_is_seen(tmp_path):
    script = """
case(); train(120)
step, evaluate = compile(step, fullgraph=True), compile(lambda x: x.cos())
for number in range(1, 101):
    train(1)
    if number % 7 == 3:
        with torch.no_grad():
            evaluate(torch.ones(2))
"""
    source = COMPILING.format(variant="optimizer = Plain(model.parameters())") + script
    times = run(tmp_path, source, "train.py").trace.training
    assert (times.steps_seen, times.evaluation_ms > 0) == (220, True)


def test_idle_hooks_keep_no_optimizer_alive(tmp_path):
    script = """
import gc, weakref
case()
with profiler_suite.watch(optimizer, out="out"):
    train(3)
train(3)
dropped, optimizer = weakref.ref(optimizer), None
gc.collect()
print(dropped())
"""
    source = COMPILING.format(variant=COMPILED["step with no break"]) + script
    assert finish(start(tmp_path, source, [sys.executable, "train.py"]), tmp_path).out == "None\n"


def test_a_step_that_keeps_compiling_is_found(tmp_path):
    script = """
        scheduler = torch.optim.lr_scheduler.OneCycleLR(optimizer, 1e-2, total_steps=40)
        step = torch.compile(lambda: optimizer.step(), backend="aot_eager")
        for _ in range(14):
            model(torch.randn(4, 8)).sum().backward()
            step()
            scheduler.step()
    """
    done = run(tmp_path, SET_UP + script.replace("\n        ", "\n"), "--skip", "10", "--steps", "3", "train.py")
    assert ("recompiles" in ids(done.trace), done.trace.training.steps_seen) == (True, 14)


FAULTS = {
    "a full disk": "import resource\nsignal.signal(signal.SIGXFSZ, signal.SIG_IGN)\n"
    "resource.setrlimit(resource.RLIMIT_FSIZE, (300, 300))",
    "a bug in the summary": "import profiler_suite.commands.run.summary as summary\nsummary.analyze_trace = None",
    "a bug in the window": "import profiler_suite.commands.run.window as window\nwindow.Window.end_iteration = None",
    "a bug in halting daemons": "import profiler_suite.commands.run.loop_threads as threads\nthreads.set_stance = None",
}


@pytest.mark.parametrize("fault", FAULTS.values(), ids=FAULTS)
def test_a_failure_of_ours_is_a_warning(tmp_path, fault):
    done = unharmed(tmp_path, f"{fault}\ntrain(45)\nprint(torch.autograd._profiler_enabled())")
    assert (done.code, "Warning: " in done.err, "Traceback" in done.err) == (0, True, False), done.err


HANDLERS = {
    "none": ("", -signal.SIGTERM),
    "exits": ("signal.signal(signal.SIGTERM, lambda *_: (print('handled'), sys.exit(9)))", 9),
    "calls the earlier one, and is killed later": (
        "old = signal.signal(signal.SIGTERM, lambda *args: (callable(old) and old(*args), print('handled')))",
        -signal.SIGKILL,
    ),
    "passes it on": (
        "signal.signal(signal.SIGTERM, lambda number, _: (print('handled', flush=True),"
        " signal.signal(number, signal.SIG_DFL), os.kill(os.getpid(), number)))",
        -signal.SIGTERM,
    ),
}


@pytest.mark.parametrize(("handler", "code"), HANDLERS.values(), ids=HANDLERS)
def test_sigterm_in_a_profiled_backward_pass_keeps_the_record_and_the_scripts_handler(tmp_path, handler, code):
    script = f"""
        {handler}
        train(9)
        hook = model[0].weight.register_hook(lambda _: (hook.remove(), os.kill(os.getpid(), signal.SIGTERM))[0])
        train(2)
        os.kill(os.getpid(), signal.SIGKILL)
    """
    done = unharmed(tmp_path, script)
    assert (done.code, done.trace.optimizer_steps[0].calls, len(done.trace.steps)) == (code, 4, 4)
    assert (done.folder / "out/report.html").is_file()


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        (["train.py"], "before any optimizer step"),
        (["-m", "absent.train"], "No module named 'absent'"),
        (["-m", "email"], "No module named email.__main__"),
        (["-m", "sys"], "no Python code"),
        (["-m", "train.py"], "leave out -m"),
    ],
)
def test_what_cannot_be_profiled_is_refused_in_a_line(tmp_path, arguments, cause):
    done = run(tmp_path, "print()", *arguments)
    assert (done.code, len(done.err.splitlines()), cause in done.err) == (2, 1, True), done.err
    assert not (tmp_path / "out").exists()


def test_a_module_runs_on_two_ranks_whose_waits_are_communication(tmp_path):
    (tmp_path / "package").mkdir()
    (tmp_path / "package/settings.py").write_text("LATE_S = 0.1")
    (tmp_path / "package/sharded.py").write_text(
        SET_UP
        + """
from torch.distributed.optim import ZeroRedundancyOptimizer
from .settings import LATE_S
assert sys.argv[1:] == ["--steps", "12"]
torch.distributed.init_process_group("gloo")
optimizer = ZeroRedundancyOptimizer(model.parameters(), torch.optim.AdamW)
model.register_forward_hook(lambda *_: time.sleep(LATE_S * torch.distributed.get_rank()))
train(12)
torch.distributed.destroy_process_group()
"""
    )
    command = [
        *TORCHRUN,
        *PROFSUITE[1:],
        "run",
        "--steps",
        "5",
        "--out",
        "out",
        "-m",
        "package.sharded",
        "--steps",
        "12",
    ]
    done = finish(start(tmp_path, "", command), tmp_path)
    assert done.code == 0, done.err
    joined = inspect_trace(tmp_path / "out")
    assert (joined.slowest_rank, "straggler" in ids(joined.traces[1])) == (1, True)
    for early in (store.load(tmp_path / "out/rank0").traces[0], joined.traces[0]):
        (step,) = early.optimizer_steps
        assert (step.name, step.ops[0].name) == (
            "Optimizer.step#ZeroRedundancyOptimizer.step",
            "waiting for other ranks",
        )
        assert ("communication_bound" in ids(early), "dispatch_bound" in ids(early)) == (True, False)
