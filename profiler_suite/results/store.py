"""A run on disk: the names of its files, its results and timelines, and the manifest of what it wrote.

A run's folder may come from someone else, so the paths and links in it are not trusted.
"""

import contextlib
import datetime
import json
import os
import re
import shutil
from collections.abc import Iterable, Iterator
from pathlib import Path

import msgspec

from profiler_suite.errors import InputError
from profiler_suite.files import is_really_inside, replacing, write_file
from profiler_suite.live_objects import stored_json
from profiler_suite.results import AnyDocument, migrate, swap
from profiler_suite.results.common import SCHEMA_VERSION, Document, Timeline

RESULTS = "results.json"
TIMELINES = "timelines.json"
PROVENANCE = "profsuite-provenance.json"
MANIFEST = "profsuite-manifest.json"
MARKDOWN = "report.md"
HTML = "report.html"
CSV = "sweep.csv"
CHROME = "chrome"
TENSORBOARD = "tensorboard"
PLOTS = "plots"
POINTS = "points"
EVENTS = "events.out.tfevents.*.profsuite"  # with the time of writing
TRACE_SUFFIX = ".trace.json"
ADAPTED_SUFFIX = ".1.pt.trace.json.gz"  # TensorBoard's plugin looks for <worker>.<digits>.pt.trace.json.gz
OURS = swap.OURS
UNFINISHED = f"{OURS}.new"

# Every name that a run may write, apart from its Chrome traces and a sweep's points.
FILE_PATTERNS = (
    *(RESULTS, TIMELINES, PROVENANCE, MANIFEST, MARKDOWN, HTML, CSV),
    f"{PLOTS}/*.svg",
    f"{TENSORBOARD}/*/*{ADAPTED_SUFFIX}",
    f"{TENSORBOARD}/*/{EVENTS}",
)
_ALL_PATTERNS = [
    prefix + pattern for prefix in ("", f"{POINTS}/*/") for pattern in (*FILE_PATTERNS, f"{CHROME}/*{TRACE_SUFFIX}")
]
_TRACE = re.compile(rf"{CHROME}/[\w-]+{re.escape(TRACE_SUFFIX)}")

Timelines = dict[str, list[Timeline]]  # by the optimizer's name, or the trace's path


class _Header(msgspec.Struct):
    """The fields that the results of every release have."""

    schema_version: int
    kind: str


class _Manifest(msgspec.Struct):
    """The files that a run wrote. It names its document, since other results may be saved beside it or over it."""

    kind: str
    created: str
    files: list[str]


def now() -> str:
    return datetime.datetime.now(datetime.UTC).isoformat(timespec="seconds")


def to_json(document: Document) -> bytes:
    return stored_json(document) + b"\n"


def same_when_stored(first: object, second: object) -> bool:
    return stored_json(first) == stored_json(second)


def save(document: Document, folder: Path) -> None:
    write_file(folder / RESULTS, to_json(document))


def load(run: str | os.PathLike[str]) -> AnyDocument:
    """Read the document of a run's folder, or of a results file."""
    path = Path(run) / RESULTS if Path(run).is_dir() else Path(run)
    swap.finish_interrupted_swap(path.parent)
    try:
        return parse(path.read_bytes(), str(path))
    except OSError as error:
        raise InputError(f"cannot read {path}: {error.strerror}; name a run's folder or its {RESULTS}") from None


def parse(raw: bytes, path: str) -> AnyDocument:
    """Decode a document that this or an earlier release wrote. `path` names it in errors."""
    try:
        text = raw.decode(json.detect_encoding(raw))
        header = msgspec.json.decode(text, type=_Header)
        if header.schema_version > SCHEMA_VERSION:
            raise InputError(
                f"{path} has format version {header.schema_version}, newer than the {SCHEMA_VERSION} "
                "that this release reads; upgrade profsuite"
            )
        document: AnyDocument = msgspec.json.decode(text, type=AnyDocument)
    except (msgspec.DecodeError, UnicodeDecodeError, RecursionError) as error:
        raise InputError(f"{path} is damaged or is not a profsuite result ({error}); measure the run again") from None
    migrate.upgrade(document)
    return document


def is_run(folder: Path) -> bool:
    swap.finish_interrupted_swap(folder)
    try:
        msgspec.json.decode((folder / RESULTS).read_bytes(), type=_Header)
    except (OSError, msgspec.DecodeError):
        return False
    return True


