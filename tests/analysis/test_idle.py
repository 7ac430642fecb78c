"""Why a device is idle, and traces that lack kernels."""

import numpy as np
import pytest
from helpers import SHARED_TRACES, by_name, event, ids, inspect_events, launch, needs_shared, op, scope, write_trace
from hypothesis import given
from hypothesis import strategies as st

from profiler_suite import inspect_trace
from profiler_suite.trace.intervals import IntervalSet, gaps_between

STEP = "Optimizer.step#Mine.step"
INTERVALS = st.lists(st.tuples(st.integers(0, 50), st.integers(0, 15)), max_size=6)


def call(name, ts, dur, **rest):
    return event(name, ts, dur, "cuda_runtime", correlation=int(ts), **rest)


def item(ts, dur, **args):
    return [
        event("aten::item", ts, dur, **args),
        event("aten::_local_scalar_dense", ts + 1, dur - 2),
        call("cudaStreamSynchronize", ts + 2, dur - 4),
    ]


def causes(trace):
    assert sum(idle.us for idle in trace.idle_causes) == pytest.approx(trace.device_idle_us)
    return {idle.cause: idle.us for idle in trace.idle_causes}


@given(INTERVALS, INTERVALS)
def test_intervals_behave_as_sets(first, second):
    def ticks(times):
        return {tick for start, end in zip(times.start, times.end, strict=True) for tick in range(start, end)}

    a, b = (IntervalSet.of([start for start, _ in pairs], list(map(sum, pairs))) for pairs in (first, second))
    assert ticks(a) == {tick for start, length in first for tick in range(start, start + length)}
    assert (ticks(a | b), ticks(a & b), ticks(a - b)) == (ticks(a) | ticks(b), ticks(a) & ticks(b), ticks(a) - ticks(b))
    assert a.inside(np.array([10]), np.array([30]))[0] == len(ticks(a) & set(range(10, 30)))


@given(INTERVALS)
def test_gaps_are_what_no_interval_covers_and_name_their_neighbours(pairs):
    start = np.array([start for start, _ in pairs], np.int64)
    end = np.array(list(map(sum, pairs)), np.int64)
    gap_start, gap_end, before, after = gaps_between(start, end, (-5, 1000))
    assert (gap_end - gap_start).sum() == 1005 - IntervalSet.of(start, end).length
    assert np.array_equal(np.append(end, -5)[before], gap_start)
    assert np.array_equal(np.append(start, 1000)[after], gap_end)


@pytest.mark.parametrize(
    ("between", "cause"),
    [
        (launch(1990, 2000, 100), "host_launch"),
        ([*item(20, 990), *launch(1990, 2000, 100)], "synchronization"),
        ([scope("enumerate(DataLoader)#_Iter.__next__", 900, 1100), *launch(2000, 2000, 100)], "waiting_for_data"),
        ([call("cudaMalloc", 900, 1100), *launch(2000, 2000, 100)], "allocation"),
        ([op("entire_frame_compile", 900, 1100), *launch(2000, 2000, 100)], "compiling"),
        ([event("Buffer Flush", 900, 1100, "overhead", 0, -1), *launch(2000, 2000, 100)], "profiler"),
        ([event("Command Buffer Full", 900, 1100, "overhead", 0, -1), *launch(1990, 2000, 100)], "host_launch"),
        ([call("cudaStreamWaitEvent", 20, 1), *launch(30, 2000, 100, stream=8)], "other_stream"),
        ([call("cudaLaunchKernel", 20, 1), *launch(30, 2000, 100)], "missing_kernels"),
        ([call("cudaHostAlloc", 900, 1100, tid=5), *launch(1990, 2000, 100)], "host_launch"),
        ([*launch(20, 0, 0), *launch(30, 2000, 100)], "missing_kernels"),
        (launch(30, 2000, 100), "unknown"),
        ([event("kernel", 2000, 100, "kernel", 7, 0, correlation=5)], "unknown"),
    ],
)
def test_a_gap_gets_its_cause(tmp_path, between, cause):
    trace = inspect_events(tmp_path, [scope("ProfilerStep#1", 10, 2090), *launch(10, 10, 990), *between])
    assert causes(trace)[cause] == pytest.approx(1000, abs=15)


def test_a_sync_explains_no_more_idle_time_than_it_waited(tmp_path):
    events = [scope("ProfilerStep#1", 10, 9090), *launch(10, 10, 990), *item(898, 104), *launch(8990, 9000, 100)]
    assert causes(inspect_events(tmp_path, events)) == {"host_launch": 7900, "synchronization": 100}


