"""The code, data and machine behind a stored measurement, which must be the same for it to be reused."""

import functools
import hashlib
import json
import os
import platform
import sys
import time
from collections.abc import Iterable
from importlib.machinery import PathFinder
from pathlib import Path

import msgspec
import numpy as np

from profiler_suite import text
from profiler_suite.config.schema import Config
from profiler_suite.files import write_file
from profiler_suite.measure.protocol import WorkloadInfo
from profiler_suite.processes import worker_import_path
from profiler_suite.results import store
from profiler_suite.results.analysis import Analysis
from profiler_suite.results.race import Race

_UNKNOWN = "unknown"
MAX_HASHED_BYTES = 100_000_000  # a larger file goes by its size and time
LOSS_TOLERANCE = 1e-4  # relative


class _Provenance(msgspec.Struct):
    """What a run's provenance file holds."""

    host: str
    import_path: str
    files: dict[str, str]  # a digest of each one that a worker imported, or that the workload read
    first_losses: list[float]
    turn_group: str = ""  # shared by the points of a sweep that took turns


def save_provenance(
    config: Config,
    workload_info: WorkloadInfo,
    files: Iterable[str],
    began_s: float,
    folder: Path,
    turn_group: str = "",
) -> None:
    """Write the run's provenance file. A file that was changed after `began_s` never counts as unchanged."""
    digests = {
        file: _digest(file, unless_changed_after_s=began_s) for file in sorted({*files, *workload_info.data_files})
    }
    provenance = _Provenance(_host(), _import_path(config), digests, workload_info.first_losses, turn_group)
    # Unlike msgspec, json takes a file's name that is not UTF-8.
    write_file(folder / store.PROVENANCE, json.dumps(msgspec.structs.asdict(provenance)))


def what_changed(stored: Analysis | Race, folder: Path, workload_info: WorkloadInfo) -> str | None:
    """Return why a stored run cannot be reused, or None if it can."""
    for field in msgspec.structs.fields(stored.environment):
        before, now = (getattr(side.environment, field.name) for side in (stored, workload_info))
        if before != now:
            return f"{field.name.replace('_', ' ')} was {text.code(str(before))} and is now {text.code(str(now))}"
    if not store.same_when_stored(stored.parameters, workload_info.parameters):
        return "the workload has other parameters now"
    if (provenance := _load(folder)) is None:
        return "nothing says which code and data were measured"
    if provenance.host != _host():
        return "this is another machine"
    if provenance.import_path != _import_path(stored.config):
        return "the code is now imported from another place"
    if change := changed_file(folder):
        return change
    before, now = provenance.first_losses, workload_info.first_losses
    is_same_data = len(before) == len(now) and np.allclose(now, before, LOSS_TOLERANCE, atol=0, equal_nan=True)
    is_same_data &= provenance.files.keys() >= set(workload_info.data_files)
    return None if is_same_data else "the workload's data has changed"


def digests_in(folder: Path) -> dict[str, str]:
    return provenance.files if (provenance := _load(folder)) else {}


def turn_group_in(folder: Path) -> str:
    return provenance.turn_group if (provenance := _load(folder)) else ""


def changed_file(folder: Path) -> str | None:
    """Return a phrase that names a file which has changed since the run recorded it, if any has."""
    files = digests_in(folder)
    changed = next((file for file, digest in files.items() if digest == _UNKNOWN or digest != _digest(file)), None)
    return changed and f"{text.code('/'.join(Path(changed).parts[-2:]))} has changed"


def _load(folder: Path) -> _Provenance | None:
    try:
        return msgspec.convert(json.loads((folder / store.PROVENANCE).read_bytes()), _Provenance)
    except (OSError, ValueError):
        return None


def _hashed(value: object) -> str:
    """Hash a value, since runs are passed around and need not say whose they are."""
    return hashlib.sha256(ascii(value).encode()).hexdigest()


def _host() -> str:
    return _hashed(platform.node())


def _import_path(config: Config) -> str:
    """Hash where the config's targets are imported from: unchanged files prove nothing if a worker finds others."""
    targets = [config.workload.target, *(entry.target for spec in config.optimizers for entry in spec.chain())]
    path = worker_import_path()
    PathFinder.invalidate_caches()
    specs = [PathFinder.find_spec(str(target).replace(":", ".").split(".")[0], path) for target in targets if target]
    places = [spec and (spec.origin or list(spec.submodule_search_locations or ())) for spec in specs]
    return _hashed((places, os.environ.get("PYTHONPATH"), sys.prefix))


def _digest(file: str, unless_changed_after_s: float = float("inf")) -> str:
    try:
        status = Path(file).stat()
        if unless_changed_after_s <= status.st_mtime <= time.time() or not Path(file).is_file():
            return _UNKNOWN
        if status.st_size > MAX_HASHED_BYTES:
            return _hashed((status.st_size, status.st_mtime_ns))
        return _content_digest(file, status.st_mtime_ns, status.st_ctime_ns)
    except (OSError, ValueError):
        return _UNKNOWN


@functools.cache
def _content_digest(file: str, *_times_ns: int) -> str:
    with Path(file).open("rb") as opened:
        return hashlib.file_digest(opened, "sha256").hexdigest()[:16]
