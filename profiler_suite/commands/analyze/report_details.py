"""The sections of an analysis that only `--details` and the files have."""

from profiler_suite import text
from profiler_suite.commands.analyze.report_ranks import rank_blocks
from profiler_suite.report import blocks
from profiler_suite.report.blocks import Bar, BarChart, Block, Cell, Chart, Name, Paragraph, Row
from profiler_suite.report.sections import tables
from profiler_suite.report.sections.source_lines import lines_blocks
from profiler_suite.report.sections.tables import size_cell
from profiler_suite.results.analysis import Analysis, OptimizerResult
from profiler_suite.results.common import Timing
from profiler_suite.results.store import Timelines

MAX_REFRESHES = 6
_ON_RANKS = (
    "The ranks start each step together, with gradients that stand for reduced ones, so the collectives of the forward "
    "and backward pass are left out. Times are the slowest rank's, and memory is the fullest's."
)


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


def run_charts(run: Analysis, results: list[OptimizerResult]) -> list[Block]:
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


def optimizer_blocks(run: Analysis, result: OptimizerResult, timing: Timing, timelines: Timelines) -> list[Block]:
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
        *rank_blocks(result, run.optimizers.index(result)),
        *([tables.ops_table(result, top_k)] if result.ranked_ms else []),
        *lines_blocks(result, top_k),
        tables.phases_table(result),
        Paragraph("" if timing.is_busy else _several_refreshes(result, timing)),
        Paragraph(_facts(result, timing)),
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


def method_blocks(run: Analysis) -> list[Block]:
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
        _batching(run),
        Paragraph(_ON_RANKS if run.config.ranks > 1 else ""),
    ]
