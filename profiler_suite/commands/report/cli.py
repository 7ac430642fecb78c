"""The command line of `report`."""

import click

from profiler_suite.commands.cli_options import Style, output_options, top_k_option


@click.command("report")
@click.argument("run")
@top_k_option()
@output_options("the run's own folder")
def command(run: str, top_k: int | None, out: str | None, force: bool, style: Style) -> None:
    """Render a stored run again.

    \b
    Examples:
      profsuite report traces/shampoo-20260101-120000
      profsuite report results.json --top-k 20 --out rendered
    """
    from profiler_suite.commands.output import show
    from profiler_suite.commands.report.api import run_report
    from profiler_suite.report.publish import Destination

    show(run_report(run, top_k, Destination(out, force)), style)
