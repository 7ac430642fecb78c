"""Advice follows the evidence and the settings in force, and its bound covers all that it could save."""

import re
from dataclasses import replace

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
from profiler_suite.results.analysis import ParameterCost
from profiler_suite.results.common import Breakdown, Ceilings, Finding, Line, Op, OpInputs, Phase, Timing

CEILINGS = Ceilings(matmul_gflops={"float32": 100}, memory_gbps=20, cache_gbps=100)
BIG = [1000, 1000]


def calls(name, ms, count=1, dims=(BIG, BIG)):
    inputs = OpInputs(
        dims=list(dims), types=["float"] * len(dims), calls=count, self_ms=ms, total_ms=ms, fastest_ms=ms / count
    )
    return Op(name=name, calls=count, self_ms=ms, share=0, inputs=[inputs])


def evidence_of(ops, outside_ms=0.0, optimizer="", lines=(), phases=(), unseen_ms=0.0, **settings):
    total_ms = sum(row.self_ms for row in ops) + outside_ms
    for row in ops:
        row.share = row.self_ms / total_ms
    ranked = sorted(ops, key=lambda row: -row.self_ms)
    step = Breakdown(ranked_ms=total_ms, outside_ops_ms=outside_ms, remainder_ms=unseen_ms, ops=ranked)
    step.lines = list(lines)
    step.phases = [Phase(name=name, ms=ms, share=ms / total_ms) for name, ms in dict(phases).items()]
    return Evidence(
        step,
        ceilings=CEILINGS,
        settings_for_cause=lambda cause: CurrentSettings(settings, shapes={(999, 999): 1}),
        optimizer=optimizer,
        has_config=True,
    )


def findings_of(*arguments, **keywords):
    return diagnose_optimizer(evidence_of(*arguments, **keywords))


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
    assert all(0 <= finding.saving_ms < sum(costs_ms) for finding in findings)


def test_an_op_that_no_rule_knows_is_named_with_the_line_that_calls_it():
    lines = [
        Line(file="a.py", line=3, code="x @ y", ms=95, share=0.5, ops={"aten::sort": 20}),
        Line(file="a.py", line=9, code="x.sort()", ms=70, share=0.4, ops={"aten::sort": 70}),
    ]
    (finding,) = findings_of([calls("aten::sort", 90), calls("aten::add_", 10)], lines=lines)
    assert (finding.id, finding.location, finding.saving_ms) == ("largest_cost", "a.py:9", pytest.approx(90))
    assert "`aten::sort` is 90%" in finding.message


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
    assert ("fused: true" in finding.remedy, finding.saving_ms) == (True, pytest.approx(8, abs=0.01))


@pytest.mark.parametrize(("name", "advised"), [("aten::add_", True), ("aten::_foreach_add_", False)])
def test_foreach_is_not_advised_where_it_is_on_by_default(name, advised):
    finding = main_finding(findings_of([calls(name, 1, 900, dims=[[4]])], 3, foreach=None))
    assert (finding.id, "foreach: true" in finding.remedy) == ("dispatch_bound", advised)


def test_ops_that_run_only_under_the_profiler_are_not_blamed():
    lines = [Line(file="a.py", line=3, code="x @ y", ms=0.9, share=0.9)]
    step = Breakdown(
        ranked_ms=1, remainder_ms=0, slowdown=9, ops=[calls("aten::sort", 0.9), calls("aten::mm", 0.1)], lines=lines
    )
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
    timing = Timing(plain_ms=1, refresh_ms=None, amortized_ms=1, amortized_ci_ms=(0.3, 3), total_s=1)
    remedy = guards.how_to_quieten(Measure(threads=1, rounds=7), threads=1, rounds_taken=7)
    first, second = findings_block([FindingGroup(name, [guards.noisy(timing, remedy)], []) for name in "ab"]).items
    assert first.finding.remedy == "Stop other work on the machine, or raise `measure.rounds` above 7."
    assert (second.shares_cause, second.finding.remedy) == (True, "")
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


def refreshing(refresh_ms=60, **known):
    """Return a step with 40 ms of products, timed as if its refresh took another 80 ms."""
    ops = [calls("aten::mm", 40), calls("aten::_linalg_eigh", refresh_ms)]
    phases = {"refresh": refresh_ms, "other": 40}
    timing = Timing(plain_ms=40, refresh_ms=840, amortized_ms=120, amortized_ci_ms=(110, 130), total_s=1)
    evidence = evidence_of(ops, phases=phases, precondition_frequency=10)
    return by_id(diagnose_optimizer(replace(evidence, timing=timing, period=10, **known)))["refresh_dominates"]


