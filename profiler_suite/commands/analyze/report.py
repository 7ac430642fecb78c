"""How the result of `analyze` is shown: its report and its flat rows."""

from collections.abc import Iterator

from profiler_suite import text
from profiler_suite.analysis.findings.diagnose import main_finding
from profiler_suite.analysis.findings.guards import BUSY_MACHINE, busy_times
from profiler_suite.analysis.findings.settings import as_yaml
from profiler_suite.analysis.ratios import is_within_noise
from profiler_suite.commands.analyze.tensorboard_runs import tensorboard_runs, texts_by_optimizer
from profiler_suite.report import blocks
from profiler_suite.report.blocks import Bar, BarChart, Block, Cell, Chart, Code, Name, Paragraph, Report, Row, Section
from profiler_suite.report.presentation import File, Presentation, Record, Rendering, cost_fields, fields
from profiler_suite.report.sections import tables
from profiler_suite.report.sections.finding_list import FindingGroup, finding_sentence, findings_block
from profiler_suite.report.sections.source_lines import lines_blocks
from profiler_suite.report.sections.tables import NONE, results_cell, results_phrase, share_cell, size_cell, time_cell
from profiler_suite.results.analysis import Analysis, OptimizerResult
from profiler_suite.results.common import Timing
from profiler_suite.results.store import Timelines

TimedResults = list[tuple[OptimizerResult, Timing]]
MAX_REFRESHES = 6
COSTLY_FIRST_STEP_MS = 25  # any optimizer takes a while to make its state
COSTLY_FIRST_STEP_RATIO = 50


def analysis_report(run: Analysis, timelines: Timelines) -> Report:
    measured = [(result, result.time) for result in run.optimizers if result.time]
    order = [spec.name for spec in run.config.optimizers]
    measured.sort(key=lambda pair: (1, order.index(pair[0].name)) if pair[1].is_busy else (0, pair[1].amortized_ms))
    ranked = [(result, timing) for result, timing in measured if not timing.is_busy]
    broken = [result for result in run.optimizers if result.time is None]
    points = [f"{text.code(result.name)} {_cost(ranked, timing)} {_cause(result)}" for result, timing in ranked[::-1]]
    points += [f"{text.code(result.name)} {tables.failure(result.status, result.error)}" for result in broken]
    if run.interrupted:
        points.insert(0, "The run was interrupted; this is what had been measured.")
    if not run.took_turns:
        or_mode = ", or the GPU takes one process at a time" if run.environment.device != "cpu" else ""
        points.append(
            f"The optimizers did not fit in memory together{or_mode}, so they ran one after another, not in turns."
        )
    if with_tf32 := [text.code(result.name) for result in run.optimizers if result.tf32]:
        points.append(
            f"Products of float32 ran in TF32, and are held against its ceiling, in {text.listed(with_tf32)}."
        )
    points += run.notes
    phases = tables.phase_chart([(result.name, timing.amortized_ms, result) for result, timing in ranked])
    findings = [
        FindingGroup(result.name, [found for found in result.findings if found.id != BUSY_MACHINE], result.lines)
        for result in run.optimizers
    ]
    sections = [
        Section("Findings", [findings_block(findings)]),
        Section("Measured advice", _advice(run)),
        Section("Comparison", [_summary(run, measured), _batching(run), phases]),
        Section("Parts", tables.parts_blocks([(result.name, result.parts) for result, _ in measured])),
        *(Section(Name(result.name), _details(run, result, timing, timelines)) for result, timing in measured[::-1]),
        Section("Over the run", _detail_charts(run, [result for result, _ in measured])),
        Section("Environment", [tables.environment_table(run.environment, run.ceilings)]),
        Section("Method", _method(run)),
    ]
    title = f"Optimizer step cost: {text.code(run.config.name)}"
    if busy := busy_times((timing for _, timing in measured), run.environment.threads):
        withheld = "So causes and rankings are left out" + (" where that happened." if ranked else ".")
        return Report(title, tables.busy_answer(busy, withheld), points, sections, "bad" if broken else "unsure")
    return Report(title, _answer(run, measured), points, sections, "bad" if broken else "neutral")