def save_timelines(timelines: Timelines, folder: Path) -> None:
    write_file(folder / TIMELINES, msgspec.json.encode(timelines))


def load_timelines(folder: Path) -> Timelines:
    """Read a run's timelines, or return none: they only decorate the HTML report."""
    with contextlib.suppress(OSError, msgspec.DecodeError):
        if _is_plain_file(folder, Path(TIMELINES)):
            return msgspec.json.decode((folder / TIMELINES).read_bytes(), type=Timelines)
    return {}


def _is_plain_file(folder: Path, file: Path) -> bool:
    return is_really_inside(folder, file) and (folder / file).is_file()


def traces_of(document: Document) -> list[Path]:
    """Return the Chrome traces that a document keeps in its run's folder."""
    return [Path(name) for name in document.trace_files() if _TRACE.fullmatch(name)]


def stored_traces(document: Document, folder: Path) -> dict[str, Path]:
    """Return the document's traces that are in the folder, by the names that it gives them."""
    return {trace.as_posix(): folder / trace for trace in traces_of(document) if _is_plain_file(folder, trace)}


def points_of(document: Document, folder: Path) -> list[Path]:
    """Return the folders of a sweep's points. They are found on the disk, since a sweep that was killed lists none."""
    if not document.has_points:
        return []
    points = (path.parent.relative_to(folder) for path in folder.glob(f"{POINTS}/*/{RESULTS}"))
    return sorted(point for point in points if point.name.isdecimal() and is_really_inside(folder, point / RESULTS))


def copy_measurements(document: Document, source: Path, target: Path) -> list[Path]:
    """Copy a run's results, timelines and traces. Return the traces that were left out for being behind links."""
    for name, trace in stored_traces(document, source).items():
        with replacing(target / name) as temporary:
            shutil.copyfile(trace, temporary)
    save_timelines(load_timelines(source), target)
    save(document, target)
    return [source / trace for trace in traces_of(document) if not is_really_inside(source, trace)]


def in_the_way(folder: Path) -> Iterator[Path]:
    """Yield the files in a folder that have a name which a run may write, whoever wrote them."""
    return (path for pattern in _ALL_PATTERNS for path in folder.glob(pattern))


def measurement_files(document: Document, folder: Path) -> set[Path]:
    """Return the files that a command may store before any report is rendered, with those of a sweep's points."""
    return {Path(RESULTS), Path(TIMELINES), Path(PROVENANCE), *traces_of(document), *_point_files(document, folder)}


def _point_files(document: Document, folder: Path) -> set[Path]:
    return {point / file for point in points_of(document, folder) for file in run_files(folder / point)}


def replaced_events(earlier: Iterable[Path], written: set[Path]) -> set[Path]:
    """Return the earlier event files in a folder that has a new one, since each gets a new name."""
    folders = {file.parent for file in written if file.match(EVENTS)}
    return {file for file in earlier if file.match(EVENTS) and file.parent in folders} - written


def save_manifest(document: Document, folder: Path, files: Iterable[Path]) -> None:
    """Record the files, relative to the folder, that belong to the document's run."""
    manifest = _Manifest(document.kind, document.created, sorted(file.as_posix() for file in files))
    write_file(folder / MANIFEST, msgspec.json.encode(manifest))


def load_manifest(document: Document, folder: Path) -> set[Path] | None:
    """Return the files that the document's manifest lists, or None if the folder holds no manifest of this document.

    Only files in the folder count, and only under names that a run may write.
    """
    with contextlib.suppress(OSError, ValueError):
        if _is_plain_file(folder, Path(MANIFEST)):
            manifest = msgspec.json.decode((folder / MANIFEST).read_bytes(), type=_Manifest)
            if (manifest.kind, manifest.created) == (document.kind, document.created):
                candidates = {path.relative_to(folder) for path in in_the_way(folder)}
                listed = candidates.intersection(map(Path, [*manifest.files, MANIFEST]))
                return {file for file in listed if is_really_inside(folder, file.parent)}
    return None


def run_files(folder: Path) -> set[Path]:
    """Return the files, relative to the folder, that its run wrote. Any other is the user's.

    None can be told where the results are damaged.
    """
    try:
        document = load(folder)
    except InputError:
        return set()
    if (listed := load_manifest(document, folder)) is not None:
        return listed | _point_files(document, folder)  # `report` may have rendered a point since
    files = measurement_files(document, folder) | migrate.rendered_files(document, folder)
    return {file for file in files if os.path.lexists(folder / file)}
