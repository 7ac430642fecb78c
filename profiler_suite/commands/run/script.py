"""`run`: a training script, executed as Python would, with every optimizer's step passing through a session."""

import atexit
import builtins
import concurrent.futures.thread  # noqa: F401  (it cannot be imported once the script's threads have been joined)
import contextlib
import functools
import importlib.machinery
import os
import pkgutil
import runpy
import sys
import threading
import types
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Any

import wrapt

from profiler_suite.commands.run.session import WatchSession
from profiler_suite.errors import InputError, ScriptInterrupt

_OUR_FRAMES = (str(Path(__file__).parent), str(Path(__file__).parents[2] / "worker/instruments"))
_BY_CTRL_C = "was interrupted"


def check_script(script: str, is_module: bool) -> None:
    if is_module and not all(map(str.isidentifier, script.removesuffix(".py").replace("-", "_").split("."))):
        raise InputError(f"{script!r} is not a module's name; give one such as package.train, or leave out -m")
    if not is_module and not Path(script).is_file():
        raise InputError(
            f"there is no script {script}; give the path of a Python file, without 'python', or a module after -m"
        )


def run_script(session: WatchSession, script: str, args: Sequence[str], is_module: bool) -> int:
    """Returns the script's exit code, once its threads and exit handlers have run too. Raises if Ctrl-C ended it."""
    # torch is the script's to import: it reads variables that the script may set first, such as OMP_NUM_THREADS.
    wrapt.register_post_import_hook(lambda torch: _follow_optimizers(torch.optim.Optimizer, session), "torch")
    code, ending = _execute(script, args, is_module, session)
    session.close_window()
    # As the interpreter would at its end, so that a checkpoint never waits for our report.
    with contextlib.suppress(KeyboardInterrupt):
        threading._shutdown()  # type: ignore[attr-defined]
    atexit._run_exitfuncs()
    session.halt_daemons()
    session.end(ending)
    if ending == _BY_CTRL_C:
        raise ScriptInterrupt
    return code


def _follow_optimizers(base: Any, session: WatchSession) -> None:
    """torch's step hooks run inside the step's profiler scope, and the window must open and close outside it."""
    add_scope = base.profile_hook_step

    def add_scope_and_hook(step: Callable[..., Any]) -> Any:
        hooks = session.attach(None)
        return hooks.around_step(add_scope(step)) if hooks else add_scope(step)

    base.profile_hook_step = staticmethod(add_scope_and_hook)


def _execute(script: str, args: Sequence[str], is_module: bool, session: WatchSession) -> tuple[int, str | None]:
    # Never put back: threads and exit handlers pickle the script's classes by this name.
    main = sys.modules["__main__"] = types.ModuleType("__main__")
    vars(main).update(__builtins__=builtins, __annotations__={})
    sys.argv[:] = ["-m" if is_module else script, *args]
    try:
        _run_in(main, script, is_module)
    except SystemExit as stop:
        if isinstance(stop.__context__, runpy._Error):  # type: ignore[attr-defined]
            session.release()
            raise InputError(f"cannot run {script}: {stop.__context__}; start where Python can import it") from None
        if stop.code is not None and not isinstance(stop.code, int):
            print(stop.code, file=sys.stderr)
        code = stop.code if isinstance(stop.code, int) else int(stop.code is not None)
        return code, f"exited with code {code}" if code else None
    except BaseException as error:
        sys.excepthook(type(error), error.with_traceback(_scripts_frames(error.__traceback__)), error.__traceback__)
        return 1, _BY_CTRL_C if type(error) is KeyboardInterrupt else f"raised {type(error).__name__}"
    return 0, None


def _run_in(main: types.ModuleType, script: str, is_module: bool) -> None:
    path = Path(script).absolute()
    is_archive = not is_module and pkgutil.get_importer(script) is not None
    first = Path.cwd() if is_module else path if is_archive else path.resolve().parent
    if is_archive or not sys.flags.safe_path:
        sys.path[: not sys.flags.safe_path] = [str(first)]
    if is_module or is_archive:
        runpy._run_module_as_main(script if is_module else "__main__", alter_argv=is_module)  # type: ignore[attr-defined]
        return
    with path.open("rb") as file:
        code = pkgutil.read_code(file) or compile(path.read_bytes(), str(path), "exec", dont_inherit=True)
    loader = importlib.machinery.SourceFileLoader("__main__", str(path))
    vars(main).update(__file__=str(path), __cached__=None, __loader__=loader)
    exec(code, vars(main))


def _scripts_frames(frames: types.TracebackType | None) -> types.TracebackType | None:
    kept = []
    while frames is not None:
        kept += [] if frames.tb_frame.f_code.co_filename.startswith(_OUR_FRAMES) else [frames]
        frames = frames.tb_next
    for entry in reversed(kept):
        frames = types.TracebackType(frames, entry.tb_frame, entry.tb_lasti, entry.tb_lineno)
    return frames


class Streams:
    """The report goes to stderr, and JSON alone to stdout. The script may replace both with a log of its own."""

    def __init__(self, as_json: bool) -> None:
        self._stdout, self._stderr = sys.stdout, sys.stderr
        self._real_stdout = os.dup(1) if as_json else None
        self._real_stderr = os.dup(2)
        self._stdout.flush()
        if as_json:
            os.dup2(2, 1)

    @contextlib.contextmanager
    def ours(self) -> Iterator[None]:
        for stream in (sys.stdout, self._stdout, self._stderr):
            with contextlib.suppress(AttributeError, OSError, ValueError):
                stream.flush()
        opened = functools.partial(open, mode="w", buffering=1, encoding=self._stderr.encoding, closefd=False)
        with (
            opened(self._real_stderr) as stderr,
            opened(self._real_stdout or self._real_stderr) as stdout,
            contextlib.redirect_stdout(stdout),
            contextlib.redirect_stderr(stderr),
        ):
            yield
