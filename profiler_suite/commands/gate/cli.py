"""The command line of `gate`."""

from typing import Any

import click

from profiler_suite.commands.cli_options import (
    POSITIVE,
    ConfigOptions,
    Style,
    config_options,
    output_options,
    rank_options,
    verdict_options,
)


@click.command("gate")
@rank_options()
@config_options()
@click.option("--base", required=True, metavar="REV_OR_DIR", help="A git revision, or a folder with the older code.")
@click.option("--budget", type=POSITIVE, default=90, show_default=True, metavar="SECONDS", help="For each optimizer.")
@click.option("--same-results", is_flag=True, help="Exit with 1 if the sides make different updates.")
@verdict_options()
@output_options("nothing is written")
def command(
    config: ConfigOptions,
    base: str,
    budget: float,
    strict: bool,
    out: str | None,
    force: bool,
    style: Style,
    **limits: Any,
) -> int:
    """Regression verdict on the working tree against a base, measured in turns.

    \b
    Examples:
      profsuite gate --config bench.yaml --base origin/main --same-results
      profsuite gate --config bench.yaml --base ../released --max-memory 200MB --out verdict
    """
    from profiler_suite.commands.compare.judge import Limits
    from profiler_suite.commands.gate.api import run_gate
    from profiler_suite.commands.output import progress_display, show, verdict_exit_code
    from profiler_suite.report.publish import Destination

    source, overrides = config.open()
    resolved = source.resolve(overrides, config.only)
    with progress_display() as progress:
        published = run_gate(resolved, base, Limits(**limits), budget, Destination(out, force), progress)
    return verdict_exit_code(show(published, style), strict)
