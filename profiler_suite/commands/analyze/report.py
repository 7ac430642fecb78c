"""The report of `analyze`."""

from profiler_suite import text
from profiler_suite.analysis.findings.settings import as_yaml
from profiler_suite.report import blocks
from profiler_suite.report.blocks import Bar, BarChart, Block, Cell, Chart, Code, Name, Paragraph, Report, Row, Section
from profiler_suite.report.sections import tables as common
from profiler_suite.report.sections.finding_list import Owned, cause_sentence, findings_block
from profiler_suite.report.sections.results_check import results_cell, results_phrase
from profiler_suite.report.sections.source_lines import lines_blocks
from profiler_suite.report.sections.split_parts import parts_blocks
from profiler_suite.report.sections.tables import NONE, share_cell, size_cell, time_cell
from profiler_suite.results.analysis import Analysis, OptimizerResult, Trial
from profiler_suite.results.common import Timing
from profiler_suite.results.store import Timelines

Measured = list[tuple[OptimizerResult, Timing]]
MAX_REFRESHES = 6


def analysis_report(run: Analysis, timelines: Timelines) -> Report:
    measured = sorted(((o, o.time) for o in run.optimizers if o.time), key=lambda pair: pair[1].amortized_ms)
    broken = [result for result in run.optimizers if result.time is None]
    points = [
        f"{text.code(result.name)} {_cost(measured, timing)} {cause_sentence(result, result.findings)}"
        for result, timing in reversed(measured)
    ]
    points += [f"{text.code(r.name)} {'failed' if r.status == 'failed' else 'is invalid'}: {r.error}" for r in broken]
    if run.interrupted:
        points.insert(0, "The run was interrupted; this is what had been measured.")
    if not run.took_turns:
        or_mode = ", or the GPU takes one process at a time" * (run.environment.device != "cpu")
        points.append(
            f"The optimizers did not fit in memory together{or_mode}, so they ran one after another, not in turns."
        )
    if with_tf32 := [text.code(result.name) for result in run.optimizers if result.tf32]:
        points.append(
            f"Products of float32 ran in TF32, and are held against its ceiling, in {text.listed(with_tf32)}."
        )
    points += run.notes
    phases = common.phase_chart([(result.name, timing.amortized_ms, result) for result, timing in measured])
    sections = [
        Section("Findings", [findings_block([Owned(o.name, o.findings, o.lines) for o in run.optimizers])]),
        Section("Measured advice", _advice(run), is_overview=True),
        Section("Comparison", [_summary(run, measured), _batching(run), phases], is_overview=True),
        Section("Parts", parts_blocks([(result.name, result.parts) for result, _ in measured])),
        *(Section(Name(result.name), _details(run, result, timing, timelines)) for result, timing in measured[::-1]),
        Section("Over the run", _detail_charts(run, measured), in_terminal=False),
        Section("Environment", [common.environment_table(run.environment, run.ceilings)], in_terminal=False),
        Section("Method", _method(run), in_terminal=False),
    ]
    title = f"Optimizer step cost: {text.code(run.config.name)}"
    return Report(title, _answer(run, measured), points, sections, "bad" if broken else "neutral")


def _answer(run: Analysis, measured: Measured) -> str:
    if not measured:
        return "No optimizer could be measured."
    (cheapest, least) = measured[0]
    (costliest, most) = measured[-1]
    elements, tensors = sum(p.elements for p in run.parameters), sum(p.count for p in run.parameters)
    setting = f"On {elements:,} parameters in {text.plural(tensors, 'tensor')} ({run.environment.device}), a step"
    first = f"{text.duration(least.amortized_ms)} with {text.code(cheapest.name)}"
    if len(measured) == 1:
        return f"{setting} takes {first}."
    return f"{setting} takes from {first} to {text.duration(most.amortized_ms)} with {text.code(costliest.name)}."


def _cost(measured: Measured, timing: Timing) -> str:
    least = measured[0][1]
    cost = f"takes {text.duration(timing.amortized_ms)}"
    if timing is least:
        return f"{cost}, the cheapest." if len(measured) > 1 else f"{cost}."
    doubt = ", within the noise" if timing.amortized_ci_ms[0] <= least.amortized_ci_ms[1] else ""
    return f"{cost}, {text.times(timing.amortized_ms / least.amortized_ms)} the cheapest{doubt}."


