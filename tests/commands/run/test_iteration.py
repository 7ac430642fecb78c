"""How `watch` divides an iteration, on a clock that only the loop advances."""

import gc
import pickle
import weakref

import pytest
import torch
from helpers import by_name, ids
from simulated import CLOCK
from torch.nn.utils import clip_grad_norm_

from profiler_suite import InputError, inspect_trace, watch
from profiler_suite.analysis.timing.iterations import Activity
from profiler_suite.commands.run.stopwatch import EndedIteration, EventStopwatch, IterationTotals

pytestmark = pytest.mark.usefixtures("simulated_clock", "no_files")
PARTS = ("forward", "backward", "clipping", "optimizer", "other", "evaluation")


class Model(torch.nn.Linear):
    """10 ms forward, and 20 ms backward."""

    def __init__(self):
        super().__init__(8, 8)
        self.weight.register_hook(lambda _: CLOCK.spend(20) and None)

    def forward(self, inputs=None):
        CLOCK.spend(10)
        return super().forward(torch.ones(2, 8)).sum()


class Optimizer(torch.optim.SGD):
    def __init__(self, params, cost=lambda call: 3):
        super().__init__(params, lr=0.01, momentum=0.9)
        self.calls, self.cost = 0, cost

    def step(self, closure=None):
        self.calls += 1
        if closure:
            closure()
        if (ms := self.cost(self.calls)) > 100:
            torch.linalg.eigh(torch.eye(3))
        CLOCK.spend(ms)
        super().step()


class Wrapper(torch.optim.Optimizer):
    """Like many, it skips torch's constructor."""

    def __init__(self, inner, every):
        self.inner, self.param_groups, self.every, self.calls = inner, inner.param_groups, every, 0

    def step(self):
        self.calls += 1
        if self.calls % self.every == 0:
            CLOCK.spend(1)
            self.inner.step()


def parts(trace):
    times = {part: getattr(trace.training, f"{part}_ms") or 0 for part in PARTS}
    assert trace.training.iteration_ms == pytest.approx(sum(times.values()) - times["evaluation"])
    return pytest.approx({part: ms for part, ms in times.items() if ms > 1e-6})


def slowly(items, ms):
    CLOCK.spend(ms)
    yield from items


@pytest.mark.parametrize("count", [40, 200], ids=["each in detail", "most coarse"])
def test_each_part_gets_its_own_time_and_evaluation_stays_apart(watched, count):
    optimizer, teacher = Optimizer((model := Model()).parameters()), Model()
    batches = torch.utils.data.DataLoader([0], collate_fn=lambda _: CLOCK.spend(1))

    def iteration(number):
        (_,) = batches
        with torch.no_grad():
            teacher()
        model().backward()
        clip_grad_norm_(slowly(model.parameters(), 4), 1.0)
        optimizer.step()
        if number % 10 == 0:
            model.eval()
            for _ in range(5):
                model()
            model.train()

    trace = watched(optimizer, iteration, count)
    assert parts(trace) == {"forward": 20, "backward": 20, "clipping": 4, "optimizer": 3, "other": 1, "evaluation": 5}
    assert [(part.name, part.ms) for part in trace.training.other_parts] == [("waiting for data", pytest.approx(1))]


def test_a_closures_passes_are_in_none_of_the_optimizers_figures(watched, tmp_path):
    optimizer = Optimizer((model := Model()).parameters())
    trace = watched(optimizer, lambda _: optimizer.step(lambda: (model().backward(), CLOCK.spend(2))), 20)
    assert parts(trace) == {"forward": 10, "backward": 20, "optimizer": 3, "other": 2}
    assert trace.optimizer_steps[0].step_share == pytest.approx(3 / 35)
    for result in (trace, inspect_trace(tmp_path).traces[0]):
        names = by_name(result.optimizer_steps[0].ops).keys()
        assert ("aten::add_" in names, names & {"aten::mm", "aten::addmm", "aten::sum"}) == (True, set())
        assert not any("passes run inside" in warning for warning in result.warnings)


@pytest.mark.parametrize("every", [1, 3])
def test_a_wrapper_is_one_optimizer_and_its_empty_steps_are_not_steps(watched, every):
    wrapper = Wrapper(Optimizer((model := Model()).parameters()), every)
    trace = watched(wrapper, lambda _: (model().backward(), wrapper.step()), 20 * every)
    assert [(step.name, step.calls) for step in trace.optimizer_steps] == [("Optimizer.step#Wrapper.step", 4)]
    assert (trace.training.steps_seen, trace.training.state_bytes) == (20, 72 * 4)
    assert parts(trace) == {"forward": 10 * every, "backward": 20 * every, "optimizer": 4}


