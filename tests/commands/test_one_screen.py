"""The reports of `inspect`, `run` and `compare` fit one screen, lead with a decision, and say each thing once."""

import copy
import json

import pytest
from helpers import DATA, launch, op, printed, scope, write_trace
from hypothesis import given
from hypothesis import strategies as st

from profiler_suite import compare, inspect_trace
from profiler_suite.analysis.ranks import missing_ranks, rank_ranges
from profiler_suite.report.blocks import Findings, Table, plain
from profiler_suite.report.markdown import render_markdown
from profiler_suite.report.presentation import compose
from profiler_suite.results import store
from profiler_suite.results.common import Line
from profiler_suite.results.inspection import TraceResult

KERNEL = "void at::native::elementwise_kernel<" + "c10::BFloat16, " * 12 + "the_end>"
SHAMPOO = "root_inverse_shampoo"


def screen(document):
    assert len(printed(document).splitlines()) <= 56
    return " ".join(printed(document).split())


def loop(optimizers=1, slow_us=0):
    """Three steps of 50 ms. Each optimizer launches twelve kinds of op, and one event is of an unknown category."""
    events = [op("strange", 1, 1) | {"cat": "strange"}]
    for number in range(3):
        now = 50_000 * number
        events += [scope(f"ProfilerStep#{number}", now, 50_000), op("aten::mm", now + 1, 9)]
        events += launch(now + 2, now + 10, 10_000 + slow_us, KERNEL)
        events += [op("c10d::allreduce_", now + 20, 9)]
        events += launch(now + 21, now + 10_020 + slow_us, 9000 - slow_us, "ncclKernel", stream=8)
        for index in range(optimizers):
            start = now + 20_000 + 3000 * index
            events.append(scope(f"Optimizer.step#Mine{index}.step", start, 2900))
            for kind in range(12):
                at = start + 1 + 200 * kind
                events += [op(f"custom::op_{kind}", at, 9), *launch(at + 1, at + 10, 20 + kind, KERNEL)]
    return events


def write_ranks(folder, ranks, world):
    for rank in range(ranks):
        events = loop(slow_us=8000 * (rank == 7))
        write_trace(folder / f"{rank}.json", events, distributedInfo={"rank": rank, "world_size": world})
    return folder


def test_many_ranks_fit_and_lead_with_the_missing_ones(tmp_path):
    result = inspect_trace(write_ranks(tmp_path, 64, 1024))
    said = screen(result)
    assert said.startswith("Warning: Only 64 of 1,024 ranks were read")
    assert ("missing: 64 to 1023" in said, "In ranks 0 to 63," in said, "rank 7 is the slowest" in said) == (True,) * 3
    ids = [item.finding.id for block in compose(result).blocks() if isinstance(block, Findings) for item in block.items]
    assert (ids[0], len(ids)) == ("straggler", len(set(ids)))


def test_many_optimizers_and_many_traces_fit(tmp_path):
    paths = [write_trace(tmp_path / f"{count}.json", loop(count)) for count in range(1, 10)]
    assert "9 optimizers take" in screen(inspect_trace(paths[-1]))
    assert "The optimizer costs most in 9.json" in screen(inspect_trace(paths))
    assert "is only in the new trace" in screen(compare(paths[0], paths[-1]))


def test_a_warning_is_printed_once_and_a_kernel_is_named_in_full(cli, tmp_path):
    outcome = cli("inspect", write_trace(tmp_path / "t.json", loop()), "--out", "out")
    assert (outcome.out + outcome.err).count("unknown categories") == 1
    assert "the_end" in (tmp_path / "out/report.html").read_text()


def test_the_sources_of_idle_time_are_nested_under_their_cause():
    tables = [
        block for block in compose(inspect_trace(DATA / "ranks/late/rank0.json")).blocks() if type(block) is Table
    ]
    (idle,) = [table for table in tables if table.title.startswith("Why the device is idle")]
    assert [row[0].is_nested for row in idle.visible()] == [not row[2].text for row in idle.visible()]
    assert any(row[0].is_nested for row in idle.visible())


