"""The command line of `compare`."""

from typing import Any

import click

from profiler_suite.commands.cli_options import Style, output_options, verdict_options


@click.command("compare")
@click.argument("base")
@click.argument("new")
@verdict_options()
@click.option("--judge-time", is_flag=True, help="Judge time even across machines, thread counts or torch versions.")
@output_options("nothing is written")
def command(base: str, new: str, strict: bool, out: str | None, force: bool, style: Style, **limits: Any) -> int:
    """Regression verdict on two stored runs, or what changed between two traces or folders of ranks.

    \b
    Examples:
      profsuite compare traces/before traces/after
      profsuite compare before/results.json after/results.json --time-tolerance 20% --out verdict
      profsuite compare before.json.gz after.json.gz
      profsuite compare ranks-before/ ranks-after/
    """
    from profiler_suite.commands.compare.api import run_compare
    from profiler_suite.commands.output import show, verdict_exit_code
    from profiler_suite.report.publish import Destination

    return verdict_exit_code(show(run_compare(base, new, Destination(out, force), strict, **limits), style), strict)
