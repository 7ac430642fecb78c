"""Each rule on synthetic evidence with its fault planted, and on healthy evidence."""

import random

import pytest
import torch
from helpers import event, ids, inspect_events, launch, op, scope, write_trace
from hypothesis import given
from hypothesis import strategies as st
from torch.utils.flop_counter import FlopCounterMode

from profiler_suite.analysis.findings import guards, remedies
from profiler_suite.analysis.findings.bottlenecks import oversized_factor
from profiler_suite.analysis.findings.diagnose import TIME_RULES, diagnose_optimizer
from profiler_suite.analysis.findings.evidence import Evidence
from profiler_suite.analysis.findings.long_runs import TimedStep, drift
from profiler_suite.analysis.ops.work import work_of
from profiler_suite.analysis.trace_result import TraceOptions, analyze_trace
from profiler_suite.results.analysis import ParameterCost
from profiler_suite.results.common import Breakdown, Ceilings, Phase, Timing
from profiler_suite.trace.reader import read_trace

CEILINGS = Ceilings(matmul_gflops={"float32": 100, "bfloat16": 2}, memory_gbps=20)
BIG = [1000, 1000]
# (name, µs, dims): a product at the ceiling, and a pass at memory bandwidth.
PRODUCT, PASS = ("aten::mm", 20_000, BIG, BIG), ("aten::add_", 600, BIG, BIG)


def diagnose(tmp_path, calls, ceilings=CEILINGS, dtype="float", steps=3):
    events, now = [], 10
    for _ in range(steps):
        began = now
        for name, us, *dims in calls:
            events.append(op(name, now + 1, us, *dims, dtype=dtype))
            now += us + 2
        events.append(scope("Optimizer.step#X.step", began, now - began))
    path = write_trace(tmp_path / "t.json", events)
    return analyze_trace(read_trace(path), str(path), TraceOptions(ceilings=ceilings)).result


@pytest.mark.parametrize(
    ("calls", "expected"),
    [
        ([PRODUCT, PASS], {"matmul_bound"}),
        ([PASS] * 4, {"memory_bound"}),
        ([("aten::add_", 3, [8], [8])] * 500, {"dispatch_bound"}),
        ([("aten::index", 15_000, BIG), ("aten::copy_", 9000, [9000, 1000], [9000, 1000]), PRODUCT], {"copy_overhead"}),
        ([("aten::_linalg_eigh", 90_000, BIG), PRODUCT], {"refresh_dominates"}),
        ([("aten::mm", 900_000, BIG, BIG), PASS], {"slow_op"}),
        ([("aten::add_", 900_000, BIG, BIG)], {"slow_op"}),
        (
            [("aten::_linalg_eigh", 90_000, BIG), *[("aten::_linalg_eigh", 300, [64, 64])] * 9],
            {"refresh_dominates", "oversized_factor"},
        ),
    ],
)
def test_each_fault_raises_its_finding_and_no_other(tmp_path, calls, expected):
    trace = diagnose(tmp_path, calls)
    assert ids(trace) == expected
    savings = [finding.saving_ms for finding in trace.findings]
    assert savings == sorted(savings, reverse=True)
    for finding in trace.findings:
        assert 0 < finding.saving_ms <= trace.optimizer_steps[0].profiled_ms
        if finding.id in ("matmul_bound", "memory_bound"):  # they offer a choice
            assert finding.changes_results is None
            assert 0 < finding.remedy.index("keeps the results") < finding.remedy.index("changes them")
        else:
            assert finding.changes_results == (finding.id not in ("dispatch_bound", "copy_overhead", "slow_op"))
            assert ("This changes" if finding.changes_results else "This does not change") in finding.remedy


def test_a_new_rule_needs_only_to_be_listed(tmp_path, monkeypatch, cli):
    def sorting(evidence):
        share = evidence.share(sum(op.self_ms for op in evidence.step.ops if op.name == "aten::sort"))
        return remedies.finding(evidence, "sorting", "It sorts.", remedies.Remedy("Use topk.", share), share, None)

    monkeypatch.setitem(TIME_RULES, sorting, "sorting")
    assert ids(diagnose(tmp_path, [("aten::sort", 9000, BIG)])) == {"sorting"}
    assert "Use topk." in cli("inspect", tmp_path / "t.json").out