def _answer(run: Analysis, measured: TimedResults) -> str:
    if not measured:
        return "No optimizer could be measured."
    cheapest, least = measured[0]
    costliest, most = measured[-1]
    elements = sum(parameter.elements for parameter in run.parameters)
    tensors = sum(parameter.count for parameter in run.parameters)
    setting = f"On {elements:,} parameters in {text.plural(tensors, 'tensor')} ({run.environment.device}), a step"
    first = f"{text.duration(least.amortized_ms)} with {text.code(cheapest.name)}"
    if len(measured) == 1:
        return f"{setting} takes {first}."
    return f"{setting} takes from {first} to {text.duration(most.amortized_ms)} with {text.code(costliest.name)}."


def _cost(ranked: TimedResults, timing: Timing) -> str:
    least = ranked[0][1]
    cost = f"takes {text.duration(timing.amortized_ms)}"
    if timing is least:
        return f"{cost}, the cheapest." if len(ranked) > 1 else f"{cost}."
    caveat = ", within the noise" if is_within_noise(timing, least) else ""
    return f"{cost}, {text.times(timing.amortized_ms / least.amortized_ms)} the cheapest{caveat}."


def _cause(result: OptimizerResult) -> str:
    if result.findings and result.findings[0].id == BUSY_MACHINE:
        return tables.busy_answer(result.findings[0])
    if (main := main_finding(result.findings)) is None:
        return "Its bottleneck is unknown: there is no profile of its ops."
    caveats = [finding.message for finding in result.findings if finding.id == "drift"]
    timing = result.time
    if timing and (timing.first_step_ms or 0) > max(
        COSTLY_FIRST_STEP_MS, COSTLY_FIRST_STEP_RATIO * timing.amortized_ms
    ):
        caveats.append(f"Its first step takes {text.duration(timing.first_step_ms)}, which these figures leave out.")
    caveats += ["Its profile does not match its timed step."] if result.is_unreconciled else []
    return " ".join([finding_sentence(main), *caveats])


def _summary(run: Analysis, measured: TimedResults) -> blocks.Table:
    columns = ["Optimizer", "Amortized", "95% interval", "Plain", "Refresh", "Period", "State", "Peak"]
    rows: list[Row] = [
        [
            Name(result.name),
            *_time_cells(timing),
            _period_cell(result),
            size_cell(result.memory.state_bytes if result.memory else None),
            size_cell(result.memory.peak_bytes if result.memory else None),
            NONE if timing.is_busy else share_cell(result.training_step_share),
            share_cell(result.gpu_utilization),
        ]
        for result, timing in measured
    ]
    rows += [[Name(result.name), result.status] for result in run.optimizers if result.time is None]
    optional = {
        "Of training step": any(result.training_step_share is not None for result, _ in measured),
        "GPU busy": run.environment.device != "cpu",
    }
    expendable = "Period", "95% interval", "Peak", "Of training step"
    return blocks.Table("", [*columns, *optional], rows, expendable=expendable, only_if=optional)


def _time_cells(timing: Timing) -> Row:
    if timing.is_busy:
        return [f"under {text.duration(timing.amortized_ms)}", "busy machine", NONE, NONE]
    interval = Cell(tables.interval(timing), timing.amortized_ci_ms[0])
    return [time_cell(timing.amortized_ms), interval, time_cell(timing.plain_ms), time_cell(timing.refresh_ms)]


def _period_cell(result: OptimizerResult) -> Cell:
    if result.schedule and not result.schedule.regular:
        return Cell(f"none; {text.percent(result.schedule.refresh_share)} of steps", result.period)
    return tables.count_cell(result.period or 1)


def _batching(run: Analysis) -> Paragraph:
    built_in = [result for result in run.optimizers if result.batch_blocks is not None]
    batched = [text.code(result.name) for result in built_in if result.batch_blocks]
    if not batched:
        return Paragraph("Blocks are processed one at a time (`batch_blocks: false`)." if built_in else "")
    whose = "the built-ins" if len(batched) == len(built_in) else ", ".join(batched)
    return Paragraph(
        f"Blocks of equal shape are stacked and batched in {whose} (`batch_blocks: true`). "
        "Most Shampoo implementations loop over blocks, and cost more on small ones."
    )


