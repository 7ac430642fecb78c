"""Which of a table's rows a page holds. The first are markup, and later ones are data that its script draws."""

import itertools
from dataclasses import dataclass

import msgspec
from markupsafe import Markup

from profiler_suite.report.blocks import Cell, Name, Report, Table, plain, whole

MAX_MARKUP_ROWS = 100
MAX_MARKUP_ROWS_IN_ALL = 1500
MAX_ROWS = 5000
MAX_DATA_BYTES = 600_000
MAX_NAME_LENGTH = 2000


@dataclass(frozen=True)
class HeldRows:
    """How many of a table's rows a page holds, and the JSON of those that are not markup."""

    as_markup: int
    in_all: int
    data: Markup


def as_script_data(value: object) -> str:
    """Return JSON that is safe inside a script element."""
    return msgspec.json.encode(value).decode().replace("<", "\\u003c")


def held_rows(report: Report) -> dict[int, HeldRows]:
    """Divide the page's room among its tables, by their ids. Short ones leave what they do not need to long ones."""
    tables = [block for block in report.blocks() if isinstance(block, Table)]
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
        rows_left -= markup - shown
        bytes_left -= sizes[kept]
    return held


def _as_data(cell: Cell) -> tuple[str, float | None, int]:
    """Return a cell's text, the value to sort by, and whether it is code."""
    text = plain(whole(cell.text))[:MAX_NAME_LENGTH]
    return text, None if cell.value is None else float(f"{cell.value:.6g}"), int(isinstance(cell.text, Name))
