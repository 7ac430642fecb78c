"""The parts of a trace's report that only some traces have: a device, fused updates and collectives."""

import statistics

from profiler_suite import text
from profiler_suite.analysis.events.places import ELSEWHERE
from profiler_suite.analysis.findings.device_idle import CAUSES
from profiler_suite.report.blocks import Block, Cell, Name, Row, Table
from profiler_suite.report.sections.source_lines import short_place
from profiler_suite.report.sections.tables import NONE, count_cell, share_cell, size_cell, time_cell, time_us_cell
from profiler_suite.results.inspection import (
    Collective,
    Cost,
    IdleSource,
    IdleTime,
    MeanStep,
    OptimizerStep,
    TraceResult,
)
from profiler_suite.text import duration_us

SHOWN_SOURCES = 3
SHOWN_CAUSES = 2
MIN_PART_SHARE = 0.02
MIN_SOURCE_SHARE = 0.01
OVERLAPPING_RATIO = 1.05


def _source(source: IdleSource) -> str:
    words = [text.code(source.op)] if source.op else []
    if not source.op or source.place != ELSEWHERE:
        words.append(f"in {source.place}")
    return " ".join(words) + (f", {text.code(short_place(source.location))}" if source.location else "")


def _cause(idle: IdleTime) -> str:
    return CAUSES[idle.cause][0].removeprefix("a ").removeprefix("an ")


def _figures(trace: TraceResult) -> MeanStep:
    """Return the mean step; or where there is none, the whole recording, with `steps` at 0."""
    if trace.mean_step:
        return trace.mean_step
    on_device = bool(trace.device_total_us)
    ops = [
        Cost(name=op.name, calls=op.calls, us=op.self_device_us if on_device else op.self_cpu_us)
        for op in trace.ops + ([] if on_device else trace.runtime_calls)
    ]
    return MeanStep(
        steps=0,
        us=trace.span_us,
        device_busy_us=trace.device_busy_us,
        device_idle_us=trace.device_idle_us,
        device_total_us=trace.device_total_us,
        unattributed_device_us=trace.unattributed_device_us,
        communication_us=trace.communication_us,
        exposed_communication_us=trace.exposed_communication_us,
        idle_causes=trace.idle_causes,
        collective=None,
        kernel=None,
        op=max((op for op in ops if op.us), key=lambda op: op.us, default=None),
    )


def _whole(step: MeanStep) -> str:
    return f"{'a profiled step' if step.steps else 'the whole recording'} of {duration_us(step.us)}"


def per(has_steps: object) -> str:
    return "a step" if has_steps else "in the whole recording"


def _summed(step: MeanStep, us: float) -> str:
    """Give a sum of kernels' times, which is too low if the trace lacks some."""
    lacks_kernels = any(idle.cause == "missing_kernels" for idle in step.idle_causes)
    return f"{'at least ' * lacks_kernels}{duration_us(us)} {per(step.steps)}"


def fused_points(trace: TraceResult) -> list[str]:
    """Name the updates that run inside the backward pass, and add them to the optimizers' calls."""
    if not (updates := trace.fused_updates):
        return []
    on_device = bool(trace.device_total_us)
    clock = f"{per(trace.mean_step)} on the {'device' if on_device else 'host'}"
    ms = sum(update.ms for update in updates)
    names = text.listed([text.code(update.name) for update in updates])
    point = f"{names} {'is' if len(updates) == 1 else 'are'} fused into the backward pass, for {text.duration(ms)} "
    with_gradients = any(update.with_gradients for update in updates)
    point += f"{clock}{', with the gradients that it computes' * with_gradients}."
    if trace.optimizer_steps and not trace.training:
        for step in trace.optimizer_steps:
            calls = step.calls if step.calls_per_step is None else step.calls_per_step
            ms += calls * step.ranked_ms * (on_device == (step.ranked_by == "device"))
        point += f" All optimizers together take {'up to ' * with_gradients}{text.duration(ms)} {clock}."
    return [point]


def device_points(trace: TraceResult) -> list[str]:
    """Say whether the device is kept busy."""
    step = _figures(trace)
    if not (step.device_total_us and step.device_busy_us):
        return []
    subject = f"The {len(trace.devices)} devices are" if len(trace.devices) > 1 else "The device is"
    busy = step.device_busy_us / (step.device_busy_us + step.device_idle_us)
    return [f"{subject} {'busy' if busy > 0.5 else 'idle'} for {text.percent(max(busy, 1 - busy))} of {_whole(step)}."]


def has_steps_around_optimizers(trace: TraceResult) -> bool:
    """Tell whether the optimizers' shares are of the marked steps, and not of the whole recording."""
    return bool(trace.steps) and all(step.calls_per_step != 0 for step in trace.optimizer_steps)


