"""Divide a step's time among the optimizer's source lines.

Traced steps give only proportions: each op's time goes to the lines that call it, and the time outside ops goes to the
lines whose Python takes it. So lines and ops are the same milliseconds.
"""

import functools
from collections import Counter, defaultdict
from collections.abc import Callable, Mapping
from pathlib import Path

from profiler_suite import text
from profiler_suite.analysis.events.statements import SourceFile
from profiler_suite.analysis.events.step_kinds import StepKinds
from profiler_suite.analysis.events.unprofiled import Observations, by_kind
from profiler_suite.analysis.ops.kinds import is_communication
from profiler_suite.analysis.timing.readings import NO_LINE, LineReading, SourceLine, amortize, fitted_to, typical_rows
from profiler_suite.analysis.timing.step_times import StepKind, covers, is_plain, kind_weights
from profiler_suite.results.common import MAX_REMAINDER, MISLEADING_SLOWDOWN, OUTSIDE_OPS, Breakdown, Function, Line

Cell = tuple[SourceLine, str]  # a line and an op that it calls, or OUTSIDE_OPS

OPS_PER_LINE = 8
MAX_CODE_LENGTH = 300
MAX_FUNCTIONS = 12
HOT_FUNCTION_SHARE = 0.03
HOT_LINE_SHARE = 0.005
WHOLE_FUNCTION_LINES = 30  # of a longer one, only the lines around hot ones are kept
CONTEXT_LINES = 3
COMPILED_STEP = (
    "the step is compiled, so its time cannot be divided among source lines; profile it uncompiled for those"
)


def add_lines(step: Breakdown, kinds: StepKinds, observed: Observations) -> None:
    """Fill in the step's lines, its hot functions and their note."""
    readings = _best_readings(by_kind(observed.lines, observed, kinds), step.slowdown <= MISLEADING_SLOWDOWN)
    if not readings:
        step.lines_note = observed.why_no_lines
        return
    is_whole = covers(readings, kinds.schedules)
    shown = {kind: typical_rows([_cells(reading) for reading in alike]) for kind, alike in readings.items()}
    weights = kind_weights(readings, kinds.schedules)
    costs = {kind: typical_rows([reading.cost_ms for reading in alike]) for kind, alike in readings.items()}
    mean = amortize(shown, weights)
    cells = _fitted(step, mean, amortize(costs, weights), is_whole, observed.is_sharded)
    plain = next((rows for kind, rows in shown.items() if is_plain(kind, kinds.schedules)), mean)
    compiled = {line for reading in observed.lines for line in reading.compiled}
    source_of = functools.cache(lambda file: SourceFile(file, observed.folder))

    ms = defaultdict[SourceLine, float](float)
    rows: dict[tuple[str, int], Line] = {}  # a lambda shares its row with the function around it
    for (line, op), cell_ms in sorted(cells.items(), key=lambda item: -item[1]):
        first = line._replace(line=source_of(line.file).span(line.line)[0]) if line.file else line
        ms[first] += cell_ms
        if line == NO_LINE or cell_ms <= 0:
            continue
        row = rows.setdefault(first[:2], _empty_row(first, source_of(line.file), observed.folder))
        row.ms += cell_ms
        row.share += cell_ms / step.ranked_ms
        row.refresh_ms += cell_ms * max(0.0, 1 - plain.get((line, op), 0) / mean[line, op])
        row.compiled |= line in compiled
        if op != OUTSIDE_OPS:
            row.ops[op] = row.ops.get(op, 0) + cell_ms
    for row in rows.values():
        row.ops = dict(Counter(row.ops).most_common(OPS_PER_LINE))
    for n_bytes, line in sorted(reading.largest for reading in observed.lines):
        if line.file and (maker := rows.get((line.file, source_of(line.file).span(line.line)[0]))):
            maker.largest_allocation_bytes = n_bytes
    step.lines = sorted(rows.values(), key=lambda row: -row.ms)
    step.functions = _hot_functions(ms, source_of, observed.folder)
    step.lines_note = "; ".join(_caveats(step, ms, is_whole, observed)) or None


def _best_readings(readings: Mapping[StepKind, list[LineReading]], with_ops: bool) -> dict[StepKind, list[LineReading]]:
    """Keep the readings with or without ops, if every kind of step has one; and of those, the undisturbed."""
    wanted = {kind: [read for read in alike if bool(read.ops_ms) == with_ops] for kind, alike in readings.items()}
    return {
        kind: [reading for reading in alike if not reading.is_disturbed] or alike
        for kind, alike in (wanted if all(wanted.values()) else readings).items()
    }


def _cells(reading: LineReading) -> dict[Cell, float]:
    cells = {(line, op): ms for line, ops in reading.ops_ms.items() for op, ms in ops.items()}
    for line, ms in reading.shown_ms.items():
        in_ops_ms = sum(ms for op, ms in reading.ops_ms.get(line, {}).items() if op != OUTSIDE_OPS)
        cells[line, OUTSIDE_OPS] = max(0.0, ms - in_ops_ms)
    return cells


