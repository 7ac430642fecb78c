"""Collectives in one trace, and across the ranks of a job."""

import numpy as np
import pytest
from helpers import SHARED_TRACES, by_name, event, ids, inspect_events, launch, needs_shared, op, scope, write_trace

from profiler_suite import compare, inspect_trace
from profiler_suite.analysis.events.communication import Arrivals, collectives_in, match_collectives
from profiler_suite.trace.reader import read_trace

STEP = "Optimizer.step#Mine.step"
GATHER = {"Collective name": "_allgather_base", "dtype": "BFloat16", "In msg nelems": 100, "Out msg nelems": 800}


@pytest.mark.parametrize(("compute_us", "is_bound"), [(200, True), (1000, False)])
def test_a_step_is_split_into_compute_collectives_and_what_is_hidden(tmp_path, compute_us, is_bound):
    events = [scope(STEP, 10, 100), event("record_param_comms", 20, 10, **GATHER), op("aten::mm", 40, 10)]
    events += [*launch(22, 100, 1000, "ncclDevKernel_Generic", stream=8), *launch(42, 100, compute_us)]
    trace = inspect_events(tmp_path, events)
    split = trace.optimizer_steps[0].split
    assert (split.compute_ms, split.collective_ms, split.hidden_ms) == (compute_us / 1000, 1, compute_us / 1000)
    assert [(row.name, row.input_bytes, row.output_bytes) for row in split.collectives] == [("all_gather", 200, 1600)]
    assert ("communication_bound" in ids(trace)) == is_bound
    assert not any("communication" in finding.message for finding in trace.findings if finding.id == "largest_cost")


def test_waiting_for_a_collective_of_the_backward_pass_is_shown_apart(tmp_path):
    events = [scope("nccl:all_reduce", 1, 8), *launch(2, 10, 1000, "ncclKernel", stream=8), scope(STEP, 10, 100)]
    (step,) = inspect_events(tmp_path, [*events, op("aten::add_", 20, 10), *launch(22, 1010, 50)]).optimizer_steps
    assert (step.communication_ms, step.split.earlier_collective_ms, step.split.idle_ms) == (0, 1, 0)


def test_compute_on_another_device_hides_no_collective(tmp_path):
    elsewhere = event("gemm", 100, 1000, "kernel", tid=7, pid=1, correlation=99)
    trace = inspect_events(tmp_path, [scope(STEP, 10, 100), *launch(22, 100, 1000, "ncclKernel", stream=8), elsewhere])
    assert (trace.communication_us, trace.exposed_communication_us) == (1000, 1000)
    assert (trace.collectives[0].hidden_ms, trace.optimizer_steps[0].split.hidden_ms) == (0, 0)


def test_a_generated_kernel_that_is_named_for_a_collective_computes(tmp_path):
    assert inspect_events(tmp_path, launch(2, 10, 100, "triton_poi_fused_add_all_reduce_3")).communication_us == 0


@needs_shared
@pytest.mark.parametrize(("name", "muon", "adam"), [("before", 2.82, 3.47), ("after", 2.79, 1.27)])
def test_the_muon_traces_give_their_independent_figures(name, muon, adam):
    trace = inspect_trace(SHARED_TRACES / f"muon/{name}.json.gz").traces[0]
    assert [step.communication_ms for step in trace.optimizer_steps] == pytest.approx([muon, adam], abs=0.01)
    assert [finding.id for finding in trace.findings if not finding.outside_optimizer] == ["communication_bound"] * 2
    # After the change, Adam waits for the reduction that the backward pass starts.
    assert any("started outside it" in finding.message for finding in trace.findings) == (name == "after")


