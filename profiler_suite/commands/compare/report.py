"""How the results of `compare` and `gate` are shown. The report is short enough to post on a pull request."""

import math

from profiler_suite import text
from profiler_suite.analysis.ratios import MAX_TELLING_WIDTH, RUN_TO_RUN_MARGIN, is_too_wide
from profiler_suite.report.blocks import Bar, BarChart, Block, Cell, Name, Paragraph, Report, Row, Section, Table
from profiler_suite.report.presentation import Presentation, Record, fields, interval_fields
from profiler_suite.report.sections.tables import (
    NONE,
    changes_table,
    ratio_cell,
    ratio_interval,
    results_cell,
    results_phrase,
    sentence,
    time_cell,
)
from profiler_suite.results.common import BUSY_SHARE
from profiler_suite.results.comparison import Change, Comparison, Gate, OptimizerComparison, StepChange
from profiler_suite.results.store import Timelines
from profiler_suite.trace.scopes import OPTIMIZER_STEP

SHOWN_CHANGES = 5
MAX_EXPLAINED = 5
TIME_ALONE_WEIGHT = 0.25  # a profile holds a few steps, so a change with equal calls is often noise
_TONES = {"regressed": "bad", "improved": "good", "unchanged": "good", "inconclusive": "unsure"}
SHOWN_TRACE_CHANGES = 10


def comparison_report(run: Comparison, _: Timelines) -> Report:
    title = f"{text.code(run.new)} against {text.code(run.base)}"
    if run.verdict is None:
        return _trace_report(run, title)
    points = [f"For {text.code(row.name)}, {phrase}." for row in run.optimizers if (phrase := results_phrase(row))]
    for optimizer in run.optimizers:
        if optimizer.reasons:
            points.append(f"{text.code(optimizer.name)}, {optimizer.verdict}: {'; '.join(optimizer.reasons)}.")
    points += _why_inconclusive(run) + run.notes
    changed = [optimizer for optimizer in run.optimizers if _has_changed(optimizer)]
    changed.sort(key=lambda optimizer: optimizer.verdict != "regressed")
    sections = [
        Section("Verdicts", [_summary(run), _ratios_chart(run), _times_chart(run)]),
        *(
            Section(f"What changed in {text.code(optimizer.name)}", _explanation(optimizer))
            for optimizer in changed[:MAX_EXPLAINED]
        ),
        Section("Method", [Paragraph(_method(run))]),
    ]
    alike = sum(optimizer.verdict == run.verdict for optimizer in run.optimizers)
    answer = (
        f"{run.verdict.capitalize()}: {alike} of {text.plural(len(run.optimizers), 'optimizer')}, at a tolerance of "
        f"{100 * run.time_tolerance:g}% for time and {100 * run.memory_tolerance:g}% for memory."
    )
    tone = _TONES[run.verdict]
    if run.verdict != "regressed" and any(optimizer.same_results is False for optimizer in run.optimizers):
        tone = "unsure"
    return Report(title, _on_busy_machine(run) + answer + _on_results(run.optimizers), points, sections, tone)


def _on_busy_machine(run: Comparison) -> str:
    if not (busy := {text.code(row.name): row.waited_share for row in run.optimizers if row.waited_share > BUSY_SHARE}):
        return ""
    outcome = (
        "the times are too long, and only their ratio is judged" if isinstance(run, Gate) else "time is not judged"
    )
    return (
        f"`busy_machine`: The machine was busy for {text.listed(list(busy))}: threads waited for a core for up to "
        f"{text.percent(max(busy.values()))} of the time, so {outcome}. "
    )


def _on_results(rows: list[OptimizerComparison]) -> str:
    if changed := [text.code(row.name) for row in rows if row.same_results is False]:
        return f" The results changed: the two sides make different updates with {text.listed(changed)}."
    if unknown := [text.code(row.name) for row in rows if row.same_results is None and row.results_note]:
        return f" It cannot tell whether the results are the same with {text.listed(unknown)}."
    if not all(row.same_results for row in rows):
        return ""
    return f" The results are the same over {min(row.steps_compared or 0 for row in rows):,} steps."


def _why_inconclusive(run: Comparison) -> list[str]:
    """Explain the intervals that gave no verdict. Other causes say what to do in their own reasons."""
    limit = 1 + run.time_tolerance
    intervals = [row.time_ratio_ci for row in run.optimizers if row.verdict == "inconclusive" and row.time_ratio_ci]
    why = []
    if any(low <= limit < high for low, high in intervals):
        why.append(f"holds ratios on both sides of the limit of {limit:.2f}×")
    if any(1 <= high <= limit for _, high in intervals):
        why.append("rules out a regression, but does not prove the gain")
    if not why:
        return []
    point = f"Time is inconclusive where its interval {', or '.join(why)}."
    if isinstance(run, Gate):
        return [point]
    return [
        f"{point} Two runs made at different times differ by about {RUN_TO_RUN_MARGIN:.0%} from noise alone, so equal "
        "code often gets this verdict. To settle it, measure both sides in turns: "
        "`profsuite gate --config FILE --base REVISION`."
    ]


