"""Advice follows the evidence and the settings in force, and its bound covers all that it could save."""

import pytest
from helpers import by_name, inspect_events, op, scope
from hypothesis import given
from hypothesis import strategies as st

from profiler_suite.analysis.findings import guards
from profiler_suite.analysis.findings.diagnose import diagnose_optimizer, main_finding
from profiler_suite.analysis.findings.evidence import Evidence
from profiler_suite.analysis.findings.settings import CurrentSettings, all_settings, settings_for
from profiler_suite.config.schema import Measure
from profiler_suite.report.sections.finding_list import FindingGroup, findings_block
from profiler_suite.results.common import Breakdown, Ceilings, Line, Op, OpInputs, Timing

CEILINGS = Ceilings(matmul_gflops={"float32": 100}, memory_gbps=20, cache_gbps=100)
BIG = [1000, 1000]


def calls(name, ms, count=1, dims=(BIG, BIG)):
    inputs = OpInputs(
        dims=list(dims), types=["float"] * len(dims), calls=count, self_ms=ms, total_ms=ms, fastest_ms=ms / count
    )
    return Op(name=name, calls=count, self_ms=ms, share=0, inputs=[inputs])


def findings_of(ops, outside_ms=0.0, optimizer="", lines=(), **settings):
    total_ms = sum(row.self_ms for row in ops) + outside_ms
    for row in ops:
        row.share = row.self_ms / total_ms
    ranked = sorted(ops, key=lambda row: -row.self_ms)
    step = Breakdown(ranked_ms=total_ms, outside_ops_ms=outside_ms, remainder_ms=0, ops=ranked, lines=list(lines))
    evidence = Evidence(
        step,
        ceilings=CEILINGS,
        settings_for_cause=lambda cause: CurrentSettings(settings, shapes={(999, 999): 1}),
        optimizer=optimizer,
    )
    return diagnose_optimizer(evidence)


NAMES = ["mm", "add_", "copy_", "index", "sort", "view", "_linalg_eigh", "_fused_adam_", "_foreach_mul_"]


@given(
    st.dictionaries(st.sampled_from(NAMES), st.tuples(st.floats(1e-3, 100), st.integers(1, 5000)), max_size=5),
    st.floats(1e-3, 100),
)
def test_any_step_gets_a_finding_about_a_cost_near_its_largest(ops, outside_ms):
    findings = findings_of([calls(f"aten::{name}", *cost) for name, cost in ops.items()], outside_ms)
    costs_ms, main = [outside_ms, *(ms for ms, _ in ops.values())], main_finding(findings)
    assert main.remedy
    assert 1.5 * main.evidence["step_share"] >= max(costs_ms) / sum(costs_ms) - 1e-9
    assert all(0 < finding.saving_ms <= sum(costs_ms) * (1 + 1e-9) for finding in findings)


def test_an_op_that_no_rule_knows_is_named_with_the_line_that_calls_it():
    lines = [
        Line(file="a.py", line=3, code="x @ y", ms=95, share=0.5, ops={"aten::sort": 20}),
        Line(file="a.py", line=9, code="x.sort()", ms=70, share=0.4, ops={"aten::sort": 70}),
    ]
    (finding,) = findings_of([calls("aten::sort", 90), calls("aten::add_", 10)], lines=lines)
    assert (finding.id, finding.location, finding.saving_ms) == ("largest_cost", "a.py:9", pytest.approx(90))
    assert "`aten::sort`, at 90%" in finding.message


@pytest.mark.parametrize("settings", [{}, {"ns_steps": 5}, {"max_preconditioner_dim": 1024}])
def test_muon_is_not_told_to_use_blocks(settings):
    (finding,) = findings_of([calls("aten::mm", 30)], optimizer="Muon", **settings)
    assert "block" not in finding.remedy
    assert ("ns_steps: 3" if "ns_steps" in settings else "Newton-Schulz") in finding.remedy


@pytest.mark.parametrize("outside_ms", [0.3, 9], ids=["the kernel leads", "Python leads"])
@pytest.mark.parametrize("name", ["aten::_fused_adamw_", "## Call CompiledFxGraph abc ##"])
def test_what_is_one_kernel_already_is_not_told_to_fuse_or_compile(name, outside_ms):
    ops = [calls(name, 2, dims=[[BIG]] * 4), calls("aten::add_", 0.7), calls("aten::view", 0.1, 200)]
    remedies = " ".join(finding.remedy for finding in findings_of(ops, outside_ms, fused=True, foreach=None)).lower()
    assert remedies
    assert not [word for word in ("fuse", "foreach", "torch.compile") if word in remedies]


def test_the_bound_on_fusing_covers_the_calls_and_copies_too_but_not_the_products():
    ops = [calls("aten::mul", 3, 5), calls("aten::add_", 3, 5), calls("aten::copy_", 0.5), calls("aten::mm", 2)]
    finding = by_id(findings_of(ops, 1.5, fused=None))["memory_bound"]
    assert ("fused: true" in finding.remedy, finding.saving_ms) == (True, pytest.approx(8))