def write_job(folder, delays_us, skew_us=0, loads=False):
    """Each step: 1 ms of compute, a rank's delay, and an all-reduce that moves data for 0.2 ms once all are there."""
    for rank in range(len(delays_us[0])):
        events, now = [], 1000 + rank * skew_us
        for number, delays in enumerate(delays_us):
            length, delay = 1200 + max(delays), delays[rank]
            events += [scope(f"ProfilerStep#{number}", now, length), scope("forward", now + delay * loads, 20)]
            events += [scope("enumerate(DataLoader)#next", now, delay)] * bool(loads and delay)
            begins = now + delay * loads
            events += [op("aten::mm", begins + 1, 5), *launch(begins + 2, begins + 3, 997 + delay * (not loads))]
            events += launch(begins + 30, now + 1000 + delay, length - 1000 - delay, "ncclKernel_AllReduce", stream=8)
            now += length
        write_trace(folder / f"{9 - rank}.json", events, distributedInfo={"rank": rank})
    return folder


@pytest.mark.parametrize("skew_us", [0, 1700, 5_000_000])
def test_waiting_for_a_late_rank_is_told_from_moving_data_whatever_the_clocks(tmp_path, skew_us):
    result = inspect_trace(write_job(tmp_path, [(0, 0, 500)] * 3, skew_us))
    assert [(row.transfer_us, row.waiting_us) for row in result.ranks] == [(200, 500), (200, 500), (200, 0)]
    assert [(row.step_us, row.own_work_us) for row in result.ranks] == [(1700, 1000), (1700, 1000), (1700, 1500)]
    assert (result.slowest_rank, result.rank_clock, result.rank_steps) == (2, "device", 3)
    assert [(row.name, row.last_rank, row.times_last) for row in result.rank_collectives] == [("all_reduce", 2, 3)]


@pytest.mark.parametrize(
    ("loads", "doing"), [(False, "`forward` (most of all `aten::mm`)"), (True, "waiting for data")]
)
def test_a_straggler_is_named_with_its_steps_and_what_it_was_doing(tmp_path, loads, doing):
    result = inspect_trace(write_job(tmp_path, [(0, 900, 0), (0, 0, 0), (0, 900, 0)], loads=loads))
    (finding,) = (finding for trace in result.traces for finding in trace.findings if finding.id == "straggler")
    assert "Rank 1 holds the others back in 2 of 3 steps" in finding.message
    assert doing in finding.message


@pytest.mark.parametrize(
    "delays", [[(0, 900)], [(0, 9000), (0, 0), (0, 0)], [(0, 20)] * 3, [(900, 0, 0), (0, 900, 0), (0, 0, 900)] * 2]
)
def test_one_step_or_a_small_or_changing_lead_names_no_straggler(tmp_path, delays, cli):
    result = inspect_trace(write_job(tmp_path, delays))
    assert not any("straggler" in ids(trace) for trace in result.traces)
    assert ("only 1 step" in cli("inspect", tmp_path).out) == (len(delays) == 1)


def test_a_host_that_runs_ahead_does_not_shorten_the_step(tmp_path):
    for rank in range(2):
        events = [scope(f"ProfilerStep#{n}", 100 * n + 1, 100) for n in range(3)]
        for n in range(3):
            events += [scope(STEP, 100 * n + 10, 80), *launch(100 * n + 20, 1000 * n + 21, 1000)]
        write_trace(tmp_path / f"rank{rank}.json", events)
    row = inspect_trace(tmp_path).ranks[0]
    assert (row.step_us, row.optimizer_us) == pytest.approx((1007, 1000), abs=1)


def test_ranks_on_different_clocks_are_not_compared(tmp_path):
    write_trace(tmp_path / "rank0.json", launch(1, 5, 10))
    write_trace(tmp_path / "rank1.json", [op("aten::mm", 1, 10)])
    result = inspect_trace(tmp_path)
    assert (result.ranks, "no device events" in result.warnings[0]) == ([], True)


