"""From synthetic traces to the step as it runs without the profiler. Times in the events are microseconds."""

import numpy as np
import pytest
from helpers import by_name, inspect_events, launch, op, scope, write_trace
from hypothesis import given
from hypothesis import strategies as st

from profiler_suite.analysis.events.line_times import add_lines
from profiler_suite.analysis.events.step_kinds import StepKinds
from profiler_suite.analysis.events.unprofiled import (
    EventCost,
    Observations,
    read_steps,
    remainder_warning,
    without_profiler,
)
from profiler_suite.analysis.timing.readings import MARK, LineReading, SourceLine, ops_by_mark
from profiler_suite.analysis.timing.step_times import KindTime
from profiler_suite.preconditioners.blocking import SHARED_REFRESH
from profiler_suite.report.sections.tables import ops_table
from profiler_suite.results.analysis import Schedule
from profiler_suite.trace.reader import read_trace
from profiler_suite.trace.scopes import optimizer_steps

STEP = "Optimizer.step#X.step"
COST = EventCost(inside_ns=1000, op_ns=3000, scope_ns=3000)


def step_of(calls, start=10):
    """Each call is (name, µs, dims). The profiler adds 1 µs inside it and 2 µs before it, and Python takes 1 µs."""
    events, now = [], start + 1
    for name, us, *dims in calls:
        events.append(op(name, now + 3, us + 1, *dims))
        now += us + 4
    return [scope(STEP, start, now - start), *events]


def read(folder, events):
    trace = read_trace(write_trace(folder / "trace.json", events))
    return trace, optimizer_steps(trace)[STEP]


def plain_and_refresh(scale=1):
    plain = [
        ("aten::mm", 5000 * scale, [512, 512]),
        ("aten::mm", 50 * scale, [8, 8]),
        *[("aten::add_", scale, [4])] * 1000,
    ]
    return step_of(plain) + step_of([*plain, ("aten::_linalg_eigh", 40_000 * scale, [512, 512])], 10**6)


def break_down(folder, timed_ms, light_scale=1):
    trace, steps = read(folder, plain_and_refresh(light_scale))
    light = [reading for n in range(3) for reading in read_steps(trace, steps, [(), (0,)], [n, n], COST)]
    trace, steps = read(folder, plain_and_refresh(scale=3))  # the full window fell in a slow moment
    kinds = StepKinds(steps, [(), (0,)], [Schedule(period=10, refresh_share=0.1)], 10, "")
    timed = {kind: KindTime(ms, dict.fromkeys(range(3), ms)) for kind, ms in zip([(), (0,)], timed_ms, strict=True)}
    return without_profiler(trace, kinds, Observations(0.9 * timed_ms[0] + 0.1 * timed_ms[1], timed, COST, light))[0]


def test_times_come_from_the_light_windows_and_shapes_from_the_full_one(tmp_path):
    step = break_down(tmp_path, (7.052, 47.053))
    ops = by_name(step.ops)
    assert {name: row.self_ms for name, row in ops.items()} == pytest.approx(
        {"aten::mm": 5.05, "aten::_linalg_eigh": 4, "aten::add_": 1}, rel=0.002
    )
    assert [(row.dims, row.self_ms) for row in ops["aten::mm"].inputs] == [
        ([[512, 512]], pytest.approx(5, rel=0.002)),
        ([[8, 8]], pytest.approx(0.05, rel=0.002)),
    ]
    assert (step.outside_ops_ms, by_name(step.phases)["refresh"].ms) == pytest.approx((1, 4), rel=0.01)
    low, high = ops["aten::mm"].self_ci_ms
    assert (low * high, low < 5 < 5.1 < high) == (pytest.approx(5.05**2, rel=0.004), True)
    assert (step.adds_up, remainder_warning(step)) == (True, [])


def test_ops_that_exceed_the_timed_step_are_scaled_down_to_it_with_a_warning(tmp_path):
    step = break_down(tmp_path, (1, 11))
    assert (step.ranked_ms, step.remainder_ms, step.adds_up) == (
        pytest.approx(2, rel=0.002),
        pytest.approx(0, abs=0.01),
        False,
    )
    assert "scaled down" in remainder_warning(step)[0]


def test_ops_that_cannot_be_reconciled_keep_their_times_and_show_the_remainder(tmp_path):
    step = break_down(tmp_path, (70, 110))
    assert by_name(step.ops)["aten::mm"].self_ms == pytest.approx(5.05, rel=0.002)
    assert step.ranked_ms + step.remainder_ms == pytest.approx(74)
    assert "cannot be reconciled" in remainder_warning(step)[0]
    assert [row[0] for row in ops_table(step, 5).footer[-2:]] == ["remainder, unexplained", "timed step"]