@pytest.mark.parametrize(("name", "advised"), [("aten::add_", True), ("aten::_foreach_add_", False)])
def test_foreach_is_not_advised_where_it_is_on_by_default(name, advised):
    finding = main_finding(findings_of([calls(name, 1, 900, dims=[[4]])], 3, foreach=None))
    assert (finding.id, "foreach: true" in finding.remedy) == ("dispatch_bound", advised)


def test_ops_that_run_only_under_the_profiler_are_not_blamed():
    lines = [Line(file="a.py", line=3, code="x @ y", ms=0.9, share=0.9)]
    step = Breakdown(ranked_ms=9, remainder_ms=-8, ops=[calls("aten::sort", 8), calls("aten::mm", 1)], lines=lines)
    (finding,) = diagnose_optimizer(Evidence(step))
    assert (finding.location, finding.saving_ms, "sort" in finding.message) == ("a.py:3", pytest.approx(0.9), False)


def test_a_bound_covers_all_the_ops_of_the_line_that_it_names():
    lines = [Line(file="a.py", line=3, code="inv(x)", ms=9.5, share=0.95, ops={"aten::lu_solve": 6, "aten::lu": 3.5})]
    (finding,) = findings_of(
        [calls("aten::lu_solve", 6), calls("aten::lu", 3.5), calls("aten::add_", 0.5)], lines=lines
    )
    assert finding.saving_ms == pytest.approx(9.5)


def by_id(findings):
    return {finding.id: finding for finding in findings}


@pytest.mark.parametrize("optimizer", ["DistributedShampoo", "Other"])
def test_only_distributed_shampoo_is_told_about_its_packing(optimizer):
    finding = by_id(findings_of([calls("aten::index", 20), calls("aten::mm", 21)], optimizer=optimizer))[
        "copy_overhead"
    ]
    assert ("use_symmetric_packing=False" in finding.remedy) == (optimizer == "DistributedShampoo")


def test_remedies_offer_only_settings_that_exist_and_would_change():
    def offered(cause, **values):
        return [setting.options for setting in settings_for(cause, CurrentSettings(values, shapes={(384, 384): 1}))]

    assert offered("calls", foreach=None, fused=None) == [{"foreach": True}, {"fused": True}]
    assert offered("calls", foreach=True, fused=None) == [{"fused": True, "foreach": False}]
    assert offered("calls", batch_blocks=True) == []
    assert offered("refresh", precondition_frequency=5, max_preconditioner_dim=1024) == [
        {"precondition_frequency": 20},
        {"max_preconditioner_dim": 256},
    ]


@pytest.mark.parametrize(("shape", "most_kept"), [((512, 512), 0.5), ((32, 32), 0.001)])
def test_the_bound_on_smaller_blocks_knows_that_a_small_matrix_was_merged_into_a_vector(shape, most_kept):
    ((setting, _),) = all_settings(CurrentSettings({"max_preconditioner_dim": 1024}, shapes={shape: 3}))
    assert most_kept / 30 < setting.kept_share <= most_kept


def test_noise_is_reported_once_with_only_the_advice_that_would_change_something():
    timing = Timing(plain_ms=1, refresh_ms=None, amortized_ms=1, amortized_ci_ms=(0.5, 2), total_s=1)
    remedy = guards.how_to_quieten(Measure(threads=1, rounds=7), threads=1, rounds_taken=7)
    (item,) = findings_block([FindingGroup(name, [guards.noisy(timing, remedy)], []) for name in "ab"]).items
    assert all(f"`{name}`" in item.finding.message for name in "ab")
    assert item.finding.remedy == "Stop other work on the machine, or raise `measure.rounds` above 7."
    assert "threads: 1`, or raise `measure.seconds`" in guards.how_to_quieten(Measure(), threads=2, rounds_taken=7)


@pytest.mark.parametrize(
    ("leading", "grafted"),
    [("RootInvShampoo", "SpectralDescent"), ("SpectralDescent", "Adagrad"), ("EigendecomposedShampoo", "Adagrad")],
)
def test_distributed_shampoos_graft_is_whichever_list_does_not_lead(tmp_path, leading, grafted):
    events = [scope("Optimizer.step#DistributedShampoo.step", 1, 1000)]
    for start, us, name in ((10, 600, leading), (700, 200, grafted)):
        events += [scope(f"## {name}PreconditionerList:precondition ##", start, us), op("aten::mm", start, us)]
    phases = by_name(inspect_events(tmp_path, events).optimizer_steps[0].phases)
    assert (phases["precondition"].ms, phases["graft"].ms) == (0.6, 0.2)


def test_a_compiled_graph_on_the_cpu_is_an_op_and_not_python(tmp_path):
    events = [scope("Optimizer.step#X.step", 1, 1000), scope("## Call CompiledFxGraph abc ##", 50, 900)]
    (finding,) = inspect_events(tmp_path, events).findings
    assert (finding.id, "uncompiled" in finding.remedy) == ("largest_cost", True)