def _detail_charts(run: Analysis, results: list[OptimizerResult]) -> list[Block]:
    steps = []
    memory = []
    for result in results:
        times_ms = (sample.ms for turn in result.turns for sample in turn.samples)
        steps.append(blocks.Series(result.name, *tables.thinned(list(enumerate(times_ms, 1)))))
        if result.memory and any(sizes := [result.memory.state_bytes, result.memory.peak_bytes or 0]):
            memory.append(Bar(result.name, [size / 1e6 for size in sizes], list(map(text.size, sizes))))
    return [
        Chart("steps", "Every timed step; the spikes are refreshes", "timed step", "ms", steps, linear_x=True),
        BarChart("memory", "The optimizer's memory", "MB", memory, ["state", "peak"]),
        tables.roofline_chart([(result.name, result.ops) for result in results], run.ceilings, run.parameters[0].dtype),
    ]


def _details(run: Analysis, result: OptimizerResult, timing: Timing, timelines: Timelines) -> list[Block]:
    top_k = run.config.top_k
    parameters: list[Row] = [
        [
            Name(cost.name),
            text.shape(cost.shape) + (f", {cost.count:,} of them" if cost.count > 1 else ""),
            Cell(text.duration(cost.ms), cost.ms),
            size_cell(cost.state_bytes),
        ]
        for cost in result.parameters
        if cost.ms is not None or cost.state_bytes is not None
    ]
    basis = "by blocks" if result.block_ms else "by matching shapes"
    if result.block_ms and len(result.parts) > 1:
        basis = "by blocks in a built-in, and otherwise by matching shapes"
    columns = ["Parameter", "Shape", "Time", "State"]
    return [
        *(Paragraph(tables.sentence(warning), warning=True) for warning in result.warnings),
        Paragraph("" if timing.is_busy else _several_refreshes(result, timing)),
        Paragraph(_facts(result, timing)),
        tables.phases_table(result),
        *([tables.ops_table(result, top_k)] if result.ranked_ms else []),
        *lines_blocks(result, top_k),
        blocks.Table(f"Costliest parameters, attributed {basis}", columns, parameters, top_k),
        blocks.Timelines(timelines.get(result.name, [])),
    ]


def _several_refreshes(result: OptimizerResult, timing: Timing) -> str:
    if len(result.refreshes) < 2:
        return ""
    each = [
        f"{text.duration(refresh.extra_ms)} every {refresh.period:,} steps{'' if refresh.regular else ' on average'}"
        + (f" in {text.code(refresh.part)}" if refresh.part else "")
        for refresh in result.refreshes
    ]
    return (
        f"It has {len(each)} refreshes, each weighted by its own period. To a plain step of "
        f"{text.duration(timing.plain_ms)} they add {text.listed(each, MAX_REFRESHES)}. "
        "Its period and refresh time are those of the one that costs most."
    )


def _facts(result: OptimizerResult, timing: Timing) -> str:
    facts = []
    schedule = result.schedule
    if schedule and schedule.source != "options":
        watched = f"It was watched up to step {schedule.watched_steps:,}"
        if schedule.source == "stated":
            facts.append(f"The period of {schedule.period} was stated. {watched}, to find its refresh.")
        elif schedule.period == 1:
            facts.append(
                f"{watched}, and all steps were alike; a longer period would be missed, so state it as `period:`."
            )
        elif schedule.regular:
            facts.append(
                f"{watched}: it refreshes where the step number modulo {schedule.period} is {schedule.offset}."
            )
        else:
            share = text.percent(schedule.refresh_share)
            facts.append(f"{watched}: its refreshes are irregular, and are weighted as observed, at {share} of steps.")
    samples = [sample for turn in result.turns for sample in turn.samples]
    total = text.duration(1000 * (timing.total_s or 0))
    facts.append(f"{len(samples):,} steps were timed in {len(result.turns)} rounds, {total} in all.")
    if waited := sum(sample.is_disturbed for sample in samples):
        facts.append(f"{waited:,} of them waited for a core.")
    facts.append(f"The first step took {text.duration(timing.first_step_ms)}.")
    if timing.startup_ms:
        facts.append(f"Start-up and compilation took {text.duration(timing.startup_ms)}, kept out of the figures.")
    if result.forward_backward_ms is not None:
        facts.append(f"Forward and backward take {text.duration(result.forward_backward_ms)}.")
    if result.profiler_overhead is not None:
        facts.append(f"Under the profiler a step takes {text.times(result.profiler_overhead)} as long.")
    return " ".join(facts)


