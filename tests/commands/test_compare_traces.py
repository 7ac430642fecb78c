import shutil
import tarfile

import pytest
from helpers import DATA, SHARED_TRACES, launch, needs_shared, op, scope, write_trace

from profiler_suite import InputError, compare
from profiler_suite.commands.compare.trace_costs import without_numbering

STEP = "Optimizer.step#Mine.step"


def loop(steps, inside=lambda n: {"adam": 1000}, outside=lambda n: {"gemm": 3000}, markers=True, name=STEP):
    """Return a loop's events. `inside` and `outside` give step n's kernels; with none inside, no optimizer runs."""
    events, now = [], 100
    for n in steps:
        began = now
        for is_inside, kernels in enumerate((outside(n), inside(n))):
            length = sum(kernels.values())
            if is_inside and kernels:
                events.append(scope(name, now, length))
            for kernel, us in kernels.items():
                events += [op(kernel, now, us), *launch(now + 1, now, us, kernel)]
                now += us
        if markers:
            events.append(scope(f"ProfilerStep#{n}", began, now - began))
    return events


def compared(folder, base, new):
    return compare(write_trace(folder / "a.json", base), write_trace(folder / "b.json", new))


def refreshing(n):
    return {"adam": 1000} | ({"aten::_linalg_eigh": 8000} if n % 4 == 0 else {})


@pytest.mark.parametrize("markers", [True, False])
@pytest.mark.parametrize(
    ("inside", "step_ms", "call_ms"), [(refreshing, 6, 3), (lambda n: {"adam": 1000} if n % 2 else {}, 3.5, 1)]
)
def test_windows_of_other_lengths_show_no_change(tmp_path, markers, inside, step_ms, call_ms):
    result = compared(
        tmp_path, loop(range(3, 10), inside, markers=markers), loop(range(1, 15), inside, markers=markers)
    )
    (optimizer,) = result.optimizer_steps
    assert (optimizer.base_ms, optimizer.new_ms) == pytest.approx((call_ms, call_ms))
    assert result.step.base_ms == pytest.approx(result.step.new_ms)
    assert not markers or result.step.base_ms == pytest.approx(step_ms)
    assert (result.ops, result.kernels) == ([], [])


@pytest.mark.parametrize(
    ("first", "second", "are_alike"),
    [
        ("triton_poi_fused_add_mul_3", "triton_poi_fused_add_mul_17", True),
        ("triton__0d1d2d", "triton__0d1d2d3de", True),
        ("graph_0_cpp_fused_add_0", "graph_2_cpp_fused_add_4", True),
        ("Torch-Compiled Region: 3/0", "Torch-Compiled Region: 4/1", True),
        ("## Call CompiledFxGraph fabc ##", "## Call CompiledFxGraph fxyz ##", True),
        ("triton_poi_fused_add_3", "triton_poi_fused_mul_3", False),
        ("ampere_sgemm_128x64", "ampere_sgemm_128x32", False),
    ],
)
def test_generated_names_lose_only_their_numbering(first, second, are_alike):
    assert (without_numbering(first) == without_numbering(second)) == are_alike


def test_work_that_moved_out_of_the_step_is_told_from_work_that_went(tmp_path, cli):
    base = loop(range(4), lambda n: {"adam": 1000, "ncclKernel_ReduceScatter": 2000, "copy": 500})
    new = loop(range(3), outside=lambda n: {"gemm": 3000, "ncclKernel_ReduceScatter": 2000})
    (change,) = compared(tmp_path, base, new).optimizer_steps
    assert (change.base_ms, change.new_ms, change.moved_out_ms) == pytest.approx((3.5, 1, 2))
    assert (change.moved, change.communication_ms) == (["reduce_scatter"], pytest.approx((2, 0)))
    assert compared(tmp_path, new, base).optimizer_steps[0].moved_out_ms == pytest.approx(-2)
    assert "only moved into" in " ".join(cli("compare", tmp_path / "a.json", tmp_path / "b.json").out.split())


def test_on_the_cpu_moved_work_is_found_by_its_ops(tmp_path):
    sides = (
        loop(range(4), lambda n: {"adam": 1000, "clip": 500}),
        loop(range(4), outside=lambda n: {"gemm": 3000, "clip": 500}),
    )
    on_cpu = ([event for event in side if event["cat"] in ("cpu_op", "user_annotation")] for side in sides)
    assert compared(tmp_path, *on_cpu).optimizer_steps[0].moved_out_ms == pytest.approx(0.5)


def test_an_optimizer_is_held_against_the_one_whose_place_it_took(tmp_path):
    (change,) = compared(tmp_path, loop(range(3)), loop(range(3), name="Optimizer.step#New.step")).optimizer_steps
    assert (change.base_name, change.name, change.base_ms) == (STEP, "Optimizer.step#New.step", pytest.approx(1))


