import _signal
import functools
import os
import signal
import sys

import pytest
import torch
from helpers import by_name, ids
from planted import compiled_sgd
from simulated import CLOCK

from profiler_suite import watch
from profiler_suite.results import store
from profiler_suite.worker.instruments.profiler import is_profiling


def hooked():
    in_torch = torch.nn.Module.__call__, torch.autograd._engine_run_backward, torch.profiler.profile.start
    return *in_torch, os._exit, signal.signal, *map(_signal.getsignal, (signal.SIGTERM, signal.SIGINT))


def train(optimizer, model, steps, scheduler=None):
    for _ in range(steps):
        optimizer.zero_grad()
        model(torch.randn(4, 8)).sum().backward()
        optimizer.step()
        if scheduler:
            scheduler.step()


@pytest.mark.filterwarnings("error::UserWarning")
@pytest.mark.parametrize("skip", [0, 2])
def test_watch_profiles_a_block_and_leaves_no_hook(tmp_path, skip):
    model, before = torch.nn.Linear(8, 1), hooked()
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
    scheduler = torch.optim.lr_scheduler.StepLR(optimizer, 2)
    instance_step = optimizer.step
    with watch(optimizer, skip=skip, steps=3, out=tmp_path) as watched:
        train(optimizer, model, 8, scheduler)
    assert watched.result.traces[0].optimizer_steps[0].calls == 3
    assert (optimizer.step, hooked()) == (instance_step, before)


def test_watch_keeps_its_record_when_the_block_raises(tmp_path):
    model = torch.nn.Linear(8, 1)
    optimizer = torch.optim.SGD(model.parameters(), lr=0)
    with pytest.raises(KeyError), watch(optimizer, skip=1, out=tmp_path):
        train(optimizer, model, 3, torch.optim.lr_scheduler.StepLR(optimizer, 2))
        raise KeyError
    (trace,) = store.load(tmp_path).traces
    assert "raised KeyError" in trace.warnings[0]
    assert "no_op_step" in ids(trace)


@pytest.mark.parametrize("failing", ["commands.run.recorder.fingerprint", "commands.run.summary.machine_ceilings"])
def test_watch_survives_running_out_of_memory_in_its_own_work(tmp_path, monkeypatch, failing):
    def fail(*args):
        raise torch.OutOfMemoryError

    monkeypatch.setattr(f"profiler_suite.{failing}", fail)
    model = torch.nn.Linear(8, 1)
    with watch(optimizer := torch.optim.SGD(model.parameters()), skip=1, steps=2, out=tmp_path):
        train(optimizer, model, 5)
    (trace,) = store.load(tmp_path).traces
    assert (trace.training.steps_seen, trace.optimizer_steps[0].calls) == (5, 2)
    assert "no_op_step" not in ids(trace)


def test_watch_lets_training_go_on_when_the_disk_is_full(tmp_path, full_disk, capsys):
    model = torch.nn.Linear(8, 1)
    with watch(optimizer := torch.optim.SGD(model.parameters()), skip=1, steps=2, out=tmp_path) as watched:
        train(optimizer, model, 5)
    assert watched.result.traces[0].training.steps_seen == 5
    assert "No space left" in capsys.readouterr().err


class Refreshing(torch.optim.SGD):
    """It notes which of its steps were traced."""

    def __init__(self, params, period=4):
        super().__init__(params, lr=0.01)
        self.calls, self.traced, self.period = 0, [], period

    def step(self, closure=None):
        self.calls += 1
        self.traced += [self.calls] * bool(sys.gettrace())
        if closure:
            closure()
        if self.calls % self.period == 0:
            self.basis = torch.linalg.eigh(torch.eye(3)), CLOCK.spend(40)
        CLOCK.spend(2)
        super().step()


def test_watch_ranks_lines_from_steps_that_it_neither_times_nor_profiles(tmp_path, simulated_traces):
    model = torch.nn.Linear(8, 1)
    with watch(optimizer := Refreshing(model.parameters()), skip=1, steps=12, out=tmp_path) as watched:
        train(optimizer, model, 41)
    (trace,) = watched.result.traces
    assert min(optimizer.traced) > 13
    assert trace.training.steps_timed <= 41 - 13 - len(optimizer.traced)
    assert trace.training.optimizer_ms == pytest.approx(12)
    lines = trace.optimizer_steps[0].lines
    assert [(line.code[-9:], line.ms) for line in lines[:2]] == [
        ("spend(40)", pytest.approx(10, rel=0.01)),
        (".spend(2)", pytest.approx(2, rel=0.01)),
    ]
    assert "eigh(torch.eye(3))" in (tmp_path / "report.html").read_text()


def test_a_closures_time_goes_to_no_line(tmp_path, simulated_traces):
    model = torch.nn.Linear(8, 1)
    with watch(optimizer := Refreshing(model.parameters()), skip=1, steps=12, out=tmp_path) as watched:
        for _ in range(41):
            optimizer.step(lambda: (CLOCK.spend(500), model(torch.ones(8)).backward()))
    assert sum(line.ms for line in watched.result.traces[0].optimizer_steps[0].lines) == pytest.approx(12)


@pytest.mark.parametrize(("steps", "has_tracer", "reason"), [(5, False, "no step was left"), (20, True, "a debugger")])
def test_watch_says_why_it_has_no_lines_and_leaves_another_tracer_alone(tmp_path, steps, has_tracer, reason):
    model, tracer = torch.nn.Linear(8, 1), (lambda *_: None) if has_tracer else None
    with watch(optimizer := torch.optim.SGD(model.parameters()), skip=2, steps=3, out=tmp_path) as watched:
        sys.settrace(tracer)
        train(optimizer, model, steps)
        left = sys.gettrace()
        sys.settrace(None)
    (step,) = watched.result.traces[0].optimizer_steps
    assert (left, step.lines, reason in step.lines_note) == (tracer, [], True)


