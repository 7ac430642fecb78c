"""Running a training script as Python would, with every optimizer's step passing through a session."""

import atexit
import builtins
import concurrent.futures.thread  # noqa: F401  (it cannot be imported once the script's threads have been joined)
import contextlib
import functools
import importlib.machinery
import importlib.util
import os
import pkgutil
import shlex
import sys
import threading
import types
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import click
import wrapt

from profiler_suite.commands.cli_options import Style, allow_any_character
from profiler_suite.commands.run.launchers import LaunchedRanks
from profiler_suite.commands.run.session import WatchSession
from profiler_suite.errors import InputError, ScriptInterrupt
from profiler_suite.text import printable
from profiler_suite.worker.instruments.torch_internals import Internal, missing

_OUR_FOLDERS = (str(Path(__file__).parent), str(Path(__file__).parents[2] / "worker/instruments"))
_BY_CTRL_C = "was interrupted"


class _NoModuleError(Exception):
    """There is no module to run. Unlike an ImportError, it cannot come from the script."""


def check_script(script: str, is_module: bool) -> None:
    if is_module and (script.endswith(".py") or not all(map(str.isidentifier, script.replace("-", "_").split(".")))):
        raise InputError(f"{script!r} is not a module's name; give one such as package.train, or leave out -m")
    if not is_module and not Path(script).is_file():
        raise InputError(
            f"there is no script {script}; give the path of a Python file, without 'python', or a module after -m"
        )


def run_script(session: WatchSession, ranks: LaunchedRanks, script: str, args: Sequence[str], is_module: bool) -> int:
    """Run the script, its threads and its exit handlers, and return its exit code. Raise if Ctrl-C ended it."""
    # torch is the script's to import: it reads variables that the script may set first, such as OMP_NUM_THREADS.
    wrapt.register_post_import_hook(lambda torch: _follow_optimizers(torch.optim.Optimizer, session), "torch")
    code, ending = _execute(script, args, is_module, session)
    ranks.take_over()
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
    """Hook every optimizer class's step, through the decorator with which torch gives it a profiler scope.

    torch's step hooks run inside that scope, and the window must open and close outside it.
    """
    if cause := missing([Internal.STEP_DECORATOR]):
        session.problem = f"nothing could be recorded: {cause}; use profiler_suite.watch"
        return
    add_scope = base.profile_hook_step

    def add_scope_and_hook(step: Callable[..., Any]) -> Any:
        hooks = session.attach(None)
        return hooks.around_step(add_scope(step)) if hooks else add_scope(step)

    base.profile_hook_step = staticmethod(add_scope_and_hook)


def _execute(script: str, args: Sequence[str], is_module: bool, session: WatchSession) -> tuple[int, str | None]:
    """Run the script as `__main__`. Return its exit code, and how it ended if not normally."""
    # Threads and exit handlers pickle the script's classes by this name, so it stays. runpy would take it back.
    main = sys.modules["__main__"] = types.ModuleType("__main__")
    vars(main).update(__builtins__=builtins, __annotations__={})
    sys.argv[:] = ["-m" if is_module else script, *args]
    try:
        exec(_load(main, script, is_module), vars(main))
    except _NoModuleError as error:
        session.release()
        raise InputError(f"cannot run {script}: {error}; start where Python can import it") from None
    except SystemExit as stop:
        if stop.code is not None and not isinstance(stop.code, int):
            print(stop.code, file=sys.stderr)
        code = stop.code if isinstance(stop.code, int) else int(stop.code is not None)
        return code, f"exited with code {code}" if code else None
    except BaseException as error:
        sys.excepthook(type(error), error.with_traceback(_without_our_frames(error.__traceback__)), error.__traceback__)
        return 1, _BY_CTRL_C if type(error) is KeyboardInterrupt else f"raised {type(error).__name__}"
    return 0, None


def _load(main: types.ModuleType, script: str, is_module: bool) -> types.CodeType:
    """Return the code of a file, a zip application or a module. Set `sys.path` and `main` up for it."""
    path = Path(script).absolute()
    archive = None if is_module else pkgutil.get_importer(str(path))
    if not sys.flags.safe_path:
        sys.path[0] = str(Path.cwd() if is_module else path if archive else path.resolve().parent)
    elif archive:
        sys.path.insert(0, str(path))
    if not is_module and not archive:
        loader = importlib.machinery.SourceFileLoader("__main__", str(path))
        vars(main).update(__file__=str(path), __cached__=None, __loader__=loader)
        with path.open("rb") as file:
            return pkgutil.read_code(file) or compile(path.read_bytes(), str(path), "exec", dont_inherit=True)
    spec: Any = archive.find_spec("__main__") if archive else _find_module(script)
    code: types.CodeType | None = spec and spec.loader.get_code(spec.name)
    if code is None:
        raise _NoModuleError("it has no Python code to run as __main__")
    vars(main).update(
        __file__=spec.origin, __cached__=spec.cached, __loader__=spec.loader, __package__=spec.parent, __spec__=spec
    )
    if is_module:
        sys.argv[0] = spec.origin
    return code


def _find_module(name: str) -> importlib.machinery.ModuleSpec:
    """Find the module that `python -m` would run, which for a package is its `__main__`."""
    try:
        spec = importlib.util.find_spec(name)
    except ModuleNotFoundError as error:
        if not f"{name}.".startswith(f"{error.name}."):
            raise  # from an import inside one of its packages
        raise _NoModuleError(error) from None
    except ValueError as error:  # the name is `__main__` itself
        raise _NoModuleError(error) from None
    if spec is None:
        raise _NoModuleError(f"No module named {name}")
    return spec if spec.submodule_search_locations is None else _find_module(f"{name}.__main__")


def _without_our_frames(traceback: types.TracebackType | None) -> types.TracebackType | None:
    kept = []
    while traceback is not None:
        if not traceback.tb_frame.f_code.co_filename.startswith(_OUR_FOLDERS):
            kept.append(traceback)
        traceback = traceback.tb_next
    for entry in reversed(kept):
        traceback = types.TracebackType(traceback, entry.tb_frame, entry.tb_lasti, entry.tb_lineno)
    return traceback


class Streams:
    """Copies of stdout and stderr for the report, since the script may replace both with a log of its own."""

    def __init__(self, style: Style, is_launched: bool) -> None:
        self._is_launched = is_launched  # by the script of another rank, which tells if nothing stepped
        self._style = style
        self._stdout, self._stderr = sys.stdout, sys.stderr
        self._real_stdout = os.dup(1) if style == "json" else None
        self._real_stderr = os.dup(2)
        self._stdout.flush()
        if style == "json":
            os.dup2(2, 1)

    def show(self, session: WatchSession) -> None:
        """Print the report, or why there is none, to stderr. JSON alone goes to stdout."""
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
            allow_any_character()
            if session.problem and not (session.rank and session.never_stepped and self._is_launched):
                click.echo(printable(f"{'Error' if session.never_stepped else 'Warning'}: {session.problem}"), err=True)
            if session.result and session.rank in (None, 0):
                from profiler_suite.commands.output import show
                from profiler_suite.report.publish import Published

                folder = None if session.problem else session.folder
                show(Published(session.result, folder, session.warnings), self._style)
            if session.result and session.rank == 0 and not session.problem:
                ranks = shlex.quote(str(session.ranks_folder))
                click.echo(printable(f"This is rank 0. To compare the ranks, run: profsuite inspect {ranks}"), err=True)
