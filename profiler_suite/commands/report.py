"""`report`: rendering a stored run again, in place or in a copy."""

import shutil
from pathlib import Path

from profiler_suite import store
from profiler_suite.report.publish import Destination, Published
from profiler_suite.report.render import render
from profiler_suite.results import AnyDocument
from profiler_suite.results.analysis import Analysis
from profiler_suite.results.inspection import Inspection


def run_report(run: str, top_k: int | None, destination: Destination) -> Published[AnyDocument]:
    document = store.load(run)
    folder = source = Path(run) if Path(run).is_dir() else Path(run).parent
    timelines = store.load_timelines(source)
    if destination.out is not None and Path(destination.out).resolve() != source.resolve():
        with destination.claim() as copy:
            copy.clear()
            store.save(document, folder := copy.folder)
            store.save_timelines(timelines, folder)
            if (source / store.CHROME).is_dir():
                shutil.copytree(source / store.CHROME, folder / store.CHROME, dirs_exist_ok=True)
    if top_k and isinstance(document, Analysis | Inspection):
        (document.config if isinstance(document, Analysis) else document).top_k = top_k
    render(document, folder, timelines)
    return Published(document, folder)