def test_products_at_a_slow_dtypes_own_ceiling_are_still_slow(tmp_path):
    (finding,) = diagnose(tmp_path, [("aten::mm", 1_000_000, BIG, BIG)], dtype="c10::BFloat16").findings
    assert (finding.id, finding.evidence["slowdown"]) == ("slow_op", pytest.approx(50))
    assert "float32" in finding.remedy


def test_one_interrupted_call_is_not_a_slow_op(tmp_path):
    assert "slow_op" not in ids(diagnose(tmp_path, [PASS, PASS, ("aten::add_", 900_000, BIG, BIG)]))


@pytest.mark.parametrize(("times", "expected"), [(1, False), (4, False), (6, True)])
def test_a_shape_that_was_seen_only_a_few_times_is_not_a_slow_op(tmp_path, times, expected):
    assert ("slow_op" in ids(diagnose(tmp_path, [("aten::add_", 900_000, BIG, BIG)] * times, steps=1))) == expected


def test_where_no_rule_applies_the_largest_cost_is_named(tmp_path):
    (finding,) = diagnose(tmp_path, [PRODUCT, *[PASS] * 30, ("aten::sort", 9000, BIG)]).findings
    assert finding.message == "Matrix products are 42% of the optimizer step, led by `aten::mm` on 1000×1000."


def test_without_ceilings_there_are_rates_but_no_share_and_no_guess(tmp_path):
    trace = diagnose(tmp_path, [PRODUCT, ("aten::sort", 900, BIG), ("aten::linalg_qr", 800, [64, 64])], ceilings=None)
    product, unknown, iterative = (row.rate for row in trace.ops)
    assert (product.gflops, product.ceiling_share, unknown, iterative.approximate) == (100, None, None, True)
    assert ids(trace) == {"largest_cost"}
    assert diagnose(tmp_path, [PRODUCT]).ops[0].rate.ceiling_share == pytest.approx(1)


@pytest.mark.parametrize(("backward_us", "expected"), [(50_000, True), (2000, False)])
def test_a_backward_op_is_held_against_its_forward_op(tmp_path, backward_us, expected):
    events = [scope("Optimizer.step#X.step", 900_000, 9)]
    for start in range(0, 600_000, 100_000):
        events += [op("aten::cummax", start + 10, 1000), op("CummaxBackward0", start + 2000, backward_us)]
    assert ("slow_op" in ids(inspect_events(tmp_path, events))) == expected


@pytest.mark.parametrize("waits", [True, False])
def test_host_sync_needs_a_wait_inside_the_step(tmp_path, waits):
    events = [scope("Optimizer.step#X.step", 10, 1000), op("aten::mm", 20, 10), *launch(22, 30, 950)]
    start = 40 if waits else 2000
    events += [op("aten::item", start, 900), event("cudaMemcpyAsync", start + 1, 880, "cuda_runtime")]
    trace = inspect_events(tmp_path, [*events, event("cudaStreamSynchronize", start + 885, 10, "cuda_runtime")])
    # The device works for 950 of the step's 1,000 µs, with or without the wait.
    savings = {finding.id: finding.saving_ms for finding in trace.findings if finding.id != "largest_cost"}
    assert savings == ({"host_sync": pytest.approx(0.05)} if waits else {})


@pytest.mark.parametrize(("name", "remedy"), [("aten::nonzero", "avoid"), ("aten::_linalg_eigh", "batched call")])
def test_a_wait_that_a_decomposition_needs_gets_its_own_remedy(tmp_path, name, remedy):
    events = [scope("Optimizer.step#X.step", 10, 1000), op(name, 20, 900), *launch(22, 30, 500)]
    trace = inspect_events(tmp_path, [*events, event("cudaStreamSynchronize", 40, 500, "cuda_runtime")])
    assert remedy in next(finding.remedy for finding in trace.findings if finding.id == "host_sync")


