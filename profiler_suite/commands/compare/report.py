"""How the results of `compare` and `gate` are shown. The report is short enough to post on a pull request."""

import math
from functools import partial
from pathlib import Path

from profiler_suite import text
from profiler_suite.analysis.ratios import MAX_TELLING_WIDTH, RUN_TO_RUN_MARGIN, is_too_wide
from profiler_suite.commands.compare.judge import SAME_RESULTS_REQUIRED, WIDE_INTERVAL
from profiler_suite.commands.compare.report_traces import trace_report
from profiler_suite.report.blocks import (
    Bar,
    BarChart,
    Block,
    Cell,
    Name,
    Paragraph,
    Report,
    Row,
    Section,
    Table,
    screens_without,
)
from profiler_suite.report.presentation import Presentation, Record, fields, interval_fields
from profiler_suite.report.sections.source_lines import TABLE_PLACE_LENGTH, short_place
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
from profiler_suite.results.common import BUSY_SHARE, OUTSIDE_OPS
from profiler_suite.results.comparison import Change, Comparison, Gate, OptimizerComparison
from profiler_suite.results.store import Timelines

SHOWN_CHANGES = 5
SCREEN_CHANGES = 3
SCREEN_OPTIMIZERS = 10
MAX_POINTS = 3
SAME_RATIO = 0.03
MAX_REASON_LENGTH = 240  # an error's text may be long
TIME_ALONE_WEIGHT = 0.25  # a profile holds a few steps, so a change with equal calls is often noise
_TONES = {"regressed": "bad", "improved": "good", "unchanged": "good", "inconclusive": "unsure"}
_NOTABLE_FIRST = ("regressed", "improved", "inconclusive", "unchanged")


def comparison_report(run: Comparison, _: Timelines) -> Report:
    base, new = (text.code(Path(side).name or side) for side in (run.base, run.new))
    title = f"{new} against {base}" if new != base else "What changed"
    subject = f"Base: {run.base}. New: {run.new}."
    if run.verdict is None:
        return trace_report(run, title, subject)
    rows = sorted(run.optimizers, key=_importance)
    warnings = _on_busy_machine(run) + run.notes
    answer, lead = _answer(run, rows)
    owners: dict[str, list[str]] = {}
    for row in rows:
        owners.setdefault(_remark(row, lead), []).append(text.code(row.name))
    remarks = [sentence(f"for {text.listed(names)}, {remark}") for remark, names in owners.items() if remark]
    points = remarks[:MAX_POINTS] + _next_step(run)
    summary = _summary(run, rows)
    changed = [row for row in rows if _has_changed(row)]
    sections = [
        Section("Verdicts", [_ratios_chart(run, rows), summary, *map(Paragraph, remarks[MAX_POINTS:])]),
        *(Section(f"What changed in {text.code(row.name)}", _explanation(row)) for row in changed[:SHOWN_CHANGES]),
        Section("Method", [Paragraph(_method(run)), _times_table(rows), _times_chart(run)]),
    ]
    screen = [Section("", [summary.brief(shown=SCREEN_OPTIMIZERS)])] + [
        Section(
            f"What changed in {text.code(row.name)}", [table.brief(shown=SCREEN_CHANGES) for table in _changes(row)]
        )
        for row in changed[:1]
    ]
    tone = _TONES[run.verdict]
    if run.verdict != "regressed" and any(row.same_results is False for row in rows):
        tone = "unsure"
    last_first = [block for section in screen for block in section.blocks][::-1]
    screens = partial(screens_without, screen, last_first)
    return Report(title, answer + _on_results(rows), points, sections, tone, screens, subject, warnings)


def _importance(row: OptimizerComparison) -> tuple[int, float]:
    """Order by verdict, and then by the size of the change. One that no longer runs comes first."""
    ratios = [ratio for ratio in (row.time_ratio, row.memory_ratio) if ratio]
    return _NOTABLE_FIRST.index(row.verdict), -max((abs(math.log(ratio)) for ratio in ratios), default=math.inf)