def test_folders_of_ranks_are_paired_by_rank(tmp_path):
    for side, times in (("a", {0: 1000, 1: 1000, 2: 9000}), ("b", {0: 1000, 1: 3000})):
        (tmp_path / side).mkdir()
        for rank, us in times.items():
            events = loop(range(3), lambda n, us=us: {"adam": us})
            write_trace(tmp_path / side / f"{9 - rank}.json", events, distributedInfo={"rank": rank})
    result = compare(tmp_path / "a", tmp_path / "b")
    assert (result.optimizer_steps[0].base_ms, result.optimizer_steps[0].new_ms) == pytest.approx((1, 2))
    assert [(change.name, round(change.new_ms)) for change in result.ranks] == [("rank 0", 4), ("rank 1", 6)]
    assert any("left out: 2" in note for note in result.notes)
    write_trace(tmp_path / "b" / "stray.json", loop(range(3)))
    with pytest.raises(InputError, match="not the ranks of one job"):
        compare(tmp_path / "a", tmp_path / "b")


@needs_shared
def test_the_muon_change_only_moves_adams_reduction():
    result = compare(SHARED_TRACES / "muon/before.json.gz", SHARED_TRACES / "muon/after.json.gz")
    figures = [ms for change in result.optimizer_steps for ms in (change.base_ms, change.new_ms, change.moved_out_ms)]
    assert figures == pytest.approx([5.24, 5.23, 0, 3.99, 1.76, 2.23], abs=0.01)
    assert not any("Torch-Compiled" in change.name for change in result.ops)


def test_unrelated_work_under_the_same_name_is_no_move(tmp_path):
    base, new = loop(range(3), lambda n: {"adam": 1000, "mul": 1000}), loop(range(3), outside=lambda n: {"mul": 5})
    assert compared(tmp_path, base, new).optimizer_steps[0].moved_out_ms == 0


def test_a_window_that_missed_the_refresh_is_said_to_be_unlike(tmp_path):
    (change,) = compared(tmp_path, loop(range(1, 4), refreshing), loop(range(1, 10), refreshing)).optimizer_steps
    assert "only one window holds a refresh" in change.caveats[0]


@pytest.fixture
def ranks(tmp_path):
    (folder := tmp_path / "ranks").mkdir()
    for rank in range(2):
        write_trace(folder / f"rank{rank}.json", loop(range(40)), distributedInfo={"rank": rank, "world_size": 2})
    return folder


@pytest.mark.parametrize("kept", [0.02, 0.3, 0.7])
@pytest.mark.parametrize("packing", ["w", "w:gz", "a file", "a folder"])
def test_a_side_that_is_cut_off_is_refused_as_that(cli, ranks, tmp_path, packing, kept):
    whole, cut = ranks / "rank1.json" if packing == "a file" else ranks, tmp_path / "cut/traces.tar"
    cut.parent.mkdir()
    if packing == "a file":
        (cut := cut.with_name("rank1.json")).write_bytes(whole.read_bytes())
    else:
        with tarfile.open(cut, packing.replace("a folder", "w")) as archive:
            archive.add(ranks, "ranks")
    cut.write_bytes(cut.read_bytes()[: int(kept * cut.stat().st_size)])
    refusal = cli("compare", whole, cut.parent if packing == "a folder" else cut).refusal()
    assert "cut off" in refusal or "damaged" in refusal


@pytest.mark.parametrize("is_packed", [False, True])
def test_a_rank_that_is_cut_off_before_its_first_event_is_not_left_out(cli, ranks, tmp_path, is_packed):
    cut = shutil.copytree(ranks, tmp_path / "cut")
    (cut / "rank1.json").write_bytes((ranks / "rank1.json").read_bytes()[:30])
    assert "cut off" in cli("compare", ranks, shutil.make_archive(cut, "tar", cut) if is_packed else cut).refusal()


@pytest.mark.parametrize("packing", [None, "zip"])
def test_what_is_left_out_of_a_folder_or_an_archive_is_noted(ranks, packing):
    write_trace(ranks / "rank1.json", [])
    (ranks / "log.txt").touch()
    side = shutil.make_archive(str(ranks), packing, ranks) if packing else ranks
    notes = " ".join(compare(side, side).notes)
    assert "rank1.json has no events" in notes
    assert "log.txt: it is not named like a trace" in notes


def test_a_stored_result_among_the_traces_of_a_folder_is_left_out(ranks):
    shutil.copy(DATA / "run-v1/results.json", ranks / "earlier.json")
    result = compare(ranks, ranks)
    assert (result.step.base_ms, "earlier.json" in result.notes[0]) == (pytest.approx(4), True)


@pytest.mark.parametrize("flag", ["--max-step-ms=1", "--max-memory=1MB", "--time-tolerance=1%", "--strict"])
def test_a_limit_that_traces_cannot_be_held_to_is_refused(cli, ranks, flag):
    assert "traces get no verdict" in cli("compare", ranks, ranks, flag).refusal()


@pytest.mark.parametrize("command", [("inspect", "ranks"), ("compare", "ranks/rank0.json", "ranks/rank1.json"), None])
def test_a_folder_of_traces_is_still_that_with_other_results_in_it(cli, ranks, command):
    if command:
        assert cli(*command, "--out", ranks).code == 0
    else:
        (ranks / "results.json").write_text('{"accuracy": 0.9}')
    assert compare(ranks, ranks).step.base_ms == pytest.approx(4)
