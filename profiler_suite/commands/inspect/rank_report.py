"""What a report says of several ranks together."""

from profiler_suite import text
from profiler_suite.analysis.ranks import STRAGGLER_MIN_STEPS, excess_sentence
from profiler_suite.report.blocks import Block, Cell, Name, Row, Table
from profiler_suite.report.sections.tables import NONE, count_cell, time_cell
from profiler_suite.results.inspection import Inspection

SHOWN_RANKS = 32
ALIKE_RATIO = 0.99
MIN_UNMATCHED_SHARE = 0.05


def ranks_answer(run: Inspection) -> str:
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
    if run.rank_steps is None:  # as the first release stored it
        return answer
    if run.rank_steps < STRAGGLER_MIN_STEPS:
        basis = "only 1 step" if run.rank_steps else "no steps at all"
        return f"{answer} That rests on {basis}, so it may be chance; record several."
    return f"{answer} It is the slowest in {row.steps_slowest:,} of {run.rank_steps:,} steps."


def ranks_points(run: Inspection) -> list[str]:
    points = []
    if matched := [row for row in run.ranks if row.transfer_us is not None]:
        transfer_us = sum(row.transfer_us or 0 for row in matched) / len(matched)
        waits = max(matched, key=lambda row: row.waiting_us or 0)
        point = f"Collectives move data for {text.duration_us(transfer_us)}{' a step' * bool(run.rank_steps)}."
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
    is_matched = bool(run.rank_collectives)
    ordered = run.ranks if len(run.ranks) <= SHOWN_RANKS else sorted(run.ranks, key=lambda row: -row.own_work_us)
    rows: list[Row] = [
        [
            Cell(f"{row.rank}{' (slowest)' * (row.rank == run.slowest_rank)}", row.rank),
            *(
                time_cell(None if us is None else us / 1000)
                for us in (row.step_us, row.own_work_us, row.exposed_communication_us, row.optimizer_us)
                + (row.transfer_us, row.waiting_us, row.unmatched_us) * is_matched
            ),
        ]
        for row in ordered
    ]
    columns = ["Rank", "Step", "Own work", "Exposed communication", "Optimizer"]
    basis = "Per step" if run.rank_steps != 0 else "For the whole recording"
    basis += {"device": ", on the device's clock", "cpu": ", on the host's clock", None: ""}[run.rank_clock]
    has_groups = len({one.group for one in run.rank_collectives}) > 1
    kinds: list[Row] = [
        [
            Name(f"{one.name} {one.group}" if has_groups else one.name),
            count_cell(one.calls),
            time_cell(one.transfer_us / 1000),
            time_cell(one.waiting_us / 1000),
            f"rank {one.last_rank}, in {one.times_last:,} of {one.calls:,}" if one.waiting_us else NONE,
        ]
        for one in run.rank_collectives
    ]
    return [
        Table(
            f"{basis}. Exposed communication is what compute does not hide",
            columns + ["Moving data", "Waiting for a rank", "Unmatched"] * is_matched,
            rows,
            SHOWN_RANKS,
            [f"{len(run.ranks) - SHOWN_RANKS:,} faster ranks"] if len(run.ranks) > SHOWN_RANKS else None,
        ),
        Table(
            f"{basis}: the collectives found on several ranks, hidden or not",
            ["Collective", "Found", "Moving data", "Mean wait", "Last to arrive"],
            kinds,
        ),
    ]
