import time
import weakref

import pytest
import torch
from helpers import by_name, ids
from simulated import CLOCK, built, measured, scripted

from profiler_suite import ConfigError, inspect_trace
from profiler_suite.measure.optimizer_result import full_result
from profiler_suite.trace.reader import read_trace
from profiler_suite.trace.scopes import optimizer_steps


@pytest.mark.parametrize(("ms", "steps"), [(0.1, 40), (4, 13), (100, 3), (200, 2)])
def test_a_turn_takes_fewer_steps_the_slower_they_are(ms, steps):
    result, _ = measured(scripted(ms=ms))
    assert [len(turn.samples) for turn in result.turns] == [steps] * 3
    assert result.time.amortized_ms == pytest.approx(ms)


@pytest.mark.parametrize(("ms", "watched"), [(1, 257), (100, 33), (3000, 7)])
def test_watching_takes_fewer_steps_the_slower_they_are(ms, watched):
    assert measured(scripted(ms=ms))[0].schedule.watched_steps == watched


@pytest.mark.parametrize("op", ["sort", None], ids=["told by its op", "told by its time"])
def test_a_refresh_is_found_and_weighted(op):
    result, _ = measured(scripted(ms=2, extras=[[7, 3, 70, op]]))
    assert (result.period, result.schedule.offset) == (7, 3)
    assert (result.time.plain_ms, result.time.refresh_ms, result.time.amortized_ms) == pytest.approx((2, 72, 12))


@pytest.mark.parametrize(("growth_ms", "drifts"), [(0.05, True), (0, False)])
def test_steps_that_grow_slower_are_found(growth_ms, drifts):
    _, measurement = measured(scripted(ms=5, growth_ms=growth_ms), rounds=10)
    for turn in measurement.turns:
        turn.probe_ms = 1  # it runs on the real clock
    result, _ = full_result(measurement)
    assert ("drift" in ids(result)) == drifts


def test_a_tensor_that_the_loss_never_reaches_is_named_and_costs_no_time():
    model = torch.nn.ModuleDict({name: torch.nn.Linear(4, 4, bias=False) for name in ("used", "spare")})
    result, _ = full_result(measured(scripted(), (model, lambda: model.used.weight.sum()))[1])
    assert result.warnings == ["the loss gave no gradient to `spare.weight`; use or freeze them"]
    assert by_name(result.parameters)["spare.weight"].ms == 0


@pytest.mark.parametrize(
    ("loss", "expected"),
    [
        (torch.nn.MSELoss(), "needs input and target"),
        (lambda model: model.weight, "returned 2×2 values"),
        (lambda model: model.weight.sum().item(), "returned a float"),
        (torch.ones(()), "is a Tensor, not a function"),
    ],
)
def test_a_loss_function_of_the_wrong_kind_is_told_what_is_wanted(loss, expected):
    with pytest.raises(ConfigError, match=f"{expected}; give one that takes nothing or the module"):
        built("sgd", (torch.nn.Linear(2, 2), loss))[0].stepper.step()


class Hooked(torch.optim.Optimizer):
    def __init__(self, params):
        super().__init__(params, {})
        for param in self.param_groups[0]["params"]:
            param.register_hook(lambda grad: CLOCK.spend(3) or torch.ones_like(grad))
            param.register_post_accumulate_grad_hook(self.update)

    def update(self, param):
        CLOCK.spend(5)
        self.state[param]["seen"] = param.grad.clone()
        param.sub_(param.grad)

    def step(self):
        CLOCK.spend(1)


@pytest.mark.parametrize("has_passes", [False, True])
def test_an_optimizers_gradient_hooks_count_in_its_step_with_their_state(has_passes):
    model = torch.nn.Linear(4, 4, bias=False)
    workload = (model, lambda: model.weight.square().sum()) if has_passes else None
    result, _ = measured({"target": f"{__name__}.Hooked"}, workload)
    assert (result.time.amortized_ms, result.memory.state_bytes) == (pytest.approx(9), 64)
    assert not result.forward_backward_ms


def test_a_cold_cache_is_flushed_outside_the_step_with_twice_its_size():
    session, job = built("sgd", measure={"cache": "cold"})
    with torch.profiler.profile(record_shapes=True) as profile:
        session.stepper.step()
    flush = next(event for event in profile.events() if event.name == "aten::sum")
    step = next(event for event in profile.events() if event.name.startswith("Optimizer.step"))
    assert 4 * flush.input_shapes[0][0] == 2 * job.workload_info.environment.cache_bytes
    assert flush.time_range.end < step.time_range.start


def test_the_timers_waits_for_the_device_stay_out_of_a_wrappers_step(tmp_path, monkeypatch):
    monkeypatch.setattr("profiler_suite.worker.instruments.device.synchronize", lambda device: torch.eye(1))
    built({"target": "planted.Wrapper"}, clock=time.perf_counter)[0].profile(tmp_path / "t.json", 1e6)
    (trace,) = inspect_trace(tmp_path / "t.json").traces
    assert "aten::eye" in by_name(trace.ops)
    assert {"aten::eye", "aten::mul_"} & set(by_name(trace.optimizer_steps[0].ops)) == {"aten::mul_"}