@pytest.mark.parametrize("is_old", [False, True])
def test_a_sync_is_named_by_the_op_and_the_frame_that_the_user_wrote(tmp_path, is_old):
    frames = ["torch/_tensor.py(9): __bool__", "opt.py(42): step", "train.py(1): <module>"]
    events = [scope(STEP, 10, 2090), *launch(12, 12, 990), *launch(1990, 2000, 100)]
    events += item(20, 990, **({"Call stack": ";".join(frames)} if is_old else {}))
    events += [event(name, 19 - n, 992 + 2 * n, "python_function") for n, name in enumerate(frames) if not is_old]
    trace = inspect_events(tmp_path, events)
    (source,) = trace.idle_causes[0].sources
    assert (source.op, source.place, source.location) == ("aten::item", f"`{STEP}`", "opt.py:42")
    assert next(finding for finding in trace.findings if finding.id == "host_sync").location == "opt.py:42"


def test_gaps_inside_a_replay_are_not_blamed_on_launching(tmp_path, cli):
    kernels = [event("decode", 20 + 200 * n, 20, "kernel", 7, 0, correlation=5) for n in range(20)]
    path = write_trace(tmp_path / "trace.json", [call("hipGraphLaunch", 5, 3800), *kernels])
    trace = inspect_trace(path).traces[0]
    assert (causes(trace)["graph_replay"], ids(trace)) == (19 * 180, set())
    assert "may be the profiler's doing" in " ".join(cli("inspect", path).out.split())


LAUNCHES = st.lists(
    st.tuples(st.integers(0, 300), st.integers(0, 60), st.integers(0, 1), st.integers(0, 1)), min_size=1
)


@given(LAUNCHES, INTERVALS, st.sampled_from([None, "Mine"]))
def test_causes_add_up_and_no_part_exceeds_its_whole(tmp_path_factory, launches, syncs, within):
    events = [scope("ProfilerStep#1", 5, 300), scope(STEP, 8, 100)]
    for n, (delay, length, stream, device) in enumerate(launches):
        ts = 10 + 20 * n
        kernel = event(
            "ncclKernel_AllReduce" if n % 3 else "k", ts + delay, length, "kernel", stream, device, correlation=ts
        )
        events += [call("cudaLaunchKernel", ts, 2), kernel]
    events += [call("cudaDeviceSynchronize", 13 + 20 * start, 10 * length) for start, length in syncs]
    trace = inspect_events(tmp_path_factory.mktemp("idle"), events, within=within)
    assert min(causes(trace).values(), default=1) > 0
    assert all(sum(source.us for source in idle.sources) <= idle.us + 1e-9 for idle in trace.idle_causes)
    assert trace.exposed_communication_us <= trace.communication_us <= trace.device_busy_us + 1e-9
    assert trace.unattributed_device_us <= trace.device_busy_us + 1e-9
    (step,) = trace.optimizer_steps
    assert step.communication_ms <= step.device_busy_ms + 1e-9


@needs_shared
@pytest.mark.parametrize("path", sorted(SHARED_TRACES.glob("[mp]*/*.gz")), ids=lambda path: path.name)
def test_public_traces_are_explained_without_a_false_alarm(path):
    trace = inspect_trace(path).traces[0]
    # The NCCL pair holds only a sample of its kernels.
    assert causes(trace).get("unknown", 0) <= (0.6 if "nccl" in path.name else 0.02) * trace.device_idle_us
    assert ["overlap" in warning for warning in trace.warnings] == [True] * ("b200" in path.name)


UNSCALE = op("aten::_amp_foreach_non_finite_check_and_unscale_", 200, 10)
NORM = op("aten::_foreach_norm", 220, 10)


@pytest.mark.parametrize(
    ("before", "update", "reasons"),
    [
        ([UNSCALE, *item(300, 700)], "aten::add_", ["loss scaling"]),
        ([NORM, *item(300, 700)], "aten::add_", ["clipping"]),
        ([UNSCALE, NORM, *item(300, 600), *item(910, 90)], "aten::add_", ["clipping", "loss scaling"]),
        ([UNSCALE, NORM, *item(300, 700)], "aten::_fused_adam_", ["loss scaling or clipping"]),
        ([NORM, event("train.py(4): log_loss", 290, 720, "python_function"), *item(300, 700)], "aten::add_", []),
        ([scope("clip_grad_norm", 290, 720), *item(300, 700)], "aten::add_", ["clipping"]),
        (item(300, 700), "aten::add_", []),
        ([op("aten::linalg_vector_norm", 50, 10), *item(300, 700)], "aten::add_", []),
    ],
)
def test_waits_for_loss_scaling_and_clipping_belong_to_the_optimizer(tmp_path, before, update, reasons):
    events = [scope("ProfilerStep#1", 10, 1500), op("autograd::engine::evaluate_function: MmBackward0", 100, 50, tid=2)]
    events += [
        *launch(110, 110, 890, tid=2),
        *before,
        scope(STEP, 1020, 300),
        op(update, 1200, 50),
        *launch(1210, 1220, 90),
    ]
    trace = inspect_events(tmp_path, events)
    assert [wait.reason for wait in trace.optimizer_steps[0].nearby_waits] == reasons
    assert all(
        any(reason in finding.message for finding in trace.findings if finding.id == "host_sync") for reason in reasons
    )


