"""Closures, wrappers, shards, waits and compiling, in traces that anyone could have recorded."""

import json

import numpy as np
import pytest
from helpers import by_name, event, ids, inspect_events, launch, op, scope, write_trace
from hypothesis import given
from hypothesis import strategies as st

from profiler_suite.commands.run.other_time import READING_VALUES, other_time_in
from profiler_suite.commands.run.summary import _without_our_delays
from profiler_suite.commands.run.trace_joining import JoinedTrace
from profiler_suite.errors import TraceError
from profiler_suite.trace.intervals import IntervalSet
from profiler_suite.trace.metadata import Recorded
from profiler_suite.trace.reader import read_trace

STEP = "Optimizer.step#SGD.step"


def backward(ts, dur, node="torch::autograd::AccumulateGrad", **where):
    return [
        op(f"autograd::engine::evaluate_function: {node}", ts, dur, **where),
        op("aten::mm", ts + 1, dur - 2, **where),
    ]


@given(st.lists(st.tuples(st.integers(0, 50), st.integers(0, 20))), st.lists(st.integers(-5, 80), min_size=1))
def test_covered_time_is_counted_once(intervals, times):
    start, length = np.array(intervals, np.int64).reshape(-1, 2).T
    covered = {tick for begin, ticks in intervals for tick in range(begin, begin + ticks)}
    assert IntervalSet.of(start, start + length).before(np.array(times)).tolist() == [
        sum(c < t for c in covered) for t in times
    ]


@pytest.mark.parametrize("backward_thread", [1, 2])
def test_a_closure_that_runs_twice_leaves_the_optimizers_own_work(tmp_path, backward_thread):
    events = [scope("ProfilerStep#1", 1, 2000), scope(STEP, 10, 1000)]
    for ts in (10, 500):
        events += [scope("Optimizer.zero_grad#SGD.zero_grad", ts, 10), op("aten::addmm", ts + 10, 190)]
        events += [*backward(ts + 200, 200, tid=backward_thread), op("aten::add_", ts + 410, 60)]
    trace = inspect_events(tmp_path, events)
    (step,) = trace.optimizer_steps
    assert ([(row.name, row.self_ms) for row in step.ops], step.total_cpu_us) == ([("aten::add_", 0.12)], 200)
    assert (step.step_share, by_name(trace.scopes)[STEP].total_cpu_us) == (0.1, 1000)
    assert "passes run inside" in trace.warnings[0]


def test_an_optimizer_that_differentiates_for_itself_keeps_that_work(tmp_path):
    trace = inspect_events(tmp_path, [scope(STEP, 10, 300), *backward(20, 200, "MmBackward0")])
    assert (trace.optimizer_steps[0].total_cpu_us, trace.warnings) == (300, [])


def test_a_closures_kernels_are_not_the_optimizers(tmp_path):
    events = [scope(STEP, 10, 300), *backward(20, 100), *launch(30, 40, 900), op("aten::add_", 200, 50)]
    (step,) = inspect_events(tmp_path, events + launch(210, 940, 100)).optimizer_steps
    assert (step.device_us, step.device_share) == (100, 0.1)


@pytest.mark.parametrize("thread", [1, 2])
def test_a_hooks_kernels_are_the_optimizers_on_any_thread(tmp_path, thread):
    events = []
    for ts in (1000, 2000):
        events += [
            scope(f"ProfilerStep#{ts // 1000}", ts, 1000),
            scope(STEP, ts + 800, 100),
            op("aten::add_", ts + 850, 50),
        ]
        events += launch(ts + 860, ts + 870, 10)
        for start in (ts + 100, ts + 400):
            events += [op("autograd::engine::evaluate_function: x", start, 200, tid=thread)]
            events += [*launch(start + 5, start + 10, 70, tid=thread), op("aten::bmm", start + 110, 40, tid=thread)]
            events += [scope("profsuite work#SGD.hook", start + 100, 60, tid=thread)]
            events += launch(start + 120, start + 130, 30, tid=thread)
    (step,) = inspect_events(tmp_path, events).optimizer_steps
    assert [(row.name, row.calls, row.self_ms) for row in step.ops] == [("aten::bmm", 2, 0.06), ("aten::add_", 1, 0.01)]
    assert (step.calls, step.calls_per_step, step.total_cpu_us, step.step_share) == (2, 1, 440, 0.22)


