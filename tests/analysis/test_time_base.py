"""Every figure of a trace's summary is per step, or says what it is per; and a profiler's pause is in none of them."""

import random
import re

import pytest
from helpers import SHARED_TRACES, ids, inspect_events, launch, needs_shared, op, scope, write_trace

from profiler_suite import compare, inspect_trace
from profiler_suite.commands.inspect.report import inspection_report
from profiler_suite.report.markdown import render_markdown
from profiler_suite.results.common import Finding
from profiler_suite.text import duration_us, percent

STEP = "Optimizer.step#Mine.step"


def report_of(result):
    return render_markdown(inspection_report(result, {}), with_plots=False)


def check_mean_step(trace):
    step = trace.mean_step
    assert step.device_busy_us + step.device_idle_us == pytest.approx(step.us * len(trace.devices))
    assert sum(idle.us for idle in step.idle_causes) == pytest.approx(step.device_idle_us, abs=0.01)
    assert step.exposed_communication_us <= step.communication_us <= step.us * max(1, len(trace.devices))
    assert all((finding.saving_ms or 0) <= step.us / 1000 + 1e-9 for finding in trace.findings)


def random_loop(seed, steps):
    """The same step several times, after work that belongs to none."""
    rng = random.Random(seed)
    kernels = [(at, rng.randint(5, 95), rng.choice(["gemm", "add", "ncclKernel"])) for at in range(10, 900, 100)]
    events = [op("aten::fill_", 1, 5), *launch(2, 10, 3000, "set_up")]
    for number in range(steps):
        now = 5000 + 1000 * number
        events += [scope(f"ProfilerStep#{number}", now, 1000), scope(STEP, now + 700, 290)]
        for at, us, name in kernels:
            events += [op(f"aten::{name}", now + at, 4), *launch(now + at + 1, now + at + 3, us, name)]
    return events


@pytest.mark.parametrize("seed", range(5))
def test_a_summary_does_not_change_with_the_number_of_steps(tmp_path, seed):
    few, many = (inspect_trace(write_trace(tmp_path / "trace.json", random_loop(seed, steps))) for steps in (2, 7))
    check_mean_step(many.traces[0])
    assert many.traces[0].mean_step.us == 1000
    summaries = [re.sub(r"[\d.]+% of all device time", "", report_of(run).split("\n## ")[0]) for run in (few, many)]
    assert summaries[0] == summaries[1] and "set_up" not in summaries[0]
    assert few.traces[0].optimizer_steps[0].calls_per_step == 1


@needs_shared
@pytest.mark.parametrize("name", ["public/nccl_rank0", "public/h100_qwen_unlinked_kernels", "muon/after"])
def test_a_public_traces_summary_agrees_with_its_tables(name):
    result = inspect_trace(SHARED_TRACES / f"{name}.json.gz")
    check_mean_step(result.traces[0])
    report = report_of(result)
    step = result.traces[0].mean_step
    assert f"| idle | {duration_us(step.device_idle_us)} |" in report
    first_row = re.search(r"Why the device is idle.*?\n\|.*?\n\|.*?\n(.*?)\n", report, re.S)[1]
    assert f"| {percent(step.idle_causes[0].us / step.device_idle_us)} |" in first_row


def test_a_recording_with_no_steps_says_so(tmp_path):
    result = inspect_trace(write_trace(tmp_path / "trace.json", [op("aten::mm", 1, 5), *launch(2, 10, 100, "gemm")]))
    summary = report_of(result).partition("\n## ")[0]
    assert "in the whole recording" in summary and " a step" not in summary