def steps_with_kernels(has_kernel, has_launch=lambda n: True, steps=4):
    events = []
    for n in range(steps):
        events += [scope(STEP, 1000 * n + 10, 100), op("aten::_fused_adamw_", 1000 * n + 20, 50)]
        events += launch(1000 * n + 21, 1000 * n + 40, 900)[: has_launch(n) + has_kernel(n)]
    return events


def test_an_optimizer_is_measured_by_the_calls_that_kept_their_kernels(tmp_path):
    trace = inspect_events(tmp_path, steps_with_kernels(lambda n: n >= 2))
    (step,) = trace.optimizer_steps
    assert "2 of 4 launches have no kernel" in trace.warnings[0]
    assert (step.ranked_ms, step.calls_missing_kernels, step.is_lower_bound, step.device_share) == (0.9, 2, False, None)


def test_with_no_whole_call_the_time_is_a_lower_bound_and_nothing_is_diagnosed(tmp_path):
    lost = [call("cudaLaunchKernel", 1000 * n + 30, 1) for n in range(4)]
    trace = inspect_events(tmp_path, steps_with_kernels(lambda n: True) + lost)
    assert (trace.optimizer_steps[0].is_lower_bound, trace.findings) == (True, [])


def test_a_recording_that_stops_before_the_ops_do_is_noticed(tmp_path):
    trace = inspect_events(tmp_path, steps_with_kernels(lambda n: n < 4, lambda n: n < 4, steps=12))
    assert ("128 MB" in trace.warnings[0], trace.optimizer_steps[0].ranked_ms) == (True, 0.9)


def test_launches_during_a_graph_capture_are_not_lost(tmp_path):
    capture = [
        call("cudaStreamBeginCapture", 50, 1),
        call("cudaLaunchKernel", 60, 1),
        call("cudaStreamEndCapture", 70, 1),
    ]
    assert inspect_events(tmp_path, [*launch(10, 20, 100), *capture]).warnings == []


@pytest.mark.parametrize(("stream", "warns"), [(7, True), (8, False)])
def test_kernels_that_overlap_count_once_as_busy_and_warn_within_a_stream(tmp_path, stream, warns):
    trace = inspect_events(tmp_path, [*launch(7, 50, 1000), *launch(8, 50, 1000, stream=stream)])
    assert (trace.device_busy_us, trace.unattributed_device_us, bool(trace.warnings)) == (1000, 1000, warns)


@pytest.mark.parametrize(
    ("runtime", "work"),
    [("xpu_runtime", "kernel"), ("mtia_runtime", "mtia_ccp_events"), ("privateuse1_driver", "kernel")],
)
def test_other_back_ends_link_their_kernels(tmp_path, runtime, work):
    events = [scope(STEP, 10, 100), op("aten::mm", 20, 10), event("enqueue", 22, 4, runtime, correlation=1)]
    trace = inspect_events(tmp_path, [*events, event("gemm", 30, 600, work, 7, 0, correlation=1)])
    assert (by_name(trace.ops)["aten::mm"].self_device_us, trace.optimizer_steps[0].device_us) == (600, 600)
    assert trace.warnings == []


@pytest.mark.parametrize(
    ("events", "remedies"),
    [
        ([scope(STEP, 1, 50), op("aten::mm", 2, 10, [2, 2])], []),
        ([scope(STEP, 1, 50), event("aten::mm", 2, 10)], ["record_shapes=True"]),
        ([op("aten::mm", 2, 10, [2, 2])], ["record_function"]),
        (launch(1, 5, 10), ["ProfilerActivity.CPU"]),
    ],
)
def test_what_was_not_recorded_is_named_with_its_remedy(tmp_path, events, remedies):
    notes = inspect_events(tmp_path, events).notes
    assert all(remedy in note for remedy, note in zip(remedies, notes, strict=True))


@pytest.mark.parametrize(
    ("dims", "calls", "syncs", "advice"),
    [
        ([24, 100, 100], 1, 24, "loops inside over its 24 matrices: use torch 2.12"),
        ([24, 16, 16], 1, 1, "batched already, and must wait"),
        ([100, 100], 24, 1, "make one batched call for all factors of a size. For `eigh`, that needs torch 2.12"),
        ([16, 16], 24, 1, "make one batched call for all factors of a size. This"),
    ],
)
def test_advice_on_eigh_follows_its_shapes_and_its_waits(tmp_path, dims, calls, syncs, advice):
    events = [scope(STEP, 10, 1000 * calls * syncs + 20)]
    for n in range(calls * syncs):
        events += [op("aten::_linalg_eigh", 1000 * n + 20, 1000 * syncs - 5, dims)] * (n % syncs == 0)
        events += [*launch(1000 * n + 30, 1000 * n + 40, 800), call("cudaStreamSynchronize", 1000 * n + 40, 810)]
    assert advice in next(
        finding.remedy for finding in inspect_events(tmp_path, events).findings if finding.id == "host_sync"
    )