def _advice(run: Analysis) -> list[Block]:
    def change(n_bytes: int | None) -> Cell:
        return Cell(("+" if n_bytes and n_bytes > 0 else "") + text.size(n_bytes), n_bytes)

    trials = [(result.name, trial) for result in run.optimizers for trial in result.trials]
    rows: list[Row] = [
        [
            Name(name),
            Name(as_yaml(trial.settings) + (f" ({trial.part})" if trial.part else "")),
            trial.outcome,
            Cell(text.times(trial.speedup), trial.speedup),
            " to ".join(map(text.times, trial.speedup_ci)) if trial.speedup_ci else NONE,
            change(trial.state_bytes_change),
            change(trial.peak_bytes_change),
            results_cell(trial),
        ]
        for name, trial in trials
    ]
    columns = ["Optimizer", "Setting", "Outcome", "Speedup", "Interval", "State", "Peak", "Results"]
    advice: list[Block] = [
        blocks.Table("Each remedy, in turns with the original", columns, rows, expendable=("Peak", "State", "Interval"))
    ]
    for name, trial in trials:
        setting = text.code(as_yaml(trial.settings))
        if trial.error:
            advice.append(Paragraph(f"{text.code(name)} with {setting} failed: {trial.error}"))
        elif trial.outcome == "helped":
            lead = f"For {text.times(trial.speedup)} on {text.code(name)}, with {setting}, paste:"
            advice += [Paragraph(lead), Code(trial.config_lines)]
            if phrase := results_phrase(trial):
                advice.append(Paragraph(f"With these lines, {phrase}."))
    return advice


def _how_ops_were_timed(run: Analysis) -> str:
    if run.environment.device != "cpu":
        return "Ops, phases and lines are the times of their kernels under `torch.profiler`, weighted the same way. "
    if all(result.remainder_ms is None for result in run.optimizers):  # as when none could be profiled
        return ""
    return (
        "Ops, phases and lines come from other steps between the timed ones, under `torch.profiler` or a line tracer. "
        "The cost of each recorded event is removed, and what differs from the timed step after that is spread evenly, "
        "if noise can explain it. The timelines are of steps under the profiler. "
    )


def _method(run: Analysis) -> list[Block]:
    measure = run.config.measure
    order = "They took turns, in alternating order" if run.took_turns else "They ran one after another"
    cache = f"Caches were flushed before each step, by reading {text.size(2 * run.environment.cache_bytes)}. "
    return [
        Paragraph(
            f"Each optimizer ran in its own process, from the same parameters and data. {order}. "
            f"Only `step()` was timed, with no profiler. {cache if measure.cache == 'cold' else ''}"
            f"A step is stopped after {measure.timeout_s:g} s (`measure.timeout_s`)."
        ),
        Paragraph(
            "Amortized time is ((period − 1) × plain + refresh) / period, from medians over rounds. A built-in's step "
            "counter is moved on to each refresh, so the step plot shows refreshes closer together than they are."
        ),
        Paragraph(
            f"{_how_ops_were_timed(run)}"
            "Peak memory is state, work buffers and temporaries, without parameters and gradients. "
            "A rate marked ≈ rests on a textbook count or an assumed dtype."
        ),
    ]


def _records(run: Analysis) -> list[Record]:
    return [
        fields(result, "name", "status", "period")
        | cost_fields(result.time, result.memory)
        | fields(result, "training_step_share", "gpu_utilization", "error")
        for result in run.optimizers
    ]


def _extra_files(run: Analysis, rendering: Rendering) -> Iterator[File]:
    texts = texts_by_optimizer(run, rendering.report)
    return tensorboard_runs(run, texts, rendering.traces, defers_large_traces=rendering.is_new)


def _set_top_k(run: Analysis, top_k: int) -> None:
    run.config.top_k = top_k


PRESENTATION = Presentation(analysis_report, _records, _extra_files, set_top_k=_set_top_k)
