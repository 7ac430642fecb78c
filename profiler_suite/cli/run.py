import click

from profiler_suite.cli.options import allow_any_character, output_options, top_k_option
from profiler_suite.errors import BAD_INPUT, FAILED


@click.command("run", context_settings={"allow_interspersed_args": False})
@click.option(
    "--skip", type=click.IntRange(0), default=5, show_default=True, metavar="N", help="Steps before the window."
)
@click.option("--steps", type=click.IntRange(1), default=20, show_default=True, metavar="N", help="Steps to profile.")
@top_k_option(10)
@output_options("a new traces/SCRIPT-TIME")
@click.argument("script")
@click.argument("args", metavar="[ARG]...", nargs=-1, type=click.UNPROCESSED)
def command(
    skip: int, steps: int, top_k: int, out: str | None, force: bool, as_json: bool, script: str, args: tuple[str, ...]
) -> int:
    """Profile the optimizer inside an unchanged training script.

    Our options go before SCRIPT; everything after it is the script's.

    \b
    Examples:
      profsuite run train.py --epochs 1
      profsuite run --skip 100 --steps 30 train.py
      torchrun --nproc-per-node 2 -m profiler_suite run --out ranks train.py
    """
    from profiler_suite.cli.output import show
    from profiler_suite.report.publish import Published
    from profiler_suite.text import printable
    from profiler_suite.watching.script import run_script

    recorder, code = run_script(script, args, skip, steps, top_k, out, force, stdout_to_stderr=as_json)
    allow_any_character()
    if recorder.result and recorder.rank in (None, 0):
        show(Published(recorder.result, None if recorder.problem else recorder.folder), as_json)
    if recorder.result is None or recorder.problem:
        click.echo(printable(f"Error: {recorder.problem}"), err=True)
        return code or BAD_INPUT
    if recorder.rank == 0:
        click.echo("This is rank 0. To join the ranks, run 'profsuite inspect' on the --out folder.", err=True)
    is_invalid = any(f.id in ("no_op_step", "non_finite") for trace in recorder.result.traces for f in trace.findings)
    return code or (FAILED if is_invalid else 0)
