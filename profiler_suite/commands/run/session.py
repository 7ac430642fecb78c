"""One `run` or `watch`, from checking its folder to storing its result. It imports torch only when it is attached."""

import contextlib
import functools
import os
import shutil
import tempfile
import weakref
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from pathlib import Path
from types import FrameType
from typing import TYPE_CHECKING, Any

from profiler_suite import text
from profiler_suite.commands.run.destination import ScriptDestination, rank_folder
from profiler_suite.commands.run.signals import Callbacks, Signals
from profiler_suite.errors import InputError
from profiler_suite.files import named_path
from profiler_suite.results.inspection import ScriptRun

if TYPE_CHECKING:
    from profiler_suite.commands.run.hooks import Hooks

_SESSIONS = weakref.WeakSet["WatchSession"]()


class WatchSession:
    """Owns the hooks, signal handlers and folders of one recording. `show` prints its outcome at the end."""

    def __init__(
        self,
        name: str,
        skip: int | None,
        steps: int,
        top_k: int,
        out: str | os.PathLike[str] | None,
        force: bool,
        show: "Callable[[WatchSession], None]",
        rank: int | None = None,
        script: str | None = None,
    ) -> None:
        if (skip or 0) < 0 or steps < 1:
            raise InputError("skip must be 0 or more, and steps 1 or more")
        given = os.environ.get("RANK", "")
        if rank is None and given.isdecimal() and os.environ.get("WORLD_SIZE", "").isdecimal():
            rank = int(given)
        self.rank = rank
        self.ranks_folder: Path | None = None  # the one that the ranks share
        if rank is not None:
            if out is None:
                raise InputError("the ranks of a distributed job need one folder to share; pass --out DIR")
            self.ranks_folder = named_path(out, "--out")
            out = rank_folder(self.ranks_folder, rank)
        self.if_never_stepped = "it must call step() on a torch.optim.Optimizer, in this process"
        self.after_end: Callable[[str | None], None] = lambda ending: None
        self.result: ScriptRun | None = None
        self.problem: str | None = None  # why there is no result, or why it was not written
        self.warnings: tuple[str, ...] = ()
        self.never_stepped = False
        self.folder: Path | None = None  # once the result is stored
        self._destination = ScriptDestination(out, name, force)
        self._scratch: Path | None = None
        self._script = script and text.encodable(script)
        self._show = show
        self._has_ended = False
        self._hooks: Hooks | None = None
        end_now = functools.partial(self.end, is_hurried=True)
        self._signals = Signals(Callbacks(self._when_safe, self._save_so_far, end_now, self._on_raise))
        self._options = skip, steps, top_k
        self._started_in = Path.cwd()
        self._signals.install()
        _SESSIONS.add(self)

    def become_rank(self, rank: int, world_size: int) -> Path:
        """Record as one rank of several, which the script is about to start. Return the folder that they share."""
        if self.ranks_folder is None:
            self.ranks_folder = self._destination.share(rank, world_size)
            self.rank = rank
            if self._hooks:
                recorder = self._hooks.listener.recorder
                recorder.plan = replace(recorder.plan, rank=rank)
        return self.ranks_folder

    def attach(self, watched: Sequence[Any] | None) -> "Hooks | None":
        """Place the hooks, once, and return them. If they cannot be placed, set `problem` and return None."""
        if self._hooks is None and not self._has_ended and not self.problem:
            with self._signals.deferred(), self._as_problem("nothing could be recorded"):
                from profiler_suite.commands.run.hooks import hooks_for
                from profiler_suite.commands.run.recorder import Plan, Recorder

                self._scratch = Path(tempfile.mkdtemp(prefix="profsuite-"))  # not before the script has set TMPDIR
                plan = Plan(*self._options, self.rank, self._scratch, self._signals.deferred, self._started_in)
                self._hooks = hooks_for(Recorder(plan), watched)
        return self._hooks

    @contextlib.contextmanager
    def _as_problem(self, consequence: str) -> Iterator[None]:
        try:
            yield
        except InputError as error:
            self.problem = str(error)
        except Exception as error:
            self.problem = f"{consequence}: {text.one_line(error)}"

    def _when_safe(self, action: Callable[[], None]) -> None:
        if self._hooks:
            self._hooks.listener.when_safe(action)
        else:
            action()

    def _on_raise(self, error: BaseException, frame: FrameType | None) -> None:
        if self._hooks:
            self._hooks.listener.interrupted(error, frame)

    def _save_so_far(self, ending: str) -> None:
        """Store the record while the script goes on, since it may be killed at any moment."""
        if self._hooks and not self._has_ended:
            with self._signals.deferred(), self._as_problem("nothing was saved"), self._hooks.listener.paused():
                self._store(ending, is_hurried=True)

    def close_window(self) -> None:
        """Close the window if this thread began its profile, since no other can stop it."""
        if self._hooks and not self._has_ended:
            self._hooks.listener.close_window()

    def _close_window_on_any_thread(self) -> None:
        listener = self._hooks.listener if self._hooks else None
        if not (listener and listener.recorder.is_profiling and listener.loop.run_there(self.close_window)):
            self.close_window()

    def halt_daemons(self) -> None:
        """Halt the threads that outlive the script. The one that trains first closes its profile."""
        if self._hooks is None:
            return
        recorder = self._hooks.listener.recorder
        try:
            from profiler_suite.commands.run.loop_threads import halt_other_threads

            halt_other_threads(may_halt=lambda: self._has_ended or not recorder.is_profiling)
        except Exception as error:  # the report is still worth having
            recorder.warn(f"daemon threads could not be halted: {text.one_line(error)}")

    def end(self, ending: str | None, is_hurried: bool = False) -> None:
        """Stop recording, store the result and show it. `ending` says how the script ended, if not normally."""
        if self._has_ended:
            return
        with self._signals.deferred():
            try:
                self._close_window_on_any_thread()
                self._has_ended = True
                if self._hooks:
                    self._hooks.remove()
                self._store(ending, is_hurried)
                with contextlib.suppress(Exception):  # a stream that was closed, or a reader that has gone
                    self._show(self)
            finally:
                self.release()
        self.after_end(ending)

    def release(self) -> None:
        self._has_ended = True
        if self._scratch:
            shutil.rmtree(self._scratch, ignore_errors=True)
        self._signals.remove()
        self._hooks = None  # a later session may take them over

    def _store(self, ending: str | None, is_hurried: bool) -> None:
        recorder = self._hooks.listener.recorder if self._hooks else None
        if recorder is None or recorder.steps == 0:
            failure = next(iter(recorder.warnings), None) if recorder else self.problem
            self.never_stepped = not failure
            self.problem = failure or (
                f"the script {ending or 'ended'} before any optimizer step, so nothing was recorded; "
                + self.if_never_stepped
            )
            return
        with self._as_problem("the record could not be summed up"):
            from profiler_suite.commands.run.summary import summarize_script

            self.result, timelines = summarize_script(recorder, ending, is_hurried)
            self.result.script = self._script
            is_unfinished = ending is not None and self.result.traces[0].partial
            published = self._destination.publish(self.result, timelines, recorder.window.trace.path, is_unfinished)
            self.problem = None
            self.folder = published.folder
            self.warnings = published.warnings

    def _leave_to_parent(self) -> None:
        self._has_ended = True
        self._signals.remove()
        if self._hooks:
            self._hooks.listener.leave_to_parent()


def _after_fork() -> None:
    for session in _SESSIONS:
        session._leave_to_parent()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_after_fork)