def test_a_wait_for_another_ranks_profiler_is_cut_down_to_the_usual_one(tmp_path):
    events, ts = [], 1
    for number, wait_us in enumerate([100, 100, 9000, 700, 100]):
        events += [scope(f"ProfilerStep#{number}", ts, 300 + wait_us), op("aten::mm", ts, 200)]
        events += [op("c10d::allreduce_", ts + 200, 5), scope("gloo:all_reduce", ts + 205, wait_us, tid=2)]
        ts += 300 + wait_us
    trace = _without_our_delays(read_trace(write_trace(tmp_path / "trace.json", events)), delayed=[2])
    assert (trace.host.duration[trace.step_markers] / 1000).tolist() == pytest.approx([400, 400, 400, 1000, 400], abs=2)


def test_a_dtensors_op_counts_once_with_its_shards_shape(tmp_path):
    events = [
        op("aten::mul_", 20, 60, [64, 8]),
        op("PythonSubclass", 22, 56, [64, 8]),
        op("aten::mul_", 50, 10, [32, 8]),
    ]
    trace = inspect_events(tmp_path, [scope(STEP, 10, 100), *events])
    mul = by_name(trace.optimizer_steps[0].ops)["aten::mul_"]
    assert (mul.calls, mul.self_ms, mul.inputs[0].dims, by_name(trace.ops)["aten::mul_"].calls) == (
        1,
        0.01,
        [[32, 8]],
        1,
    )


@pytest.mark.parametrize(("collective_us", "finding"), [(9000, "communication_bound"), (700, "dispatch_bound")])
def test_a_gap_is_communication_only_while_a_collective_is_under_way(tmp_path, collective_us, finding):
    events = [scope("Optimizer.step#Zero.step", 10, 10000), scope(STEP, 20, 400), op("c10d::broadcast_", 500, 100)]
    trace = inspect_events(tmp_path, [*events, scope("gloo:broadcast", 600, collective_us, tid=2)])
    (step,) = trace.optimizer_steps
    assert (step.communication_ms, ids(trace)) == (pytest.approx(collective_us / 1000 + 0.1), {finding})


def test_on_a_device_communication_is_the_collectives_kernels(tmp_path):
    events = [scope(STEP, 10, 100), op("aten::mm", 20, 10), *launch(22, 30, 200), op("c10d::allgather_", 40, 20)]
    trace = inspect_events(tmp_path, events + launch(45, 230, 800, "ncclDevKernel_AllGather"))
    assert (trace.optimizer_steps[0].communication_ms, "communication_bound" in ids(trace)) == (0.8, True)


@pytest.mark.parametrize(("first", "compiling", "is_found"), [(0, [0, 1], False), (0, [0, 3], True), (9, [0], True)])
def test_compiling_is_a_finding_only_after_start_up(tmp_path, first, compiling, is_found):
    events = [
        marker_or_op
        for n in range(5)
        for marker_or_op in (scope(f"ProfilerStep#{first + n}", 1 + 100 * n, 100), op("x", 90 + 100 * n, 5))
    ]
    events += [op("entire_frame_compile", 10 + 100 * n, 50) for n in compiling]
    assert ("recompiles" in ids(inspect_events(tmp_path, events))) == is_found


def test_the_rest_of_an_iteration_is_named_by_scopes_and_ops_and_holds_no_loss(tmp_path):
    events = [
        *(scope("ProfilerStep#1", 1, 10000), scope("whole iteration", 2, 9000), scope("profsuite forward", 100, 100)),
        *(op("aten::mse_loss", 200, 300), scope("profsuite backward", 600, 100), scope(STEP, 700, 100)),
        *(scope("logging", 1000, 4000), op("aten::item", 1100, 1000), op("aten::item", 6000, 2000)),
    ]
    rest = other_time_in(read_trace(write_trace(tmp_path / "trace.json", events)))
    assert (rest.loss_share, rest.parts_ms) == (0.75, {"the scope `logging`": 4, READING_VALUES: 2})


def piece(*events):
    return json.dumps({"traceEvents": [*events, {"ph": "i", "name": "Record Window End"}], "after": [1]}).encode()


def test_joined_pieces_are_a_whole_trace_even_when_a_later_one_fails(tmp_path):
    joined = JoinedTrace(tmp_path / "trace.json")
    joined.append(piece(event("first", 1, 10)), Recorded())
    joined.append(
        piece(scope("ProfilerStep#1", 100, 1), event("second", 101, 10)), Recorded(paused_ns=80_000), "ProfilerStep#1"
    )
    with pytest.raises(TraceError, match="cut off"):
        joined.append(piece(event("third", 200, 10))[:-30], Recorded())
    trace = read_trace(joined.path)
    assert (len(json.loads(joined.path.read_bytes())["traceEvents"]), trace.span_ns, len(trace.step_markers)) == (
        5,
        30_000,
        0,
    )
