"""The parts of a report on a timed training loop."""

from profiler_suite import text
from profiler_suite.report.blocks import Row, Section, Table
from profiler_suite.report.sections.source_lines import short_place
from profiler_suite.report.sections.tables import share_cell, time_cell
from profiler_suite.results.training import OwnWork, TrainingTimes

NOTABLE_SHARE = 0.1
SHOWN_SHARE = 0.01
LEADING_SHARE = 0.3
FIRST_STEP_RATIO = 5
MIN_FIRST_STEP_MS = 10  # any optimizer takes a while to make its state
UNEXPLAINED = "Python that no op or scope shows"


def training_points(times: TrainingTimes) -> list[str]:
    if not times.iteration_ms or times.optimizer_ms is None:
        return [f"The script took {text.plural(times.steps_seen, 'step')}, and none was timed without a profiler."]
    share = times.optimizer_ms / times.iteration_ms
    points = [
        f"The optimizer takes {text.duration(times.optimizer_ms)} of an iteration's "
        f"{text.duration(times.iteration_ms)} ({text.percent(share)})."
    ]
    if times.waited_share:
        waited = f"threads waited for a core for {text.percent(times.waited_share)} of the time"
        return [f"The machine was busy: {waited}, so these times are too long.", *points]
    if share < 1:
        points[0] += f" If it were free, training would be {1 / (1 - share):.2f}× as fast"
        points[0] += ", leaving evaluation aside." if times.evaluation_ms else "."
    if works := [work for work in times.optimizer_work if work.ms > NOTABLE_SHARE * times.optimizer_ms]:
        each = text.listed([f"{text.duration(work.ms)} in {_work_name(work)}" for work in works])
        points.append(f"The optimizer also works outside `step`, and all its figures include that: {each}.")
    points += _first_step_points(times, times.optimizer_ms)
    if (times.clipping_ms or 0) > times.optimizer_ms:
        points.append(f"Clipping the gradients costs more than the optimizer: {text.duration(times.clipping_ms)}.")
    if (times.other_ms or 0) > NOTABLE_SHARE * times.iteration_ms:
        name, ms = max(_rest(times), key=lambda part: part[1])
        points.append(
            f"{text.duration(times.other_ms)} of an iteration lies outside the passes, clipping and the optimizer. "
            f"It is led by {name}, with {text.duration(ms)}."
        )
    if (times.backward_wait_share or 0) > NOTABLE_SHARE:
        points.append(
            f"{text.percent(times.backward_wait_share)} of the profiled backward passes waits for other ranks."
        )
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
        f"{first_ms / step_ms:,.0f} times a later one, and {text.percent(share)} of all the optimizer's time in "
        f"these {times.steps_seen:,} steps. The means leave it out."
    )
    if (call := times.first_step_call) and call.ms > LEADING_SHARE * first_ms:
        point += f" Of that step, {text.code(call.name)} took {text.duration(call.ms)}, at "
        point += f"{text.code(short_place(call.location))}."
    return [point]


def _rest(times: TrainingTimes) -> list[tuple[str, float]]:
    """Return the parts of what lies outside the passes, clipping and the optimizer, with their times."""
    named = [(part.name, part.ms) for part in times.other_parts]
    return [*named, (UNEXPLAINED, (times.other_ms or 0) - sum(ms for _, ms in named))]


def iteration_section(times: TrainingTimes) -> Section:
    whole_ms = times.iteration_ms
    if not whole_ms:
        return Section("The iteration", [])

    def row(name: str, ms: float | None) -> Row:
        return [name, time_cell(ms), share_cell(ms / whole_ms)] if ms is not None else [name, text.UNKNOWN, ""]

    rows = [row("forward", times.forward_ms), row("backward", times.backward_ms)]
    rows += [row("clipping", times.clipping_ms)] if times.clipping_ms else []
    rows += [row("optimizer", times.optimizer_ms)]
    works = (work for work in times.optimizer_work if work.ms > SHOWN_SHARE * whole_ms)
    rows += [row(f"of the optimizer: {_work_name(work)}", work.ms) for work in works]
    rows += [row("the rest", times.other_ms)]
    rows += [row(f"of the rest: {name}", ms) for name, ms in _rest(times) if ms > SHOWN_SHARE * whole_ms]
    footer: list[Row] = [["iteration", time_cell(whole_ms), ""]]
    footer += [["evaluation, besides", time_cell(times.evaluation_ms), ""]] if times.evaluation_ms else []
    title = f"Means of {text.plural(times.steps_timed, 'unprofiled iteration')}"
    title += f", without {times.steps_disturbed:,} that waited for a core" if times.steps_disturbed else ""
    title += f". The optimizer's state is {text.size(times.state_bytes)}" if times.state_bytes else ""
    return Section("The iteration", [Table(title, ["Part", "Time", "Share"], rows, footer=footer)])
