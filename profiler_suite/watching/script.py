"""`run`: a training script, executed as Python would, with every optimizer's step passing through a recorder."""

import contextlib
import functools
import os
import runpy
import sys
import traceback
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any

from profiler_suite.errors import INTERRUPTED, InputError
from profiler_suite.processes import QUIET_PROFILER

if TYPE_CHECKING:
    from profiler_suite.watching.recorder import Recorder


def run_script(
    script: str,
    args: Sequence[str],
    skip: int,
    steps: int,
    top_k: int,
    out: str | None,
    force: bool,
    stdout_to_stderr: bool,
) -> "tuple[Recorder, int]":
    """The recorder, with its result, and the script's exit code."""
    if not Path(script).is_file():
        raise InputError(f"there is no script {script}; give the path of a Python file, without 'python'")
    os.environ.update(QUIET_PROFILER | dict(os.environ))
    from profiler_suite.watching.recorder import Recorder

    recorder = Recorder(Path(script).stem, skip, steps, top_k, out, force)
    with _stdout_on_stderr() if stdout_to_stderr else contextlib.nullcontext(), _steps_through(recorder):
        recorder.start()
        code, ending = _execute(script, args)
    recorder.finish(ending)
    return recorder, code


def _execute(script: str, args: Sequence[str]) -> tuple[int, str | None]:
    sys.argv = [script, *args]
    sys.path[0] = str(Path(script).resolve().parent)
    try:
        runpy.run_path(script, run_name="__main__")
    except SystemExit as stop:
        if stop.code is not None and not isinstance(stop.code, int):
            print(stop.code, file=sys.stderr)
        code = stop.code if isinstance(stop.code, int) else int(stop.code is not None)
        return code, f"exited with code {code}" if code else None
    except KeyboardInterrupt:
        return INTERRUPTED, "was interrupted"
    except BaseException as error:
        frames = error.__traceback__
        while frames is not None and frames.tb_frame.f_code.co_filename != script:
            frames = frames.tb_next  # the user's traceback starts at their script
        traceback.print_exception(type(error), error, frames)
        return 1, f"raised {type(error).__name__}"
    return 0, None


@contextlib.contextmanager
def _steps_through(recorder: "Recorder") -> Iterator[None]:
    """torch's step hooks run inside the step's profiler scope, and the window must open and close outside it."""
    from torch.optim import Optimizer

    add_scope = Optimizer.profile_hook_step

    def add_scope_and_recorder(step: Callable[..., Any]) -> Callable[..., Any]:
        scoped = add_scope(step)

        @functools.wraps(scoped)
        def recorded(optimizer: Optimizer, *args: Any, **kwargs: Any) -> Any:
            return recorder.step(optimizer, functools.partial(scoped, optimizer), args, kwargs)

        return recorded

    Optimizer.profile_hook_step = staticmethod(add_scope_and_recorder)  # type: ignore[method-assign,assignment]
    try:
        yield
    finally:
        Optimizer.profile_hook_step = staticmethod(add_scope)  # type: ignore[method-assign]


@contextlib.contextmanager
def _stdout_on_stderr() -> Iterator[None]:
    sys.stdout.flush()
    saved = os.dup(1)
    os.dup2(2, 1)
    try:
        yield
    finally:
        sys.stdout.flush()
        os.dup2(saved, 1)
        os.close(saved)
