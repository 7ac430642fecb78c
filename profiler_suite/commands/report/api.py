"""`report`: rendering a stored run again, in place or in a copy."""

import contextlib
from pathlib import Path

from profiler_suite.errors import InputError, UnwritableError
from profiler_suite.files import named_path, real
from profiler_suite.report.compose import compose
from profiler_suite.report.markdown import heading
from profiler_suite.report.publish import Destination, Published
from profiler_suite.report.render import render, stored_traces
from profiler_suite.report.run_files import rendered_files
from profiler_suite.results import AnyDocument, store
from profiler_suite.results.analysis import Analysis
from profiler_suite.results.inspection import Inspection
from profiler_suite.results.store import HTML, MARKDOWN

_IN_OUR_HTML = b"img-src data:; style-src 'unsafe-inline'; script-src 'sha256-"  # in every release
_HEAD_BYTES = 2000


def run_report(run: str, top_k: int | None, destination: Destination) -> Published[AnyDocument]:
    document = store.load(path := named_path(run, "RUN"))
    results = path / store.RESULTS if path.is_dir() else path
    if destination.out is None or real(named_path(destination.out, "--out")) == real(results.parent):
        return _in_place(_with_top_k(document, top_k), results, destination.force)
    return _in_a_copy(document, top_k, results, destination)


def _with_top_k(document: AnyDocument, top_k: int | None) -> AnyDocument:
    if top_k and isinstance(document, Analysis | Inspection):
        (document.config if isinstance(document, Analysis) else document).top_k = top_k
    return document


def _in_place(document: AnyDocument, results: Path, force: bool) -> Published[AnyDocument]:
    """The report is printed even where it cannot be written."""
    folder = results.parent
    has_own_reports = _has_own_reports(document, results)
    if not results.is_file():
        return Published(document, None)  # a pipe has no folder
    others = [name for name in (MARKDOWN, HTML) if (folder / name).exists() and not has_own_reports]
    if others and not force:
        problem = f"{folder / others[0]} is not this run's, so nothing was written; pass --out DIR"
        return Published(document, None, (problem,))
    try:
        with store.RunFolder(folder, "", force=True, beside=f"{store.OURS}.report") as claim:
            claim.builds_beside = True
            claim.clear()
            render(document, claim.work, store.load_timelines(folder), traces=stored_traces(document, folder))
            claim.swap(rendered_files(document, folder) if has_own_reports else set(), keep_earlier=True)
    except UnwritableError as error:
        return Published(document, None, (f"nothing was written: {error}",))
    return Published(document, folder)


def _has_own_reports(document: AnyDocument, results: Path) -> bool:
    """Results are often saved on their own, among the user's files or beside another run."""
    folder = results.parent
    has_our_html = _IN_OUR_HTML in _head(folder / HTML)
    has_its_markdown = _head(folder / MARKDOWN).startswith(heading(compose(document)).encode() + b"\n")
    if results.name == store.RESULTS:
        return (
            has_our_html or (folder / store.TIMELINES).exists() or (has_its_markdown and not (folder / HTML).exists())
        )
    return has_our_html and has_its_markdown and not (folder / store.RESULTS).exists()


def _head(path: Path) -> bytes:
    with contextlib.suppress(OSError):
        if path.is_file():
            with path.open("rb") as file:
                return file.read(_HEAD_BYTES)
    return b""


def _in_a_copy(
    document: AnyDocument, top_k: int | None, results: Path, destination: Destination
) -> Published[AnyDocument]:
    source = results.parent
    out = real(Path(destination.out or ""))
    if any(out.is_relative_to(real(source) / part) for part in store.SUBFOLDERS) and results.name == store.RESULTS:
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
        render(_with_top_k(document, top_k), output.folder, store.load_timelines(source))
        output.swap()
        return Published(
            document, output.folder, tuple(f"{link} is behind a link, so it was not copied" for link in links)
        )
