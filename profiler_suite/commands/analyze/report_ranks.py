"""The parts of an analysis's report that set its ranks side by side."""

from profiler_suite import text
from profiler_suite.report.blocks import Bar, BarChart, Block, Cell, Name, Paragraph, Row, Table
from profiler_suite.report.sections.tables import NONE, collectives_text, size_cell, time_cell
from profiler_suite.results.analysis import OptimizerResult, RankResult, Scheme

SHOWN_RANKS = 32
_SCHEMES: dict[Scheme, str] = {
    "none": "none",
    "state": "whole tensors",
    "all": "rows, as DTensors",
    "rows": "rows",
    "gathered": "gathered tensors",
    "own": "its own",
}


def _span(times: list[float | None]) -> str:
    known = [ms for ms in times if ms is not None]
    if len(known) < len(times):
        return text.UNKNOWN
    if text.duration(min(known)) == text.duration(max(known)):
        return text.duration(known[0]) if any(known) else NONE
    return text.duration_range(min(known), max(known))


def own_scheme_points(results: list[OptimizerResult]) -> list[str]:
    names = [text.code(result.name) for result in results if result.scheme == "own"]
    keeps = "shards itself, and keeps its" if len(names) == 1 else "shard themselves, and keep their"
    return [f"{text.listed(names)} {keeps} own scheme."] if names else []


def ranks_summary(results: list[OptimizerResult]) -> Table:
    """Return a row for each optimizer that ran on ranks."""
    rows: list[Row] = [
        [
            Name(result.name),
            _SCHEMES[result.scheme],
            _span([row.compute_ms for row in result.by_rank]),
            _span([row.communication_ms for row in result.by_rank]),
            collectives_text(result.collectives) if result.trace else text.UNKNOWN,
        ]
        for result in results
        if result.scheme
    ]
    columns = ["Optimizer", "Sharding", "Compute", "Communication", "Collectives"]
    return Table("The range of the ranks, in a step", columns, rows, expendable=("Sharding",))


def _shares(row: RankResult) -> dict[str, float]:
    if row.compute_ms is None or row.communication_ms is None:
        return {}
    return {"compute": row.compute_ms / row.amortized_ms, "communication": row.communication_ms / row.amortized_ms}


def rank_blocks(result: OptimizerResult, position: int) -> list[Block]:
    """Give each rank's figures, and a picture of their balance."""
    if not result.by_rank:
        return []
    by_rank = result.by_rank
    if len(by_rank) > SHOWN_RANKS:
        by_rank = sorted(by_rank, key=lambda row: -(row.compute_ms or 0))
    rows: list[Row] = [
        [
            Cell(f"rank {row.rank}", row.rank),
            *map(time_cell, (row.amortized_ms, row.compute_ms, row.communication_ms)),
            *map(size_cell, (row.state_bytes, row.peak_bytes)),
        ]
        for row in by_rank
    ]
    bars = [
        Bar(f"rank {row.rank}", [row.amortized_ms], [text.duration(row.amortized_ms)], _shares(row)) for row in by_rank
    ]
    columns = ["Rank", "Step", "Compute", "Communication", "State", "Peak"]
    return [
        BarChart(f"ranks-{position}", f"The ranks of {result.name}", "ms", bars, is_linear=True),
        Table("Communication includes waiting for other ranks", columns, rows, SHOWN_RANKS, bar_column="Compute"),
        Paragraph(f"What follows is of rank {result.profiled_rank}, which computes most."),
    ]
