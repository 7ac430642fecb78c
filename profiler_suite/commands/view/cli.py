"""The command line of `view`."""

import click


@click.command("view")
@click.argument("folder", metavar="[DIR]", default="traces")
@click.option("--port", type=click.IntRange(0, 65535), default=6006, show_default=True, help="0 picks a free one.")
def command(folder: str, port: int) -> None:
    """TensorBoard on the runs in DIR (default: traces), on 127.0.0.1.

    \b
    Examples:
      profsuite view
      profsuite view traces/shampoo-20260101-120000 --port 0
    """
    from profiler_suite.commands.view.server import serve
    from profiler_suite.files import named_path

    serve(named_path(folder, "DIR"), port)