def test_a_run_names_its_script_and_says_each_finding_once():
    run = store.load(DATA / "released-214135e/run")
    run.script = "train.py"
    markdown = plain(render_markdown(compose(run)))
    assert "train.py" in screen(run)
    assert {markdown.count(plain(finding.message)) for finding in run.traces[0].findings} == {1}


def test_a_small_optimizer_sends_the_reader_elsewhere():
    run = store.load(DATA / "released-214135e/run")
    assert "elsewhere" not in compose(run).answer
    run.traces[0].training.optimizer_ms = 0.01 * run.traces[0].training.iteration_ms
    assert compose(run).answer.startswith("Look elsewhere")


@given(st.sets(st.integers(0, 14), min_size=1, max_size=8))
def test_ranges_hold_exactly_their_ranks(ranks):
    ends = [list(map(int, part.split(" to "))) for part in rank_ranges(ranks).replace(" and ", ", ").split(", ")]
    assert [rank for each in ends for rank in range(each[0], each[-1] + 1)] == sorted(ranks)


def test_scattered_ranks_of_a_huge_job_are_counted():
    traces = [TraceResult(path="", rank=rank, world_size=10**12) for rank in range(0, 100, 10)]
    assert missing_ranks(traces)[0].endswith(f"61 to 69, 71 to 79 and {10**12 - 82:,} more")


def with_a_slower_shampoo(factor, probe=1):
    base = store.load(DATA / "run-v1")
    (old,) = [result for result in base.optimizers if result.name == SHAMPOO]
    old.lines = [Line(file="m.py", line=n, code=f"work({n})", ms=1, share=0.5) for n in (1, 2)]
    new = copy.deepcopy(base)
    result, spec = ({each.name: each for each in side.optimizers}[SHAMPOO] for side in (new, new.config))
    result.time.amortized_ms *= factor
    result.time.amortized_ci_ms = tuple(factor * ms for ms in result.time.amortized_ci_ms)
    for turn in result.turns:
        turn.probe_ms *= probe
    for line, ms in zip(result.lines, (1, 9), strict=True):
        line.line, line.ms = line.line + 10, ms * probe
    spec.options["some_option"] = 3
    return base, new


def test_a_regression_leads_with_its_optimizer_setting_and_line(tmp_path):
    for name, run in zip(("before.json", "after.json"), with_a_slower_shampoo(4), strict=True):
        (tmp_path / name).write_bytes(store.to_json(run))
    result = compare(tmp_path / "before.json", tmp_path / "after.json")
    report = compose(result)
    assert report.subject == f"Base: {tmp_path / 'before.json'}. New: {tmp_path / 'after.json'}."
    assert plain(report.answer) == f"Regressed: for {SHAMPOO}, a step takes 4.00× as long."
    assert "some_option: unset → 3" in screen(result)
    assert ("m.py:12 1.00 ms 9.00 ms work(2)" in screen(result), "work(1)" in screen(result)) == (True, False)


@pytest.mark.parametrize("probe", [1, 1.3])
def test_times_stand_beside_a_ratio_only_if_it_is_theirs(probe):
    summary = next(compose(compare(*with_a_slower_shampoo(8, probe))).screens())[0].blocks[0]
    assert ("New" in summary.columns) == (probe == 1)


def test_with_the_same_settings_a_regression_points_to_its_line():
    base, new = with_a_slower_shampoo(4)
    new.config = base.config
    assert "look first at work(2)" in screen(compare(base, new))


def test_many_failures_fit(tmp_path):
    document = json.loads((DATA / "run-v1/results.json").read_text())
    document["optimizers"] = [document["optimizers"][0] | {"name": f"optimizer_{n}"} for n in range(40)]
    (tmp_path / "base.json").write_text(json.dumps(document))
    for result in document["optimizers"]:
        result.update(status="failed", error="it broke " * 55, time=None)
    (tmp_path / "new.json").write_text(json.dumps(document))
    shown = screen(compare(tmp_path / "base.json", tmp_path / "new.json"))
    assert "for optimizer_0, optimizer_1, optimizer_2 and 37 more, it failed: it broke" in shown
