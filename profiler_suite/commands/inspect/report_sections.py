"""The parts of a trace's report that only some traces have: a device, collectives and ranks."""

from profiler_suite import text
from profiler_suite.analysis.events.places import ELSEWHERE
from profiler_suite.analysis.findings.device_idle import CAUSES
from profiler_suite.analysis.ranks import STRAGGLER_MIN_STEPS, excess_sentence, missing_ranks
from profiler_suite.report.blocks import Block, Cell, Name, Row, Table
from profiler_suite.report.sections.source_lines import short_place
from profiler_suite.report.sections.tables import NONE, count_cell, share_cell, size_cell, time_cell, time_us_cell
from profiler_suite.results.inspection import (
    Collective,
    Cost,
    IdleSource,
    IdleTime,
    Inspection,
    MeanStep,
    OptimizerStep,
    RankRow,
    TraceResult,
)
from profiler_suite.text import duration_us

SHOWN_SOURCES = 3
SECOND_CAUSE_SHARE = 0.2
MIN_SOURCE_SHARE = 0.01
SHOWN_RANKS = 32
ALIKE_RATIO = 0.99
MIN_UNMATCHED_SHARE = 0.05
OVERLAPPING_RATIO = 1.05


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
        collective=next((collective.name for collective in trace.collectives), None),
        kernel=next((Cost(name=row.name, calls=row.calls, us=row.total_us) for row in trace.kernels), None),
        op=max((op for op in ops if op.us), key=lambda op: op.us, default=None),
    )


def _whole(step: MeanStep) -> str:
    return f"{'a profiled step' if step.steps else 'the whole recording'} of {duration_us(step.us)}"


def _per(has_steps: object) -> str:
    return "a step" if has_steps else "in the whole recording"


def _summed(step: MeanStep, us: float) -> str:
    """Give a sum of kernels' times, which is too low if the trace lacks some."""
    lacks_kernels = any(idle.cause == "missing_kernels" for idle in step.idle_causes)
    return f"{'at least ' * lacks_kernels}{duration_us(us)} {_per(step.steps)}"


def fused_points(trace: TraceResult) -> list[str]:
    """Name the updates that run inside the backward pass, and add them to the optimizers' calls."""
    if not (updates := trace.fused_updates):
        return []
    on_device = bool(trace.device_total_us)
    clock = f"{_per(trace.mean_step)} on the {'device' if on_device else 'host'}"
    ms = sum(update.ms for update in updates)
    names = text.listed([text.code(update.name) for update in updates])
    point = f"{names} {'is' if len(updates) == 1 else 'are'} fused into the backward pass, for {text.duration(ms)} "
    point += f"{clock}, going by the name of {text.code(updates[0].costliest)}."
    if with_gradients := any(update.with_gradients for update in updates):
        point += f" Those {'kernels' if on_device else 'ops'} compute gradients too, "
        point += "and a trace cannot tell how much of their time is the update."
    if trace.optimizer_steps and not trace.training:
        for step in trace.optimizer_steps:
            calls = step.calls if step.calls_per_step is None else step.calls_per_step
            ms += calls * step.ranked_ms * (on_device == (step.ranked_by == "device"))
        point += f" All optimizers together take {'up to ' * with_gradients}{text.duration(ms)} {clock}."
    return [point]


