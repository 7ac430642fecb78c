"""The report of `compare` and `gate`. It is short enough to post on a pull request."""

import math

from profiler_suite import text
from profiler_suite.analysis.ratios import MAX_TELLING_WIDTH, RUN_TO_RUN_MARGIN, is_too_wide
from profiler_suite.commands.compare.trace_report import trace_comparison_report
from profiler_suite.report.blocks import Bar, BarChart, Block, Cell, Name, Paragraph, Report, Row, Section, Table
from profiler_suite.report.sections.results_check import results_cell, results_phrase
from profiler_suite.report.sections.tables import NONE, changes_table, sentence, time_cell
from profiler_suite.results.comparison import Change, Comparison, Gate, OptimizerComparison

SHOWN_CHANGES = 5
MAX_EXPLAINED = 5
TIME_ALONE_WEIGHT = 0.25  # a profile holds a few steps, so a change with equal calls is often noise
_TONES = {"regressed": "bad", "improved": "good", "unchanged": "good", "inconclusive": "unsure"}


def comparison_report(run: Comparison) -> Report:
    title = f"{text.code(run.new)} against {text.code(run.base)}"
    if run.verdict is None:
        return trace_comparison_report(run, title)
    notable = [one for one in run.optimizers if one.reasons]
    points = [f"For {text.code(one.name)}, {phrase}." for one in run.optimizers if (phrase := results_phrase(one))]
    points += [f"{text.code(one.name)}, {one.verdict}: {'; '.join(one.reasons)}." for one in notable]
    points += _why_inconclusive(run) + run.notes
    changed = sorted(
        (one for one in run.optimizers if one.verdict in ("regressed", "improved") or _counts_changed(one)),
        key=lambda one: one.verdict != "regressed",
    )
    sections = [
        Section("Verdicts", [_summary(run), _ratios_chart(run), _times_chart(run)], is_overview=True),
        *(Section(f"What changed in {text.code(one.name)}", _explanation(one)) for one in changed[:MAX_EXPLAINED]),
        Section("Method", [Paragraph(_method(run))], in_terminal=False),
    ]
    alike = sum(one.verdict == run.verdict for one in run.optimizers)
    answer = (
        f"{run.verdict.capitalize()}: {alike} of {text.plural(len(run.optimizers), 'optimizer')}, at a tolerance of "
        f"{100 * run.time_tolerance:g}% for time and {100 * run.memory_tolerance:g}% for memory."
    )
    is_other = run.verdict != "regressed" and any(one.same_results is False for one in run.optimizers)
    return Report(title, answer + _on_results(run), points, sections, "unsure" if is_other else _TONES[run.verdict])


def _on_results(run: Comparison) -> str:
    changed = [text.code(one.name) for one in run.optimizers if one.same_results is False]
    untold = [text.code(one.name) for one in run.optimizers if one.same_results is None and one.results_note]
    if changed:
        return f" The results changed: the two sides make different updates with {text.listed(changed)}."
    if untold:
        return f" It cannot tell whether the results are the same with {text.listed(untold)}."
    if not all(one.same_results for one in run.optimizers):
        return ""
    return f" The results are the same over {min(one.steps_compared or 0 for one in run.optimizers):,} steps."


def _why_inconclusive(run: Comparison) -> list[str]:
    """Other causes say what to do in their own reasons, and so does a gate that ran out of budget."""
    limit = 1 + run.time_tolerance
    intervals = [one.time_ratio_ci for one in run.optimizers if one.verdict == "inconclusive" and one.time_ratio_ci]
    why = [f"holds ratios on both sides of the limit of {limit:.2f}×"] * any(a <= limit < b for a, b in intervals)
    why += ["rules out a regression, but does not prove the gain"] * any(1 <= b <= limit for _, b in intervals)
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


def _counts_changed(one: OptimizerComparison) -> bool:
    return one.op_calls is not None and abs(one.op_calls[1] - one.op_calls[0]) > 0.01 * one.op_calls[0]


def _digits(ratio: float) -> str:
    return text.number(ratio) if 0 < ratio < 0.1 else f"{ratio:.2f}"