def test_our_own_set_up_on_a_device_is_left_out_of_every_figure(tmp_path):
    set_up = [scope("profsuite set-up", 10, 50), op("aten::normal_", 20, 10), *launch(22, 30, 20, "refill")]
    step = [scope("Optimizer.step#X.step", 100, 100), op("aten::mm", 110, 10), *launch(112, 120, 70)]
    trace = inspect_events(tmp_path, set_up + step)
    assert ([op.name for op in trace.ops], trace.device_total_us) == (["aten::mm"], 70)
    assert trace.optimizer_steps[0].device_share == 1


def test_many_tiny_kernels_are_dispatch_bound(tmp_path):
    events = [scope("Optimizer.step#X.step", 10, 2000)]
    for start in range(20, 2000, 20):
        events += [op("aten::add_", start, 15), *launch(start + 1, start + 5, 2)]
    assert ids(inspect_events(tmp_path, events)) == {"dispatch_bound"}


@pytest.mark.parametrize(("embedding_ms", "expected"), [(90, True), (1.5, False)])
def test_oversized_factor_names_the_parameter(embedding_ms, expected):
    costs = [
        ParameterCost(name="embedding", shape=(4096, 64), ms=embedding_ms),
        ParameterCost(name="w", shape=(64, 64), count=9, ms=9),
    ]
    step = Breakdown(ranked_ms=99, profiled_ms=99, phases=[Phase(name="refresh", ms=50, share=0.5)])
    finding = oversized_factor(Evidence(step, parameters=costs))
    assert (finding is not None and "embedding" in finding.message) == expected


SIZES = st.integers(1, 6)


@given(SIZES, SIZES, SIZES, SIZES)
def test_product_flops_agree_with_torchs_counter(batch, m, k, n):
    for name, dims in {
        "mm": [[m, k], [k, n]],
        "bmm": [[batch, m, k], [batch, k, n]],
        "addmm": [[n], [m, k], [k, n]],
        "baddbmm": [[batch, m, n], [batch, m, k], [batch, k, n]],
        "matmul": [[batch, m, k], [k, n]],
    }.items():
        with FlopCounterMode(display=False) as counter:
            getattr(torch, name)(*map(torch.zeros, dims))
        for spelling in (name, f"{name}_"):
            assert work_of(f"aten::{spelling}", dims, ["float"] * len(dims)).flops == counter.get_total_flops()
    assert work_of("aten::mv", [[m, k], [k]], ["float"] * 2).flops == 2 * m * k


@pytest.mark.parametrize(
    ("name", "dims", "types", "moved"),
    [
        ("aten::add", [[5, 4], [4], [], [5, 4]], ["float", "float", "Scalar", "float"], 4 * (20 + 4 + 20)),
        ("aten::mul_", [[10], []], ["double", "double"], 160),
        ("aten::copy_", [[10], [10], []], ["c10::BFloat16", "float", "Scalar"], 60),
        ("aten::_foreach_add_", [[[10], [2, 5]], [[10], [2, 5]], []], ["TensorList", "TensorList", "Scalar"], 240),
        ("aten::_foreach_add_", [[], [], []], ["TensorList", "TensorList", "Scalar"], None),
        ("aten::mm", [[3]], ["float"], None),
    ],
)
def test_bytes_count_each_operand_and_the_result(name, dims, types, moved):
    work = work_of(name, dims, types, "float32")
    assert (work and work.bytes) == moved


