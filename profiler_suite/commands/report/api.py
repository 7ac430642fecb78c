"""`report`: rendering a stored run again, in place or in a copy."""

import contextlib
from pathlib import Path

from profiler_suite.errors import InputError, UnwritableError
from profiler_suite.files import named_path, real
from profiler_suite.report.presentation import presentation_of
from profiler_suite.report.publish import Destination, Published, RunFolder
from profiler_suite.report.render import render
from profiler_suite.results import AnyDocument, store


def run_report(run: str, top_k: int | None, destination: Destination) -> Published[AnyDocument]:
    """Render a run's folder or a results file. `top_k` changes the report, and not the stored results."""
    path = named_path(run, "RUN")
    document = store.load(path)
    results = path / store.RESULTS if path.is_dir() else path
    if destination.out is None or real(named_path(destination.out, "--out")) == real(results.parent):
        if top_k:
            presentation_of(document).set_top_k(document, top_k)
        return _in_place(document, results, destination.force)
    return _in_a_copy(document, top_k, results, destination)


def _in_place(document: AnyDocument, results: Path, force: bool) -> Published[AnyDocument]:
    """Render beside the results. Where that cannot be done, warn, so that the report is still printed."""
    if not results.is_file():
        return Published(document, None)  # a pipe has no folder
    folder = results.parent
    earlier = _files_of(document, results)
    others = [name for name in (store.MARKDOWN, store.HTML) if (folder / name).exists() and Path(name) not in earlier]
    if others and not force:
        problem = f"{folder / others[0]} is not this run's, so nothing was written; pass --out DIR"
        return Published(document, None, (problem,))
    try:
        with RunFolder(folder, force=True, beside=f"{store.OURS}.report") as claim:
            claim.builds_beside = True
            claim.clear()
            traces = store.stored_traces(document, folder)
            written = render(document, claim.folder, store.load_timelines(folder), traces, kept=earlier)
            claim.swap(earlier & written | store.replaced_events(earlier, written))
    except UnwritableError as error:
        return Published(document, None, (f"nothing was written: {error}",))
    return Published(document, folder)


def _files_of(document: AnyDocument, results: Path) -> set[Path]:
    """Return the files that belong to these results, which may lie loose among the user's or beside another run."""
    folder = results.parent
    if results.name == store.RESULTS:
        return store.run_files(folder)
    if (folder / store.RESULTS).exists():
        return set()
    return store.load_manifest(document, folder) or set()


def _in_a_copy(
    document: AnyDocument, top_k: int | None, results: Path, destination: Destination
) -> Published[AnyDocument]:
    source = results.parent
    out = real(Path(destination.out or ""))
    subfolders = store.CHROME, store.TENSORBOARD, store.PLOTS, store.POINTS
    if results.name == store.RESULTS and any(out.is_relative_to(real(source) / name) for name in subfolders):
        raise InputError(f"--out {destination.out} lies among the run's own files; pick a folder outside it")
    with destination.claim() as output:
        if output.would_remove([results]):
            raise InputError(f"replacing the run in {destination.out} would delete {results}; pick another --out")
        output.clear()
        links = []
        for point in store.points_of(document, source):
            with contextlib.suppress(InputError):  # the sweep's own table does not need it
                links += store.copy_measurements(store.load(source / point), source / point, output.folder / point)
        links += store.copy_measurements(document, source, output.folder)
        if top_k:  # only now, so that the copy keeps the stored value
            presentation_of(document).set_top_k(document, top_k)
        render(document, output.folder, store.load_timelines(source))
        output.swap()
        warnings = tuple(f"{link} is behind a link, so it was not copied" for link in links)
        return Published(document, output.folder, warnings)