@pytest.mark.parametrize(
    "extras",
    [
        [[7, 0, 14, "sort"], [10, 3, 100, "argsort"]],
        [[5, 0, 10, "sort"], [50, 0, 500, "sort"]],
        [[4, 0, 8, "sort"], [30, 1, 300, None]],
        [[5, 0, 10, None], [50, 0, 500, None]],
    ],
    ids=["unrelated", "nested, with the same op", "one has no op", "neither has an op"],
)
def test_two_costly_periods_are_each_weighted_by_their_own(extras):
    result, _ = measured(scripted(ms=1, extras=extras))
    assert (result.time.plain_ms, result.time.amortized_ms, result.period) == pytest.approx((1, 13, extras[1][0]))
    assert [(refresh.period, refresh.extra_ms) for refresh in result.refreshes] == [
        (period, pytest.approx(ms)) for period, _, ms, _ in reversed(extras)
    ]


def test_a_stated_period_does_not_hide_another():
    result, _ = measured(scripted(extras=[[7, 0, 14, "sort"], [40, 0, 400, "argsort"]]) | {"period": 40})
    assert (result.period, result.time.amortized_ms, result.warnings) == (40, pytest.approx(13), [])


def test_each_part_has_its_own_period_and_time():
    rest = scripted("second", ms=2, extras=[[3, 1, 30, "sort"]])
    first = scripted("first", ms=1, extras=[[10, 0, 50, "sort"]]) | {"parameters": "hidden", "rest": rest}
    result, _ = measured(first, {"shapes": [[4, 4], [4]]})
    assert [(part.name, part.period, part.time.amortized_ms) for part in result.parts] == [
        ("first", 10, pytest.approx(6)),
        ("second", 3, pytest.approx(12)),
    ]
    assert (result.period, result.time.refresh_ms, result.time.amortized_ms) == pytest.approx((3, 33, 18))


def test_a_stated_period_that_no_op_shows_is_weighted_beside_one_that_an_op_does():
    result, _ = measured(scripted(extras=[[3, 0, 3, "sort"], [20, 0, 40, None]]) | {"period": 20})
    assert (result.period, result.time.amortized_ms, result.warnings) == (20, pytest.approx(4), [])


def test_a_wrongly_stated_period_gives_way_to_the_one_that_the_steps_show():
    result, _ = measured(scripted(extras=[[7, 0, 14, "sort"]]) | {"period": 20})
    assert (result.period, result.time.amortized_ms) == (7, pytest.approx(3))
    assert "the stated period is 20, but the steps showed 7" in result.warnings[0]


def test_occasional_work_is_left_out_only_while_all_of_it_together_is_cheap():
    extras = [[10, offset, 3, op] for offset, op in [(0, "sort"), (3, "argsort"), (6, "exp"), (8, "cos")]]
    assert measured(scripted(ms=10, extras=extras))[0].time.amortized_ms == pytest.approx(11.2, rel=0.04)


def test_a_light_window_records_only_the_steps_that_it_needs_and_only_the_optimizer():
    session, _ = built(scripted(ms=2, extras=[[30, 3, 70, "sort"]]), {"target": "planted.model_that_makes_its_batch"})
    session.warm_up()
    readings = session.light_window(0, 2)
    assert sorted(reading.kind for reading in readings) == [(), (), (), (), (0,)]
    assert all(
        ("aten::sort" in reading.shown_ms, "aten::randn" in reading.shown_ms) == (bool(reading.kind), False)
        for reading in readings
    )


def test_a_step_compiled_on_the_optimizer_keeps_its_ops(tmp_path):
    session, _ = built({"target": "planted.compiled_sgd"}, clock=time.perf_counter)
    session.warm_up()
    session.profile(tmp_path / "t.json", 1e6)
    (step,) = inspect_trace(tmp_path / "t.json").traces[0].optimizer_steps
    assert by_name(step.ops)["aten::add_"].calls == 1


@pytest.mark.parametrize("precision", ["autocast", "master_weights"])
def test_mixed_precision_runs_the_passes_in_bfloat16_and_the_step_in_float32(precision):
    workload = {"model": "mlp", "options": {"width": 8, "layers": 1, "inputs": 4, "batch": 2}}
    stepper, dtypes = built("adamw", workload, mixed_precision=precision)[0].stepper, []
    stepper.workload.module.head.register_forward_hook(lambda layer, inputs, output: dtypes.append(output.dtype))
    stepper.step()
    assert (dtypes, {param.grad.dtype for param in stepper.workload.params}) == ([torch.bfloat16], {torch.float32})
    for param in stepper.workload.params:
        param.data.zero_()
    assert stepper.workload.loss().item() == pytest.approx(2.3026, rel=0.01)  # so the passes read what is stepped


def test_very_many_equal_tensors_all_get_new_gradients_of_their_own():
    session, _ = built("sgd", {"shapes": [{"shape": [4, 4], "count": 300}]})
    workload = session.stepper.workload
    seen = []
    for _ in range(2):
        workload.refill()
        seen.append(torch.stack([param.grad for param in workload.params]))
    assert (seen[0] != seen[1]).all() and 0.9 < seen[1][200:].std() < 1.1
    assert len({param.grad.data_ptr() for param in workload.params}) == 300


def test_a_retired_worker_holds_no_tensors_and_still_writes_its_trace(tmp_path):
    session, _ = built("root_inverse_shampoo", clock=time.perf_counter)
    session.warm_up()
    session.line_window(0, 1, with_ops=False)
    held = weakref.ref(session.stepper.parts[0].optimizer), weakref.ref(session.stepper.workload.params[0])
    session.record_and_retire(1)
    profiled = session.export(tmp_path / "trace.json")
    assert [reference() for reference in held] == [None, None]
    assert [len(calls) for calls in optimizer_steps(read_trace(tmp_path / "trace.json")).values()] == [
        len(profiled.samples)
    ]
