"""Where `run` and `watch` store their result. The folder may be the script's too, so it is left alone until then."""

import contextlib
import errno
import itertools
import os
import re
import shutil
import tempfile
from dataclasses import replace
from pathlib import Path

from profiler_suite.errors import BusyError, InputError, UnwritableError
from profiler_suite.files import named_path, real, replacing
from profiler_suite.report.publish import Published, RunFolder, default_folder, numbered
from profiler_suite.report.render import rendered_files
from profiler_suite.results import store
from profiler_suite.results.inspection import ScriptRun

_RANK = re.compile(r"rank(\d+)")
SUBFOLDER = "profsuite"  # for the run, where the script's own files have the same names as ours

Stamps = dict[Path, tuple[int, int, int]]  # each file's inode, size and time, one of which any write would change


def _stamps(folder: Path) -> Stamps:
    statuses = ((path, path.lstat()) for path in store.in_the_way(folder))
    return {path: (status.st_ino, status.st_size, status.st_mtime_ns) for path, status in statuses}


def _try_writing(folder: Path) -> None:
    """Raise what creating the folder would, and leave no trace."""
    nearest = next(path for path in (folder, *folder.parents) if os.path.lexists(path))
    tempfile.TemporaryFile(dir=nearest).close()
    for name in folder.relative_to(nearest).parts:
        with contextlib.suppress(FileNotFoundError):
            (nearest / name).lstat()  # a name may be too long


def rank_folder(shared: Path, rank: int) -> Path:
    return shared / f"rank{rank}"


def _rank_folders(shared: Path) -> dict[int, Path]:
    return {int(match[1]): path for path in sorted(shared.glob("rank*")) if (match := _RANK.fullmatch(path.name))}


class ScriptDestination:
    """The folder for a script's run: `out`, or a subfolder of it if the script's own files would be replaced."""

    def __init__(self, out: str | os.PathLike[str] | None, name: str, force: bool) -> None:
        """Refuse now what would otherwise fail after the training, without creating anything."""
        shown = default_folder(name) if out is None else named_path(out, "--out")
        self._out = real(shown)  # absolute, since the script may change directory
        self._is_default = out is None
        try:
            _try_writing(self._out)
        except OSError as error:
            cause = "it is not a folder" if error.errno == errno.ENOTDIR else error.strerror
            if error.errno not in (errno.ENOSPC, errno.EDQUOT):  # there may be room by the end
                raise UnwritableError(f"cannot write to {shown}: {cause}; pick another --out") from None
        self._replaceable = Stamps()
        for folder in () if out is None else (shown, shown / SUBFOLDER, *_rank_folders(shown).values()):
            if store.is_run(folder):
                if not force:
                    raise InputError(f"{folder} already holds a run; pass --force to replace it, or pick another --out")
                self._replaceable |= _stamps(real(folder))
        self._written: Path | None = None
        self._superseded: list[Path] = []

    def share(self, rank: int, world_size: int) -> Path:
        """Store into a rank's subfolder from now on. Return the folder that the ranks share."""
        shared = self._out
        for shared in numbered(self._out) if self._is_default else ():
            with contextlib.suppress(FileExistsError):  # another run began in the same second
                shared.mkdir(parents=True)
                break
        self._out, self._is_default = rank_folder(shared, rank), False
        # `inspect` would take an earlier run's traces for more ranks.
        self._superseded = [shared, *(path for other, path in _rank_folders(shared).items() if other >= world_size)]
        return shared

    def _remove_superseded(self) -> None:
        """Remove the runs that `force` gave up and that no rank replaces, unless the script has written over them."""
        for folder in self._superseded:
            stamps = _stamps(folder)
            for path in (folder / file for file in store.run_files(folder)):
                if path in stamps and self._replaceable.get(path) == stamps[path]:
                    path.unlink(missing_ok=True)

    def publish(
        self, result: ScriptRun, timelines: store.Timelines, trace: Path, is_unfinished: bool
    ) -> Published[ScriptRun]:
        """Store the result with a copy of its trace. A later call replaces it, unless the script has done so."""
        with self._claim(result, trace) as output:
            output.clear()
            if trace.exists():
                try:
                    with replacing(output.folder / result.traces[0].path) as copy:
                        shutil.copyfile(trace, copy)
                except InputError as error:  # the results may still fit
                    result.traces[0].warnings.append(f"the trace was not kept: {error}")
            published = output.publish(result, timelines, is_unfinished=is_unfinished and output.path != self._written)
            if published.folder == output.path:
                self._written = output.path
                self._replaceable |= _stamps(output.path)
                self._remove_superseded()
            if output.path != self._out and not self._is_default:
                moved = f"the run went into a subfolder, so as to replace none of the files in {self._out}"
                return replace(published, warnings=(*published.warnings, moved))
            return published

    def _claim(self, result: ScriptRun, trace: Path) -> RunFolder:
        """Claim the first folder that is free, and that no other run is writing to."""
        fallbacks = numbered(self._out if self._is_default else self._out / SUBFOLDER)
        for folder in itertools.chain([self._out], fallbacks):
            if self._is_free(folder, result, trace):
                with contextlib.suppress(BusyError):
                    return RunFolder(folder, force=True)
        raise AssertionError("the candidates are endless")

    def _is_free(self, folder: Path, result: ScriptRun, trace: Path) -> bool:
        """Tell whether storing here would replace nothing but a run that `force`, or our own last call, gave up."""
        if os.path.lexists(folder) and not folder.is_dir() and folder != self._out:
            return False
        if not (stamps := _stamps(folder)):
            return True
        earlier = {folder / file for file in store.run_files(folder)} & stamps.keys()
        if any(self._replaceable.get(path) != stamps[path] for path in earlier):
            return False
        if not (others := stamps.keys() - earlier):
            return True
        rendered = rendered_files(result, folder, {}, {result.traces[0].path: trace}, is_new=True)
        new = store.measurement_files(result, folder) | {file.path for file in rendered}
        return others.isdisjoint(folder / file for file in new)
