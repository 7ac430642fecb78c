"""A report in the terminal. Everything goes through `Text`, so nothing is read as markup."""

from rich import box
from rich.console import Console
from rich.table import Table as RichTable
from rich.text import Text

from profiler_suite.report import blocks
from profiler_suite.report.blocks import PHASE_COLOURS, Block, Code, Findings, Paragraph, Report, Table, spans
from profiler_suite.text import printable, shorten

PIPE_WIDTH = 132
NAME_LIMIT = 60
_TONES = {"good": "bold green", "bad": "bold red", "unsure": "bold yellow"}


def make_console(stderr: bool = False) -> Console:
    """Return a console that reads no markup, and is wide when it writes to a pipe."""
    console = Console(stderr=stderr, markup=False, emoji=False, highlight=False)
    if not console.is_terminal:
        console.width = max(console.width, PIPE_WIDTH)
    return console


def _text(content: str, style: str = "") -> Text:
    parts = ((shorten(part, NAME_LIMIT), "cyan") if is_code else part for part, is_code in spans(content))
    return Text.assemble(*parts, style=style)


def print_report(report: Report, console: Console) -> None:
    console.print(_text(report.answer, _TONES.get(report.tone, "bold")))
    _print_list(console, [_text(point) for point in report.points])
    for section in report.sections:
        shown = [block for block in section.blocks if block.in_terminal]
        if section.in_terminal and shown:
            console.print()
            console.print(_text(section.title, "bold underline"))
            for block in shown:
                _print_block(console, block)


def _print_list(console: Console, items: list[Text]) -> None:
    for item in items:
        for index, line in enumerate(item.wrap(console, console.width - 2)):
            line.rstrip()
            console.print(Text.assemble("  " if index else "- ", line))


def _print_block(console: Console, block: Block) -> None:
    if isinstance(block, Paragraph):
        console.print(_text(block.text, "yellow" if block.warning else ""))
    elif isinstance(block, Code):
        console.print(Text("\n".join(map(printable, block.text.split("\n"))), "green"), soft_wrap=True)
    elif isinstance(block, Findings):
        _print_list(console, list(map(_finding, block.items)))
    elif isinstance(block, Table):
        if block.title:
            console.print(_text(block.title, "dim"))
        console.print(_table(block, console.width))


def _finding(item: blocks.FindingItem) -> Text:
    return Text.assemble(
        (printable(f"{item.owner}: ") if item.owner else "", "cyan"),
        (printable(item.finding.id), "bold"),
        (f" ({item.gain})\n" if item.gain else "\n", "dim"),
        _text(f"{item.finding.message} {item.finding.remedy}"),
        (f"\n{printable(item.place)}" if item.place else "", "cyan"),
        (f"  {printable(item.code)}" if item.code else "", "dim"),
    )


def _cell(cell: blocks.Cell) -> Text:
    return _text(cell.text, "" if cell.bar else PHASE_COLOURS.get(cell.phase or "", ""))


def _table(block: Table, width: int) -> RichTable:
    """Lay out a table, without the expendable columns that do not fit."""
    rows = [list(map(_cell, row)) for row in block.visible()]
    widths = {name: max(len(name), *(row[n].cell_len for row in rows)) + 2 for n, name in enumerate(block.columns)}
    for name in block.expendable:
        if sum(widths.values()) - 2 > width:
            widths.pop(name, None)
    kept = [n for n, name in enumerate(block.columns) if name in widths]
    numeric = block.numeric()
    table = RichTable(box=box.SIMPLE_HEAD, show_edge=False, pad_edge=False, collapse_padding=True)
    for n in kept:
        table.add_column(_text(block.columns[n]), justify="right" if numeric[n] else "left", overflow="fold")
    for row in rows:
        table.add_row(*(row[n] for n in kept))
    return table