def simulated_turns(rng, growth_per_step=0.0, leak_per_step=0):
    """Simulate a machine whose speed wanders by nearly two times, with steps that are sometimes interrupted."""
    timed, memory, slowdown = [], [], 1.0
    for index in range(12):
        slowdown = min(1.85, max(1.0, slowdown * rng.lognormvariate(0, 0.02 if growth_per_step else 0.15)))
        steps = range(10 * index + 1, 10 * index + 11)
        times = [slowdown * (1 + growth_per_step * n) * (1 + rng.expovariate(8)) for n in steps]
        probe_ms = slowdown * rng.lognormvariate(0, 0.03)
        timed += [TimedStep(n, ms, probe_ms) for n, ms in zip(steps, times, strict=True)]
        heap_bytes = 3 * 10**8 + min(index, 2) * 10**7 + rng.randrange(10**6)
        memory.append(guards.MemoryReading(steps[-1], 10**6 + leak_per_step * steps[-1], heap_bytes, steps[-1]))
    return timed, memory


def test_a_noisy_machine_is_accused_of_neither_drift_nor_a_leak():
    rng = random.Random(0)
    runs = [simulated_turns(rng) for _ in range(500)]
    assert not any(drift(steps) or guards.leak(memory) for steps, memory in runs)


def test_drift_and_leaks_are_found_and_quantified():
    rng = random.Random(0)
    for _ in range(30):
        steps, memory = simulated_turns(rng, growth_per_step=0.02, leak_per_step=4096)
        assert drift(steps).evidence["ms_per_step"] == pytest.approx(0.02, rel=0.35)
        assert guards.leak(memory).evidence["bytes_per_step"] == 4096


@pytest.mark.parametrize(("levels_off_at", "expected"), [(10**6, True), (200, False)])
def test_growth_from_the_start_is_found_where_noise_hides_it_in_the_timed_steps(levels_off_at, expected):
    def ms(step):
        return 0.2 + 0.02 * min(step, levels_off_at)

    warm_up = [TimedStep(n, ms(n)) for n in range(2, 258)]
    plain = [TimedStep(n, ms(n) * (1.8 if n < 330 else 1)) for n in range(258, 400)]
    assert drift(plain) is None
    assert bool(drift(plain, warm_up=warm_up)) == expected


def test_noise_and_distortion_are_reported_only_when_large():
    def timing(low, high):
        return Timing(plain_ms=1, refresh_ms=None, amortized_ms=1, amortized_ci_ms=(low, high), total_s=1)

    assert [bool(guards.noisy(timing(*ci), "")) for ci in ((0.55, 1.8), (0.4, 2.5))] == [False, True]
    assert [bool(guards.profiler_distortion(r, False)) for r in (1.1, 2.4)] == [False, True]


@pytest.mark.parametrize(("parameters", "advised"), [("float32", True), ("float64", False)])
def test_products_in_float64_are_named_where_the_parameters_are_narrower(tmp_path, parameters, advised):
    events = [scope("Optimizer.step#X.step", 1, 50_000), op("aten::mm", 2, 49_000, *[[1000, 1000]] * 2, dtype="double")]
    trace = inspect_events(tmp_path, events)
    ceilings = Ceilings(matmul_gflops={"float32": 100, "float64": 50}, memory_gbps=20)
    (finding,) = diagnose_optimizer(Evidence(trace.optimizer_steps[0], ceilings=ceilings, list_dtype=parameters))
    assert (finding.id, "float32" in finding.remedy) == ("matmul_bound", advised)
    assert trace.ops[0].shapes == "1000×1000, 1000×1000 in float64"


def test_a_loop_of_small_calls_is_named_by_its_op_and_shape(tmp_path):
    loop = [op("aten::mul", 20 * n, 4, [128]) for n in range(1, 100)]
    (finding,) = inspect_events(tmp_path, [scope("Optimizer.step#X.step", 1, 2000), *loop]).findings
    assert finding.message.endswith("of the optimizer step, for 99 op calls, such as 99 of `aten::mul` on 128.")


@pytest.mark.parametrize(("dtype", "item_bytes"), [("c10::Float8_e4m3fn", 1), ("c10::BFloat16", 2), ("float", 4)])
def test_a_product_moves_the_bytes_of_its_dtype(dtype, item_bytes):
    assert work_of("aten::_scaled_mm", [[8, 8], [8, 8]], [dtype] * 2).bytes == 3 * 64 * item_bytes
