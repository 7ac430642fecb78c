"""The folder of a long command, which goes on from what an earlier call of it stored."""

import contextlib
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from profiler_suite.config.schema import Config
from profiler_suite.errors import InputError
from profiler_suite.files import named_path
from profiler_suite.live_objects import holds_live, wrapped
from profiler_suite.report.publish import Destination, Output
from profiler_suite.results import store
from profiler_suite.results.race import Race
from profiler_suite.results.sweep import Sweep


@dataclass(frozen=True)
class Claim:
    output: Output
    earlier: list[Path]  # the folders that hold the same command's work, the latest first

    @property
    def is_under_way(self) -> bool:
        return self.output.folder in self.earlier


@contextlib.contextmanager
def claim_to_resume(
    kind: type[Sweep | Race], config: Config, vary: dict[str, list[Any]], destination: Destination, given: list[Any]
) -> Iterator[Claim]:
    """`given` is what the config was made from."""

    def same_in(folder: Path) -> Sweep | Race | None:
        with contextlib.suppress(InputError):
            stored = store.load(folder)
            if isinstance(stored, kind) and store.same_when_stored((stored.config, stored.vary), (config, vary)):
                return stored
        return None

    # A live object is stored as its name, and may have been defined anew since.
    may_resume = not destination.force and not holds_live(wrapped([given, vary]))
    out = destination.out
    command = kind.__struct_config__.tag
    if may_resume and out is None:
        folders = sorted(Path("traces").glob(f"*-{command}-*"), reverse=True)
        out = next((folder for folder in folders if (found := same_in(folder)) and found.interrupted), None)
    folder = named_path(out, "--out") if may_resume and out is not None else None
    stored, beside = (folder and same_in(folder / part) for part in ("", store.UNFINISHED))
    with store.RunFolder(out, f"{config.name}-{command}", destination.force or bool(stored or beside)) as run:
        if stored and stored.interrupted and not beside:
            run.builds_beside = False  # there is no finished run to keep
        earlier = [run.work] * bool(beside and run.builds_beside) + [run.path] * bool(stored)
        yield Claim(Output(run, is_cleared=run.work in earlier), earlier)
