"""`watch`, which records a block of the caller's own training loop."""

import contextlib
import os
import sys
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path

import torch

from profiler_suite.commands.run.optimizer_wrappers import unwrap_framework
from profiler_suite.commands.run.session import WatchSession
from profiler_suite.errors import InputError
from profiler_suite.report.presentation import compose
from profiler_suite.report.terminal import make_console, print_report
from profiler_suite.results.inspection import Inspection
from profiler_suite.results.store import HTML
from profiler_suite.text import printable

TOP_K = 10


@dataclass
class Watched:
    """The result of a `watch` block, and its folder. Both are set when it ends, unless no optimizer stepped."""

    result: Inspection | None = None
    folder: Path | None = None


@contextlib.contextmanager
def watch(
    optimizer: torch.optim.Optimizer | Sequence[torch.optim.Optimizer],
    *,
    skip: int | None = None,
    steps: int = 20,
    out: str | os.PathLike[str] | None = None,
    force: bool = False,
) -> Iterator[Watched]:
    """Time the block's training steps and profile `steps` of them after `skip`, as `profsuite run` does.

    `optimizer` may be a list of them. `skip` is 5 by default, or 20 on CUDA. When the block ends, even by an exception,
    the run folder is written and a summary is printed to stderr.
    """
    given = optimizer if isinstance(optimizer, Sequence) and not hasattr(optimizer, "step") else [optimizer]
    if not given or not all(callable(getattr(candidate, "step", None)) for candidate in given):
        raise InputError("watch needs an optimizer, or a list of them; give it what your loop calls step() on")
    optimizers = list(map(unwrap_framework, given))
    script = getattr(sys.modules.get("__main__"), "__file__", None)
    session = WatchSession(type(optimizers[0]).__name__, skip, steps, TOP_K, out, force, _print_summary, script=script)
    watched = Watched()
    ending = None
    try:
        session.attach(optimizers)
        yield watched
    except BaseException as error:
        ending = f"raised {type(error).__name__}"
        raise
    finally:
        session.end(ending)
        watched.result = session.result
        watched.folder = session.folder


def _print_summary(session: WatchSession) -> None:
    console = make_console(stderr=True)
    lines = [session.problem] if session.problem else []
    if session.result and session.rank in (None, 0):
        print_report(compose(session.result), console)
        lines = list(session.warnings)
        lines.append(session.problem or f"wrote {Path(session.folder or '', HTML)}")
    for line in lines:
        console.print(f"profsuite: {printable(line)}", soft_wrap=True)
