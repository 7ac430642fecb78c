"""The report of `compare` on traces: the step, each optimizer, and then what moved."""

from profiler_suite import text
from profiler_suite.report.blocks import Name, Report, Row, Section, Table
from profiler_suite.report.sections.tables import NONE, changes_table, time_cell
from profiler_suite.results.comparison import Change, Comparison, StepChange
from profiler_suite.trace.scopes import OPTIMIZER_STEP

SHOWN_CHANGES = 10


def trace_comparison_report(run: Comparison, title: str) -> Report:
    """Return the report on two traces. Its first sentence is its answer."""
    steps = [*filter(None, [run.step]), *run.optimizer_steps]
    sections = [
        Section("The step, and a call of each optimizer", [_table(steps)], is_overview=True),
        Section("Ranks", [_table(run.ranks)]),
        Section("Ops", [changes_table("", run.ops, SHOWN_CHANGES)], is_overview=True),
        Section("Kernels", [changes_table("", run.kernels, SHOWN_CHANGES, "Kernel")]),
    ]
    is_unsure = any(step.caveats for step in run.optimizer_steps)
    points = []
    if step := run.step:
        caveat = " The two recordings may not be alike." if is_unsure else ""
        points.append(f"The {step.name} went {_from_to(step.base_ms, step.new_ms)}{_change(step)}.{caveat}")
        for call in run.optimizer_steps:
            points.append(_optimizer_point(call) + (f" Take care: {'; '.join(call.caveats)}." if call.caveats else ""))
        points += _communication_point(step)
    points += [_largest_difference(run.ops), *run.notes]
    return Report(title, points[0], points[1:], sections, "unsure" if is_unsure else "neutral")


def _largest_difference(ops: list[Change]) -> str:
    if not ops:
        return "No op differs much between the traces."
    top = ops[0]
    return f"The largest difference in an op: {text.code(top.name)} {top.change}, {_from_to(top.base_ms, top.new_ms)}."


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


def _table(steps: list[StepChange]) -> Table:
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
