"""The command line of `sweep`."""

import click

from profiler_suite.commands.cli_options import ConfigOptions, Style, config_options, output_options, rank_options


@click.command("sweep")
@rank_options()
@config_options()
@click.option("--vary", multiple=True, required=True, metavar="KEY=V1,V2,...", help="Values of one key. Repeatable.")
@output_options("a new traces/NAME-sweep-TIME")
def command(config: ConfigOptions, vary: tuple[str, ...], out: str | None, force: bool, style: Style) -> int:
    """Cost against a setting or a size.

    It takes up to 1,000 points. An interrupted sweep resumes when the same command is run again.

    \b
    Examples:
      profsuite sweep --config shampoo.yaml --vary defaults.max_preconditioner_dim=64,128,256
      profsuite sweep --config many-small.yaml --vary workload.shapes.0.size=32,64 --vary workload.shapes.0.count=10,100
    """
    from profiler_suite.commands.output import measuring_exit_code, progress_display, show
    from profiler_suite.commands.sweep.api import run_sweep
    from profiler_suite.config.overrides import parse_vary
    from profiler_suite.report.publish import Destination

    source, overrides = config.open()
    with progress_display() as progress:
        published = run_sweep(source, parse_vary(vary), overrides, config.only, Destination(out, force), progress)
    result = show(published, style)
    return measuring_exit_code(result.points, result.interrupted)
