"""Time in a trace lands under its true cause."""

import pytest
from helpers import SHARED_TRACES, by_name, event, ids, inspect_events, launch, needs_shared, op, scope, write_trace

from profiler_suite import compare, inspect_trace
from profiler_suite.analysis.events.fused_updates import optimizer_in
from profiler_suite.commands.inspect.report import inspection_report
from profiler_suite.report.markdown import render_markdown
from profiler_suite.trace.categories import host_copy

STEP = "Optimizer.step#Mine.step"
NODE = "autograd::engine::evaluate_function: "
LOOKUP = "torch::autograd::CppNode<SplitLookupFunction_rowwise_adagrad_Op>"
FUSED = "void split_embedding_backward_codegen_rowwise_adagrad_unweighted_kernel_warp_per_row_1<float>(int)"
UP, DOWN = "Memcpy HtoD (Pageable -> Device)", "Memcpy DtoH (Device -> Pinned)"


def report_of(path, **options):
    return render_markdown(inspection_report(inspect_trace(path, **options), {}), with_plots=False)


def copy(ts, us, name, size=4_000_000):
    return [
        op("aten::copy_", ts, 10, [1000, 1000], [1000, 1000]),
        event("cudaMemcpyAsync", ts + 1, 2, "cuda_runtime", correlation=ts),
        event(name, ts + 5, us, "gpu_memcpy", 8, 0, correlation=ts, bytes=size),
    ]


def product(ts, us):
    return [op("aten::mm", ts, 5, [999, 999], [999, 999]), *launch(ts + 1, ts + 2, us, "gemm")]


@pytest.mark.parametrize("scopes", [[], [scope(STEP, 5, 9990)]], ids=["no optimizer", "in an optimizer"])
def test_runtime_calls_inside_ops_are_not_python(tmp_path, scopes):
    events = [op("aten::mm", ts, 990) for ts in range(10, 9000, 1000)]
    events += [event("cudaLaunchKernel", ts + 2, 985, "cuda_runtime", correlation=ts) for ts in range(10, 9000, 1000)]
    events += [event("gemm", 10, 900, "cuda_profiler_range", 0, 0), *scopes]
    path = write_trace(tmp_path / "trace.json", events)
    trace = inspect_trace(path).traces[0]
    assert "dispatch_bound" not in ids(trace) and not trace.warnings
    assert all(step.ops[0].name == "cudaLaunchKernel" and step.outside_ops_ms < 1.1 for step in trace.optimizer_steps)
    assert "`cudaLaunchKernel`, mostly inside `aten::mm`" in report_of(path)


@pytest.mark.parametrize(
    ("name", "expected"),
    [
        (UP, (True, False)),
        (DOWN, (False, True)),
        ("Memcpy HtoD (Host -> Device)", (True, None)),
        ("Memcpy D2M", (False, False)),
        ("CopyHostToDevice", (True, None)),
        ("Memcpy DtoD (Device -> Device)", None),
        ("Memcpy PtoP (Device -> Device)", None),
    ],
)
def test_a_copy_is_known_by_its_name(name, expected):
    assert host_copy(name) == expected


@pytest.mark.parametrize(
    ("scopes", "is_outside"), [([scope(STEP, 5, 4100)], False), ([scope(STEP, 4005, 50)], True), ([], False)]
)
def test_copies_to_and_from_the_host_are_transfers_and_not_casts(tmp_path, scopes, is_outside):
    events = [scope("ProfilerStep#1", 1, 4200), *scopes, *copy(10, 1000, DOWN), *copy(2000, 2000, UP)]
    trace = inspect_events(tmp_path, events + product(4010, 40))
    (finding,) = [finding for finding in trace.findings if finding.id == "host_transfer"]
    assert (finding.evidence["ms"], finding.evidence["bytes"], finding.outside_optimizer) == (3, 8e6, is_outside)
    assert "copy_overhead" not in ids(trace) and "pinned buffers" in finding.remedy
    assert finding.saving_ms < 4.2 and finding.message in report_of(tmp_path / "trace.json").split("\n## ")[1]


def test_copies_within_the_device_are_no_transfers(tmp_path):
    events = [scope(STEP, 5, 3100), *copy(10, 3000, "Memcpy DtoD (Device -> Device)"), *product(3020, 40)]
    assert ids(inspect_events(tmp_path, events)) & {"host_transfer", "copy_overhead"} == {"copy_overhead"}


def test_copies_that_kernels_hide_cost_nothing(tmp_path):
    events = [scope(STEP, 5, 3100), *product(6, 3000), *copy(20, 2000, UP)]
    assert not ids(inspect_events(tmp_path, events)) & {"host_transfer", "copy_overhead"}


@pytest.mark.parametrize(("size", "expected"), [(100_000, {"host_transfer"}), (4, set())])
def test_many_small_copies_are_transfers_unless_they_move_single_numbers(tmp_path, size, expected):
    events = [scope(STEP, 5, 4100), *(each for ts in range(10, 4000, 20) for each in copy(ts, 14, UP, size))]
    assert ids(inspect_events(tmp_path, events)) & {"host_transfer", "copy_overhead"} == expected


