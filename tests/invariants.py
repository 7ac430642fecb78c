"""What must hold of every result, whatever its kind and however noisy the machine was."""

import re

import msgspec
import pytest

from profiler_suite import text
from profiler_suite.cli import cli
from profiler_suite.results.analysis import OptimizerResult
from profiler_suite.results.common import Breakdown, Finding, Timing
from profiler_suite.results.inspection import MeanStep, RankRow, TraceResult
from profiler_suite.results.training import TrainingTimes

ROUND_OFF = 1.01
PLACE = re.compile(r"[\w./-]+\.py:\d+")
COMMAND = re.compile(r"""(profsuite|torchrun) [^`'"]*""")  # an advised command line has options of its own
CONFIG_KEY = re.compile(r"`(measure|workload)\.\w+`|`\w+: [\w.]+`|in the config")
NAMED_OP = re.compile(r"^`([^`]+)` is ([\d.]+%) of")


def near(value):
    return pytest.approx(value, rel=ROUND_OFF - 1, abs=1e-4)


def structs_in(value):
    if isinstance(value, msgspec.Struct):
        yield value
        value = msgspec.structs.astuple(value)
    if isinstance(value, list | tuple):
        for item in value:
            yield from structs_in(item)


def ops_phases_and_lines_are_the_same_milliseconds(step):
    if not step.ranked_ms:
        assert (step.lines, [op for op in step.ops if op.self_ms]) == ([], [])
        return
    assert sum(op.self_ms for op in step.ops) + step.outside_ops_ms == near(step.ranked_ms)
    assert not step.phases or sum(phase.ms for phase in step.phases) == near(step.ranked_ms)
    lines_ms = sum(line.ms for line in step.lines)
    assert lines_ms <= ROUND_OFF * step.ranked_ms
    assert not step.lines or step.lines_note or lines_ms >= 0.95 * step.ranked_ms
    for row in (*step.phases, *step.lines):
        assert row.share == near(row.ms / step.ranked_ms)
    for line in step.lines:
        assert max(line.refresh_ms, sum(line.ops.values())) <= ROUND_OFF * line.ms
    for op in step.ops:
        assert op.share == near(op.self_ms / step.ranked_ms)
        assert sum(line.ops.get(op.name, 0) for line in step.lines) <= ROUND_OFF * op.self_ms
        if op.self_ci_ms and op.share > 0.05:
            assert op.self_ci_ms[0] < op.self_ms < op.self_ci_ms[1]


def findings_agree_with_their_tables(findings, steps, step_ms):
    """`steps` are the breakdowns that the findings inside the optimizer may be about."""
    for finding in findings:
        assert (finding.saving_ms or 0) <= ROUND_OFF * step_ms, finding
        for name, share in [] if finding.outside_optimizer or not steps else NAMED_OP.findall(finding.message):
            assert share in [text.percent(op.share) for step in steps for op in step.ops if op.name == name], finding
    if busy := [finding for finding in findings if finding.id == "busy_machine"]:
        assert findings[0] is busy[0]


def an_optimizer_has_one_step_time(result):
    if result.time is None:
        return
    if result.ranked_ms and result.ranked_by == "cpu":
        assert result.ranked_ms + result.remainder_ms == near(result.time.amortized_ms)
        assert result.ranked_ms <= 1.06 * result.time.amortized_ms
        assert result.adds_up or any("cannot be reconciled" in warning for warning in result.warnings)
    if result.time.is_busy:
        assert (result.findings[0].id, result.ops, result.lines) == ("busy_machine", [], [])
    findings = [finding for finding in result.findings if not finding.outside_optimizer]
    findings_agree_with_their_tables(findings, [result], max(result.time.amortized_ms, result.ranked_ms))


def a_traces_savings_fit_in_its_step(trace):
    steps_ms = [trace.mean_step.us / 1000 if trace.mean_step else trace.span_us / 1000]
    if trace.training and trace.training.iteration_ms:
        steps_ms.append(trace.training.iteration_ms)
    steps_ms += [max(step.ranked_ms, step.profiled_ms) for step in trace.optimizer_steps]
    findings_agree_with_their_tables(trace.findings, trace.optimizer_steps, max(steps_ms))


def a_time_lies_inside_its_interval(timing):
    low, high = timing.amortized_ci_ms
    assert 0 <= low < timing.amortized_ms < high


def a_mean_steps_parts_fit_in_it(step):
    assert step.exposed_communication_us <= ROUND_OFF * step.communication_us
    assert step.communication_us <= ROUND_OFF * max(step.us, step.device_busy_us + step.device_idle_us)
    assert not step.idle_causes or sum(idle.us for idle in step.idle_causes) == near(step.device_idle_us)


def a_ranks_parts_fit_in_its_step(rank):
    assert max(rank.own_work_us, rank.exposed_communication_us, rank.optimizer_us) <= ROUND_OFF * rank.step_us


def an_iteration_is_the_sum_of_its_parts(times):
    parts = times.forward_ms, times.backward_ms, times.optimizer_ms, times.clipping_ms, times.other_ms
    assert times.iteration_ms is None or sum(ms or 0 for ms in parts) == near(times.iteration_ms)


def a_finding_names_one_line(finding):
    named = {place.rpartition("/")[2] for place in [*PLACE.findall(finding.message), finding.location] if place}
    assert len(named) <= 1, finding


INVARIANTS = [
    (Breakdown, ops_phases_and_lines_are_the_same_milliseconds),
    (OptimizerResult, an_optimizer_has_one_step_time),
    (TraceResult, a_traces_savings_fit_in_its_step),
    (Timing, a_time_lies_inside_its_interval),
    (MeanStep, a_mean_steps_parts_fit_in_it),
    (RankRow, a_ranks_parts_fit_in_its_step),
    (TrainingTimes, an_iteration_is_the_sum_of_its_parts),
    (Finding, a_finding_names_one_line),
]


def advice_names_only_this_commands_options(document):
    options = {name for option in cli.get_command(None, document.kind).params for name in option.opts}
    for struct in structs_in(document):
        for words in [getattr(struct, "remedy", ""), *getattr(struct, "warnings", ())]:
            assert set(re.findall(r"(?<![\w-])--[a-z][\w-]+", COMMAND.sub("", words))) <= options, words
            assert document.kind not in ("run", "inspect") or not CONFIG_KEY.search(words), words


def check_invariants(document):
    """Check a result, and return the invariants that had something to check."""
    advice_names_only_this_commands_options(document)
    applied = set()
    for struct in structs_in(document):
        for kind, invariant in INVARIANTS:
            if isinstance(struct, kind):
                invariant(struct)
                applied.add(kind)
    return applied