def device_points(trace: TraceResult) -> list[str]:
    """Say how busy the device is, and what its costliest kernel and communication take."""
    step = _figures(trace)
    points = []
    if step.device_total_us and step.device_busy_us:
        busy = step.device_busy_us / (step.device_busy_us + step.device_idle_us)
        subject = f"the {len(trace.devices)} devices, added up, are" if len(trace.devices) > 1 else "the device is"
        point = f"In {_whole(step)}, {subject} busy for {duration_us(step.device_busy_us)} ({text.percent(busy)})"
        if (no_op_us := step.unattributed_device_us) > MIN_SOURCE_SHARE * step.device_busy_us:
            point += f", {'all' if no_op_us >= step.device_busy_us else duration_us(no_op_us)} of it with no op,"
        point += f" and idle for {duration_us(step.device_idle_us)}."
        if shares := [(idle, idle.us / step.device_idle_us) for idle in step.idle_causes[:2]]:
            leading = shares if shares[-1][1] > SECOND_CAUSE_SHARE else shares[:1]
            point += f" Of that, {'; '.join(_cause(idle, share) for idle, share in leading)}."
        points.append(point)
    if kernel := step.kernel:
        point = f"The costliest kernel is {text.code(kernel.name)}: {_summed(step, kernel.us)}, in "
        point += text.plural(round(kernel.calls, 2), "call")
        points.append(point + (" that overlap." if kernel.us > OVERLAPPING_RATIO * step.device_busy_us else "."))
    if step.communication_us:
        hidden = text.percent(1 - step.exposed_communication_us / step.communication_us)
        per = _per(step.steps) if points else f"in {_whole(step)}"
        points.append(
            f"Communication takes {duration_us(step.communication_us)} {per}; compute hides {hidden} of it, which "
            f"leaves {duration_us(step.exposed_communication_us)} exposed."
            + (f" {text.code(step.collective)} leads." if step.collective else "")
        )
    return points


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
        phrase, advice = CAUSES[idle.cause]
        label = phrase.partition(",")[0].removeprefix("a ").removeprefix("an ")
        rows.append([label, time_us_cell(idle.us), share_cell(idle.us / step.device_idle_us), advice])
        rows += [
            [f"· {_source(source)}", time_us_cell(source.us)]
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


def ranks_answer(run: Inspection) -> str:
    row = next(row for row in run.ranks if row.rank == run.slowest_rank)
    if run.rank_steps and min(other.own_work_us for other in run.ranks) > ALIKE_RATIO * row.own_work_us:
        return (
            f"Over {text.plural(run.rank_steps, 'step')}, the {len(run.ranks):,} ranks work alike: for about "
            f"{text.duration_us(row.own_work_us)} in a step of {text.duration_us(row.step_us)}."
        )
    return (
        f"Of {len(run.ranks):,} ranks, rank {row.rank} is the slowest: {text.duration_us(row.own_work_us)} of its "
        f"own work in a {'step' if run.rank_steps else 'recording'} of {text.duration_us(row.step_us)}. "
        + _evidence(row, run.rank_steps or 0)
    )


def _evidence(slowest: RankRow, steps: int) -> str:
    if steps < STRAGGLER_MIN_STEPS:
        return f"That rests on {'only 1 step' if steps else 'no steps at all'}, so it may be chance; record several."
    if not slowest.steps_slowest:
        return f"That is only a mean over {steps:,} steps."
    in_steps = f"{slowest.steps_slowest:,} of {steps:,} steps"
    is_usual = 2 * slowest.steps_slowest > steps
    return f"It is the slowest in {in_steps}." if is_usual else f"That is a mean: it is the slowest in only {in_steps}."


def ranks_points(run: Inspection) -> list[str]:
    points = []
    if matched := [row for row in run.ranks if row.transfer_us is not None]:
        points.append(_transfer_point(run, matched))
    elif any(row.unmatched_us for row in run.ranks):
        points.append("No collective could be matched across ranks, so moving data is not told from waiting.")
    if run.slowest_rank_excess:
        per = "In a step" if run.rank_steps else "In the whole recording"
        points.append(excess_sentence(run.slowest_rank_excess, f"rank {run.slowest_rank}", per).strip())
    return points


def _transfer_point(run: Inspection, matched: list[RankRow]) -> str:
    """Divide the matched collectives' time. A rank that was not read may have arrived later than all that were."""
    transfer_us = sum(row.transfer_us or 0 for row in matched) / len(matched)
    waits = max(matched, key=lambda row: row.waiting_us or 0)
    unmatched_us = max(row.unmatched_us for row in run.ranks)
    has_unmatched = unmatched_us > MIN_UNMATCHED_SHARE * transfer_us
    lacks_ranks = bool(missing_ranks(run.traces))
    per = _per(run.rank_steps)
    point = "The matched collectives" if has_unmatched else "Collectives"
    point += f" move data for {duration_us(transfer_us)} {per}."
    if lacks_ranks:
        point += " That is an upper bound, since it includes any wait for the ranks that were not read."
    if waits.waiting_us:
        point += f" Rank {waits.rank} waits longest in them: {'at least ' * lacks_ranks}"
        point += f"{duration_us(waits.waiting_us)} {per}."
    if has_unmatched:
        point += f" Up to {duration_us(unmatched_us)} more {per} could not be matched, and may be moving or waiting"
        point += "." if lacks_ranks else ", so for all collectives these are lower bounds."
    return point


def ranks_blocks(run: Inspection) -> list[Block]:
    ordered = run.ranks if len(run.ranks) <= SHOWN_RANKS else sorted(run.ranks, key=lambda row: -row.own_work_us)
    rows: list[Row] = [
        [
            Cell(f"{row.rank} (slowest)" if row.rank == run.slowest_rank else str(row.rank), row.rank),
            *map(time_us_cell, (row.step_us, row.own_work_us, row.exposed_communication_us, row.optimizer_us)),
            *map(time_us_cell, (row.fused_update_us, row.transfer_us, row.waiting_us, row.unmatched_us)),
        ]
        for row in ordered
    ]
    columns = ["Rank", "Step", "Own work", "Exposed communication", "Optimizer", "Fused update"]
    matched_columns = ["Moving data", "Waiting for a rank", "Unmatched"]
    basis = "Per step" if run.rank_steps else "For the whole recording"
    basis += {"device": ", on the device's clock", "cpu": ", on the host's clock", None: ""}[run.rank_clock]
    has_groups = len({kind.group for kind in run.rank_collectives}) > 1
    kinds: list[Row] = [
        [
            Name(f"{kind.name} {kind.group}" if has_groups else kind.name),
            count_cell(kind.calls),
            time_us_cell(kind.transfer_us),
            time_us_cell(kind.waiting_us),
            f"rank {kind.last_rank}, in {kind.times_last:,} of {kind.calls:,}" if kind.waiting_us else NONE,
        ]
        for kind in run.rank_collectives
    ]
    return [
        Table(
            f"{basis}. Exposed communication is what compute does not hide",
            columns + matched_columns,
            rows,
            SHOWN_RANKS,
            [f"{len(run.ranks) - SHOWN_RANKS:,} faster ranks"] if len(run.ranks) > SHOWN_RANKS else None,
            only_if=dict.fromkeys(matched_columns, run.rank_collectives)
            | {"Fused update": any(row.fused_update_us for row in run.ranks)},
        ),
        Table(
            f"{basis}: the collectives found on several ranks, hidden or not",
            ["Collective", "Calls in all steps", "Moving data", "Mean wait", "Last to arrive"],
            kinds,
        ),
    ]
