import click

from profiler_suite.cli.options import config_options, open_config, output_options


@click.command("estimate")
@config_options()
@click.option("--vary", multiple=True, metavar="KEY=V1,V2,...", help="Values of an optimizer option. Repeatable.")
@click.option("--ranks", type=click.IntRange(1, 1_000_000), metavar="N", help="Spread the blocks over this many ranks.")
@output_options("a new traces/NAME-estimate-TIME")
def command(
    config: str,
    only: tuple[str, ...],
    device: str | None,
    settings: tuple[str, ...],
    vary: tuple[str, ...],
    ranks: int | None,
    out: str | None,
    force: bool,
    as_json: bool,
) -> int:
    """Cost of the built-ins, adamw and muon on a model too large to run here.

    \b
    Examples:
      profsuite estimate --config 7b.yaml --ranks 64
      profsuite estimate --config gpt2.yaml --vary defaults.max_preconditioner_dim=256,768
    """
    from profiler_suite.cli.output import measuring_exit_code, progress_display, show
    from profiler_suite.commands.estimate import run_estimate
    from profiler_suite.config.overrides import parse_vary
    from profiler_suite.report.publish import Destination

    source, overrides = open_config(config, device, settings)
    with progress_display() as progress:
        published = run_estimate(source, parse_vary(vary), overrides, only, ranks, Destination(out, force), progress)
    result = show(published, as_json)
    return measuring_exit_code(result.optimizers, result.interrupted)
