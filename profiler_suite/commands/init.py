"""`init`: a config to start from."""

from pathlib import Path

import click

from profiler_suite.errors import InputError

SUITED_COMMANDS = {"7b": "estimate", "gpt2": "estimate", "race": "race"}  # by bundled config


@click.command("init")
@click.argument("name", default="profsuite")
@click.option("--force", is_flag=True, help="Replace an existing file.")
def command(name: str, force: bool) -> None:
    """Write a commented starter config, NAME.yaml.

    If NAME is that of a bundled config, such as many-small, that one is copied.

    \b
    Examples:
      profsuite init
      profsuite init gpt2
    """
    import shlex

    from profiler_suite.config.load import BUNDLED
    from profiler_suite.files import named_path, write_file
    from profiler_suite.text import printable

    named_path(name, "NAME")
    path = Path(name if name.lower().endswith((".yaml", ".yml")) else f"{name}.yaml")
    if path.exists() and not force:
        raise InputError(f"{path} already exists; pass --force to replace it, or give another name")
    bundled = BUNDLED / f"{path.stem}.yaml"
    content = (bundled if bundled.is_file() else BUNDLED / "starter.yaml").read_bytes()
    write_file(path, content)
    suited = SUITED_COMMANDS.get(path.stem, "analyze")
    click.echo(printable(f"Wrote {path}. Edit it, then run: profsuite {suited} --config {shlex.quote(str(path))}"))
