"""The `run` command."""

from pathlib import Path

import click

from profiler_suite.commands.cli_options import Style, output_options, top_k_option
from profiler_suite.errors import BAD_INPUT
from profiler_suite.files import named_path


@click.command("run", context_settings={"allow_interspersed_args": False})
@click.option("--skip", type=click.IntRange(0), metavar="N", help="Steps before the window; 5, or 20 on CUDA.")
@click.option("--steps", type=click.IntRange(1), default=20, show_default=True, metavar="N", help="Steps to profile.")
@top_k_option(10)
@output_options("a new traces/SCRIPT-TIME")
@click.option("-m", "is_module", is_flag=True, help="SCRIPT is a module's name, as after 'python -m'.")
@click.option("--launched-rank", type=click.IntRange(0), hidden=True)
@click.argument("script")
@click.argument("args", metavar="[ARG]...", nargs=-1, type=click.UNPROCESSED)
def command(
    skip: int | None,
    steps: int,
    top_k: int,
    out: str | None,
    force: bool,
    style: Style,
    is_module: bool,
    launched_rank: int | None,
    script: str,
    args: tuple[str, ...],
) -> int:
    """Profile the optimizer inside an unchanged training script.

    Our options go before SCRIPT; everything after it is the script's. The report goes to stderr.

    \b
    Examples:
      profsuite run train.py --epochs 1
      profsuite run --skip 100 --steps 30 -m package.train
      torchrun --nproc-per-node 2 -m profiler_suite run --out ranks train.py
    """
    from profiler_suite.commands.run.launchers import LaunchedRanks
    from profiler_suite.commands.run.script import Streams, check_script, run_script
    from profiler_suite.commands.run.session import WatchSession

    named_path(script, "SCRIPT")
    check_script(script, is_module)
    is_launched = launched_rank is not None
    show = Streams(style, is_launched).show
    name = script if is_module else Path(script).stem
    session = WatchSession(name, skip, steps, top_k, out, force, show, launched_rank, "-m " * is_module + script)
    options = [*[f"--skip={skip}"] * (skip is not None), f"--steps={steps}", f"--top-k={top_k}", *["--force"] * force]
    ranks = LaunchedRanks(session, options)
    code = run_script(session, ranks, script, args, is_module)
    # Lightning kills every rank when one that it started fails.
    return code or (BAD_INPUT if session.never_stepped and not is_launched else 0)
