"""The parts of a split optimizer, as `analyze` and `estimate` show them."""

import json
from collections.abc import Sequence
from typing import Any

from profiler_suite import text
from profiler_suite.preconditioners.options import PRECONDITIONERS
from profiler_suite.report.blocks import Block, Cell, Name, Paragraph, Row, Table
from profiler_suite.report.sections.tables import NONE, count_cell, size_cell, time_cell
from profiler_suite.results.common import PartResult

Split = tuple[str, Sequence[PartResult]]  # an optimizer's name, and its parts


def parts_blocks(optimizers: Sequence[Split], with_times: bool = True) -> list[Block]:

    def known(value: int | None) -> Cell:
        return Cell(text.UNKNOWN) if value is None else count_cell(value)

    rows: list[Row] = [
        [
            Name(owner),
            Name(part.name),
            Name(part.optimizer),
            known(part.tensors),
            known(part.parameter_count),
            *_time_cells(part),
            size_cell(part.state_bytes),
        ]
        for owner, parts in optimizers
        for part in parts
    ]
    times = ["Amortized", "Plain", "Refresh", "Period"]
    columns = ["Optimizer", "Part", "Runs", "Tensors", "Parameters", *times, "State"]
    details = [Paragraph(_details(owner, part)) for owner, parts in optimizers for part in parts]
    expendable = "Runs", "Plain", "Refresh", "Parameters"
    return [Table("", columns, rows, expendable=expendable, only_if=dict.fromkeys(times, with_times)), *details]


def _time_cells(part: PartResult) -> Row:
    return [
        time_cell(part.time.amortized_ms) if part.time else Cell(text.UNKNOWN),
        time_cell(part.time.plain_ms) if part.time else NONE,
        time_cell(part.time.refresh_ms) if part.time else NONE,
        count_cell(part.period) if part.period else NONE,
    ]


def _details(owner: str, part: PartResult) -> str:
    names = f" steps {text.listed([text.code(name) for name in part.parameters], 2)}" if part.parameters else ""
    # A class has many switches that are off unless asked for. A built-in's are on.
    hides_off = part.optimizer not in PRECONDITIONERS
    settings = [
        text.code(f"{key}: {_value(value)}")
        for key, value in part.settings.items()
        if value is not None and not (hides_off and value is False)
    ]
    in_force = f"{',' if names else ' runs'} with {', '.join(settings)}" if settings else ""
    return f"In {text.code(owner)}, {text.code(part.name)}{names}{in_force}." if names or settings else ""


def _value(value: Any) -> str:
    if isinstance(value, dict) and "by_group" in value:
        return " or ".join(dict.fromkeys(map(_value, value["by_group"])))
    if isinstance(value, dict):
        return "{" + ", ".join(f"{key}: {_value(item)}" for key, item in value.items()) + "}"
    return value if isinstance(value, str) else json.dumps(value)