def _has_changed(optimizer: OptimizerComparison) -> bool:
    base_calls, new_calls = optimizer.op_calls or (0, 0)
    return optimizer.verdict in ("regressed", "improved") or abs(new_calls - base_calls) > 0.01 * base_calls


def _time_ratio(optimizer: OptimizerComparison) -> Cell:
    is_unknown = optimizer.time_ratio_ci and is_too_wide(*optimizer.time_ratio_ci)
    return Cell(text.UNKNOWN) if is_unknown else ratio_cell(optimizer.time_ratio)


def _summary(run: Comparison) -> Table:
    has_results = any(optimizer.same_results is not None or optimizer.results_note for optimizer in run.optimizers)
    rows: list[Row] = [
        [
            Name(optimizer.name),
            optimizer.verdict,
            time_cell(optimizer.base_ms),
            time_cell(optimizer.new_ms),
            _time_ratio(optimizer),
            ratio_interval(*optimizer.time_ratio_ci) if optimizer.time_ratio_ci else NONE,
            ratio_cell(optimizer.memory_ratio),
            results_cell(optimizer),
        ]
        for optimizer in run.optimizers
    ]
    basis = "taken pair by pair" if isinstance(run, Gate) else "corrected for the machine's speed"
    title = f"The time ratio is {basis}, so it can differ from New / Base"
    columns = ["Optimizer", "Verdict", "Base", "New", "Time ratio", "Interval", "Memory ratio", "Results"]
    return Table(title, columns, rows, only_if={"Results": has_results})


def _ratios_chart(run: Comparison) -> BarChart:
    bars = []
    for optimizer in run.optimizers:
        if (ratio := optimizer.time_ratio) and (ends := optimizer.time_ratio_ci):
            shown = max(ends[0], min(ratio, 1) / MAX_TELLING_WIDTH), min(ends[1], max(ratio, 1) * MAX_TELLING_WIDTH)
            bars.append(Bar(optimizer.name, [ratio], [_time_ratio(optimizer).text], intervals=[shown]))
    band = max(1 - run.time_tolerance, 1 / MAX_TELLING_WIDTH), min(1 + run.time_tolerance, MAX_TELLING_WIDTH**2)
    return BarChart("ratios", "Time ratio and its interval; the band is the tolerance", "new / base", bars, band=band)


def _times_chart(run: Comparison) -> BarChart:
    bars = [
        Bar(
            optimizer.name,
            times,
            list(map(text.duration, times)),
            intervals=[optimizer.base_ci_ms, optimizer.new_ci_ms],
        )
        for optimizer in run.optimizers
        if optimizer.base_ms and optimizer.new_ms and (times := [optimizer.base_ms, optimizer.new_ms])
    ]
    title = "Amortized step time as measured"
    if any(any(bar.intervals) for bar in bars):
        title += ", with 95% intervals"
    return BarChart("times", title, "ms a step", bars, ["base", "new"])


def _explanation(optimizer: OptimizerComparison) -> list[Block]:
    base = optimizer.base_memory
    new = optimizer.new_memory
    if base is None or new is None:
        return []
    facts = [
        f"{what} {show(before)} → {show(after)}"
        for what, show, (before, after) in (
            ("op calls a step", text.count, optimizer.op_calls or (None, None)),
            ("allocations a step", text.count, (base.allocations, new.allocations)),
            ("state", text.size, (base.state_bytes, new.state_bytes)),
            ("peak", text.size, (base.peak_bytes, new.peak_bytes)),
        )
        if before is not None and after is not None
    ]
    phases = [
        f"{phase.name} {phase.change} ({text.duration(phase.base_ms)} → {text.duration(phase.new_ms)})"
        for phase in optimizer.phases
    ]
    return [
        Paragraph(f"Free of noise: {', '.join(facts)}."),
        Paragraph(sentence(f"phases: {', '.join(phases)}") if phases else ""),
        changes_table(
            "Ops, per amortized step under the profiler; with equal calls, a change may be noise",
            sorted(optimizer.ops, key=_weight, reverse=True),
            SHOWN_CHANGES,
        ),
    ]


def _weight(change: Change) -> float:
    in_time_alone = change.base_calls is not None and math.isclose(change.base_calls, change.new_calls or 0)
    return abs(change.new_ms - change.base_ms) * (TIME_ALONE_WEIGHT if in_time_alone else 1)


def _method(run: Comparison) -> str:
    rule = "Regressed needs the whole interval beyond the tolerance."
    if not isinstance(run, Gate):
        return f"Time ratios are corrected by each run's probe, and their intervals allow for run-to-run noise. {rule}"
    pairs = max((len(optimizer.pair_ratios) for optimizer in run.optimizers), default=0)
    files = " and ".join(str(len(run.imported.get(side, ()))) for side in ("base", "new"))
    return (
        f"The sides took turns in up to {text.plural(pairs, 'fresh pair')} of processes; intervals are 99%. {rule} "
        f"They imported {files} files from their own trees, and none from each other's."
    )