@pytest.mark.parametrize(
    ("local", "more", "name"),
    [
        ([32, 8], [], "DTensor dispatch"),
        ([64, 8], [scope("FSDP::pre_forward", 1, 2)], "DTensor dispatch"),
        ([64, 8], [], "tensor subclass dispatch"),
    ],
)
def test_a_subclass_is_named_wherever_its_dispatch_shows(tmp_path, local, more, name):
    events = [scope("ProfilerStep#1", 1, 5100), scope(STEP, 5, 5000), *more]
    for ts in range(10, 5000, 100):
        events += [op("aten::mul_", ts, 95, [64, 8]), op("PythonSubclass", ts + 1, 90, [64, 8])]
        events += [op("aten::mul_", ts + 50, 5, local)]
    path = write_trace(tmp_path / "trace.json", events)
    trace = inspect_trace(path).traces[0]
    assert trace.ops[0].name == trace.optimizer_steps[0].ops[0].name == name
    assert name in trace.findings[0].message and ("to_local" in trace.findings[0].remedy) == ("DTensor" in name)
    assert "PythonSubclass" not in report_of(path)
    without = write_trace(tmp_path / "plain.json", [each for each in events if each["name"] != "PythonSubclass"])
    assert name in by_name(compare(without, path).ops)


def test_a_subclass_that_keeps_its_shapes_in_a_distributed_job_is_probably_dtensor(tmp_path):
    events = [op("aten::mul_", 10, 95, [8]), op("PythonSubclass", 11, 90, [8]), op("aten::mul_", 50, 5, [8])]
    path = write_trace(tmp_path / "trace.json", events, distributedInfo={"rank": 0})
    assert inspect_trace(path).traces[0].ops[0].name == "tensor subclass (probably DTensor) dispatch"


@pytest.mark.parametrize(
    ("name", "optimizer"),
    [
        (FUSED, "rowwise_adagrad"),
        (LOOKUP, "rowwise_adagrad"),
        ("ssd_embedding_nobag_backward_codegen_partial_rowwise_adam_unweighted_kernel", "partial_rowwise_adam"),
        ("fbgemm::split_embedding_backward_codegen_lars_sgd_cpu", "lars_sgd"),
        ("multi_tensor_apply_kernel<FusedAdamMathFunctor<float>>", "adam"),
        ("split_embedding_backward_codegen_dense_unweighted_kernel_warp_per_row_1", None),
        ("split_embedding_backward_codegen_none_unweighted_kernel_warp_per_row_1", None),
        ("fbgemm::split_embedding_codegen_lookup_rowwise_adagrad_function", None),
        ("elementwise_kernel<gelu_backward::{lambda()#1}>", None),
        ("hadamard_backward", None),
    ],
)
def test_an_update_is_known_by_its_name(name, optimizer):
    assert optimizer_in(name) == optimizer


def embedding_steps(kernel=FUSED, us=600):
    events = []
    for ts in (0, 2000):
        events += [scope(f"ProfilerStep#{ts}", ts + 1, 1990), scope(STEP, ts + 1500, 200), *product(ts + 1510, 100)]
        events += [op(NODE + LOOKUP, ts + 10, 100, tid=2), op(LOOKUP, ts + 11, 80, tid=2)]
        events += launch(ts + 20, ts + 30, 50, "radix_sort", tid=2) + launch(ts + 30, ts + 80, us, kernel, tid=2)
    return events


def test_an_update_inside_the_backward_pass_is_optimizer_work(tmp_path):
    path = write_trace(tmp_path / "trace.json", embedding_steps())
    (update,) = inspect_trace(path).traces[0].fused_updates
    assert (update.name, update.ms, update.with_gradients) == ("rowwise_adagrad", 0.6, True)
    assert "All optimizers together take up to 0.700 ms a step on the device" in report_of(path)
    faster = write_trace(tmp_path / "faster.json", embedding_steps(us=200))
    assert any("from 0.600 ms to 0.200 ms a step" in note for note in compare(path, faster).notes)
    assert not inspect_trace(path, within=STEP).traces[0].fused_updates


def test_an_update_is_found_by_its_op_or_its_kernel_alone(tmp_path):
    def fused_ms(events):
        return [update.ms for update in inspect_events(tmp_path, events).fused_updates]

    assert fused_ms(embedding_steps(kernel="unnamed")) == [0.65]
    assert fused_ms([each for each in embedding_steps() if each["cat"] in ("cpu_op", "user_annotation")]) == [0.08]
    assert fused_ms([each for each in embedding_steps() if each["cat"] == "kernel"]) == [1.2]


def test_a_step_that_a_gradient_hook_calls_counts_once(tmp_path):
    events = []
    for ts in range(0, 3000, 1000):
        events += [op(NODE + "torch::autograd::AccumulateGrad", ts + 10, 500), scope(STEP, ts + 20, 400)]
        events += [op("aten::_fused_adam_", ts + 30, 300)]
    trace = inspect_events(tmp_path, events)
    assert (trace.fused_updates, trace.optimizer_steps[0].calls, trace.mean_step) == ([], 3, None)


@needs_shared
def test_a_public_traces_fused_update_is_the_sum_of_its_kernels():
    trace = inspect_trace(SHARED_TRACES / "public/nccl_rank0.json.gz").traces[0]
    total_us = sum(row.total_us for row in trace.kernels if "backward_codegen_rowwise_adagrad" in row.name)
    assert [update.ms for update in trace.fused_updates] == pytest.approx([total_us / 2000])