def test_several_optimizers_make_one_iteration_which_the_most_frequent_ends(watched):
    model = Model()
    rare, frequent = Optimizer([model.bias], lambda _: 8), Optimizer([model.weight], lambda _: 1)

    def iteration(number):
        model().backward()
        if number % 2:
            rare.step()
        frequent.step()

    trace = watched([rare, frequent], iteration, 201, skip=4)
    assert (trace.training.steps_seen, trace.training.state_bytes) == (
        pytest.approx(201, abs=1),
        72 * 4,
    )
    assert (trace.training.forward_ms, trace.training.optimizer_ms) == pytest.approx((10, 5), rel=0.05)


def test_optimizers_of_one_class_and_different_sizes_do_not_look_periodic(watched, simulated_traces):
    model = torch.nn.Sequential(*(torch.nn.Linear(2, 2) for _ in range(9)))
    optimizers = [Optimizer(model[:1].parameters()), Optimizer(model[1:].parameters(), lambda _: 9)]
    trace = watched(optimizers, lambda _: (model(torch.ones(2)).sum().backward(), [o.step() for o in optimizers]), 25)
    (step,) = trace.optimizer_steps
    assert (step.calls, step.period, trace.training.optimizer_ms) == (8, 1, pytest.approx(12))
    assert sum(line.ms for line in step.lines) == pytest.approx(6)


def test_a_slowdown_after_thousands_of_steps_is_found_from_a_bounded_sample(watched):
    optimizer = Optimizer((model := Model()).parameters(), lambda call: 3 if call < 2500 else 9)
    trace = watched(optimizer, lambda _: (model().backward(), optimizer.step()), 3000)
    (drift,) = (finding for finding in trace.findings if finding.id == "drift")
    assert (drift.evidence["from_step"], drift.saving_ms) == (pytest.approx(2500, abs=100), pytest.approx(1, abs=0.2))
    assert trace.training.optimizer_ms == pytest.approx(4, rel=0.01)
    assert len(trace.training.optimizer_samples_ms) <= 1024


def test_a_long_window_and_a_long_evaluation_are_recorded_in_pieces(watched, monkeypatch):
    monkeypatch.setattr("profiler_suite.commands.run.window.FIRST_PIECE_STEPS", 3)
    optimizer = Optimizer((model := Model()).parameters(), lambda call: 200 if call % 4 == 0 else 2)

    def iteration(number):
        model().backward()
        optimizer.step()
        with torch.no_grad():
            [model() for _ in range(100 * (number == 9))]

    trace = watched(optimizer, iteration, 16, steps=12)
    assert [step.name for step in trace.steps] == [f"ProfilerStep#{number}" for number in range(3, 15)]
    assert (trace.period, trace.partial, by_name(trace.ops)["aten::addmm"].calls) == (4, False, 12 + 20)
    assert "no_op_step" not in ids(trace)


def test_a_loss_outside_no_grad_belongs_to_its_evaluation_and_never_resumes_the_profile(watched):
    optimizer, loss = Optimizer((model := Model()).parameters()), torch.nn.Softsign()
    loss.register_forward_hook(lambda *_: CLOCK.spend(2) and None)

    def iteration(number):
        loss(model()).backward()
        optimizer.step()
        for _ in range(50 * (number % 4 == 0)):
            with torch.no_grad():
                output = model()
            loss(output)

    trace = watched(optimizer, iteration, 40)
    assert parts(trace) == {"forward": 12, "backward": 20, "optimizer": 3, "evaluation": 50 * 12 / 4}
    assert by_name(trace.ops)["aten::addmm"].calls == 4 + 10


