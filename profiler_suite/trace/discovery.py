"""Which files a path on the command line stands for."""

import os
from collections.abc import Iterable, Iterator
from pathlib import Path

from profiler_suite import store
from profiler_suite.errors import TraceError

_SUFFIXES = (".json", ".gz", ".json.tmp", ".trace")


def trace_files(paths: Iterable[str | os.PathLike[str]]) -> dict[Path, bool]:
    """Each file once, and whether it was named outright. One only found in a folder may prove not to be a trace."""
    files: dict[Path, tuple[Path, bool]] = {}
    for path in map(Path, paths):
        found = list(_search(path)) if path.is_dir() else [path]
        if not found:
            raise TraceError(f"{path} holds no trace (*.json or *.json.gz); name a trace file, or a folder of them")
        for file in found:
            files.setdefault(file.resolve(), (file, file == path))
    if not files:
        raise TraceError("no trace was named; give a trace file, or a folder of them")
    return dict(files.values())


def _search(folder: Path) -> Iterator[Path]:
    # In a run's folder, the rest is results and copies for TensorBoard.
    ours = (store.RESULTS, store.TIMELINES, store.TENSORBOARD) if store.is_run(folder) else ()
    for path in sorted(folder.iterdir()):
        if path.name.startswith(".") or path.name in ours:
            continue
        if path.is_dir():
            yield from () if path.is_symlink() else _search(path)
        elif path.name.lower().endswith(_SUFFIXES):
            yield path
