from pathlib import Path
from typing import Any

import click

from profiler_suite.cli.options import output_options, verdict_options
from profiler_suite.errors import InputError


@click.command("compare")
@click.argument("base")
@click.argument("new")
@verdict_options()
@click.option("--judge-time", is_flag=True, help="Judge time even across machines, thread counts or torch versions.")
@output_options("nothing is written")
def command(base: str, new: str, strict: bool, out: str | None, force: bool, as_json: bool, **limits: Any) -> int:
    """Regression verdict on two stored runs, or the op diff of two traces.

    \b
    Examples:
      profsuite compare traces/before traces/after
      profsuite compare before/results.json after/results.json --time-tolerance 20% --out verdict
      profsuite compare before.json.gz after.json.gz
    """
    from profiler_suite.cli.output import optional_folder, publish_to, show, verdict_exit_code
    from profiler_suite.commands.compare import compare

    with optional_folder(out, force) as folder:
        if folder and any(folder.would_clear(Path(side)) for side in (base, new)):
            raise InputError(f"--out {out} holds one of the runs being compared; pick another")
        comparison = compare(base, new, **limits)
        written = publish_to(folder, comparison)
    show(comparison, as_json, written)
    return verdict_exit_code(comparison, strict)
