"""The parts of a report on a timed training loop."""

from profiler_suite import text
from profiler_suite.report.blocks import Cell, Row, Table
from profiler_suite.report.sections.source_lines import short_place
from profiler_suite.report.sections.tables import share_cell, time_cell
from profiler_suite.results.training import OwnWork, TrainingTimes

MINOR_SHARE = 0.05  # below it, no change to the optimizer is worth much
NOTABLE_SHARE = 0.1
MAX_PARTS = 3  # of one row
SHOWN_SHARE = 0.01
LEADING_SHARE = 0.3
FIRST_STEP_RATIO = 5
MIN_FIRST_STEP_MS = 10  # any optimizer takes a while to make its state
UNEXPLAINED = "Python that no op or scope shows"


def training_answer(times: TrainingTimes) -> str:
    if not times.iteration_ms or times.optimizer_ms is None:
        return f"The script took {text.plural(times.steps_seen, 'step')}, and none was timed without a profiler."
    share = times.optimizer_ms / times.iteration_ms
    takes = (
        f"takes {text.duration(times.optimizer_ms)} of an iteration's {text.duration(times.iteration_ms)} "
        f"({text.percent(share)})."
    )
    if times.waited_share or share >= 1:
        return f"The optimizer {takes}"
    if share < MINOR_SHARE:
        return f"Look elsewhere than the optimizer: it {takes}"
    aside = ", leaving evaluation aside" if times.evaluation_ms else ""
    return f"The optimizer {takes} If it were free, training would be {1 / (1 - share):.2f}× as fast{aside}."


def training_points(times: TrainingTimes) -> list[str]:
    """Say what the table of the iteration cannot."""
    if times.waited_share or not times.iteration_ms:
        return []
    points = _first_step_points(times, times.optimizer_ms or 0)
    if (share := times.backward_wait_share or 0) > NOTABLE_SHARE:
        points.append(f"{text.percent(share)} of the profiled backward passes waits for other ranks.")
    return points


def _work_name(work: OwnWork) -> str:
    return text.code(work.name) + (f" (a hook in the {work.inside} pass)" if work.inside else "")


def _first_step_points(times: TrainingTimes, step_ms: float) -> list[str]:
    first_ms = times.first_step_ms or 0.0
    share = first_ms / max(1e-9, first_ms + step_ms * (times.steps_seen - 1))
    if not step_ms or first_ms < max(MIN_FIRST_STEP_MS, FIRST_STEP_RATIO * step_ms) or share < NOTABLE_SHARE:
        return []
    point = (
        f"The first step took {text.duration(first_ms)}{', with compiling' * times.is_first_step_compiled}: "
        f"{text.percent(share)} of all the optimizer's time in "
        f"these {times.steps_seen:,} steps. The means leave it out."
    )
    if (call := times.first_step_call) and call.ms > LEADING_SHARE * first_ms:
        point += f" Of that step, {text.code(call.name)} took {text.duration(call.ms)}, at "
        point += f"{text.code(short_place(call.location))}."
    return [point]


def iteration_table(times: TrainingTimes) -> Table:
    whole_ms = times.iteration_ms or 0
    rest = [(part.name, part.ms) for part in times.other_parts]
    rest += [(UNEXPLAINED, (times.other_ms or 0) - sum(ms for _, ms in rest))]
    inside = {"optimizer": [(_work_name(work), work.ms) for work in times.optimizer_work], "the rest": rest}
    parts = {"forward": times.forward_ms, "backward": times.backward_ms}
    parts |= {"clipping": times.clipping_ms} if times.clipping_ms else {}
    parts |= {"optimizer": times.optimizer_ms, "the rest": times.other_ms}

    def row(name: str, ms: float | None, is_nested: bool = False) -> Row:
        label = Cell(name, is_nested=is_nested)
        return [label, text.UNKNOWN] if ms is None else [label, time_cell(ms), share_cell(ms / whole_ms)]

    rows = []
    for name, ms in parts.items() if whole_ms else ():
        largest = sorted(inside.get(name, []), key=lambda part: -part[1])[:MAX_PARTS]
        rows += [row(name, ms), *(row(*part, True) for part in largest if part[1] > SHOWN_SHARE * whole_ms)]
    footer: list[Row] = [["evaluation, besides", time_cell(times.evaluation_ms).text]] if times.evaluation_ms else []
    title = f"Means of {text.plural(times.steps_timed, 'unprofiled iteration')}"
    title += f", without {times.steps_disturbed:,} that waited for a core" if times.steps_disturbed else ""
    title += f". The optimizer's state is {text.size(times.state_bytes)}" if times.state_bytes else ""
    return Table(title, ["Part", "Time", "Share"], rows, footer=footer, bar_column="Time")
