"""What a trace's report says of idle time and of communication."""

from profiler_suite import text
from profiler_suite.analysis.events.places import ELSEWHERE
from profiler_suite.analysis.findings.device_idle import CAUSES
from profiler_suite.report.blocks import Block, Name, Row, Table
from profiler_suite.report.sections.source_lines import short_place
from profiler_suite.report.sections.tables import NONE, count_cell, share_cell, size_cell, time_cell, time_us_cell
from profiler_suite.results.inspection import Collective, IdleSource, IdleTime, OptimizerStep, TraceResult
from profiler_suite.text import duration_us

SHOWN_SOURCES = 3
SECOND_CAUSE_SHARE = 0.2
MIN_SOURCE_SHARE = 0.01


def _source(source: IdleSource) -> str:
    words = [text.code(source.op)] if source.op else []
    if not source.op or source.place != ELSEWHERE:
        words.append(f"in {source.place}")
    return " ".join(words) + (f", {text.code(short_place(source.location))}" if source.location else "")


def _cause(idle: IdleTime, share: float) -> str:
    cause = f"{text.percent(share)} is {CAUSES[idle.cause][0]}"
    if idle.sources and (idle.sources[0].op or idle.sources[0].place != ELSEWHERE):
        cause += f", most of all {_source(idle.sources[0])}"
    return cause


def device_points(trace: TraceResult) -> list[str]:
    """Return the sentences on how busy the device is, its costliest kernel, and communication."""
    points = []
    if trace.device_total_us:
        busy = trace.device_busy_us / (trace.device_busy_us + trace.device_idle_us)
        subject = f"Added up, the {len(trace.devices)} devices are" if len(trace.devices) > 1 else "The device is"
        point = f"{subject} busy for {duration_us(trace.device_busy_us)} ({text.percent(busy)})"
        if no_op_us := trace.unattributed_device_us:
            point += f", {'all' if no_op_us >= trace.device_busy_us else duration_us(no_op_us)} of it with no op,"
        point += f" and idle for {duration_us(trace.device_idle_us)}."
        if shares := [(idle, idle.us / trace.device_idle_us) for idle in trace.idle_causes[:2]]:
            leading = shares if shares[-1][1] > SECOND_CAUSE_SHARE else shares[:1]
            point += f" Of that, {'; '.join(_cause(idle, share) for idle, share in leading)}."
        points.append(point)
    for kernel in trace.kernels[:1]:
        share = text.percent(kernel.total_us / (trace.device_total_us or 1))
        points.append(
            f"The costliest kernel is {text.code(kernel.name)}: {duration_us(kernel.total_us)} in "
            f"{text.plural(kernel.calls, 'call')}, {share} of all kernels' and copies' time."
        )
    if trace.communication_us:
        hidden = text.percent(1 - trace.exposed_communication_us / trace.communication_us)
        points.append(
            f"Communication takes {duration_us(trace.communication_us)}; compute hides {hidden} of it, which leaves "
            f"{duration_us(trace.exposed_communication_us)} exposed."
            + "".join(f" {text.code(lead.name)} leads." for lead in trace.collectives[:1])
        )
    return points


def idle_table(trace: TraceResult) -> Table:
    rows: list[Row] = []
    for idle in trace.idle_causes:
        phrase, advice = CAUSES[idle.cause]
        label = phrase.partition(",")[0].removeprefix("a ").removeprefix("an ")
        rows.append([label, time_us_cell(idle.us), share_cell(idle.us / trace.device_idle_us), advice])
        rows += [
            [f"· {_source(source)}", time_us_cell(source.us)]
            for source in idle.sources[:SHOWN_SOURCES]
            if source.us > MIN_SOURCE_SHARE * trace.device_idle_us
        ]
    columns = ["Cause", "Idle", "Share", "What to do"]
    return Table("Why the device is idle, under the profiler", columns, rows, expendable=("What to do",))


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
