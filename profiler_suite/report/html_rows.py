"""Which of a table's rows a page holds. The first are markup, and later ones are data that its script draws."""

import itertools
from dataclasses import dataclass

import msgspec
from markupsafe import Markup

from profiler_suite.report.blocks import Cell, Name, Report, Table, plain, whole

MAX_MARKUP_ROWS, MAX_MARKUP_ROWS_IN_ALL = 100, 1500
MAX_ROWS = 5000
MAX_DATA_BYTES = 600_000
MAX_NAME_LENGTH = 2000


@dataclass(frozen=True)
class HeldRows:
    as_markup: int
    in_all: int
    data: Markup = Markup()  # noqa: RUF009 (a string)


def as_script_data(value: object) -> str:
    return msgspec.json.encode(value).decode().replace("<", "\\u003c")


def held_rows(report: Report) -> dict[int, HeldRows]:
    """By each table's id. The short ones go first, and leave what they do not need to the long ones."""
    tables = [block for section in report.sections for block in section.blocks if isinstance(block, Table)]
    held = {}
    rows_left = MAX_MARKUP_ROWS_IN_ALL
    bytes_left = MAX_DATA_BYTES
    for done, table in enumerate(sorted(tables, key=lambda table: len(table.rows))):
        sharing = len(tables) - done
        shown = len(table.rows[: table.shown])
        markup = min(len(table.rows), max(shown, min(MAX_MARKUP_ROWS, rows_left // sharing)))
        encoded = [as_script_data(list(map(_as_data, table.cells(row)))) for row in table.rows[markup:MAX_ROWS]]
        sizes = list(itertools.accumulate((len(row.encode()) for row in encoded), initial=0))
        kept = sum(size <= bytes_left // sharing for size in sizes) - 1
        held[id(table)] = HeldRows(markup, markup + kept, Markup(f"[{','.join(encoded[:kept])}]" if kept else ""))
        rows_left = rows_left - (markup - shown)
        bytes_left = bytes_left - sizes[kept]
    return held


def _as_data(cell: Cell) -> tuple[str, float | None, int]:
    """Its text, the value to sort by, and whether it is code."""
    text = plain(whole(cell.text))[:MAX_NAME_LENGTH]
    return text, None if cell.value is None else float(f"{cell.value:.6g}"), int(isinstance(cell.text, Name))