def _ratio(value: float | None) -> Cell:
    return Cell(NONE if value is None else f"{_digits(value)}×", value)


def _time_ratio(one: OptimizerComparison) -> Cell:
    return Cell(text.UNKNOWN) if one.time_ratio_ci and is_too_wide(*one.time_ratio_ci) else _ratio(one.time_ratio)


def _interval(low: float, high: float) -> str:
    if not is_too_wide(low, high):
        return f"{_digits(low)} to {_digits(high)}"
    return f"above {low:.2f}" if low > 1 else f"below {_digits(high)}" if high < 1.5 else "cannot tell"


def _summary(run: Comparison) -> Table:
    has_results = any(one.same_results is not None or one.results_note for one in run.optimizers)
    rows: list[Row] = [
        [
            Name(one.name),
            one.verdict,
            time_cell(one.base_ms),
            time_cell(one.new_ms),
            _time_ratio(one),
            _interval(*one.time_ratio_ci) if one.time_ratio_ci else NONE,
            _ratio(one.memory_ratio),
            *[results_cell(one)] * has_results,
        ]
        for one in run.optimizers
    ]
    basis = "taken pair by pair" if isinstance(run, Gate) else "corrected for the machine's speed"
    title = f"The time ratio is {basis}, so it can differ from New / Base"
    columns = ["Optimizer", "Verdict", "Base", "New", "Time ratio", "Interval", "Memory ratio"]
    return Table(title, columns + ["Results"] * has_results, rows)


def _ratios_chart(run: Comparison) -> BarChart:
    bars = []
    for one in run.optimizers:
        if (ratio := one.time_ratio) and (ends := one.time_ratio_ci):
            shown = max(ends[0], min(ratio, 1) / MAX_TELLING_WIDTH), min(ends[1], max(ratio, 1) * MAX_TELLING_WIDTH)
            bars.append(Bar(one.name, [ratio], [_time_ratio(one).text], intervals=[shown]))
    band = max(1 - run.time_tolerance, 1 / MAX_TELLING_WIDTH), min(1 + run.time_tolerance, MAX_TELLING_WIDTH**2)
    return BarChart("ratios", "Time ratio and its interval; the band is the tolerance", "new / base", bars, band=band)


def _times_chart(run: Comparison) -> BarChart:
    bars = [
        Bar(one.name, times, list(map(text.duration, times)), intervals=[one.base_ci_ms, one.new_ci_ms])
        for one in run.optimizers
        if one.base_ms and one.new_ms and (times := [one.base_ms, one.new_ms])
    ]
    title = "Amortized step time as measured" + ", with 95% intervals" * any(any(bar.intervals) for bar in bars)
    return BarChart("times", title, "ms a step", bars, ["base", "new"])


def _explanation(one: OptimizerComparison) -> list[Block]:
    base, new = one.base_memory, one.new_memory
    if base is None or new is None:
        return []
    facts = [
        f"{what} {show(before)} → {show(after)}"
        for what, show, (before, after) in (
            ("op calls a step", text.count, one.op_calls or (None, None)),
            ("allocations a step", text.count, (base.allocations, new.allocations)),
            ("state", text.size, (base.state_bytes, new.state_bytes)),
            ("peak", text.size, (base.peak_bytes, new.peak_bytes)),
        )
        if before is not None and after is not None
    ]
    phases = [
        f"{phase.name} {phase.change} ({text.duration(phase.base_ms)} → {text.duration(phase.new_ms)})"
        for phase in one.phases
    ]
    return [
        Paragraph(f"Free of noise: {', '.join(facts)}."),
        Paragraph(sentence(f"phases: {', '.join(phases)}") if phases else ""),
        changes_table(
            "Ops, per amortized step under the profiler; with equal calls, a change may be noise",
            sorted(one.ops, key=_weight, reverse=True),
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
    pairs = max((len(one.pair_ratios) for one in run.optimizers), default=0)
    files = " and ".join(str(len(run.imported.get(side, ()))) for side in ("base", "new"))
    return (
        f"The sides took turns in up to {text.plural(pairs, 'fresh pair')} of processes; intervals are 99%. {rule} "
        f"They imported {files} files from their own trees, and none from each other's."
    )
