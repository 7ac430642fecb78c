"""Which files a path on the command line stands for, and which are left out."""

import os
import stat
from collections import defaultdict
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from pathlib import Path, PurePath

from profiler_suite import text
from profiler_suite.errors import TraceError
from profiler_suite.files import named_path, real
from profiler_suite.results import store

MAX_NAMED = 200  # of the files that are left out for one reason
NOT_A_TRACES_NAME = "it is not named like a trace or an archive"
_TRACE_SUFFIXES = (".json", ".json.tmp", ".trace", ".gz", ".bz2", ".xz", ".zst", ".zstd")
_ARCHIVE_SUFFIXES = (".zip", ".tar", ".tgz", ".tbz", ".tbz2", ".txz", ".tzst")


@dataclass(frozen=True)
class LeftOut:
    """A file that is not read, and why."""

    name: str
    reason: str


@dataclass
class TraceFiles:
    """The files to read, and those left out."""

    # Whether each was named outright: one only found in a folder may prove not to be a trace. None is standard input.
    files: dict[Path | None, bool] = field(default_factory=dict)
    left_out: list[LeftOut] = field(default_factory=list)


def is_clutter(name: str) -> bool:
    """Tell whether a name is macOS's or profsuite's bookkeeping, which is skipped without a warning."""
    return name.startswith(("._", store.OURS)) or name in (".DS_Store", "__MACOSX")


def is_run_output(path: PurePath) -> bool:
    """Tell whether a run wrote this file as a result, a report or a copy for TensorBoard."""
    return any(path.match(pattern) for pattern in store.FILE_PATTERNS)


def why_not_read(path: PurePath) -> str | None:
    """Return why a file in a folder or an archive is left out for its name, if it is."""
    if any(part.startswith(".") and part != ".." for part in path.parts):
        return "it is hidden"
    is_readable = path.name.lower().endswith(_TRACE_SUFFIXES + _ARCHIVE_SUFFIXES)
    return None if is_readable else NOT_A_TRACES_NAME


def left_out_warnings(left_out: Iterable[LeftOut]) -> list[str]:
    by_reason = defaultdict(list)
    for file in left_out:
        by_reason[file.reason].append(file.name)
    return [f"left out: {text.listed(names, MAX_NAMED)}: {reason}" for reason, names in by_reason.items()]


def path_or_input(given: str | os.PathLike[str], what: str) -> Path | None:
    """Return an argument as a path, or None for `-`, which is standard input."""
    return None if given == "-" else named_path(given, what)


def trace_files(paths: Iterable[str | os.PathLike[str]]) -> TraceFiles:
    """List the named files and those in the named folders, each once."""
    listing = TraceFiles()
    visited = dict[Path, Path]()  # from a real path to the name under which it was first met
    for path in [path_or_input(given, "a trace's path") for given in paths]:
        is_folder = path is not None and os.path.isdir(path)  # noqa: PTH112 (it accepts overlong names)
        for file in _search(path, visited) if path and is_folder else [path]:
            if isinstance(file, LeftOut):
                listing.left_out.append(file)
            elif file is None or (first := visited.setdefault(real(file), file)) == file:
                listing.files.setdefault(file, not is_folder)
            elif is_folder:
                listing.left_out.append(LeftOut(str(file), f"it is the same file as {first}"))
        if is_folder and not listing.files:
            raise no_trace_in(str(path), listing.left_out)
    if not listing.files:
        raise TraceError("no trace was named; give a trace file, or a folder of them")
    return listing


def no_trace_in(name: str, left_out: list[LeftOut]) -> TraceError:
    example = f" ({left_out[0].name}: {left_out[0].reason})" if left_out else ""
    return TraceError(f"{name} holds no trace{example}; name a trace file, or a folder or an archive of them")


def _search(folder: Path, visited: dict[Path, Path], in_a_run: bool = False) -> Iterator[Path | LeftOut]:
    visited[real(folder)] = folder
    in_a_run = in_a_run or store.is_run(folder)
    try:
        # Links last, so that a file goes by its own name.
        entries = sorted(os.scandir(folder), key=lambda entry: (entry.is_symlink(), entry.name))
    except OSError as error:
        yield LeftOut(str(folder), f"it cannot be read ({error.strerror})")
        return
    for path in (folder / entry.name for entry in entries if not is_clutter(entry.name)):
        if in_a_run and is_run_output(path):
            continue
        if not os.path.isdir(path) or path.name.startswith("."):  # noqa: PTH112 (it never raises)
            reason = why_not_read(PurePath(path.name)) or _why_not_a_file(path)
            yield LeftOut(str(path), reason) if reason else path
        elif real(folder).is_relative_to(real(path)):
            yield LeftOut(str(path), "it is a link to a folder that holds it")
        elif real(path) in visited:
            yield LeftOut(str(path), f"it is the same folder as {visited[real(path)]}")
        else:
            yield from _search(path, visited, in_a_run)


def _why_not_a_file(path: Path) -> str | None:
    try:  # a pipe with no writer would block for ever
        return None if stat.S_ISREG(path.stat().st_mode) else "it is not a file"
    except OSError as error:
        return f"it cannot be read ({error.strerror})"