@pytest.mark.parametrize("calls", [[1, 0, 1, 0], [2, 2, 2, 2]])
def test_an_optimizers_saving_is_for_a_step_however_often_it_is_called(tmp_path, calls):
    events = [scope(f"ProfilerStep#{number}", 5000 * number, 5000) for number in range(4)]
    events += [op("aten::relu", 5000 * number + 4000, 5) for number in range(4)]
    for now in (5000 * number + 1500 * call + 1 for number, count in enumerate(calls) for call in range(count)):
        events += [scope(STEP, now, 1100), op("aten::add_", now + 1, 5)]
        events += launch(now + 2, now + 10, 1000, "ncclKernel")
    (finding,) = [each for each in inspect_events(tmp_path, events).findings if each.id == "communication_bound"]
    assert finding.saving_ms == pytest.approx(finding.evidence["ms"] * sum(calls) / 4)


def test_a_busy_machine_leads_the_summary(tmp_path):
    result = inspect_trace(write_trace(tmp_path / "trace.json", [op("aten::mm", 1, 5, [2, 2])]))
    result.traces[0].findings, result.traces[0].notes = [Finding(id="busy_machine", message="Busy.", remedy="")], []
    assert "Busy." in inspection_report(result, {}).warnings[0] and "No optimizer step" not in report_of(result)


def write_ranks(folder, ranks=2, world=2, paused_us=0, slow_us=0, on_device=False):
    """Each step: 5 ms of work and an all-reduce of 1 ms. Rank 1 pauses before step 3, or is slow within it."""
    folder.mkdir(exist_ok=True)
    for rank in range(ranks):
        events, now = [], 1000
        for number in range(6):
            gap, extra = (paused_us, slow_us) if number == 3 else (0, 0)
            end = now + gap + extra + 6100
            now += gap * (rank == 1)
            work = 5000 + extra * (rank == 1)
            events += [scope(f"ProfilerStep#{number}", now, end - now), op("aten::mm", now + 1, work - 2)]
            events += [op("c10d::allreduce_", now + work, 10), scope(STEP, end - 90, 80), op("aten::add_", end - 80, 9)]
            if on_device:
                events += launch(now + 2, now + 3, work - 3)
                events += launch(now + work + 1, now + work + 5, end - 100 - now - work, "ncclKernel", stream=8)
            else:
                events += [scope("gloo:all_reduce", now + work + 5, end - 100 - now - work, tid=2)]
            now = end
        write_trace(folder / f"{rank}.json", events, distributedInfo={"rank": rank, "world_size": world})
    return folder


@pytest.mark.parametrize("on_device", [False, True])
def test_a_pause_of_one_ranks_profiler_is_not_the_others_communication(tmp_path, on_device):
    paused = write_ranks(tmp_path / "paused", paused_us=60_000, on_device=on_device)
    result = inspect_trace(paused)
    figures = [(row.step_us, row.exposed_communication_us, row.waiting_us) for row in result.ranks]
    assert figures == [pytest.approx((6100, 1000, 0), abs=2)] * 2
    assert [trace.mean_step.communication_us for trace in result.traces] == pytest.approx([1000] * 2, abs=2)
    assert "rank 0 waited 60.0 ms" in result.warnings[0] and not any("straggler" in ids(t) for t in result.traces)
    step = compare(write_ranks(tmp_path / "calm", on_device=on_device), paused).step
    assert step.new_ms == pytest.approx(step.base_ms, abs=0.002)


def test_a_wait_for_a_rank_that_is_really_slow_stays(tmp_path):
    result = inspect_trace(write_ranks(tmp_path, slow_us=60_000))
    assert (result.ranks[0].waiting_us, result.slowest_rank, result.warnings) == (10_000, 1, [])


def test_with_ranks_missing_the_transfer_time_is_an_upper_bound(tmp_path):
    folder = write_ranks(tmp_path, ranks=3, world=3, slow_us=6000)
    whole, part = inspect_trace(folder), inspect_trace(folder / "0.json", folder / "2.json")
    assert (whole.ranks[0].transfer_us, part.ranks[0].transfer_us) == (1000, 2000)
    assert "upper bound" in report_of(part) and "bound," not in report_of(whole)
    assert "lower bound" not in report_of(part)