def _summary(run: Analysis, measured: Measured) -> blocks.Table:
    columns = ["Optimizer", "Amortized", "95% interval", "Plain", "Refresh", "Period", "State", "Peak"]
    has_model = any(result.training_step_share is not None for result, _ in measured)
    on_gpu = run.environment.device != "cpu"
    rows: list[Row] = [
        [
            Name(result.name),
            time_cell(timing.amortized_ms),
            Cell(common.interval(timing), timing.amortized_ci_ms[0]),
            time_cell(timing.plain_ms),
            time_cell(timing.refresh_ms),
            common.count_cell(result.period or 1),
            size_cell(result.memory.state_bytes if result.memory else None),
            size_cell(result.memory.peak_bytes if result.memory else None),
            *([share_cell(result.training_step_share)] if has_model else []),
            *([share_cell(result.gpu_utilization)] if on_gpu else []),
        ]
        for result, timing in measured
    ]
    rows += [[Name(result.name), result.status] for result in run.optimizers if result.time is None]
    columns += ["Of training step"] * has_model + ["GPU busy"] * on_gpu
    return blocks.Table("", columns, rows, expendable=common.TIMES_EXPENDABLE)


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


def _detail_charts(run: Analysis, measured: Measured) -> list[Block]:
    steps = [
        blocks.Series(r.name, *common.thinned(list(enumerate((s.ms for turn in r.turns for s in turn.samples), 1))))
        for r, _ in measured
    ]
    sizes = [(r.name, [r.memory.state_bytes, r.memory.peak_bytes or 0]) for r, _ in measured if r.memory]
    memory = [Bar(name, [n / 1e6 for n in both], [text.size(n) for n in both]) for name, both in sizes if any(both)]
    return [
        Chart("steps", "Every timed step; the spikes are refreshes", "timed step", "ms", steps, linear_x=True),
        BarChart("memory", "The optimizer's memory", "MB", memory, ["state", "peak"]),
        common.roofline_chart([(r.name, r.ops) for r, _ in measured], run.ceilings, run.parameters[0].dtype),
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
        *(Paragraph(common.sentence(warning), warning=True) for warning in result.warnings),
        Paragraph(_several_refreshes(result, timing)),
        Paragraph(_facts(result, timing), in_terminal=result.batch_blocks is None),
        common.phases_table(result),
        common.ops_table(result, top_k),
        *lines_blocks(result, top_k),
        blocks.Table(f"Costliest parameters, attributed {basis}", columns, parameters, top_k, in_terminal=False),
        blocks.Timelines(timelines.get(result.name, [])),
    ]


def _several_refreshes(result: OptimizerResult, timing: Timing) -> str:
    if len(result.refreshes) < 2:
        return ""
    each = [
        f"{text.duration(one.extra_ms)} every {one.period:,} steps{'' if one.regular else ' on average'}"
        + (f" in {text.code(one.part)}" if one.part else "")
        for one in result.refreshes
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
        watched = f"{schedule.watched_steps:,} steps were watched"
        if schedule.source == "stated":
            facts.append(f"The period of {schedule.period} was stated; {watched} to find where the refresh falls.")
        elif schedule.period == 1:
            facts.append(f"{watched} and all were alike; a longer period would be missed, so state it as `period:`.")
        elif schedule.regular:
            facts.append(
                f"{watched}: it refreshes where the step number modulo {schedule.period} is {schedule.offset}."
            )
        else:
            share = text.percent(schedule.refresh_share)
            facts.append(f"{watched}: its refreshes are irregular, and are weighted as observed, at {share} of steps.")
    steps = sum(len(turn.samples) for turn in result.turns)
    total = text.duration(1000 * (timing.total_s or 0))
    facts.append(f"{steps:,} steps were timed in {len(result.turns)} rounds, {total} in all.")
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
            results_cell(trial) if _was_compared(trial) else "changed" if trial.changes_results else "the same",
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


def _was_compared(trial: Trial) -> bool:
    """A run stored by the first release has only what its settings were expected to do."""
    return bool(trial.same_results is not None or trial.results_note or trial.error)


def _how_ops_were_timed(run: Analysis) -> str:
    if all(result.remainder_ms is None for result in run.optimizers):
        return "Ops and phases come from a second pass of a few steps under `torch.profiler`, weighted the same way."
    if run.environment.device != "cpu":
        return "Ops, phases and lines are the times of their kernels under `torch.profiler`, weighted the same way."
    return (
        "Ops, phases and lines come from other steps between the timed ones, under `torch.profiler` or a line tracer. "
        "The cost of each recorded event is removed, and what differs from the timed step after that is spread evenly, "
        "if noise can explain it. The timelines are of steps under the profiler."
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
            "Amortized time is ((period − 1) × plain + refresh) / period, from medians over rounds; the interval is "
            "that of the median round. A built-in's step counter is moved on to each refresh, so the step plot shows "
            "refreshes closer together than they are."
        ),
        Paragraph(
            f"{_how_ops_were_timed(run)} "
            "Peak memory is state, work buffers and temporaries, without parameters and gradients. "
            "A rate marked ≈ rests on a textbook count or an assumed dtype."
        ),
    ]