@pytest.mark.parametrize("is_in_backward", [False, True])
def test_the_profile_pauses_when_memory_grows_with_no_step(watched, monkeypatch, is_in_backward):
    monkeypatch.setattr("profiler_suite.commands.run.window._resident_bytes", lambda: calls[0] * 30_000_000)
    optimizer, calls = Optimizer((model := Model()).parameters()), [0]
    model.register_forward_hook(lambda *_: calls.__setitem__(0, calls[0] + 1))
    if is_in_backward:
        model.weight.register_post_accumulate_grad_hook(lambda _: optimizer.step())

    def iteration(number):
        for _ in range(500 * (number == 4)):
            model()
        model().backward()
        is_in_backward or optimizer.step()

    trace = watched(optimizer, iteration, 12)
    assert by_name(trace.ops)["aten::addmm"].calls < 40
    assert (trace.training.steps_profiled, trace.optimizer_steps[0].calls) == ((1, 1) if is_in_backward else (4, 4))
    assert any("a long iteration" in warning for warning in trace.warnings)


@pytest.mark.parametrize("change", ["a closure", "a second optimizer", "the window"])
def test_a_steady_loop_may_change_at_any_step(watched, change):
    first, second = Optimizer([(model := Model()).weight]), Optimizer([model.bias])

    def iteration(number):
        is_changed = number > 110
        if is_changed and change == "a closure":
            first.step(lambda: model().backward())
            return
        model().backward()
        first.step()
        if is_changed and change == "a second optimizer":
            second.step()

    trace = watched([first, second], iteration, 140, skip=110 if change == "the window" else 2)
    times = trace.training
    by_step = {step: round(ms, 6) for step, ms in zip(times.sample_steps, times.optimizer_samples_ms, strict=True)}
    assert (times.steps_seen, by_step[109], by_step[140]) == (140, 3, 6 if change == "a second optimizer" else 3)
    assert (times.forward_ms, times.backward_ms) == pytest.approx((10, 20))
    assert trace.steps[0].name == f"ProfilerStep#{111 if change == 'the window' else 3}"


def test_passes_that_come_now_and_then_are_not_lost_in_coarse_iterations(watched):
    optimizer = Optimizer((model := Model()).parameters())

    def iteration(number):
        for _ in range(9 if number % 16 == 0 else 1):  # as lazy regularization does
            model().backward()
        optimizer.step()

    times = watched(optimizer, iteration, 1000).training
    assert (times.forward_ms, times.backward_ms) == pytest.approx((15, 30), rel=0.05)


def test_the_window_ends_at_its_size_limit_and_says_so(watched, monkeypatch):
    monkeypatch.setattr("profiler_suite.commands.run.window.MAX_TRACE_BYTES", 1000)
    optimizer = Optimizer((model := Model()).parameters())
    trace = watched(optimizer, lambda _: (model().backward(), optimizer.step()), 30, steps=25)
    assert (trace.training.steps_profiled, "reached its limit" in trace.warnings[0]) == (20, True)


def test_nothing_of_ours_is_saved_with_a_model_or_keeps_an_optimizer_alive(tmp_path):
    model = torch.nn.Linear(8, 8)
    with watch(kept := torch.optim.SGD(model.parameters()), skip=0, steps=1, out=tmp_path):
        model(torch.ones(8)).sum().backward()
        kept.step()
        assert b"profiler_suite" not in pickle.dumps((model, vars(kept)))
        dropped = torch.optim.SGD(model.parameters())
        dropped.step()
        dropped = weakref.ref(dropped)
        gc.collect()
        assert dropped() is None


@pytest.mark.parametrize("given", [[], [torch.nn.Linear(1, 1)], None])
def test_watch_refuses_what_is_no_optimizer(given):
    with pytest.raises(InputError, match="needs an optimizer"), watch(given):
        pass


def test_a_devices_laps_are_read_only_once_it_has_passed_them(monkeypatch):
    class Event:
        def __init__(self, enable_timing):
            self.ms = CLOCK.seconds * 1000 - began_ms

        def record(self, stream):
            pass

        def query(self):
            return self.ms <= reached_ms

        def elapsed_time(self, later):
            assert later.query()
            return later.ms - self.ms

    monkeypatch.setattr(torch.cuda, "Event", Event)
    monkeypatch.setattr(torch.cuda, "current_stream", lambda device: None)
    began_ms, reached_ms = CLOCK.seconds * 1000, 25
    stopwatch = EventStopwatch(totals := IterationTotals(), torch.device("cuda"))
    for step in range(4, 9):
        CLOCK.spend(10)
        stopwatch.lap(Activity.FORWARD)
        stopwatch.end(EndedIteration(step, {}))
    stopwatch.flush(wait=False)
    assert (len(totals.groups), totals.steady()[1]) == (2, {Activity.FORWARD: pytest.approx(10)})
