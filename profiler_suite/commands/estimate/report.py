"""The report of `estimate`."""

from profiler_suite import text
from profiler_suite.analysis.findings.guards import is_noisy
from profiler_suite.commands.estimate.fit_report import memory_answer, memory_blocks, memory_points
from profiler_suite.report.blocks import Bar, BarChart, Name, Report, Row, Section, Table
from profiler_suite.report.sections.split_parts import parts_blocks
from profiler_suite.report.sections.tables import (
    NONE,
    count_cell,
    environment_table,
    interval,
    sentence,
    size_cell,
    time_cell,
)
from profiler_suite.results.estimate import Estimate, OptimizerEstimate


def estimate_report(run: Estimate) -> Report:
    known = [(one, one.time, one.memory) for one in reversed(run.optimizers) if one.time and one.memory]
    broken = [f"{text.code(one.name)} could not be estimated: {one.error}" for one in run.optimizers if one.error]
    untimed = [(one, one.memory) for one in run.optimizers if one.memory and not one.time and not one.error]
    reasons = [reason for one in run.optimizers if (reason := one.error or one.unknown)]
    answer = f"Nothing could be estimated: {reasons[0]}." if len(set(reasons)) == 1 else "Nothing could be estimated."
    on_memory = memory_answer(run)
    says_why = len(set(reasons)) == 1 and not any(one.memory for one in run.optimizers)
    if known:
        ends = [
            f"{text.duration(time.amortized_ms)} and {text.size(held.state_bytes)} of state with {text.code(one.name)}"
            for one, time, held in (known[:1] + known[1:][-1:])
        ]
        needs = f"from {ends[0]} to {ends[1]}" if len(ends) > 1 else ends[0]
        answer = f"For {run.parameter_count:,} parameters, an estimated step needs {needs}."
        if on_memory:  # a verdict that was asked for comes first
            answer = f"{sentence(on_memory)} {answer}" if run.device_memory_bytes else f"{answer} {sentence(on_memory)}"
    elif on_memory:
        answer = sentence(on_memory) + " The time is unknown." * (not run.memory_only)
    elif untimed:
        states = [f"{text.size(held.state_bytes)} with {text.code(one.name)}" for one, held in untimed]
        answer = f"For {run.parameter_count:,} parameters, the state takes {text.listed(states)}; the time is unknown."
    is_unsure = any(is_noisy(time) for _, time, _ in known)
    answer += " Some times are uncertain." * is_unsure
    options = {spec.name: spec.built_in_options() for spec in run.config.optimizers}
    rows: list[Row] = [
        [
            Name(one.name),
            time_cell(time.amortized_ms),
            interval(time),
            time_cell(time.plain_ms),
            time_cell(time.refresh_ms),
            count_cell(one.period or 1),
            count_cell(own.max_preconditioner_dim) if (own := options.get(one.name)) and own.method else NONE,
            size_cell(memory.state_bytes),
        ]
        for one, time, memory in known
    ]
    rows += [[Name(one.name), text.UNKNOWN, *[NONE] * 5, size_cell(held.state_bytes)] for one, held in untimed]
    columns = ["Optimizer", "Amortized", "95% interval", "Plain", "Refresh", "Period", "Max dim", "State"]
    times = [Bar(one.name, [time.amortized_ms], [text.duration(time.amortized_ms)]) for one, time, _ in known]
    sizes = [(one.name, one.memory.state_bytes) for one in reversed(run.optimizers) if one.memory and not one.error]
    state_bars = [Bar(name, [n_bytes / 1e6], [text.size(n_bytes)]) for name, n_bytes in sizes if n_bytes]
    charts = BarChart("times", "Estimated step time", "ms a step", times), BarChart("memory", "State", "MB", state_bars)
    sections = [
        Section(
            "On one device",
            [Table("", columns, rows, expendable=("Refresh", "Plain", "Period")), *charts] * (not run.memory_only),
            is_overview=True,
        ),
        Section("Memory", memory_blocks(run), is_overview=True),
        Section(
            "Parts", parts_blocks([(one.name, one.parts) for one in reversed(run.optimizers)], not run.memory_only)
        ),
        Section("Spread over ranks", [_ranks(run)], is_overview=True),
        *(Section(Name(one.name), [_blocks(one)], in_terminal=False) for one, _, _ in reversed(known)),
        Section("Environment", [environment_table(run.environment)], in_terminal=False),
    ]
    tone = "bad" if broken or says_why else "unsure" if is_unsure else "neutral"
    points = [*(() if says_why else [*broken, *_doubts(run)]), *memory_points(run), *run.notes]
    return Report(f"Estimate: {text.code(run.config.name)}", answer, points, sections, tone)


def _doubts(run: Estimate) -> list[str]:
    doubts = []
    for one in reversed(run.optimizers):
        if one.unknown:
            what = "time" if one.memory else "memory" if run.memory_only else "cost"
            doubts.append(f"The {what} of {text.code(one.name)} is unknown: {one.unknown}.")
        doubts += [f"{text.code(one.name)}: {warning}." for warning in one.warnings]
    return doubts


def _ranks(run: Estimate) -> Table:
    rows: list[Row] = [
        [
            Name(one.name),
            count_cell(spread.ranks),
            time_cell(spread.slowest_ms),
            *map(size_cell, (spread.slowest_state_bytes, spread.largest_state_bytes, spread.gathered_bytes)),
        ]
        for one in reversed(run.optimizers)
        if (spread := one.ranks)
    ]
    columns = ["Optimizer", "Ranks", "Slowest rank", "Its state", "Largest state", "Gathered a step"]
    title = "If single blocks, not whole tensors, go to the least busy rank; gathering the updates is not timed"
    return Table(title, columns, rows)


def _blocks(one: OptimizerEstimate) -> Table:
    rows: list[Row] = [
        [
            text.shape(b.shape) + (f", in {text.code(b.part)}" if b.part else ""),
            count_cell(b.count),
            count_cell(b.measured),
            time_cell(b.amortized_ms),
            size_cell(b.state_bytes),
        ]
        for b in one.blocks
    ]
    return Table("", ["Block", "In the model", "Measured", "Amortized", "State"], rows, 10)
