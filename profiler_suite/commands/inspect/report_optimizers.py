"""The parts of a trace's report on its optimizers."""

from dataclasses import replace

from profiler_suite import text
from profiler_suite.analysis.findings.evidence import Evidence
from profiler_suite.commands.inspect.report_sections import has_steps_around_optimizers, split_blocks
from profiler_suite.commands.inspect.report_training import MINOR_SHARE
from profiler_suite.report.blocks import Block, Cell, Name, Paragraph, Row, Table
from profiler_suite.report.sections import tables
from profiler_suite.report.sections.source_lines import lines_blocks
from profiler_suite.report.sections.tables import NONE, count_cell, time_cell
from profiler_suite.results.inspection import OptimizerStep, TraceResult
from profiler_suite.trace.scopes import OPTIMIZER_STEP

MAX_OPTIMIZERS = 4
OVERLAP_RATIO = 1.05


def name_of(step: OptimizerStep) -> str:
    return step.name.removeprefix(OPTIMIZER_STEP)


def call_ms(step: OptimizerStep) -> float:
    """Return the time of an amortized call, which its findings divide."""
    if step.remainder_ms is None and step.ranked_by == "cpu":
        return step.host_ms or step.ranked_ms
    return Evidence(step).step_ms or step.ranked_ms


def cost_ms(step: OptimizerStep) -> float:
    return call_ms(step) * (step.calls_per_step or 1)


def host_share(trace: TraceResult) -> float | None:
    return _total([step.step_share for step in trace.optimizer_steps])


def _device_share(trace: TraceResult) -> float | None:
    return _total([step.device_share for step in trace.optimizer_steps])


def _total(shares: list[float | None]) -> float | None:
    return min(1.0, sum(filter(None, shares))) if shares and None not in shares else None


def is_minor(trace: TraceResult) -> bool:
    """Tell whether the optimizers are known to take little of the host's time and of the device's."""
    shares = [host_share(trace), *([_device_share(trace)] if trace.device_total_us or trace.runtime_calls else [])]
    is_small = all(share is not None and share < MINOR_SHARE for share in shares)
    return is_small and not (trace.fused_updates or trace.partial)


def optimizers_answer(trace: TraceResult) -> str:
    """Give the optimizers' share of what was recorded, on each clock."""
    steps = trace.optimizer_steps
    subject = f"{text.code(name_of(steps[0]))} takes" if len(steps) == 1 else f"{len(steps):,} optimizers take"
    whole = "the profiled steps" if has_steps_around_optimizers(trace) else "the recording"
    share = f"{text.percent(host_share(trace))} of {whole}"
    if (device_share := _device_share(trace)) is not None:
        share += f" on the host, and {text.percent(device_share)} of all device time"
    elif trace.device_total_us:
        share += " on the host"
    return f"{'Look elsewhere than the optimizer: ' * is_minor(trace)}{subject} {share}."


def optimizers_table(trace: TraceResult) -> Table:
    """Return the table of each optimizer's call. It is empty where the one optimizer's ops say it all."""
    steps = trace.optimizer_steps
    on_device = any(step.ranked_by == "device" or step.is_lower_bound for step in steps)
    is_timed = all(step.remainder_ms is not None for step in steps)
    is_once_a_step = all(step.calls_per_step in (None, 1) for step in steps)
    rows: list[Row] = [
        [
            Name(name_of(step)),
            count_cell(round(step.calls_per_step, 2)) if step.calls_per_step is not None else NONE,
            Cell(text.UNKNOWN) if step.is_lower_bound else time_cell(call_ms(step)),
            time_cell(step.host_ms or step.total_cpu_us / step.calls / 1000),
            _kernels_cell(step),
        ]
        for step in sorted(steps, key=cost_ms, reverse=True)
    ]
    title = "An amortized call" + ("" if is_timed else " under the profiler")
    if on_device and not is_timed:
        title = "An amortized call under the profiler. It lasts for its own device work and the idle time meanwhile"
    return Table(
        title,
        ["Optimizer", "Calls a step", "Lasts", "On the host", "Its kernels"],
        rows if on_device or len(steps) > 1 or not is_once_a_step else [],
        only_if={
            "Calls a step": not is_once_a_step,
            "On the host": on_device and not is_timed,
            "Its kernels": on_device,
        },
    )


def _kernels_cell(step: OptimizerStep) -> Cell:
    ms = step.ranked_ms if step.ranked_by == "device" else 0.0
    if step.is_lower_bound:
        return Cell(f"at least {text.duration(ms)}", ms) if ms else Cell(text.UNKNOWN)
    return time_cell(ms)


def refresh_paragraph(step: OptimizerStep) -> Paragraph:
    clock = " on the device" if step.ranked_by == "device" else ""
    kinds = [
        f"a {kind} step takes {text.duration(ms)}{clock}"
        for kind, ms in (("plain", step.plain_ms), ("refresh", step.refresh_ms))
        if ms is not None and step.refresh_ms is not None
    ]
    return Paragraph(" ".join(map(tables.sentence, filter(None, (", and ".join(kinds), step.period_note)))))


def ops_table(step: OptimizerStep, top_k: int) -> Table:
    table = tables.ops_table(step, top_k)
    title = table.title.replace("amortized step", "amortized call")
    if step.ranked_by == "device" and step.remainder_ms is None and step.ranked_ms > OVERLAP_RATIO * call_ms(step):
        title += f". Its kernels overlap, so it lasts only {text.duration(call_ms(step))}"
    return replace(table, title=title, only_if={})


def optimizer_blocks(step: OptimizerStep, top_k: int) -> list[Block]:
    ops = ops_table(step, top_k)
    return [refresh_paragraph(step), ops, *lines_blocks(step, top_k), tables.phases_table(step), *split_blocks(step)]
