"""A profile that is cut into, or stopped on the wrong thread, crashes the process."""

import signal

import pytest
from scripts import SET_UP, run, unharmed

pytestmark = pytest.mark.training

TIMEOUT = """
def time_out(*_):
    raise TimeoutError
signal.signal(signal.SIGALRM, time_out)
"""
PLACES = {
    "starting the window": ("torch.autograd.profiler", "_enable_profiler", 2),
    "stopping the window": ("torch.autograd.profiler", "_disable_profiler", 2),
    "exporting the window": ("torch.profiler.profile", "export_chrome_trace", 1),
    "stopping a traced step": ("torch.autograd.profiler", "_disable_profiler", 3),
    "a hook": ("profiler_suite.commands.run.activities.Activities", "end", 30),
}


@pytest.mark.parametrize(
    ("place", "name"), [*((place, "SIGALRM") for place in PLACES), ("stopping the window", "SIGINT")]
)
def test_what_a_handler_raises_inside_our_work_reaches_the_script(tmp_path, place, name):
    (owner, function, call), error = PLACES[place], "TimeoutError" if name == "SIGALRM" else "KeyboardInterrupt"
    script = f"""
import itertools, profiler_suite.commands.run.activities
signal.signal(signal.SIGINT, signal.default_int_handler)
def interrupted(*args, real={owner}.{function}, calls=itertools.count(1), **kwargs):
    if next(calls) == {call}:
        signal.raise_signal(signal.{name})
    return real(*args, **kwargs)
{owner}.{function} = interrupted
try:
    train(45)
except {error}:
    print("caught", signal.getsignal(signal.SIGALRM) is time_out)
train(3)
with torch.profiler.profile() as own:
    torch.ones(1)
print("events", len(own.events()))
"""
    done = run(tmp_path, SET_UP + TIMEOUT + script, "train.py")
    assert (done.code, "caught True" in done.out, "events 3" in done.out) == (0, True, True), done.err
    assert any(error in warning for warning in done.trace.warnings)


THREADS = {
    "ends": "thread = threading.Thread(target=train, args=[12]); thread.start(); thread.join()",
    "waits in a pool": "pool = futures.ThreadPoolExecutor(1); pool.submit(train, 12).result()",
    "has a successor": "for _ in range(2): (t := threading.Thread(target=train, args=[6])).start(); t.join()",
}


@pytest.mark.parametrize("thread", THREADS.values(), ids=THREADS)
def test_the_window_is_kept_when_its_thread_stops_training(tmp_path, thread):
    done = unharmed(tmp_path, f"import threading\nfrom concurrent import futures\n{thread}")
    assert (done.trace.training.steps_seen, done.trace.optimizer_steps[0].calls >= 1) == (12, True)


# Plain Python aborts too if it finalizes while a thread is inside torch. So the thread wakes straight into a module
# call, and is joined where the script outlasts its pause.
IN_THE_BACKGROUND = """
import itertools, threading
batch, is_in_window, is_stopped = torch.randn(4, 8), threading.Event(), threading.Event()
def train_on():
    for step in itertools.count():
        model(batch).sum().backward()
        optimizer.step()
        if step > 8:
            is_in_window.set()
            if is_stopped.wait({pause_s}):
                return
(thread := threading.Thread(target=train_on, daemon=True)).start()
is_in_window.wait()
print("in the window", flush=True)
"""
ON_THE_MAIN_THREAD = {
    "the end": "",
    "SIGTERM": "os.kill(os.getpid(), signal.SIGTERM); time.sleep(60)",
    "a profiler": """
with torch.profiler.profile() as own:
    torch.ones(1)
print(len(own.events()))
is_stopped.set()
thread.join()
""",
}


@pytest.mark.parametrize("event", ON_THE_MAIN_THREAD.values(), ids=ON_THE_MAIN_THREAD)
def test_a_thread_that_trains_closes_the_window_for_the_main_one(tmp_path, event):
    done = unharmed(tmp_path, IN_THE_BACKGROUND.format(pause_s=0.5) + event)
    assert 5 <= done.trace.optimizer_steps[0].calls < 20


@pytest.mark.parametrize(("event", "code"), [("the end", 0), ("SIGTERM", -signal.SIGTERM)])
def test_a_thread_that_is_stuck_in_the_window_does_not_keep_the_process_from_ending(tmp_path, event, code):
    done = unharmed(tmp_path, IN_THE_BACKGROUND.format(pause_s=600) + ON_THE_MAIN_THREAD[event])
    assert (done.code, done.trace.training.steps_seen, done.trace.partial) == (code, 10, True)


# Our report imports the summary, so the thread wakes after the script has ended, and never under plain Python.
WAKES_DURING_THE_REPORT = """
import threading
from torch.utils.checkpoint import checkpoint
batch, is_asleep = torch.randn(4, 8), threading.Event()
def work():
    {before}
    is_asleep.set()
    while "profiler_suite.commands.run.summary" not in sys.modules:
        time.sleep(0.01)
    while True:
        {work}
        open("too_late.txt", "w").close()
threading.Thread(target=work, daemon=True).start()
is_asleep.wait()
{main}
"""
DAEMONS = {
    "trains": ("train(45)", "model(batch).sum().backward(); optimizer.step()", ""),
    "was stuck in the window": ("train(10)", "model(batch).sum().backward(); optimizer.step()", ""),
    "only steps": ("train(45)", "optimizer.step()", ""),
    "evaluates": ("pass", "model(batch)", "train(10)"),
    "recomputes": (
        "loss = checkpoint(model, batch, use_reentrant=False).sum()",
        "loss.backward(retain_graph=True)",
        "train(10)",
    ),
    "calls a compiled model": ("fast = torch.compile(model, backend='eager'); fast(batch)", "fast(batch)", "train(10)"),
    "calls a whole graph": (
        "fast = torch.compile(lambda: model(batch).sum(), backend='eager', fullgraph=True); fast()",
        "fast()",
        "train(10)",
    ),
}


@pytest.mark.parametrize(("before", "work", "main"), DAEMONS.values(), ids=DAEMONS)
def test_a_daemon_thread_does_not_go_on_after_the_scripts_end(tmp_path, before, work, main):
    done = unharmed(tmp_path, WAKES_DURING_THE_REPORT.format(before=before, work=work, main=main))
    assert (done.code, done.trace.training.steps_seen >= 10) == (0, True)
    assert "UserWarning" not in done.err
    assert "Traceback" not in done.err
