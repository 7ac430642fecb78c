"""The parts of a report that compare the ranks of a job."""

from profiler_suite import text
from profiler_suite.analysis.ranks import STRAGGLER_MIN_STEPS, excess_sentence, missing_ranks
from profiler_suite.commands.inspect.report_sections import per
from profiler_suite.report.blocks import Block, Cell, Name, Paragraph, Row, Table
from profiler_suite.report.sections.tables import NONE, count_cell, time_us_cell
from profiler_suite.results.inspection import Inspection, RankRow
from profiler_suite.text import duration_us

SHOWN_RANKS = 32
LEVEL_RATIO = 0.99
MIN_UNMATCHED_SHARE = 0.05


def ranks_answer(run: Inspection) -> tuple[str, str]:
    """Say whether a rank holds the others back, and on what it spends longer unless a finding says so."""
    if run.slowest_rank is None:
        return f"It is unknown which of the {len(run.ranks):,} ranks is the slowest.", ""
    row = next(row for row in run.ranks if row.rank == run.slowest_rank)
    if run.rank_steps and min(other.own_work_us for other in run.ranks) > LEVEL_RATIO * row.own_work_us:
        return f"The {len(run.ranks):,} ranks are level, over {text.plural(run.rank_steps, 'step')}.", ""
    slowest = f"Of {len(run.ranks):,} ranks, rank {row.rank} is the slowest"
    if any(finding.id == "straggler" for trace in run.traces for finding in trace.findings):
        return f"{slowest}, and the others wait for it.", ""
    when = "In a step" if run.rank_steps else "In the whole recording"
    excess = excess_sentence(run.slowest_rank_excess[:1], f"rank {row.rank}", when).strip()
    return slowest + _evidence(row, run.rank_steps or 0), excess


def _evidence(slowest: RankRow, steps: int) -> str:
    if steps < STRAGGLER_MIN_STEPS:
        return f". That rests on {'only 1 step' if steps else 'no steps at all'}, so it may be chance; record several."
    if not slowest.steps_slowest:
        return f", but only as a mean over {steps:,} steps."
    in_steps = f"{slowest.steps_slowest:,} of {steps:,} steps"
    return f", in {in_steps}." if 2 * slowest.steps_slowest > steps else f" on average, but in only {in_steps}."


def _basis(run: Inspection) -> str:
    clock = {"device": ", on the device's clock", "cpu": ", on the host's clock", None: ""}[run.rank_clock]
    return ("Per step" if run.rank_steps else "For the whole recording") + clock


def ranks_table(run: Inspection) -> Table:
    """Return the table of the ranks, with the most work of their own first."""
    rows: list[Row] = [
        [
            Cell(f"rank {row.rank}", row.rank),
            *map(time_us_cell, (row.step_us, row.own_work_us, row.exposed_communication_us, row.optimizer_us)),
            *map(time_us_cell, (row.fused_update_us, row.transfer_us, row.waiting_us, row.unmatched_us)),
        ]
        for row in sorted(run.ranks, key=lambda row: -row.own_work_us)
    ]
    columns = ["Rank", "Step", "Own work", "Communication", "Optimizer", "Fused update"]
    matched_columns = ["Moving data", "Waiting for a rank", "Unmatched"]
    return Table(
        f"{_basis(run)}. Communication is what compute does not hide",
        columns + matched_columns,
        rows,
        SHOWN_RANKS,
        [f"{len(rows) - SHOWN_RANKS:,} more"] if len(rows) > SHOWN_RANKS else None,
        bar_column="Own work",
        expendable=("Unmatched", "Fused update", "Moving data"),
        only_if=dict.fromkeys(matched_columns, run.rank_collectives)
        | {"Fused update": any(row.fused_update_us for row in run.ranks)},
    )


def collectives_blocks(run: Inspection) -> list[Block]:
    """Divide the collectives' time into moving data and waiting for a rank."""
    point = ""
    if matched := [row for row in run.ranks if row.transfer_us is not None]:
        point = _transfer_point(run, matched)
    elif any(row.unmatched_us for row in run.ranks):
        point = "No collective could be matched across ranks, so moving data is not told from waiting."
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
    title = f"{_basis(run)}: the collectives found on several ranks, hidden or not"
    columns = ["Collective", "Calls in all steps", "Moving data", "Mean wait", "Last to arrive"]
    return [Paragraph(point), Table(title, columns, kinds)]


def _transfer_point(run: Inspection, matched: list[RankRow]) -> str:
    """Divide the matched collectives' time. A rank that was not read may have arrived later than all that were."""
    transfer_us = sum(row.transfer_us or 0 for row in matched) / len(matched)
    waits = max(matched, key=lambda row: row.waiting_us or 0)
    unmatched_us = max(row.unmatched_us for row in run.ranks)
    has_unmatched = unmatched_us > MIN_UNMATCHED_SHARE * transfer_us
    lacks_ranks = bool(missing_ranks(run.traces))
    unit = per(run.rank_steps)
    point = "The matched collectives" if has_unmatched else "Collectives"
    point += f" move data for {duration_us(transfer_us)} {unit}."
    if lacks_ranks:
        point += " That is an upper bound, since it includes any wait for the ranks that were not read."
    if waits.waiting_us:
        point += f" Rank {waits.rank} waits longest in them: {'at least ' * lacks_ranks}"
        point += f"{duration_us(waits.waiting_us)} {unit}."
    if has_unmatched:
        point += f" Up to {duration_us(unmatched_us)} more {unit} could not be matched, and may be moving or waiting"
        point += "." if lacks_ranks else ", so for all collectives these are lower bounds."
    return point