def _fitted(
    step: Breakdown, shown: Mapping[Cell, float], cost_ms: Mapping[SourceLine, float], is_whole: bool, is_sharded: bool
) -> dict[Cell, float]:
    """Scale each op's cells to its time in the step, and the cells outside ops to what is left."""
    shown_by_op = defaultdict[str, float](float)
    for (_, op), ms in shown.items():
        shown_by_op[op] += ms
    scales = {op.name: op.self_ms / shown_by_op[op.name] for op in step.ops if shown_by_op[op.name]}
    cells = {(line, op): ms * scales[op] for (line, op), ms in shown.items() if op in scales}
    outside = {line: ms for (line, op), ms in shown.items() if op == OUTSIDE_OPS}
    # An op that no traced step shows is in its line's own time, as a wait is; or else in a refresh that they lack.
    left_ms = step.ranked_ms - sum(cells.values())
    if step.ranked_by == "device" or (scales and not is_whole):
        left_ms = step.outside_ops_ms
    elif not is_whole:
        left_ms -= sum(phase.ms for phase in step.phases if phase.name == "refresh")
    if is_sharded and left_ms > step.outside_ops_ms:
        left_ms -= sum(op.self_ms for op in step.ops if is_communication(op.name) and op.name not in scales)
    return cells | {(line, OUTSIDE_OPS): ms for line, ms in fitted_to(max(0.0, left_ms), outside, cost_ms).items()}


def _empty_row(line: SourceLine, source: SourceFile, folder: Path) -> Line:
    code = text.shorten(source.statement(line.line), MAX_CODE_LENGTH)
    return Line(
        file=file_name_in(folder, line.file), line=line.line, code=code or None, ms=0, share=0, function=line.function
    )


def file_name_in(folder: Path, file: str) -> str:
    """Return a file's name as a report gives it: relative to the folder, if it lies there."""
    path = Path(file)
    name = path.relative_to(folder).as_posix() if path.is_relative_to(folder) else file
    return text.encodable(name)


def _hot_functions(ms: dict[SourceLine, float], source_of: Callable[[str], SourceFile], folder: Path) -> list[Function]:
    members: dict[SourceLine, list[SourceLine]] = defaultdict(list)
    for line in ms.keys() - {NO_LINE}:
        members[line._replace(line=0)].append(line)
    functions = []
    total = sum(ms.values())
    for function, lines in members.items():
        numbers = range(function.first, function.last + 1)
        function_ms = sum(ms[line] for line in lines)
        file = source_of(function.file)
        hot = [n for line in lines if ms[line] >= HOT_LINE_SHARE * total for n in file.span(line.line)]
        hot.append(function.first)
        is_short = len(numbers) <= WHOLE_FUNCTION_LINES
        kept = [n for n in numbers if is_short or any(abs(n - line) <= CONTEXT_LINES for line in hot)]
        source = [(n, file.line(n).expandtabs(4)[:MAX_CODE_LENGTH]) for n in kept]
        if (len(hot) > 1 or function_ms >= HOT_FUNCTION_SHARE * total) and any(code for _, code in source):
            functions.append(
                Function(
                    file=file_name_in(folder, function.file), name=function.function, ms=function_ms, source=source
                )
            )
    return sorted(functions, key=lambda function: -function.ms)[:MAX_FUNCTIONS]


def _caveats(step: Breakdown, ms: dict[SourceLine, float], is_whole: bool, observed: Observations) -> list[str]:
    if not step.lines:
        is_compiled = any(NO_LINE in reading.compiled for reading in observed.lines)
        return [COMPILED_STEP if is_compiled else "the step runs no Python code of its own, so it has no source lines"]
    caveats = []
    total = sum(ms.values())
    if not is_whole:
        caveats.append("not every refresh fell among the traced steps, so the lines lack that work")
    elif (missing := 1 - total / step.ranked_ms) > MAX_REMAINDER:
        where = "the collectives that shard it" if observed.is_sharded else "ops that the traced steps did not call"
        caveats.append(f"{text.percent(missing)} of the step is in {where}")
    if (unplaced := ms.get(NO_LINE, 0) / total) >= HOT_FUNCTION_SHARE:
        caveats.append(f"{text.percent(unplaced)} of the step is compiled as a whole, and has no lines")
    if compiled := sum(line.share for line in step.lines if line.compiled):
        caveats.append(
            f"{text.percent(compiled)} of the step is in compiled code, which counts at the line that calls it"
        )
    if unread := [text.code(file) for file in dict.fromkeys(line.file for line in step.lines if line.code is None)]:
        caveats.append(f"there is no source for {text.listed(unread)}, so only line numbers are shown")
    return caveats
