"""The costliest source lines, and the functions around them."""

import re

from profiler_suite import text
from profiler_suite.report.blocks import Block, Cell, Listing, Name, Paragraph, Row, Shortened, SourceRow, Table
from profiler_suite.report.sections.tables import sentence, share_cell, time_cell
from profiler_suite.results.common import Breakdown, Function, Line

MAX_PLACE_LENGTH = 50
TABLE_PLACE_LENGTH = 34
OPEN_LISTINGS = 2
MAIN_OP_SHARE = 0.3  # of a line's time
MIN_ANNOTATED_SHARE = 0.001


def short_place(location: str, limit: int = MAX_PLACE_LENGTH) -> Name:
    """Shorten "file:line" from its start. An installed file goes by its package, and a built-in by its folder."""
    place = re.sub(r"^(.*[/\\])?((site|dist)-packages|profiler_suite(?=[/\\]preconditioners))[/\\]", "", location)
    while len(place) > limit and (rest := re.sub(r"^(…[/\\])?[^/\\]*[/\\](?=.)", "…/", place)) != place:
        place = rest
    return Shortened(place if len(place) <= limit else "…" + place[1 - limit :], location)


def lines_blocks(step: Breakdown, top_k: int) -> list[Block]:
    """Return the table of a step's costliest lines, and the listings of their functions."""
    rows: list[Row] = [
        [
            short_place(line.location, TABLE_PLACE_LENGTH),
            time_cell(line.ms),
            share_cell(line.share),
            _main_op(line),
            Name(line.code) if line.code else "no source",
        ]
        for line in step.lines
    ]
    others = step.lines[top_k:]
    rest: Row = [
        text.plural(len(others), "other line"),
        time_cell(sum(line.ms for line in others)),
        Cell(text.percent(sum(line.share for line in others))),
    ]
    basis = "the kernels that they launch" if step.ranked_by == "device" else "the libraries that they call"
    columns = ["Line", "Time", "Share", "Mostly", "Code"]
    knows_ops = any(line.ops for line in step.lines)
    title = f"Top lines, with the time of {basis}, per amortized step"
    return [
        Paragraph(sentence(step.lines_note) if step.lines_note else ""),
        Table(
            title, columns, rows, top_k, rest if others else None, expendable=("Mostly",), only_if={"Mostly": knows_ops}
        ),
        *(_listing(function, step.lines, rank < OPEN_LISTINGS) for rank, function in enumerate(step.functions)),
    ]


def _main_op(line: Line) -> str:
    if line.compiled:
        return "compiled code"
    if line.is_entry:
        return "wrappers and the call"
    name = max(line.ops, key=line.ops.__getitem__, default=None)
    if name and line.ops[name] >= MAIN_OP_SHARE * line.ms:
        return Name(name)
    return "Python or a library" if sum(line.ops.values()) < line.ms / 2 else "several ops"


def _listing(function: Function, lines: list[Line], is_open: bool) -> Listing:
    costs = {line.line: line for line in lines if line.file == function.file and line.share >= MIN_ANNOTATED_SHARE}
    indent = min(len(code) - len(code.lstrip()) for _, code in function.source if code)
    rows = list[SourceRow]()
    for number, code in function.source:
        if rows and rows[-1].number != number - 1:
            rows.append(SourceRow(None))
        cost = costs.get(number)
        time = f"{text.duration(cost.ms)}  {text.percent(cost.share)}" if cost else ""
        rows.append(SourceRow(number, text.printable(code[indent:]), time, cost.share if cost else 0))
    name = f"{text.code(function.name)} in {text.code(short_place(function.file))}"
    return Listing(f"{name}: {text.duration(function.ms)} in its own lines", rows, is_open, function.file)
