"""How a comparison of two traces, or of two sets of ranks, is shown."""

from functools import partial

from profiler_suite import text
from profiler_suite.commands.compare.trace_changes import BASIS_NOTE, FUSED_NOTE, MEAN_NOTE
from profiler_suite.report.blocks import (
    Bar,
    BarChart,
    Cell,
    Name,
    Paragraph,
    Report,
    Row,
    Section,
    Table,
    screens_without,
)
from profiler_suite.report.sections.tables import NONE, changes_table, sentence, time_cell
from profiler_suite.results.comparison import Comparison, StepChange
from profiler_suite.trace.scopes import OPTIMIZER_STEP

SHOWN_CHANGES = 10
SCREEN_ROWS = 5
LEVEL_CHANGE = 0.005
LEADING_CHANGE = 0.05  # an optimizer that changed less does not lead the answer


def trace_report(run: Comparison, title: str, subject: str) -> Report:
    assert run.step is not None
    calls = sorted(run.optimizer_steps, key=lambda call: _true_change_ms(call) * max(call.calls or [1]), reverse=True)
    whole = f"The {run.step.name} {_went(run.step)}."
    answer, points = whole, [_moved(call) for call in calls[:SCREEN_ROWS]]
    if calls and _true_change_ms(calls[0]) > LEADING_CHANGE * (calls[0].base_ms or 0):
        answer = f"{_optimizer_sentence(calls[0])} {whole}"
    points += [note for note in run.notes if note.startswith(FUSED_NOTE)]
    points += [] if run.ops else ["No op differs much between the traces."]
    caveats = [
        sentence(f"for {text.code(_label(call.name))}, the two recordings may not be alike: {'; '.join(call.caveats)}")
        for call in calls
        if call.caveats
    ]
    flaws = [note for note in run.notes if not note.startswith((FUSED_NOTE, MEAN_NOTE, BASIS_NOTE))]
    basis = " ".join(note for note in run.notes if note.startswith((MEAN_NOTE, BASIS_NOTE)))
    ending = Paragraph(basis and f"{basis} To get one, use `profsuite gate`.")
    steps = _steps_table([run.step, *calls], f"The {run.step.name}, and a call of each optimizer")
    ops = changes_table(f"Ops in the {run.step.name}, by how much they changed", run.ops, SHOWN_CHANGES)
    sections = [
        Section("What changed", [_steps_chart([run.step, *calls]), steps, ops, ending]),
        Section("Kernels", [changes_table("", run.kernels, SHOWN_CHANGES, "Kernel")]),
        Section("Ranks", [_steps_table(run.ranks, "")]),
    ]
    steps = steps.brief("What", "Base", "New", "Change", "Communication", shown=SCREEN_ROWS)
    ops = ops if run.ops else changes_table("Kernels, by how much they changed", run.kernels, SHOWN_CHANGES, "Kernel")
    ops = ops.brief("Op", "Kernel", "Inputs", "Calls", "Base", "New", shown=SCREEN_ROWS)
    ops.expendable = ("Inputs",)
    screen = [Section("", [block]) for block in (steps, ops, ending)]
    tone = "unsure" if caveats else "neutral"
    screens = partial(screens_without, screen, [steps])
    return Report(title, answer, list(filter(None, points)), sections, tone, screens, subject, caveats + flaws)


def _label(name: str) -> str:
    return name.removeprefix(OPTIMIZER_STEP)


def _true_change_ms(call: StepChange) -> float:
    """Return by how much a call changed, leaving aside the work that only moved."""
    return abs((call.new_ms or 0) - (call.base_ms or 0) + call.moved_out_ms)


def _growth(step: StepChange) -> float | None:
    return step.new_ms / step.base_ms - 1 if step.base_ms and step.new_ms is not None else None


def _went(step: StepChange) -> str:
    growth = _growth(step)
    if growth is not None and abs(growth) < LEVEL_CHANGE:
        return f"is level, at {text.duration(step.new_ms)}"
    change = "" if growth is None else f" ({growth:+.1%})"
    return f"went from {text.duration(step.base_ms)} to {text.duration(step.new_ms)}{change}"


def _optimizer_sentence(call: StepChange) -> str:
    name = text.code(_label(call.name))
    if call.base_ms is None or call.new_ms is None:
        side = "new" if call.base_ms is None else "base"
        return f"{name} is only in the {side} trace, with {text.duration(call.base_ms or call.new_ms or 0)} a call."
    name += f", in place of {text.code(_label(call.base_name))}," if call.base_name else ""
    return f"A call of {name} {_went(call)}."


def _moved(call: StepChange) -> str:
    if not call.moved_out_ms:
        return ""
    way, outcome = ("out of", "gain") if call.moved_out_ms > 0 else ("into", "loss")
    return (
        f"{text.duration(abs(call.moved_out_ms))} of work only moved {way} {text.code(_label(call.name))} "
        f"({text.listed(list(map(text.code, call.moved)))}), which is no {outcome} in itself."
    )


def _steps_chart(steps: list[StepChange]) -> BarChart:
    bars = [
        Bar(_label(step.name), times, list(map(text.duration, times)))
        for step in steps[:SHOWN_CHANGES]
        if step.base_ms and step.new_ms and (times := [step.base_ms, step.new_ms])
    ]
    return BarChart("times", "Time under the profiler", "ms", bars, ["base", "new"], is_linear=True)


def _steps_table(steps: list[StepChange], title: str) -> Table:
    pairs = {
        "Host": [step.host_ms for step in steps],
        "Device busy": [step.busy_ms for step in steps],
        "Communication": [step.communication_ms for step in steps],
        "Exposed": [step.exposed_communication_ms for step in steps],
    }
    pairs = {column: each for column, each in pairs.items() if any(pair and any(pair) for pair in each)}
    rows: list[Row] = [
        [
            Name(" → ".join(map(_label, filter(None, (step.base_name, step.name)))))
            if step.name.startswith(OPTIMIZER_STEP)
            else step.name,
            time_cell(step.base_ms),
            time_cell(step.new_ms),
            NONE if (growth := _growth(step)) is None else Cell(f"{growth:+z.1%}", growth),
            *(" → ".join(map(text.duration, each[n] or ())) or NONE for each in pairs.values()),
        ]
        for n, step in enumerate(steps)
    ]
    return Table(title, ["What", "Base", "New", "Change", *pairs], rows, expendable=tuple(pairs))
