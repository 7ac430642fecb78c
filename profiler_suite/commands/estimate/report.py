"""The report of `estimate`."""

from profiler_suite import text
from profiler_suite.analysis.findings.guards import is_noisy
from profiler_suite.commands.estimate.fit_report import first_to_last, memory_answer, memory_blocks, memory_points
from profiler_suite.report.blocks import Bar, BarChart, Block, Name, Report, Row, Section, Table
from profiler_suite.report.sections import tables
from profiler_suite.report.sections.split_parts import parts_blocks
from profiler_suite.report.sections.tables import NONE, count_cell, sentence, size_cell, time_cell
from profiler_suite.results.common import Memory, Timing
from profiler_suite.results.estimate import Estimate, OptimizerEstimate

SHOWN_BLOCKS = 10

Timed = list[tuple[OptimizerEstimate, Timing, Memory]]  # the cheapest first
Untimed = list[tuple[OptimizerEstimate, Memory]]


def estimate_report(run: Estimate) -> Report:
    """Return the report: time and state on one device, and then a rank's memory."""
    timed = [(row, row.time, row.memory) for row in reversed(run.optimizers) if row.time and row.memory]
    untimed = [(row, row.memory) for row in run.optimizers if row.memory and not row.time and not row.error]
    parts = [(optimizer.name, optimizer.parts) for optimizer in reversed(run.optimizers)]
    sections = [
        Section("On one device", [] if run.memory_only else _on_one_device(run, timed, untimed), is_overview=True),
        Section("Memory", memory_blocks(run), is_overview=True),
        Section("Parts", parts_blocks(parts, with_times=not run.memory_only)),
        Section("Spread over ranks", [_ranks(run)], is_overview=True),
        *(Section(Name(optimizer.name), [_blocks(optimizer)], in_terminal=False) for optimizer, _, _ in timed[::-1]),
        Section("Environment", [tables.environment_table(run.environment)], in_terminal=False),
    ]
    answer = _answer(run, timed, untimed)
    points = [f"{text.code(row.name)} could not be estimated: {row.error}" for row in run.optimizers if row.error]
    tone = "bad" if points else "neutral"
    points += _caveats(run)
    reasons = {optimizer.error or optimizer.unknown for optimizer in run.optimizers} - {None}
    if len(reasons) == 1 and not any(optimizer.memory for optimizer in run.optimizers):
        answer = f"Nothing could be estimated: {reasons.pop()}."
        points = []
        tone = "bad"
    if any(is_noisy(time) for _, time, _ in timed):
        answer += " Some times are uncertain."
        tone = "unsure" if tone == "neutral" else tone
    points += memory_points(run) + run.notes
    return Report(f"Estimate: {text.code(run.config.name)}", answer, points, sections, tone)


def _answer(run: Estimate, timed: Timed, untimed: Untimed) -> str:
    on_memory = memory_answer(run)
    if timed:
        costs = [
            f"{text.duration(time.amortized_ms)} and {text.size(size.state_bytes)} of state with {text.code(row.name)}"
            for row, time, size in timed
        ]
        answer = f"For {run.parameter_count:,} parameters, an estimated step needs {first_to_last(costs)}."
        if not on_memory:
            return answer
        # A verdict that was asked for comes first.
        return f"{sentence(on_memory)} {answer}" if run.device_memory_bytes else f"{answer} {sentence(on_memory)}"
    if on_memory:
        return sentence(on_memory) + ("" if run.memory_only else " The time is unknown.")
    if states := [f"{text.size(memory.state_bytes)} with {text.code(row.name)}" for row, memory in untimed]:
        return f"For {run.parameter_count:,} parameters, the state takes {text.listed(states)}; the time is unknown."
    return "Nothing could be estimated."


def _on_one_device(run: Estimate, timed: Timed, untimed: Untimed) -> list[Block]:
    options = {spec.name: spec.built_in_options() for spec in run.config.optimizers}
    max_dims = {
        name: built_in.max_preconditioner_dim for name, built_in in options.items() if built_in and built_in.method
    }
    rows: list[Row] = [
        [
            Name(optimizer.name),
            time_cell(time.amortized_ms),
            tables.interval(time),
            time_cell(time.plain_ms),
            time_cell(time.refresh_ms),
            count_cell(optimizer.period or 1),
            count_cell(max_dims[optimizer.name]) if optimizer.name in max_dims else NONE,
            size_cell(memory.state_bytes),
        ]
        for optimizer, time, memory in timed
    ]
    rows += [[Name(row.name), text.UNKNOWN, *[NONE] * 5, size_cell(memory.state_bytes)] for row, memory in untimed]
    columns = ["Optimizer", "Amortized", "95% interval", "Plain", "Refresh", "Period", "Max dim", "State"]
    times = [Bar(row.name, [time.amortized_ms], [text.duration(time.amortized_ms)]) for row, time, _ in timed]
    sizes = [(row.name, row.memory.state_bytes) for row in reversed(run.optimizers) if row.memory and not row.error]
    states = [Bar(name, [n_bytes / 1e6], [text.size(n_bytes)]) for name, n_bytes in sizes if n_bytes]
    return [
        Table("", columns, rows, expendable=("Refresh", "Plain", "Period")),
        BarChart("times", "Estimated step time", "ms a step", times),
        BarChart("memory", "State", "MB", states),
    ]


def _caveats(run: Estimate) -> list[str]:
    caveats = []
    for optimizer in reversed(run.optimizers):
        if optimizer.unknown:
            what = "time" if optimizer.memory else "memory" if run.memory_only else "cost"
            caveats.append(f"The {what} of {text.code(optimizer.name)} is unknown: {optimizer.unknown}.")
        caveats += [f"{text.code(optimizer.name)}: {warning}." for warning in optimizer.warnings]
    return caveats


def _ranks(run: Estimate) -> Table:
    rows: list[Row] = [
        [
            Name(optimizer.name),
            count_cell(spread.ranks),
            time_cell(spread.slowest_ms),
            *map(size_cell, (spread.slowest_state_bytes, spread.largest_state_bytes, spread.gathered_bytes)),
        ]
        for optimizer in reversed(run.optimizers)
        if (spread := optimizer.ranks)
    ]
    columns = ["Optimizer", "Ranks", "Slowest rank", "Its state", "Largest state", "Gathered a step"]
    title = "If single blocks, not whole tensors, go to the least busy rank; gathering the updates is not timed"
    return Table(title, columns, rows)


def _blocks(optimizer: OptimizerEstimate) -> Table:
    rows: list[Row] = [
        [
            text.shape(block.shape) + (f", in {text.code(block.part)}" if block.part else ""),
            count_cell(block.count),
            count_cell(block.measured),
            time_cell(block.amortized_ms),
            size_cell(block.state_bytes),
        ]
        for block in optimizer.blocks
    ]
    return Table("", ["Block", "In the model", "Measured", "Amortized", "State"], rows, SHOWN_BLOCKS)
