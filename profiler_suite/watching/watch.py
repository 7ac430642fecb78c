"""`with profiler_suite.watch(optimizer):`"""

import contextlib
import functools
import os
import types
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch

from profiler_suite.report.compose import compose
from profiler_suite.report.terminal import make_console, print_report
from profiler_suite.results.inspection import Inspection
from profiler_suite.text import printable
from profiler_suite.watching.recorder import Recorder


@dataclass
class Watched:
    """Both are set when the block ends, unless the optimizer never stepped."""

    result: Inspection | None = None
    folder: Path | None = None


@contextlib.contextmanager
def watch(
    optimizer: torch.optim.Optimizer,
    *,
    skip: int = 5,
    steps: int = 20,
    out: str | os.PathLike[str] | None = None,
    force: bool = False,
) -> Iterator[Watched]:
    """Time the block's training steps and profile `steps` of them after `skip`, as `profsuite run` does.

    When the block ends, even by an exception, the run folder is written and a summary is printed to stderr.
    """
    recorder, watched = Recorder(type(optimizer).__name__, skip, steps, 10, out, force), Watched()
    own_step, original = vars(optimizer).get("step"), optimizer.step

    @functools.wraps(original)
    def step(self: Any, *args: Any, **kwargs: Any) -> Any:
        return recorder.step(self, original, args, kwargs)

    # A bound method, since a learning-rate scheduler made inside the block looks for its __func__.
    vars(optimizer)["step"] = hook = types.MethodType(step, optimizer)
    ending = None
    try:
        recorder.start()
        yield watched
    except BaseException as error:
        ending = f"raised {type(error).__name__}"
        raise
    finally:
        if vars(optimizer).get("step") is hook:  # else a scheduler has wrapped it, and it now just passes through
            del vars(optimizer)["step"]
            vars(optimizer).update({"step": own_step} if own_step else {})
        recorder.finish(ending)
        watched.result, watched.folder = recorder.result, recorder.folder if recorder.result else None
        _print_summary(recorder)


def _print_summary(recorder: Recorder) -> None:
    console = make_console(stderr=True)
    lines = [recorder.problem] if recorder.problem else []
    if recorder.result and recorder.rank in (None, 0):
        report = compose(recorder.result)
        report.sections = [section for section in report.sections if section.title == "Findings"]
        print_report(report, console)
        lines = [*recorder.result.traces[0].warnings, recorder.problem or f"wrote {recorder.folder / 'report.html'}"]
    for line in lines:
        console.print(f"profsuite: {printable(line)}", soft_wrap=True)
