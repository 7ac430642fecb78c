import json

import pytest
import torch
from helpers import (
    SHARED_TRACES,
    by_name,
    event,
    ids,
    inspect_events,
    launch,
    needs_shared,
    op,
    scope,
    write_trace,
)

from profiler_suite import TraceError, build_optimizer, inspect_trace

STEP = "Optimizer.step#Mine.step"


def with_expected(path):
    expected = json.loads(path.with_name(path.name.split(".")[0] + ".expected.json").read_text())
    return inspect_trace(path).traces[0], expected


@needs_shared
@pytest.mark.parametrize("path", sorted(SHARED_TRACES.glob("public/*.gz")), ids=lambda path: path.name)
def test_public_traces_give_their_cross_checked_figures(path):
    trace, expected = with_expected(path)
    ops = by_name(trace.ops)
    assert {k.name: {"calls": k.calls, "total_us": k.total_us} for k in trace.kernels[:10]} == expected["kernels"]
    assert trace.device_busy_us == pytest.approx(expected["device_busy_us"], abs=0.001)
    assert {o.name: o.self_device_us for o in trace.ops[:10] if o.self_device_us} == expected["ops_by_device_time"]
    for name, row in expected.get("cpu_ops", {}).items():
        assert (ops[name].calls, ops[name].self_cpu_us) == (row["calls"], row["self_us"])
    attributed = sum(row.self_device_us for row in trace.ops)
    assert trace.unattributed_device_us <= min(trace.device_busy_us, trace.device_total_us - attributed + 1e-6)


@needs_shared
@pytest.mark.parametrize("path", sorted(SHARED_TRACES.glob("shampoo/*.gz")), ids=lambda path: path.name)
def test_distributed_shampoo_traces_match_key_averages(path):
    trace, expected = with_expected(path)
    rows = by_name(trace.ops + trace.scopes)
    assert rows.keys() == expected.keys()
    for name, row in expected.items():
        assert {key: getattr(rows[name], key) for key in row} == pytest.approx(row, abs=0.01)
    step = trace.optimizer_steps[0]
    assert sum(phase.ms for phase in step.phases) * 10_000 == pytest.approx(step.total_cpu_us)
    if "shampoo" in path.name:
        assert {phase.name for phase in step.phases} == {"statistics", "refresh", "precondition", "other"}
        assert trace.period is None
        assert "cannot tell the period" in step.period_note
    assert ("copy_overhead" in ids(trace)) or "root_inverse" not in path.name


def test_a_live_profile_matches_key_averages(tmp_path):
    params = [torch.nn.Parameter(torch.randn(12, 8)) for _ in range(3)]
    optimizer = build_optimizer("eigenvalue_corrected_shampoo", params, precondition_frequency=3, grafting="adam")
    with torch.profiler.profile(record_shapes=True) as profile:
        for _ in range(9):
            sum(param.square().sum() for param in params).backward()
            optimizer.step()
    profile.export_chrome_trace(str(tmp_path / "trace.json"))
    trace = inspect_trace(tmp_path).traces[0]
    rows, expected = by_name(trace.ops + trace.scopes), {row.key: row for row in profile.key_averages()}
    assert rows.keys() == expected.keys()
    for name, row in expected.items():
        assert (rows[name].calls, rows[name].self_cpu_us) == pytest.approx(
            (row.count, row.self_cpu_time_total), abs=0.1
        )
    assert trace.period == 3
    assert {"statistics", "refresh", "precondition", "graft", "update"} <= by_name(
        trace.optimizer_steps[0].phases
    ).keys()


@pytest.mark.parametrize("window", [range(3, 17), range(4, 10), range(5, 21)])
def test_ops_are_weighted_by_the_period_whatever_the_window(tmp_path, window):
    events = []
    for number in window:
        start, refreshes = 10_000 * number, number % 4 == 0
        events += [scope(STEP, start, 5000 if refreshes else 1000), op("aten::mm", start + 1, 800)]
        events += [op("aten::_linalg_eigh", start + 900, 4000)] * refreshes
    step = inspect_events(tmp_path, events).optimizer_steps[0]
    assert (step.period, step.plain_ms, step.refresh_ms) == (4, 1, 5)
    assert {o.name: o.self_ms for o in step.ops} == pytest.approx({"aten::mm": 0.8, "aten::_linalg_eigh": 1})
    assert {phase.name: phase.ms for phase in step.phases} == pytest.approx({"refresh": 1, "other": 1})
    assert step.outside_ops_ms == pytest.approx(0.2)


