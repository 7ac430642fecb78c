"""What every command prints: progress to stderr, and a report or JSON to stdout."""

import contextlib
import shlex
import sys
from collections.abc import Iterable, Iterator
from typing import TYPE_CHECKING

import click

from profiler_suite.errors import FAILED, INTERRUPTED, REGRESSION
from profiler_suite.progress import Progress
from profiler_suite.report.presentation import D, compose, presentation_of
from profiler_suite.report.publish import Published
from profiler_suite.report.terminal import make_console, print_report
from profiler_suite.results import store
from profiler_suite.results.analysis import OptimizerResult
from profiler_suite.results.comparison import Comparison
from profiler_suite.results.estimate import OptimizerEstimate
from profiler_suite.results.race import OptimizerRace
from profiler_suite.results.sweep import SweepRow
from profiler_suite.text import printable

if TYPE_CHECKING:
    from profiler_suite.commands.cli_options import Style

MAX_ERRORS = 5


@contextlib.contextmanager
def progress_display() -> Iterator[Progress]:
    """Show progress on stderr: as a bar in a terminal, and otherwise as a line for each stage."""
    from rich.progress import BarColumn, TextColumn, TimeElapsedColumn
    from rich.progress import Progress as Display

    console = make_console(stderr=True)
    columns = BarColumn(), TimeElapsedColumn(), TextColumn("{task.description}", markup=False)
    # It redraws only between turns: a thread that did so by the clock would disturb the timing.
    with Display(
        *columns, console=console, auto_refresh=False, transient=True, disable=not console.is_terminal
    ) as display:
        task = display.add_task("", total=1)
        last_logged = ""

        def update(stage: str, activity: str, line: str, done: float) -> None:
            nonlocal last_logged
            display.update(task, description=printable(activity), completed=min(done, 0.99), refresh=True)
            if not console.is_terminal and stage != last_logged:
                click.echo(f"{printable(line)} ...", err=True)
                last_logged = stage

        yield Progress(update)


def warn(warnings: Iterable[str]) -> None:
    for warning in warnings:
        click.echo(f"Warning: {printable(warning)}", err=True)


def show(published: Published[D], style: "Style") -> D:
    """Print a result with its warnings and its folder, and return its document."""
    if style == "json":
        warn(presentation_of(published.document).warnings(published.document))
        sys.stdout.flush()
        sys.stdout.buffer.write(store.to_json(published.document))
        sys.stdout.buffer.flush()
    else:
        print_report(compose(published.document), make_console(), with_details=style == "details")
    warn(published.warnings)
    if published.folder is not None:
        page = printable(str(published.folder / store.HTML))
        click.echo(f"\nWrote {page}, with {store.MARKDOWN} and {store.RESULTS}", err=True)
        if published.document.trace_files():
            click.echo(printable(f"To open the traces: profsuite view {shlex.quote(str(published.folder))}"), err=True)
    return published.document


def measuring_exit_code(
    results: Iterable[OptimizerResult | OptimizerEstimate | SweepRow | OptimizerRace], interrupted: bool
) -> int:
    """Say which optimizers failed, and return the exit code of a command that measures them."""
    if interrupted:
        click.echo("Interrupted; what was finished is kept.", err=True)
        return INTERRUPTED
    broken = [result for result in results if result.status != "ok"]
    errors = list(dict.fromkeys(f"Error: {result.name}: {result.status}: {result.error}" for result in broken))
    if sys.stdout.isatty() and sys.stderr.isatty():  # the report has said it on the same screen
        errors = []
    for error in errors[:MAX_ERRORS]:
        click.echo(printable(error), err=True)
    if len(errors) > MAX_ERRORS:
        click.echo(f"Error: {len(errors) - MAX_ERRORS:,} more failed; the report has them all", err=True)
    return FAILED if broken else 0


def verdict_exit_code(comparison: Comparison, strict: bool) -> int:
    return REGRESSION if comparison.verdict == "regressed" or (strict and comparison.verdict == "inconclusive") else 0