def test_watch_keeps_the_ops_of_a_compiled_step_and_says_that_it_has_no_lines(tmp_path):
    model = torch.nn.Linear(8, 1)
    with watch(optimizer := compiled_sgd(model.parameters()), skip=2, steps=3, out=tmp_path) as watched:
        train(optimizer, model, 12)
    (step,) = watched.result.traces[0].optimizer_steps
    assert (by_name(step.ops)["aten::add_"].calls, step.lines) == (2, [])
    assert "the step is compiled" in step.lines_note


def test_work_that_no_profile_caught_is_a_remainder_and_not_given_to_its_ops(tmp_path, simulated_traces):
    model = torch.nn.Linear(8, 1)
    with watch(optimizer := Refreshing(model.parameters(), period=30), skip=1, steps=3, out=tmp_path) as watched:
        train(optimizer, model, 50)
    (trace,) = watched.result.traces
    (step,) = trace.optimizer_steps
    assert (step.ranked_ms, step.remainder_ms) == pytest.approx((2, 40 / trace.training.steps_timed))
    assert sum(line.ms for line in step.lines) == pytest.approx(2)
    assert any("profile more steps" in warning for warning in trace.warnings)


def test_steps_are_still_traced_after_a_long_skip(tmp_path):
    model = torch.nn.Linear(8, 1)
    with watch(optimizer := torch.optim.SGD(model.parameters()), skip=400, steps=3, out=tmp_path) as watched:
        train(optimizer, model, 420)
    (trace,) = watched.result.traces
    assert (trace.training.steps_timed > 400, bool(trace.optimizer_steps[0].lines)) == (True, True)


def test_a_traced_step_gets_its_own_arguments_whatever_its_class_holds(tmp_path):
    class Odd(torch.optim.SGD):
        norm = staticmethod(torch.no_grad()(torch.linalg.vector_norm))

        def step(self, module, scale):
            given.append(module)
            super().step()

    model, given = torch.nn.Linear(8, 1), []
    optimizer = Odd(model.parameters())
    optimizer.step = functools.partial(optimizer.step, scale=2)
    with watch(optimizer, skip=1, steps=3, out=tmp_path) as watched:
        for _ in range(12):
            model(torch.ones(8)).backward()
            optimizer.step(model)
    assert given == [model] * 12
    assert "super().step()" in [line.code for line in watched.result.traces[0].optimizer_steps[0].lines]


def test_a_profiler_that_only_waits_or_warms_up_counts_as_running():
    with torch.profiler.profile(schedule=torch.profiler.schedule(wait=1, warmup=1, active=1, repeat=1)) as profiler:
        states = [is_profiling()] + [profiler.step() or is_profiling() for _ in range(3)]
    assert states == [True] * 4
    assert not is_profiling()


@pytest.mark.parametrize("fused", [False, True])
def test_advice_in_a_training_loop_follows_the_optimizers_own_settings(tmp_path, fused):
    model = torch.nn.Sequential(*[torch.nn.Linear(8, 8) for _ in range(30)])
    with watch(
        optimizer := torch.optim.AdamW(model.parameters(), fused=fused), skip=2, steps=3, out=tmp_path
    ) as watched:
        train(optimizer, model, 5)
    remedies = " ".join(finding.remedy for finding in watched.result.traces[0].findings)
    assert ("fused=True" in remedies, "fuse" in remedies) == (not fused, not fused)


def test_hooks_that_could_be_placed_only_in_part_are_all_removed(tmp_path, monkeypatch, capsys):
    monkeypatch.setattr("profiler_suite.commands.run.hooks._CLIPPING", ("moved_in_a_later_torch",))
    monkeypatch.setattr("profiler_suite.commands.run.hooks._LEFT_IN_PLACE", [])
    model, before = torch.nn.Linear(8, 1), hooked()
    with watch(optimizer := torch.optim.SGD(model.parameters()), out=tmp_path) as watched:
        assert hooked()[:3] == before[:3]
        train(optimizer, model, 2)
    assert (watched.result, hooked(), "nothing could be recorded" in capsys.readouterr().err) == (None, before, True)


@pytest.mark.training
@pytest.mark.parametrize("gives_wrapper", [True, False])
@pytest.mark.parametrize("steps_before", [0, 2])
def test_watch_follows_accelerate_with_a_gradient_scaler(watched, no_files, gives_wrapper, steps_before):
    accelerate = pytest.importorskip("accelerate")
    accelerate.Accelerator(cpu=True)
    model, scaler = torch.nn.Linear(8, 1), torch.amp.GradScaler("cpu")
    wrapper = accelerate.optimizer.AcceleratedOptimizer(torch.optim.AdamW(model.parameters()), scaler=scaler)

    def iteration(_):
        scaler.scale(model(torch.ones(8)).sum()).backward()
        wrapper.step()
        assert not wrapper.step_was_skipped

    for number in range(steps_before):
        iteration(number)
    trace = watched(wrapper if gives_wrapper else wrapper.optimizer, iteration, 12)
    assert (trace.training.steps_seen, trace.optimizer_steps[0].calls) == (12, 4)
    assert wrapper.optimizer.step == wrapper._optimizer_original_step_method
