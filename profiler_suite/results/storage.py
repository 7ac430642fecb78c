"""A run's `results.json` and its timelines."""

import datetime
import json
import os
from pathlib import Path

import msgspec

from profiler_suite.errors import InputError
from profiler_suite.files import is_really_inside, write_file
from profiler_suite.live_objects import stored_json
from profiler_suite.results import AnyDocument
from profiler_suite.results.analysis import Analysis
from profiler_suite.results.common import SCHEMA_VERSION, Document, Timeline
from profiler_suite.results.estimate import Estimate
from profiler_suite.results.swap import finish_interrupted_swap

RESULTS = "results.json"
TIMELINES = "timelines.json"
MARKDOWN = "report.md"
HTML = "report.html"
CSV = "sweep.csv"
CHROME = "chrome"
TENSORBOARD = "tensorboard"
PLOTS = "plots"
POINTS = "points"
SUBFOLDERS = (CHROME, TENSORBOARD, PLOTS, POINTS)
PROVENANCE = "profsuite-provenance.json"
EVENTS = "events.out.tfevents.*.profsuite"  # with the time of writing
ADAPTED_SUFFIX = ".1.pt.trace.json.gz"  # TensorBoard's plugin looks for <worker>.<digits>.pt.trace.json.gz
MANIFEST = "profsuite-manifest.json"
# Every name that a run may write, apart from its Chrome traces and a sweep's points.
FILE_PATTERNS = (
    *(RESULTS, TIMELINES, PROVENANCE, MANIFEST, MARKDOWN, HTML, CSV),
    f"{PLOTS}/*.svg",
    f"{TENSORBOARD}/*/*{ADAPTED_SUFFIX}",
    f"{TENSORBOARD}/*/{EVENTS}",
)

Timelines = dict[str, list[Timeline]]


def now() -> str:
    return datetime.datetime.now(datetime.UTC).isoformat(timespec="seconds")


def to_json(document: Document) -> bytes:
    return stored_json(document) + b"\n"


def same_when_stored(one: object, other: object) -> bool:
    return stored_json(one) == stored_json(other)


def save(document: Document, folder: Path) -> None:
    write_file(folder / RESULTS, to_json(document))


class _Header(msgspec.Struct):
    schema_version: int
    kind: str


def load(run: str | os.PathLike[str]) -> AnyDocument:
    path = Path(run) / RESULTS if Path(run).is_dir() else Path(run)
    finish_interrupted_swap(path.parent)
    try:
        return parse(path.read_bytes(), str(path))
    except OSError as error:
        raise InputError(f"cannot read {path}: {error.strerror}; name a run's folder or its {RESULTS}") from None


def parse(raw: bytes, path: str) -> AnyDocument:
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
    _upgrade(document)
    return document


def _upgrade(document: AnyDocument) -> None:
    """Fill in the fields that an earlier release lacked, or kept only in its wording."""
    if isinstance(document, Estimate):
        for held in (row.per_rank for row in document.optimizers if row.per_rank and not row.per_rank.peak_bytes):
            held.peak_bytes = held.accumulating_bytes = held.total_bytes
            document.activations_unknown = "this run counted only the step, so estimate it again"
    rows = document.optimizers if isinstance(document, Analysis) else getattr(document, "traces", ())
    for finding in (finding for row in rows for finding in row.findings):
        finding.outside_optimizer |= finding.message.startswith("Outside the optimizer, ")


def is_run(folder: Path) -> bool:
    finish_interrupted_swap(folder)
    try:
        msgspec.json.decode((folder / RESULTS).read_bytes(), type=_Header)
    except (OSError, msgspec.DecodeError):
        return False
    return True


def save_timelines(timelines: Timelines, folder: Path) -> None:
    write_file(folder / TIMELINES, msgspec.json.encode(timelines))


def load_timelines(folder: Path) -> Timelines:
    """They only decorate the HTML report, so a run without them still opens."""
    if not is_really_inside(folder, Path(TIMELINES)) or not (folder / TIMELINES).is_file():
        return {}
    try:
        return msgspec.json.decode((folder / TIMELINES).read_bytes(), type=Timelines)
    except (OSError, msgspec.DecodeError):
        return {}
