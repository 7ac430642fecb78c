"""What a report says of several ranks together."""

from profiler_suite import text
from profiler_suite.analysis.ranks import STRAGGLER_MIN_STEPS, excess_sentence
from profiler_suite.report.blocks import Block, Cell, Name, Row, Table
from profiler_suite.report.sections.tables import NONE, count_cell, time_us_cell
from profiler_suite.results.inspection import Inspection, RankRow

SHOWN_RANKS = 32
ALIKE_RATIO = 0.99
MIN_UNMATCHED_SHARE = 0.05


def ranks_answer(run: Inspection) -> str:
    """Say which rank is the slowest and how sure that is, or that they work alike."""
    row = next(row for row in run.ranks if row.rank == run.slowest_rank)
    if run.rank_steps and min(other.own_work_us for other in run.ranks) > ALIKE_RATIO * row.own_work_us:
        return (
            f"Over {text.plural(run.rank_steps, 'step')}, the {len(run.ranks):,} ranks work alike: for about "
            f"{text.duration_us(row.own_work_us)} in a step of {text.duration_us(row.step_us)}."
        )
    answer = (
        f"Of {len(run.ranks):,} ranks, rank {row.rank} is the slowest: {text.duration_us(row.own_work_us)} of its "
        f"own work in a {'recording' if run.rank_steps == 0 else 'step'} of {text.duration_us(row.step_us)}."
    )
    return answer if run.rank_steps is None else f"{answer} {_evidence(row, run.rank_steps)}"


def _evidence(slowest: RankRow, steps: int) -> str:
    if steps < STRAGGLER_MIN_STEPS:
        return f"That rests on {'only 1 step' if steps else 'no steps at all'}, so it may be chance; record several."
    return f"It is the slowest in {slowest.steps_slowest:,} of {steps:,} steps."


def ranks_points(run: Inspection) -> list[str]:
    """Return the sentences on the collectives' time, and on what the slowest rank spends longer on."""
    points = []
    if matched := [row for row in run.ranks if row.transfer_us is not None]:
        transfer_us = sum(row.transfer_us or 0 for row in matched) / len(matched)
        waits = max(matched, key=lambda row: row.waiting_us or 0)
        point = f"Collectives move data for {text.duration_us(transfer_us)}{' a step' if run.rank_steps else ''}."
        if waits.waiting_us:
            point += f" Rank {waits.rank} waits longest in them: {text.duration_us(waits.waiting_us)}."
        if (unmatched_us := max(row.unmatched_us for row in run.ranks)) > MIN_UNMATCHED_SHARE * transfer_us:
            point += f" Both are lower bounds: up to {text.duration_us(unmatched_us)} more could not be matched."
        points.append(point)
    elif any(row.unmatched_us for row in run.ranks):
        points.append("No collective could be matched across ranks, so moving data is not told from waiting.")
    if run.slowest_rank_excess:
        points.append(excess_sentence(run.slowest_rank_excess).strip().replace(" it ", f" rank {run.slowest_rank} ", 1))
    return points


def ranks_blocks(run: Inspection) -> list[Block]:
    """Return the tables of the ranks and of their collectives."""
    ordered = run.ranks if len(run.ranks) <= SHOWN_RANKS else sorted(run.ranks, key=lambda row: -row.own_work_us)
    rows: list[Row] = [
        [
            Cell(f"{row.rank} (slowest)" if row.rank == run.slowest_rank else str(row.rank), row.rank),
            *map(time_us_cell, (row.step_us, row.own_work_us, row.exposed_communication_us, row.optimizer_us)),
            *map(time_us_cell, (row.transfer_us, row.waiting_us, row.unmatched_us)),
        ]
        for row in ordered
    ]
    columns = ["Rank", "Step", "Own work", "Exposed communication", "Optimizer"]
    matched_columns = ["Moving data", "Waiting for a rank", "Unmatched"]
    basis = "Per step" if run.rank_steps != 0 else "For the whole recording"
    basis += {"device": ", on the device's clock", "cpu": ", on the host's clock", None: ""}[run.rank_clock]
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
    return [
        Table(
            f"{basis}. Exposed communication is what compute does not hide",
            columns + matched_columns,
            rows,
            SHOWN_RANKS,
            [f"{len(run.ranks) - SHOWN_RANKS:,} faster ranks"] if len(run.ranks) > SHOWN_RANKS else None,
            only_if=dict.fromkeys(matched_columns, run.rank_collectives),
        ),
        Table(
            f"{basis}: the collectives found on several ranks, hidden or not",
            ["Collective", "Found", "Moving data", "Mean wait", "Last to arrive"],
            kinds,
        ),
    ]
