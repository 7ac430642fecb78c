"""A run's folder and its `results.json`."""

import contextlib
import datetime
import itertools
import json
import os
from pathlib import Path
from types import TracebackType
from typing import Self

import msgspec
import psutil

from profiler_suite.errors import InputError
from profiler_suite.files import write_file
from profiler_suite.results import AnyDocument
from profiler_suite.results.common import SCHEMA_VERSION, Document, Timeline
from profiler_suite.text import slug

RESULTS = "results.json"
TIMELINES = "timelines.json"
CHROME = "chrome"
TENSORBOARD = "tensorboard"
PLOTS = "plots"
POINTS = "points"
_LOCK = ".profsuite.lock"
# By pattern and not by folder, so that replacing a run spares whatever else the user keeps there.
_OWN_FILES = (
    *(RESULTS, TIMELINES, "report.md", "report.html", "sweep.csv"),
    f"{CHROME}/*.trace.json",
    f"{TENSORBOARD}/*/*.1.pt.trace.json.gz",
    f"{TENSORBOARD}/*/events.out.tfevents.0.profsuite",
    *(f"{PLOTS}/{name}.svg" for name in ("phases", "steps", "memory", "roofline", "times", "pareto", "cost-[0-9]*")),
)

Timelines = dict[str, list[Timeline]]


def now() -> str:
    return datetime.datetime.now(datetime.UTC).isoformat(timespec="seconds")


def to_json(document: Document) -> bytes:
    return msgspec.json.encode(document) + b"\n"


def save(document: Document, folder: Path) -> None:
    write_file(folder / RESULTS, to_json(document))


class _Header(msgspec.Struct):
    schema_version: int
    kind: str


def load(run: str | os.PathLike[str]) -> AnyDocument:
    path = Path(run) / RESULTS if Path(run).is_dir() else Path(run)
    try:
        raw = path.read_bytes()
        text = raw.decode(json.detect_encoding(raw))
        header = msgspec.json.decode(text, type=_Header)
        if header.schema_version > SCHEMA_VERSION:
            raise InputError(
                f"{path} has format version {header.schema_version}, newer than the {SCHEMA_VERSION} "
                "that this release reads; upgrade profsuite"
            )
        document: AnyDocument = msgspec.json.decode(text, type=AnyDocument)
    except OSError as error:
        raise InputError(f"cannot read {path}: {error.strerror}; name a run's folder or its {RESULTS}") from None
    except (msgspec.DecodeError, UnicodeDecodeError, RecursionError) as error:
        raise InputError(f"{path} is damaged or is not a profsuite result ({error}); measure the run again") from None
    return document


def is_run(folder: Path) -> bool:
    try:
        msgspec.json.decode((folder / RESULTS).read_bytes(), type=_Header)
    except (OSError, msgspec.DecodeError):
        return False
    return True


def save_timelines(timelines: Timelines, folder: Path) -> None:
    write_file(folder / TIMELINES, msgspec.json.encode(timelines))


def load_timelines(folder: Path) -> Timelines:
    """They only decorate the HTML report, so a run without them still opens."""
    try:
        return msgspec.json.decode((folder / TIMELINES).read_bytes(), type=Timelines)
    except (OSError, msgspec.DecodeError):
        return {}


class RunFolder:
    """A folder claimed for one run. An earlier run in it is removed only by `clear`, once the input has passed."""

    def __init__(self, out: str | os.PathLike[str] | None, name: str, force: bool = False, resume: bool = False):
        try:
            self._created = out is None or not Path(out).exists()
            self.path = _new_default_folder(name) if out is None else Path(out)
            self.path.mkdir(parents=True, exist_ok=True)
            self._lock()
            taken = self._own_files()  # under the lock, or a run could finish here in between
        except OSError as error:
            raise InputError(f"cannot write to {out or 'traces'}: {error.strerror}; pick another --out") from None
        if taken and not (force or resume):
            self.release()
            held = "a run" if taken[0].name == RESULTS else taken[0].name
            raise InputError(f"{self.path} already holds {held}; pass --force to replace it, or pick another --out")

    def _lock(self) -> None:
        lock = self.path / _LOCK
        with contextlib.suppress(FileNotFoundError, ValueError):
            if not psutil.pid_exists(int(lock.read_text())):
                lock.unlink()  # left by a run that was killed
        try:
            file = lock.open("x")
        except FileExistsError:
            raise InputError(
                f"another run is writing to {self.path}; pick another --out, or delete {lock} if there is none"
            ) from None
        try:
            with file:
                file.write(str(os.getpid()))
        except OSError:
            self.release()
            raise

    def _own_files(self) -> list[Path]:
        runs = [self.path, *self.path.glob(f"{POINTS}/[0-9][0-9][0-9]")]
        return [path for run in runs for pattern in _OWN_FILES for path in run.glob(pattern)]

    def would_clear(self, path: Path) -> bool:
        return bool({path.resolve(), path.resolve() / RESULTS} & {own.resolve() for own in self._own_files()})

    def clear(self) -> None:
        for path in self._own_files():
            path.unlink()
            for folder in path.relative_to(self.path).parents[:-1]:
                with contextlib.suppress(OSError):
                    (self.path / folder).rmdir()  # only succeeds once it is empty

    def release(self) -> None:
        with contextlib.suppress(OSError):
            (self.path / _LOCK).unlink()
            for half_written in self.path.glob(f"{CHROME}/.*.part*"):  # by a worker that was killed
                half_written.unlink()
            if self._created:
                self.path.rmdir()  # only succeeds when nothing was written

    def __enter__(self) -> Self:
        return self

    def __exit__(self, kind: type | None, error: BaseException | None, traceback: TracebackType | None) -> None:
        self.release()


def _new_default_folder(name: str) -> Path:
    stem = f"{slug(name)}-{datetime.datetime.now():%Y%m%d-%H%M%S}"
    Path("traces").mkdir(exist_ok=True)
    copies = itertools.count(2)
    path = Path("traces", stem)
    while True:
        try:
            path.mkdir()
        except FileExistsError:
            path = Path("traces", f"{stem}-{next(copies)}")
        else:
            return path