def test_the_refresh_has_the_share_of_its_phase_and_a_bound_that_covers_its_timed_cost():
    finding = refreshing()
    assert ("every 10 steps, is 60% of the step" in finding.message, finding.evidence["share"]) == (True, 0.6)
    assert 80 * 3 / 4 <= finding.saving_ms < 80


def test_a_refresh_that_the_profile_lacks_is_given_by_its_times_and_by_no_share():
    message = refreshing(refresh_ms=2).message
    assert ("840 ms instead of 40.0 ms" in message, "%" in message) == (True, False)


@pytest.mark.parametrize(
    ("preconditioner", "products_ms", "is_advised"),
    [("eigendecomposed_shampoo", 35, True), ("eigendecomposed_shampoo", 5, False), ("root_inverse_shampoo", 35, False)],
)
def test_stored_roots_are_advised_beside_a_cheaper_refresh(preconditioner, products_ms, is_advised):
    ops = [calls("aten::bmm", products_ms), calls("aten::_linalg_eigh", 60)]
    evidence = evidence_of(ops, phases={"refresh": 60, "precondition": products_ms})
    current = CurrentSettings({"precondition_frequency": 10, "method": "eigh"}, preconditioner)
    remedy = main_finding(diagnose_optimizer(replace(evidence, settings_for_cause=lambda cause: current))).remedy
    assert remedy.startswith("Set `precondition_frequency: 40`. This changes the results")
    assert ("`preconditioner: root_inverse_shampoo`" in remedy) == is_advised


def test_an_irregular_refresh_has_no_period():
    finding = refreshing(is_regular=False)
    assert ("irregularly" in finding.message, "every" in finding.message + finding.remedy) == (True, False)


def test_an_option_is_spelled_for_the_config_or_for_the_script():
    assert "Set `precondition_frequency: 40`" in refreshing().remedy
    assert "with `precondition_frequency=40`" in refreshing(has_config=False).remedy


@given(
    st.dictionaries(st.sampled_from(NAMES), st.tuples(st.floats(0.1, 100), st.integers(1, 5000)), max_size=5),
    st.floats(0.1, 100),
    st.sampled_from([0, 0, 30, 1000]),
    st.booleans(),
)
def test_advice_names_only_what_the_command_and_the_optimizer_have(ops, outside_ms, unseen_ms, has_config):
    rows = [calls(f"aten::{name}", *cost) for name, cost in ops.items() if "adam" not in name]
    evidence = evidence_of(rows, outside_ms, optimizer="Mine", unseen_ms=unseen_ms)
    for finding in diagnose_optimizer(replace(evidence, has_config=has_config)):
        assert not re.search(r"--\w|`\w+(: |=)|\bstate or", finding.remedy)
        assert has_config or "config" not in finding.remedy
        assert (finding.saving_ms or 0) < evidence.step_ms


@pytest.mark.parametrize("state_bytes", [0, 8_000_000])
def test_only_an_optimizer_with_state_is_told_to_narrow_it(state_bytes):
    evidence = evidence_of([calls("aten::add_", 0.6)])
    costs = [ParameterCost(name="w", shape=(1000, 1000), state_bytes=state_bytes)]
    (finding,) = diagnose_optimizer(replace(evidence, parameters=costs, parameter_bytes=4_000_000))
    assert (finding.id, "state" in finding.remedy) == ("memory_bound", bool(state_bytes))


@pytest.mark.parametrize(("name", "expected"), [("AdamW", True), ("SGD", True), ("Lion", False), ("MyAdamW", False)])
def test_a_trace_of_one_of_torchs_optimizers_gets_its_own_option_first(tmp_path, name, expected):
    loop = [op("aten::mul", 20 * n, 4, [128]) for n in range(1, 100)]
    (finding,) = inspect_events(tmp_path, [scope(f"Optimizer.step#{name}.step", 1, 2000), *loop]).findings
    assert ("`fused=True`" in finding.remedy) == expected


