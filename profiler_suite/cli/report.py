import shutil
from pathlib import Path

import click

from profiler_suite.cli.options import output_options, top_k_option


@click.command("report")
@click.argument("run")
@top_k_option()
@output_options("the run's own folder")
def command(run: str, top_k: int | None, out: str | None, force: bool, as_json: bool) -> None:
    """Render a stored run again.

    \b
    Examples:
      profsuite report traces/shampoo-20260101-120000
      profsuite report results.json --top-k 20 --out rendered
    """
    from profiler_suite import store
    from profiler_suite.cli.output import show
    from profiler_suite.report.publish import render
    from profiler_suite.results.analysis import Analysis
    from profiler_suite.results.inspection import Inspection

    document = store.load(run)
    folder = source = Path(run) if Path(run).is_dir() else Path(run).parent
    timelines = store.load_timelines(source)
    if out is not None and Path(out).resolve() != source.resolve():
        with store.RunFolder(out, "", force) as copy:
            copy.clear()
            store.save(document, folder := copy.path)
            store.save_timelines(timelines, folder)
            if (source / store.CHROME).is_dir():
                shutil.copytree(source / store.CHROME, folder / store.CHROME, dirs_exist_ok=True)
    if top_k and isinstance(document, Analysis | Inspection):
        (document.config if isinstance(document, Analysis) else document).top_k = top_k
    render(document, folder, timelines)
    show(document, as_json, folder)