@given(st.lists(st.tuples(st.sampled_from("abc"), st.integers(1, 900), st.booleans()), min_size=1, max_size=12))
def test_any_nesting_adds_up_to_the_timed_step_and_keeps_its_calls(tmp_path_factory, calls):
    events = step_of([(f"aten::{name}", us + 2) for name, us, _ in calls])
    events += [
        op("aten::inner", outer["ts"] + 1, 1) for outer, (*_, nests) in zip(events[1:], calls, strict=True) if nests
    ]
    trace, steps = read(tmp_path_factory.getbasetemp(), events)
    ms = 0.95 * events[0]["dur"] / 1000
    observed = Observations(ms, {(): KindTime(ms, {0: ms / 2, 1: ms})}, EventCost(100, 300, 300))
    step, retimed = without_profiler(trace, StepKinds(steps, [()], [Schedule()], 1, ""), observed)
    assert np.array_equal(retimed.parent, trace.parent)
    assert sum(row.self_ms for row in step.ops) + step.outside_ops_ms == pytest.approx(ms, rel=0.01)
    assert sum(row.calls for row in step.ops) == len(events) - 1


def test_on_a_device_a_line_costs_what_its_kernels_do_whenever_they_run(tmp_path):
    events = [scope(STEP, 1, 100), op("aten::mm", 10, 10), *launch(12, 500, 3000), scope(f"{MARK}0", 21, 1)]
    events += [scope(f"{MARK}1", 60, 1), op("aten::add_", 70, 10), *launch(72, 3500, 1000), scope(f"{MARK}2", 81, 1)]
    trace, steps = read(tmp_path, events)
    by_mark = ops_by_mark(trace, on_device=True)
    assert by_mark == {0: {"aten::mm": 3}, 2: {"aten::add_": 1}}

    ops_ms = {SourceLine("<cell>", number + 1, "step", 1, 3): ops for number, ops in by_mark.items()}
    reading = LineReading(0, (), {line: sum(ops.values()) for line, ops in ops_ms.items()}, {}, ops_ms=ops_ms)
    observed = Observations(5, {(): KindTime(5, {0: 5})}, COST, lines=[reading])
    kinds = StepKinds(steps, [()], [Schedule()], 1, "")
    step, _ = without_profiler(trace, kinds, observed)
    add_lines(step, kinds, observed)
    assert [(line.line, line.ms, line.share) for line in step.lines] == [(1, 3, 0.75), (3, 1, 0.25)]
    assert (step.ranked_ms, step.remainder_ms, remainder_warning(step)) == (4, 1, [])
    assert ops_table(step, 5).footer[-2][0] == "device idle"


def test_steps_that_take_turns_between_shapes_keep_each_shapes_own_time(tmp_path):
    events = step_of([("aten::mm", 9000, [512, 512])]) + step_of([("aten::mm", 9, [8, 8])], 10**6)
    trace, steps = read(tmp_path, events)
    observed = Observations(4.5, {(): KindTime(4.5, {0: 9, 1: 0.01})}, COST)
    step, _ = without_profiler(trace, StepKinds(steps, [(), ()], [Schedule()], 1, ""), observed)
    large, small = step.ops[0].inputs
    assert large.self_ms / small.self_ms == pytest.approx(900, rel=0.01)


def test_a_wait_for_other_threads_goes_to_the_ops_that_they_share(tmp_path):
    events = [
        scope("Optimizer.step#Shampoo.step", 1, 200),
        scope(SHARED_REFRESH, 11, 100),
        op("aten::linalg_eigh", 11, 40, [2, 8, 8]),
        op("aten::copy_", 21, 10, [2, 8, 8]),
        op("aten::mul", 51, 10, [2, 8, 8]),
        op("aten::add", 121, 10, [4, 8, 8]),
    ]
    (step,) = inspect_events(tmp_path, events).optimizer_steps
    found = {row.name: (round(row.self_ms * 1000), row.inputs[0].dims) for row in step.ops}
    assert found == {
        "aten::linalg_eigh": (60, None),
        "aten::copy_": (20, None),
        "aten::mul": (20, None),
        "aten::add": (10, [[4, 8, 8]]),
    }


def test_the_python_in_a_shared_refresh_is_in_the_row_that_an_unshared_one_has(tmp_path):
    events = [
        scope("Optimizer.step#Shampoo.step", 1, 200),
        scope("refresh", 10, 110),
        scope(SHARED_REFRESH, 11, 100),
        op("aten::linalg_eigh", 31, 20, [2, 8, 8]),
        op("aten::mul", 61, 20, [2, 8, 8]),
    ]
    trace = read_trace(write_trace(tmp_path / "t.json", events))
    (reading,) = read_steps(trace, *optimizer_steps(trace).values(), [(0,)], [0], EventCost(0, 0, 0))
    found = {name: round(1000 * ms) for name, ms in reading.shown_ms.items()}
    assert found == {"Optimizer.step#": 90, "refresh": 30, "aten::linalg_eigh": 40, "aten::mul": 40}