def gpu_step():
    return [
        scope("ProfilerStep#1", 100, 1000),
        scope("backward", 110, 200),
        event("autograd::engine::evaluate_function: MmBackward0", 120, 50, tid=2),
        op("aten::mm", 125, 20, tid=2),
        *launch(130, 140, 700, "gemm", tid=2),
        scope(STEP, 400, 100),
        op("aten::add_", 410, 20),
        *launch(415, 840, 100, "add"),
        event("orphan", 50, 100, "kernel", 9, 0, correlation=1),
        event("mystery", 100, 5, "quantum"),
    ]


def test_device_time_is_attributed_or_shown_as_unattributed(tmp_path):
    trace = inspect_events(tmp_path, gpu_step())
    assert (trace.device_total_us, trace.device_busy_us, trace.unattributed_device_us) == (900, 890, 100)
    assert (trace.steps[0].device_us, trace.unknown_categories) == (800, {"quantum": 1})
    step = trace.optimizer_steps[0]
    assert (step.ranked_by, step.device_us, step.step_share, step.device_share) == ("device", 100, 0.1, 0.125)
    # Its kernel queued behind the backward pass's; the device was never idle.
    assert step.profiled_ms == pytest.approx(0.1)
    assert "dispatch_bound" not in ids(trace)


def test_within_keeps_a_scope_its_backward_thread_and_their_kernels(tmp_path):
    assert [kernel.name for kernel in inspect_events(tmp_path, gpu_step(), within="backward").kernels] == ["gemm"]
    assert [row.name for row in inspect_events(tmp_path, gpu_step(), within="optimizer.step").ops] == ["aten::add_"]
    with pytest.raises(TraceError, match="did you mean 'backward'"):
        inspect_events(tmp_path, gpu_step(), within="bakward")


def test_allocations_go_to_the_op_that_asked_for_them(tmp_path):
    def memory(ts, size):
        return {"ph": "i", "name": "[memory]", "pid": 1, "tid": 1, "ts": ts, "args": {"Bytes": size, "Device Type": 0}}

    events = [op("aten::mul", 10, 20), op("aten::empty", 12, 2), memory(13, 100), memory(20, 50), memory(35, -150)]
    use = inspect_events(tmp_path, [*events, memory(40, 30)]).memory[0]
    assert use.peak_bytes == 150
    assert [(row.op, row.calls, row.bytes) for row in use.by_op] == [("aten::mul", 2, 150), ("(outside any op)", 1, 30)]


def test_the_slowest_rank_is_the_one_that_waits_least(tmp_path):
    compute_us = (300, 300, 800)
    for rank, us in enumerate(compute_us):
        events = [
            scope("ProfilerStep#1", 10, 1000),
            *launch(20, 30, us),
            *launch(25, us - 70, 1080 - us, "ncclKernel", 1, 8),
        ]
        write_trace(tmp_path / f"{9 - rank}.json", events, distributedInfo={"rank": rank})
    (tmp_path / "settings.json").write_text("{}")
    result = inspect_trace(tmp_path)
    assert [row.exposed_communication_us for row in result.ranks] == [980 - us for us in compute_us]
    assert result.slowest_rank == 2
    assert "settings.json" in result.warnings[0]


def test_a_run_folder_counts_each_trace_once_and_knows_its_period(five):
    analysis, folder = five
    traces = inspect_trace(folder.parent).traces
    assert sorted(trace.period for trace in traces) == [1, 1, 10, 10, 10]
    assert sorted(trace.optimizer_steps[0].profiled_ms for trace in traces) == sorted(
        o.profiled_ms for o in analysis.optimizers
    )


@pytest.mark.parametrize("marker", ["ProfilerStep#1", "iteration"])
def test_a_scopes_device_time_includes_what_the_backward_thread_launched_meanwhile(tmp_path, marker):
    events = [scope(marker, 1, 1000), scope("forward", 10, 80), op("aten::mm", 20, 10), *launch(22, 30, 5)]
    events += [scope("backward", 100, 300), scope("loader", 1, 1000, tid=3)]
    events += [op("autograd::engine::evaluate_function: MmBackward0", 110, 50, tid=2), *launch(120, 130, 70, tid=2)]
    device_us = {row.name: row.total_device_us for row in inspect_events(tmp_path, events).scopes}
    assert device_us == {marker.replace("#1", "*"): 75, "forward": 5, "backward": 70, "loader": 0}