def _answer(run: Comparison, rows: list[OptimizerComparison]) -> tuple[str, OptimizerComparison | None]:
    """Give the verdict with its main reason, and return the optimizer whose first reason that is."""
    verdict = (run.verdict or "").capitalize()
    alike = [row for row in rows if row.verdict == run.verdict]
    names = text.listed([text.code(row.name) for row in alike])
    limits = f"{100 * run.time_tolerance:g}% for time and {100 * run.memory_tolerance:g}% for memory"
    if run.verdict == "unchanged":
        return f"{verdict}: {names} {'is' if len(alike) == 1 else 'are'} level, within {limits}.", None
    if not alike:
        return f"{verdict}.", None
    lead = next((row for row in alike if row.reasons and not row.reasons[0].startswith(WIDE_INTERVAL)), None)
    if lead is None:
        return f"{verdict}: the times of {names} vary too much to tell, at a tolerance of {limits}.", None
    if lead.reasons[0].startswith(SAME_RESULTS_REQUIRED):  # the sentence on the results follows, with the names
        return f"{verdict}: {SAME_RESULTS_REQUIRED}.", lead
    names = text.listed([text.code(row.name) for row in alike if _has_reason_of(row, lead)])
    answer = sentence(f"{verdict}: for {names}, {text.shorten(lead.reasons[0], MAX_REASON_LENGTH)}")
    others = [text.code(row.name) for row in alike if not _has_reason_of(row, lead)]
    return answer + (f" The verdict is the same for {text.listed(others)}." if others else ""), lead


def _has_reason_of(row: OptimizerComparison, lead: OptimizerComparison) -> bool:
    return row.reasons[:1] == lead.reasons[:1]


def _remark(row: OptimizerComparison, lead: OptimizerComparison | None) -> str:
    """Say what the answer and the table leave out."""
    is_answered = lead is not None and _has_reason_of(row, lead)
    reasons = [reason for reason in row.reasons[is_answered:] if not reason.startswith(WIDE_INTERVAL)]
    phrases = [text.shorten(reason, MAX_REASON_LENGTH) for reason in reasons]
    phrases += [f"the config changed {text.listed(list(map(text.code, row.settings)))}"] if row.settings else []
    grown = [change for changes in _telling(row) for change in changes if change.new_ms > change.base_ms]
    if row.verdict == "regressed" and grown and grown[0].name != OUTSIDE_OPS and not row.settings:
        phrases.append(f"look first at {text.code(grown[0].code or grown[0].name)}")
    phrases += filter(None, [results_phrase(row)])
    return "; ".join(phrases)


def _on_busy_machine(run: Comparison) -> list[str]:
    if not (busy := {text.code(row.name): row.waited_share for row in run.optimizers if row.waited_share > BUSY_SHARE}):
        return []
    outcome = (
        "the times are too long, and only their ratio is judged" if isinstance(run, Gate) else "time is not judged"
    )
    return [
        f"`busy_machine`: The machine was busy for {text.listed(list(busy))}: threads waited for a core for up to "
        f"{text.percent(max(busy.values()))} of the time, so {outcome}."
    ]


def _on_results(rows: list[OptimizerComparison]) -> str:
    if changed := [text.code(row.name) for row in rows if row.same_results is False]:
        return f" The results changed for {text.listed(changed)}."
    if unknown := [text.code(row.name) for row in rows if row.same_results is None and row.results_note]:
        return f" It cannot tell whether the results are the same with {text.listed(unknown)}."
    if not all(row.same_results for row in rows):
        return ""
    return f" The results are the same over {min(row.steps_compared or 0 for row in rows):,} steps."


def _next_step(run: Comparison) -> list[str]:
    """Say how to settle times that two stored runs cannot. A gate's own reasons say that."""
    if isinstance(run, Gate) or not any(row.verdict == "inconclusive" and row.time_ratio for row in run.optimizers):
        return []
    return [
        f"Runs made at different times differ by about {RUN_TO_RUN_MARGIN:.0%} from noise alone. To settle what is "
        "inconclusive, measure both sides in turns: `profsuite gate --config FILE --base REVISION`."
    ]


def _has_changed(optimizer: OptimizerComparison) -> bool:
    base_calls, new_calls = optimizer.op_calls or (0, 0)
    return optimizer.verdict in ("regressed", "improved") or abs(new_calls - base_calls) > 0.01 * base_calls


def _time_ratio(optimizer: OptimizerComparison) -> Cell:
    is_unknown = optimizer.time_ratio_ci and is_too_wide(*optimizer.time_ratio_ci)
    return Cell(text.UNKNOWN) if is_unknown else ratio_cell(optimizer.time_ratio)


def _summary(run: Comparison, optimizers: list[OptimizerComparison]) -> Table:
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
        for optimizer in optimizers
    ]
    columns = ["Optimizer", "Verdict", "Base", "New", "Time ratio", "Interval", "Memory ratio", "Results"]
    only_if = {"Results": has_results, "New": _are_as_measured(optimizers)}
    return Table("", columns, rows, expendable=("Results", "Interval", "Base", "New"), only_if=only_if)