def test_on_the_cpu_a_late_rank_is_found_by_its_own_scope(tmp_path):
    for rank in range(2):
        events = []
        for n, now in enumerate((1000, 7000)):
            events += [scope(f"ProfilerStep#{n}", now, 6000), scope("save", now, 4000 * rank + 10)]
            arrives = now + 1000 + 4000 * rank
            events += [op("aten::mm", arrives - 900, 800), op("c10d::allreduce_", arrives - 50, 20)]
            events.append(
                {**op("gloo:all_reduce", arrives, now + 6000 - arrives, [250], tid=2), "cat": "user_annotation"}
            )
        write_trace(tmp_path / f"rank{rank}.json", events)
    result = inspect_trace(tmp_path)
    assert [(row.transfer_us, row.waiting_us) for row in result.ranks] == [(1000, 4000), (1000, 0)]
    assert result.slowest_rank_excess[0].name.startswith("`save`")
    assert by_name(result.traces[0].collectives)["all_reduce"].input_bytes == 2000


def test_of_a_repeating_schedules_traces_the_longest_cycle_is_compared(tmp_path):
    write_job(tmp_path, [(0, 900)] * 3)
    for rank in range(2):
        write_trace(tmp_path / f"later-rank{rank}.json", [scope("ProfilerStep#9", 1, 10), *launch(2, 3, 5)])
    result = inspect_trace(tmp_path)
    assert (result.slowest_rank, result.rank_steps, "steps 0 to 2" in result.warnings[0]) == (1, 3, True)
    assert compare(tmp_path, tmp_path).steps_seen == (3, 3)


@needs_shared
def test_an_optimizers_figures_are_the_same_within_its_scope():
    path = SHARED_TRACES / "muon/before.json.gz"
    whole, within = (inspect_trace(path, within=scope).traces[0] for scope in (None, "NorMuon"))
    assert within.optimizer_steps[0].split == whole.optimizer_steps[0].split
    assert ids(within) == {"communication_bound"}


def test_collectives_that_cannot_be_matched_are_given_apart(tmp_path, cli):
    for rank in range(2):
        events = [scope("ProfilerStep#1", 1, 5000), *launch(5, 10, 100, "ncclKernel_AllReduce")]
        write_trace(tmp_path / f"rank{rank}.json", events + launch(6, 1000, 900, "ncclKernel_AllGather") * rank)
    assert [(row.transfer_us, row.unmatched_us) for row in inspect_trace(tmp_path).ranks] == [(100, 0), (100, 900)]
    assert "lower bounds" in " ".join(cli("inspect", tmp_path, "--details").out.split())


def test_a_batch_of_sends_and_receives_is_no_collective(tmp_path):
    for rank in range(2):
        kernel = launch(5, 10 + 800 * rank, 900 - 800 * rank, "ncclDevKernel_SendRecv")
        write_trace(tmp_path / f"rank{rank}.json", [scope("ProfilerStep#1", 1, 5000), *kernel])
    assert [(row.waiting_us, row.unmatched_us) for row in inspect_trace(tmp_path).ranks] == [(None, 900), (None, 100)]


@pytest.mark.parametrize(
    ("calls", "transfer_us"),
    [
        pytest.param([[("0", 7), ("0", 8)], [("0", 8), ("0", 9)]], 100, id="the recordings begin at different calls"),
        pytest.param([[("0", 7), ("1", 7)], [("1", 7), ("0", 8)]], 100, id="two groups have the same ranks"),
        pytest.param([[("0", 0), ("0", 0)]] * 2, 400, id="numbers that repeat are not used"),
    ],
)
def test_collectives_are_matched_by_their_sequence_numbers(tmp_path, calls, transfer_us):
    arrivals = {}
    for rank, numbered in enumerate(calls):
        events = []
        for n, (group, number) in enumerate(numbered):
            events += [
                event("record_param_comms", 10 * n + 1, 5, **GATHER, Seq=number, **{"Process Group Name": group})
            ]
            events += launch(10 * n + 2, 1000 * n + 50, 200 * n + 100, "ncclDevKernel_AllGather")
        found = collectives_in(read_trace(write_trace(tmp_path / "trace.json", events)))
        call_ids = [message.call_id for message in found.messages]
        arrivals[rank] = {
            ("all_gather", ""): Arrivals(np.zeros(2, int), found.events.start, found.events.end, call_ids)
        }
    assert [row.transfer_us for row in match_collectives(arrivals, steps=1).rows] == [transfer_us]