def _trace_report(run: Comparison, title: str) -> Report:
    assert run.step is not None
    step = run.step
    calls = run.optimizer_steps
    sections = [
        Section("The step, and a call of each optimizer", [_steps_table([step, *calls])]),
        Section("Ranks", [_steps_table(run.ranks)]),
        Section("Ops", [changes_table("", run.ops, SHOWN_TRACE_CHANGES)]),
        Section("Kernels", [changes_table("", run.kernels, SHOWN_TRACE_CHANGES, "Kernel")]),
    ]
    is_unsure = any(call.caveats for call in calls)
    caveat = " The two recordings may not be alike." if is_unsure else ""
    answer = f"The {step.name} went {_from_to(step.base_ms, step.new_ms)}{_change(step)}.{caveat}"
    points = [
        _optimizer_point(call) + (f" Take care: {'; '.join(call.caveats)}." if call.caveats else "") for call in calls
    ]
    points += [*_communication_point(step), _largest_difference(run.ops, step.name), *run.notes]
    return Report(title, answer, points, sections, "unsure" if is_unsure else "neutral")


def _largest_difference(ops: list[Change], whole: str) -> str:
    if not ops:
        return "No op differs much between the traces."
    top = ops[0]
    change = f"{text.code(top.name)} {top.change}, {_from_to(top.base_ms, top.new_ms)}"
    return f"The largest difference in an op: {change} {'a step' if whole == 'step' else 'in the whole recording'}."


def _from_to(base_ms: float | None, new_ms: float | None) -> str:
    return f"from {text.duration(base_ms)} to {text.duration(new_ms)}"


def _change(step: StepChange) -> str:
    return f" ({step.new_ms / step.base_ms - 1:+z.1%})" if step.base_ms and step.new_ms is not None else ""


def _label(name: str) -> str:
    return name.removeprefix(OPTIMIZER_STEP)


def _optimizer_point(step: StepChange) -> str:
    name = text.code(_label(step.name))
    if step.base_ms is None or step.new_ms is None:
        side = "new" if step.base_ms is None else "base"
        return f"{name} is only in the {side} trace, with {text.duration(step.base_ms or step.new_ms or 0)} a call."
    name += f", in place of {text.code(_label(step.base_name))}," if step.base_name else ""
    point = f"A call of {name} went {_from_to(step.base_ms, step.new_ms)}{_change(step)}"
    if step.communication_ms and any(step.communication_ms):
        point += f", and its communication {_from_to(*step.communication_ms)}"
    if not step.moved_out_ms:
        return f"{point}."
    what = text.listed(list(map(text.code, step.moved)))
    ms = text.duration(abs(step.moved_out_ms))
    if step.moved_out_ms > 0:
        return f"{point}. But {ms} of work only moved out of `step()` ({what}), which is no gain in itself."
    return f"{point}. But {ms} of work only moved into `step()` ({what}), which is no loss in itself."


def _communication_point(step: StepChange) -> list[str]:
    if not (step.communication_ms and step.exposed_communication_ms and any(step.communication_ms)):
        return []
    return [
        f"All communication in the {step.name} went {_from_to(*step.communication_ms)}, and the part that compute "
        f"does not hide {_from_to(*step.exposed_communication_ms)}."
    ]


def _steps_table(steps: list[StepChange]) -> Table:
    pairs = {
        "Host": [step.host_ms for step in steps],
        "Device busy": [step.busy_ms for step in steps],
        "Communication": [step.communication_ms for step in steps],
        "Exposed": [step.exposed_communication_ms for step in steps],
    }
    pairs = {column: each for column, each in pairs.items() if any(pair and any(pair) for pair in each)}
    rows: list[Row] = [
        [
            Name(_label(step.name)) if step.name.startswith(OPTIMIZER_STEP) else step.name,
            time_cell(step.base_ms),
            time_cell(step.new_ms),
            *(" → ".join(map(text.duration, each[n] or ())) or NONE for each in pairs.values()),
        ]
        for n, step in enumerate(steps)
    ]
    return Table("", ["What", "Base", "New", *pairs], rows, expendable=("Device busy", "Host"))


def _records(run: Comparison) -> list[Record]:
    if run.verdict is None:
        names = "name", "shapes", "change", "base_ms", "new_ms", "base_calls", "new_calls"
        return [fields(op, *names) for op in run.ops]
    return [
        fields(optimizer, "name", "verdict", "base_ms", "new_ms", "time_ratio")
        | interval_fields(optimizer.time_ratio_ci, "time_ratio_low", "time_ratio_high")
        | {"memory_ratio": optimizer.memory_ratio, "reasons": "; ".join(optimizer.reasons)}
        | (fields(optimizer, "same_results", "update_error") if isinstance(run, Gate) else {})
        for optimizer in run.optimizers
    ]


# A pull request comment cannot show plots that lie beside it.
PRESENTATION = Presentation(comparison_report, _records, markdown_has_plots=False)