def _are_as_measured(optimizers: list[OptimizerComparison]) -> bool:
    """Tell whether each ratio is that of the two times. Corrected, or taken pair by pair, it may be another."""
    return all(
        math.isclose(row.new_ms / row.base_ms, row.time_ratio, rel_tol=SAME_RATIO)
        for row in optimizers
        if row.base_ms and row.new_ms and row.time_ratio
    )


def _times_table(optimizers: list[OptimizerComparison]) -> Table:
    rows: list[Row] = [[Name(row.name), time_cell(row.base_ms), time_cell(row.new_ms)] for row in optimizers]
    title = "Step times as measured, with the changes in the machine's speed that the ratios leave out"
    return Table(title, ["Optimizer", "Base", "New"], [] if _are_as_measured(optimizers) else rows)


def _ratios_chart(run: Comparison, optimizers: list[OptimizerComparison]) -> BarChart:
    bars = []
    for optimizer in optimizers:
        if (ratio := optimizer.time_ratio) and (ends := optimizer.time_ratio_ci):
            shown = max(ends[0], min(ratio, 1) / MAX_TELLING_WIDTH), min(ends[1], max(ratio, 1) * MAX_TELLING_WIDTH)
            bars.append(Bar(optimizer.name, [ratio], [_time_ratio(optimizer).text], intervals=[shown]))
    band = max(1 - run.time_tolerance, 1 / MAX_TELLING_WIDTH), min(1 + run.time_tolerance, MAX_TELLING_WIDTH**2)
    return BarChart("ratios", "Time ratio and its interval; the band is the tolerance", "new / base", bars, band=band)


def _times_chart(run: Comparison) -> BarChart:
    bars = [
        Bar(row.name, times, list(map(text.duration, times)), intervals=[row.base_ci_ms, row.new_ci_ms])
        for row in run.optimizers
        if row.base_ms and row.new_ms and (times := [row.base_ms, row.new_ms])
    ]
    title = "Amortized step time as measured" + ", with 95% intervals" * any(any(bar.intervals) for bar in bars)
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
        if before is not None and after is not None and show(before) != show(after)
    ]
    phases = [
        f"{phase.name} {phase.change} ({text.duration(phase.base_ms)} → {text.duration(phase.new_ms)})"
        for phase in optimizer.phases
    ]
    return [
        *_changes(optimizer),
        Paragraph(sentence(f"phases: {', '.join(phases)}") if phases else ""),
        Paragraph(f"Free of noise: {', '.join(facts)}." if facts else ""),
    ]


def _telling(optimizer: OptimizerComparison) -> tuple[list[Change], list[Change]]:
    """Return the lines and the ops that changed. A change in time alone counts only if the step's time changed."""
    low, high = optimizer.time_ratio_ci or (0, math.inf)
    lines, ops = (
        [change for change in changes if not (low <= 1 <= high and _is_in_time_alone(change))]
        for changes in (optimizer.lines, optimizer.ops)
    )
    return lines, sorted(ops, key=_weight, reverse=True)


def _changes(optimizer: OptimizerComparison) -> list[Table]:
    lines, ops = _telling(optimizer)
    rows: list[Row] = [
        [
            short_place(line.name, TABLE_PLACE_LENGTH),
            *map(time_cell, (line.base_ms, line.new_ms)),
            Name(line.code or ""),
        ]
        for line in lines
    ]
    table = changes_table("Ops, per amortized step", ops, SHOWN_CHANGES)
    table.expendable = "Change", "Inputs"
    return [Table("Lines, per amortized step", ["Line", "Base", "New", "Code"], rows, SHOWN_CHANGES), table]


def _is_in_time_alone(change: Change) -> bool:
    return change.change in ("grew", "shrank") and math.isclose(change.base_calls or 0, change.new_calls or 0)


def _weight(change: Change) -> float:
    return abs(change.new_ms - change.base_ms) * (TIME_ALONE_WEIGHT if _is_in_time_alone(change) else 1)


def _method(run: Comparison) -> str:
    rule = (
        f"Regressed needs the whole interval beyond the tolerance of {100 * run.time_tolerance:g}%, or memory beyond "
        f"{100 * run.memory_tolerance:g}%. An op with equal calls may have changed by noise."
    )
    if not isinstance(run, Gate):
        return f"Time ratios are corrected by each run's probe, and their intervals allow for run-to-run noise. {rule}"
    pairs = max((len(optimizer.pair_ratios) for optimizer in run.optimizers), default=0)
    files = " and ".join(str(len(run.imported.get(side, ()))) for side in ("base", "new"))
    return (
        f"The sides took turns in up to {text.plural(pairs, 'fresh pair')} of processes; intervals are 99%. {rule} "
        f"They imported {files} files from their own trees, and none from each other's."
    )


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
