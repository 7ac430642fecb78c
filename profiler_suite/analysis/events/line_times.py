"""Rank an optimizer's source lines by their time in the traced steps."""

import linecache
from collections import Counter, defaultdict
from pathlib import Path

from profiler_suite import text
from profiler_suite.analysis.events.step_kinds import StepKinds
from profiler_suite.analysis.events.unprofiled import Observations, by_kind
from profiler_suite.analysis.timing.readings import NO_LINE, LineReading, SourceLine, amortize, correct_times
from profiler_suite.analysis.timing.step_times import StepKind, covers, is_plain, kind_weights
from profiler_suite.results.common import MAX_REMAINDER, Breakdown, Function, Line

OPS_PER_LINE = 8
MAX_CODE_LENGTH = 300
MAX_FUNCTIONS = 5
HOT_FUNCTION_SHARE = 0.03
HOT_LINE_SHARE = 0.005
WHOLE_FUNCTION_LINES = 30  # of a longer one, only the lines around hot ones are kept
CONTEXT_LINES = 3
COMPILED_STEP = (
    "the step is compiled, so its time cannot be divided among source lines; profile it uncompiled for those"
)


def add_lines(step: Breakdown, kinds: StepKinds, observed: Observations) -> None:
    """Fill in the step's lines, its hot functions and their note."""
    timed = by_kind((reading for reading in observed.lines if reading.shown_ms), observed, kinds)
    if not timed:
        step.lines_note = observed.why_no_lines
        return
    step_times = {} if step.ranked_by == "device" else observed.timed  # kernels do not add up to the timed step
    corrected = {kind: correct_times(readings, step_times.get(kind)).ms for kind, readings in timed.items()}
    ms = amortize(corrected, kind_weights(corrected, kinds.schedules))
    plain = next((rows for kind, rows in corrected.items() if is_plain(kind, kinds.schedules)), ms)
    compiled = {line for reading in observed.lines for line in reading.compiled}
    ops = _ops_by_line(step, kinds, observed)
    for file in {line.file for line in ms}:
        linecache.checkcache(_openable(file, observed.folder))
    total_ms = sum(ms.values())
    # A lambda shares its line with the function around it.
    rows: dict[tuple[str, int], Line] = {}
    for line in sorted((line for line in ms if line != NO_LINE and ms[line] > 0), key=lambda line: -ms[line]):
        row = rows.setdefault(line[:2], _empty_row(line, observed.folder))
        row.ms += ms[line]
        row.share += ms[line] / total_ms
        row.refresh_ms += max(0.0, ms[line] - plain.get(line, 0))
        row.ops = dict((Counter(row.ops) + ops[line]).most_common(OPS_PER_LINE))
        row.compiled |= line in compiled
    step.lines = sorted(rows.values(), key=lambda row: -row.ms)
    step.functions = _hot_functions(ms, observed.folder)
    step.lines_note = "; ".join(_caveats(step, ms, list(corrected), kinds, observed)) or None


def _empty_row(line: SourceLine, folder: Path) -> Line:
    code = text.shorten(linecache.getline(_openable(line.file, folder), line.line).strip(), MAX_CODE_LENGTH)
    return Line(
        file=_named(line.file, folder), line=line.line, code=code or None, ms=0, share=0, function=line.function
    )


def _openable(file: str, folder: Path) -> str:
    """Return the name to read a file by. A script's is relative to `folder`; a notebook's cell has only its name."""
    return file if file.startswith("<") else str(folder / file)


def _named(file: str, folder: Path) -> str:
    path = Path(file)
    name = path.relative_to(folder).as_posix() if path.is_relative_to(folder) else file
    return text.encodable(name)


def _ops_by_line(step: Breakdown, kinds: StepKinds, observed: Observations) -> dict[SourceLine, Counter[str]]:
    """Divide each op's time among the lines that call it.

    The tracer and the profiler together slow a step, so such readings give only the proportions.
    """
    marked: dict[StepKind, list[LineReading]] = defaultdict(list)
    for reading in observed.lines:
        if reading.ops_ms:
            marked[reading.kind].append(reading)
    shown: dict[str, dict[SourceLine, float]] = defaultdict(lambda: defaultdict(float))
    for kind, readings in marked.items():
        weight = kind_weights(marked, kinds.schedules)[kind] / len(readings)
        for line, ops in (pair for reading in readings for pair in reading.ops_ms.items()):
            for name, ms in ops.items():
                shown[name][line] += weight * ms
    by_line: dict[SourceLine, Counter[str]] = defaultdict(Counter)
    for op in step.ops:
        if total := sum(shown[op.name].values()):
            for line, ms in shown[op.name].items():
                by_line[line][op.name] = op.self_ms * ms / total  # type: ignore[assignment]
    return by_line


def _hot_functions(ms: dict[SourceLine, float], folder: Path) -> list[Function]:
    members: dict[SourceLine, list[SourceLine]] = defaultdict(list)
    for line in ms.keys() - {NO_LINE}:
        members[line._replace(line=0)].append(line)
    functions = []
    total = sum(ms.values())
    for function, lines in members.items():
        numbers = range(function.first, function.last + 1)
        function_ms = sum(ms[line] for line in lines)
        hot = [function.first, *(line.line for line in lines if ms[line] >= HOT_LINE_SHARE * total)]
        is_short = len(numbers) <= WHOLE_FUNCTION_LINES
        kept = [n for n in numbers if is_short or any(abs(n - line) <= CONTEXT_LINES for line in hot)]
        source = [
            (n, linecache.getline(_openable(function.file, folder), n).rstrip().expandtabs(4)[:MAX_CODE_LENGTH])
            for n in kept
        ]
        if function_ms >= HOT_FUNCTION_SHARE * total and any(code for _, code in source):
            functions.append(
                Function(file=_named(function.file, folder), name=function.function, ms=function_ms, source=source)
            )
    return sorted(functions, key=lambda function: -function.ms)[:MAX_FUNCTIONS]


def _caveats(
    step: Breakdown, ms: dict[SourceLine, float], traced: list[StepKind], kinds: StepKinds, observed: Observations
) -> list[str]:
    if not step.lines:
        is_compiled = any(NO_LINE in reading.compiled for reading in observed.lines)
        return [COMPILED_STEP if is_compiled else "the step runs no Python code of its own, so it has no source lines"]
    caveats = []
    total = sum(ms.values())
    wanted = step.ranked_ms if step.ranked_by == "device" else observed.step_ms
    if not covers(traced, kinds.schedules):
        caveats.append("not every refresh fell among the traced steps, so the lines lack that work")
    elif wanted and abs(total - wanted) > MAX_REMAINDER * wanted:
        sums = f"the lines add up to {text.duration(total)}, and not to the step's {text.duration(wanted)}"
        caveats.append(f"{sums}; trust their order more than their times")
    if (unplaced := ms.get(NO_LINE, 0) / total) >= HOT_FUNCTION_SHARE:
        caveats.append(f"{text.percent(unplaced)} of the step is compiled as a whole, and has no lines")
    if compiled := sum(line.share for line in step.lines if line.compiled):
        caveats.append(
            f"{text.percent(compiled)} of the step is in compiled code, which counts at the line that calls it"
        )
    if unread := [text.code(file) for file in dict.fromkeys(line.file for line in step.lines if line.code is None)]:
        caveats.append(f"there is no source for {text.listed(unread)}, so only line numbers are shown")
    return caveats
