"""The measurements in a run's folder. It may come from someone else, so its paths and links are not trusted."""

import re
import shutil
from pathlib import Path

from profiler_suite.files import is_really_inside, replacing
from profiler_suite.results import AnyDocument
from profiler_suite.results.analysis import Analysis
from profiler_suite.results.inspection import ScriptRun
from profiler_suite.results.storage import CHROME, POINTS, RESULTS, load_timelines, save, save_timelines
from profiler_suite.results.sweep import Sweep

_TRACE = re.compile(rf"{CHROME}/[\w-]+\.trace\.json")


def traces_of(document: AnyDocument) -> list[Path]:
    names: list[str | None] = []
    if isinstance(document, Analysis):
        names = [result.trace for result in document.optimizers]
    elif isinstance(document, ScriptRun):
        names = [trace.path for trace in document.traces]
    return [Path(name) for name in names if name and _TRACE.fullmatch(name)]


def points_of(document: AnyDocument, folder: Path) -> list[Path]:
    """Those on the disk, since a sweep that was killed lists none."""
    found = folder.glob(f"{POINTS}/*/{RESULTS}") if isinstance(document, Sweep) else ()
    runs = (path.parent.relative_to(folder) for path in found if path.parent.name.isdecimal())
    return sorted(run for run in runs if is_really_inside(folder, run / RESULTS))


def copy_measurements(document: AnyDocument, source: Path, target: Path) -> list[Path]:
    """Returns the traces that were left out for being links."""
    links = [trace for trace in traces_of(document) if not is_really_inside(source, trace)]
    for trace in traces_of(document):
        if trace not in links and (source / trace).is_file():
            with replacing(target / trace) as temporary:
                shutil.copyfile(source / trace, temporary)
    save_timelines(load_timelines(source), target)
    save(document, target)
    return [source / link for link in links]