def step_table(trace: TraceResult, with_causes: bool = False) -> Table:
    """Divide the device's time into busy and idle, or with no device the host's time."""
    step = _figures(trace)
    parts, whole_us = [], step.us
    title = f"The time in {_whole(step)}"
    exposed = "communication that compute does not hide", step.exposed_communication_us
    if step.device_total_us:
        whole_us = step.device_busy_us + step.device_idle_us
        clock = f"The time of {len(trace.devices)} devices, added up," if trace.devices[1:] else "The device's time"
        title = f"{clock} in {_whole(step)}"
        hidden = "communication that compute hides", step.communication_us - step.exposed_communication_us
        busy = [exposed, hidden, ("kernels that no op launched", step.unattributed_device_us)]
        idle = [(_cause(idle), idle.us) for idle in step.idle_causes[:SHOWN_CAUSES] if with_causes]
        parts = [(("busy", step.device_busy_us), busy), (("idle", step.device_idle_us), idle)]
    elif step.communication_us:
        parts = [(("own work", whole_us - step.exposed_communication_us), []), (exposed, [])]
    elif trace.optimizer_steps and not trace.training:
        in_steps = has_steps_around_optimizers(trace)
        whole_us = statistics.fmean(each.total_cpu_us for each in trace.steps) if in_steps else trace.span_us
        title = f"The time in {'a profiled step' if in_steps else 'the whole recording'} of {duration_us(whole_us)}"
        own_us = whole_us * min(1, sum(each.step_share or 0 for each in trace.optimizer_steps))
        parts = [(("optimizer, as recorded", own_us), []), (("the rest", whole_us - own_us), [])]

    def row(name: str, us: float, is_nested: bool = False) -> Row:
        return [Cell(name, is_nested=is_nested), time_us_cell(us), share_cell(us / whole_us)]

    rows = []
    for part, inside in parts if whole_us else ():
        rows += [row(*part), *(row(name, us, True) for name, us in inside if us > MIN_PART_SHARE * whole_us)]
    return Table(title, ["Part", "Time", "Share"], rows, bar_column="Time")


def op_points(trace: TraceResult) -> list[str]:
    step = _figures(trace)
    if not (op := step.op):
        return []
    name, us = text.code(op.name), duration_us(op.us)
    if call := next((call for call in trace.runtime_calls if call.name == op.name), None):
        inside = f", mostly inside {text.code(call.inside)}" if call.inside else ""
        return [f"In {_whole(step)}, the host spends {us} in the device runtime's {name}{inside}."]
    if step.device_total_us:
        return [f"The costliest op on the device is {name}: {_summed(step, op.us)}."]
    return [f"The costliest op in {_whole(step)} is {name}, with {us} of CPU time."]


def idle_table(trace: TraceResult) -> Table:
    step = _figures(trace)
    rows: list[Row] = []
    for idle in step.idle_causes:
        share = share_cell(idle.us / step.device_idle_us)
        rows.append([_cause(idle), time_us_cell(idle.us), share, CAUSES[idle.cause][1]])
        rows += [
            [Cell(_source(source), is_nested=True), time_us_cell(source.us)]
            for source in idle.sources[:SHOWN_SOURCES]
            if source.us > MIN_SOURCE_SHARE * step.device_idle_us
        ]
    columns = ["Cause", "Idle", "Share", "What to do"]
    return Table(f"Why the device is idle, in {_whole(step)}", columns, rows, expendable=("What to do",))


def collectives_table(title: str, collectives: list[Collective]) -> Table:
    is_partly_sized = any(0 < collective.sized_calls < collective.calls for collective in collectives)
    rows: list[Row] = [
        [
            Name(collective.name),
            count_cell(collective.calls),
            time_cell(collective.ms),
            time_cell(collective.hidden_ms),
            *(
                size_cell(size) if size is not None else NONE
                for size in (collective.input_bytes, collective.output_bytes)
            ),
            f"{text.count(collective.sized_calls)} calls",
        ]
        for collective in collectives
    ]
    columns = ["Collective", "Calls", "Time", "Hidden by compute", "Bytes in", "Bytes out", "Bytes known for"]
    return Table(title, columns, rows, only_if={"Bytes known for": is_partly_sized})


def split_blocks(step: OptimizerStep) -> list[Block]:
    """Return the tables that divide an optimizer's call into compute, collectives and waiting."""
    if (split := step.split) is None:
        return []
    parts = {
        "its compute": split.compute_ms,
        "its collectives, exposed": split.exposed_ms,
        "its collectives, hidden by compute": split.hidden_ms,
        "waiting for collectives started outside it": split.earlier_collective_ms,
        "device idle" if step.ranked_by == "device" else "outside any op": split.idle_ms,
    }
    rows: list[Row] = [[name, time_cell(ms)] for name, ms in parts.items()]
    return [
        Table("Compute, collectives and waiting in a call, under the profiler", ["Part", "Time"], rows),
        collectives_table("Its collectives in a call; their time includes waiting for other ranks", split.collectives),
    ]
