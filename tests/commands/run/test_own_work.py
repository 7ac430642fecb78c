"""An optimizer's work outside `step`, on a clock that only the loop advances."""

import copy
import functools
import pickle

import pytest
import torch
from helpers import by_name
from simulated import CLOCK

from profiler_suite import inspect_trace
from profiler_suite.commands.inspect.report_training import iteration_table

pytestmark = pytest.mark.usefixtures("simulated_traces", "no_files")


@pytest.fixture(autouse=True)
def _nothing_compiled(monkeypatch):
    """Other tests compile in this process, and the hooks on a compiled model are left alone."""
    monkeypatch.setattr("profiler_suite.commands.run.hooks.compiled_graphs", lambda: 0)


class Model(torch.nn.Linear):
    """10 ms forward, and 20 ms backward."""

    def __init__(self):
        super().__init__(8, 8)
        self.bias.register_hook(scripts_hook)

    def forward(self):
        CLOCK.spend(10)
        return super().forward(torch.ones(2, 8)).sum()


def scripts_hook(_):
    CLOCK.spend(20)


def whiten(*_):
    torch.linalg.qr(torch.eye(3))
    CLOCK.spend(8)


class Helper:
    def gather(self, *_):
        whiten()


class Hooked(torch.optim.SGD):
    def __init__(self, model, register):
        super().__init__(model.parameters(), lr=0.01)
        self.helper = Helper()
        register(self, model)

    def _gather(self, *_):
        whiten()

    def add_closure(self, model):
        momentum = torch.zeros(100)

        def gather(_):
            momentum.add_(1)
            whiten()

        model.weight.register_post_accumulate_grad_hook(gather)

    def hook_output(self, _, __, output):
        output.register_hook(lambda _: self._gather())

    def step(self, closure=None):
        if closure:
            closure()
        CLOCK.spend(2)
        super().step()


HOOKS = {
    "a method": lambda own, model: model.weight.register_post_accumulate_grad_hook(own._gather),
    "a partial": lambda own, model: model.weight.register_hook(functools.partial(whiten, own)),
    "a closure": Hooked.add_closure,
    "for several gradients": lambda own, model: torch.autograd.graph.register_multi_grad_hook(
        [model.weight], own._gather
    ),
    "a helper's method": lambda own, model: model.weight.register_hook(own.helper.gather),
    "a forward hook": lambda own, model: model.register_forward_pre_hook(own._gather),
    "a hook for each output": lambda own, model: model.register_forward_hook(own.hook_output),
}


def line_times(step):
    return {line.code: pytest.approx(line.ms, rel=0.01) for line in step.lines if line.ms > 0.01}


@pytest.mark.parametrize("kind", HOOKS)
def test_a_hooks_time_ops_and_lines_are_the_optimizers(watched, tmp_path, kind):
    optimizer = Hooked(model := Model(), HOOKS[kind])
    trace = watched(optimizer, lambda _: (model().backward(), model().backward(), optimizer.step()), 80)
    times, (step,) = trace.training, trace.optimizer_steps
    assert (times.forward_ms, times.backward_ms, times.optimizer_ms) == pytest.approx((20, 40, 18))
    assert (step.ranked_ms, step.calls, by_name(step.ops)["aten::linalg_qr"].calls) == (pytest.approx(18), 4, 2)
    assert line_times(step) == {"CLOCK.spend(8)": 16, "CLOCK.spend(2)": 2}
    assert (times.optimizer_work[0].ms, times.state_bytes) == (pytest.approx(16), 400 * (kind == "a closure"))
    parts = " ".join(row[0].text for row in iteration_table(times).visible())
    assert f"(a hook in the {'forward' if 'forward' in kind else 'backward'} pass)" in parts
    stored = by_name(inspect_trace(tmp_path).traces[0].optimizer_steps[0].ops)
    assert (stored["aten::linalg_qr"].calls, "aten::addmm" in stored) == (2, False)


def test_a_hook_inside_a_closure_is_the_optimizers_and_the_passes_around_it_are_not(watched):
    optimizer = Hooked(model := Model(), HOOKS["a method"])
    trace = watched(optimizer, lambda _: optimizer.step(lambda: model().backward()), 30)
    (step,) = trace.optimizer_steps
    assert (trace.training.backward_ms, trace.training.optimizer_ms, step.ranked_ms) == pytest.approx((20, 10, 10))
    assert line_times(step) == {"CLOCK.spend(8)": 8, "CLOCK.spend(2)": 2}
    assert "aten::addmm" not in by_name(step.ops)


def test_a_hooked_model_is_saved_and_copied_without_us_and_gets_its_hooks_back(watched):
    optimizer, saved = Hooked(model := Model(), HOOKS["a forward hook"]), []
    hooks = dict(model._forward_pre_hooks)

    def iteration(_):
        model().backward()
        optimizer.step()
        saved.append((pickle.dumps(model), *copy.deepcopy(model)._forward_pre_hooks.values()))

    watched(optimizer, iteration, 4)
    assert b"profiler_suite" not in saved[-1][0]
    (loaded,) = pickle.loads(saved[-1][0])._forward_pre_hooks.values()
    assert (type(loaded.__self__), type(saved[-1][1].__self__), model._forward_pre_hooks) == (Hooked, Hooked, hooks)
    assert "__wrapped__" not in vars(Hooked._gather)


class Sam(torch.optim.Optimizer):
    def __init__(self, params):
        super().__init__(params, {})
        self.base = torch.optim.SGD(self.param_groups, lr=0.01)

    def first_step(self):
        whiten()

    def second_step(self):
        CLOCK.spend(3)
        self.base.step()


def test_a_method_that_steps_an_inner_optimizer_is_its_wrappers_step(watched):
    sam = Sam((model := Model()).parameters())
    trace = watched(sam, lambda _: (model().backward(), sam.first_step(), model().backward(), sam.second_step()), 80)
    times, (step,) = trace.training, trace.optimizer_steps
    assert (step.name, step.calls, times.steps_seen) == ("Optimizer.step#Sam.step", 4, 80)
    assert (times.optimizer_ms, step.ranked_ms, times.other_ms) == pytest.approx((11, 11, 0))
    assert [work.name for work in times.optimizer_work] == ["Sam.first_step", "Sam.second_step"]
    assert line_times(step) == {"CLOCK.spend(8)": 8, "CLOCK.spend(3)": 3}


class Sophia(torch.optim.SGD):
    def update_hessian(self):
        whiten()

    def step(self):
        CLOCK.spend(2)
        super().step()

    def state_dict(self):
        CLOCK.spend(5)


def test_a_method_that_the_loop_calls_now_and_then_is_a_refresh_and_saving_is_not(watched):
    optimizer = Sophia((model := Model()).parameters(), lr=0.01)

    def iteration(number):
        model().backward()
        optimizer.step()
        optimizer.state_dict()
        if number % 4 == 0:
            optimizer.update_hessian()

    trace = watched(optimizer, iteration, 150, steps=12)
    times, (step,) = trace.training, trace.optimizer_steps
    assert (step.period, times.optimizer_ms, step.ranked_ms, times.other_ms) == pytest.approx((4, 4, 4, 5))
    assert [(work.name, work.ms) for work in times.optimizer_work] == [("Sophia.update_hessian", pytest.approx(2))]
    assert line_times(step) == {"CLOCK.spend(8)": 2, "CLOCK.spend(2)": 2}