def test_fusing_cannot_save_the_one_pass_that_must_remain():
    passes = [calls(f"aten::{name}_", 0.6) for name in ("mul", "add", "addcmul", "addcdiv")]
    evidence = replace(evidence_of(passes, fused=None), parameter_bytes=4_000_000)
    (finding,) = diagnose_optimizer(evidence)
    assert 2.4 - 0.6 <= finding.saving_ms <= 2.4 - 0.3


@pytest.mark.parametrize(("sort_ms", "gain"), [(70, "saves at most 70.0 ms a step"), (97, "")])
def test_a_bound_of_nearly_the_whole_step_is_not_shown(sort_ms, gain):
    findings = findings_of([calls("aten::sort", sort_ms), calls("aten::add_", 100 - sort_ms)])
    assert findings_block([FindingGroup("a", findings, [])]).items[0].gain == gain


def test_a_cost_that_is_spread_over_many_lines_names_its_costliest():
    lines = [Line(file="a.py", line=n, code="f(x)", ms=1.2 + (n == 5) / 9, share=0.12) for n in range(8)]
    finding = main_finding(findings_of([calls("aten::add_", 1, 900, dims=[[4]])], 9, lines=lines))
    assert (finding.id, finding.location) == ("dispatch_bound", "a.py:5")


def test_no_line_is_named_for_a_cost_that_the_lines_lack():
    lines = [Line(file="a.py", line=3, code="x.sort()", ms=1, share=0.01, ops={"aten::sort": 1})]
    (finding,) = findings_of([calls("aten::sort", 90), calls("aten::add_", 10)], lines=lines)
    assert finding.location is None


@pytest.mark.parametrize("timed_ms", [3, 6, 15, 25])
def test_copies_are_named_however_much_the_profiler_changes_their_speed(timed_ms):
    lines = [Line(file="a.py", line=3, code="x.double()", ms=14.5, share=0.97, ops={"aten::copy_": 14.5})]
    findings = findings_of([calls("aten::copy_", 14.5, 16)], 0.5, lines=lines, unseen_ms=timed_ms - 15)
    assert [(finding.id, finding.location) for finding in findings] == [("copy_overhead", "a.py:3")]


def test_copies_have_the_share_of_their_rows_in_the_table():
    copies = calls("aten::copy_", 60)
    copies.inputs += calls("aten::copy_", 10, 5000, dims=[[], []]).inputs
    copies.self_ms = 70
    finding = by_id(findings_of([copies, calls("aten::mm", 30)]))["copy_overhead"]
    assert "are 70% of the step" in finding.message


@pytest.mark.parametrize(("step_ms", "is_fixed"), [(0.06, True), (0.6, False)])
def test_only_a_short_step_is_put_down_to_the_cost_of_calling_it(step_ms, is_fixed):
    entry = Line(file="a.py", line=1, code="@torch.no_grad()", function="X.step", ms=0.6 * step_ms, share=0.6)
    ops = [calls("aten::add_", 0.1 * step_ms, 20, dims=[[4]])]
    (finding,) = findings_of(ops, 0.9 * step_ms, lines=[entry], foreach=None)
    assert ("fixed cost" in finding.remedy, finding.evidence["saving_share"] < 0.6) == (is_fixed, is_fixed)


def test_of_several_optimizers_the_costliest_leads_and_not_the_most_lopsided():
    def about(share, ms):
        return Finding(id="dispatch_bound", message="", remedy="", evidence={"step_share": share, "cost_ms": ms})

    assert main_finding([about(0.98, 13), costliest := about(0.5, 53)]) is costliest


@pytest.mark.parametrize(
    ("ranked_by", "size", "is_advised"), [("cpu", 2048, True), ("device", 2048, False), ("device", 8192, True)]
)
def test_on_a_device_only_very_large_blocks_are_to_be_cut(ranked_by, size, is_advised):
    evidence = evidence_of([calls("aten::_linalg_eigh", 42, dims=[[size, size]])], optimizer="Shampoo")
    current = CurrentSettings({"max_preconditioner_dim": size, "precondition_frequency": 1}, shapes={(size, size): 1})
    evidence.step.ranked_by, evidence.step.launches = ranked_by, 1
    evidence.settings_for_cause = lambda cause: current
    remedy = main_finding(diagnose_optimizer(evidence)).remedy
    assert ("precondition_frequency" in remedy, "max_preconditioner_dim" in remedy) == (True, is_advised)
