"""The script's threads: the one that trains, and the daemons that outlive the script."""

import threading
import warnings
from collections.abc import Callable
from typing import Any

from torch.compiler import is_dynamo_compiling, set_stance
from torch.nn.modules.module import register_module_forward_pre_hook
from torch.optim.optimizer import register_optimizer_step_pre_hook

from profiler_suite.worker.instruments.compiler import never_compiled

Action = Callable[[], object]
RUN_THERE_TIMEOUT_S = 5


class TrainingThread:
    """The thread that trains. A profile that is stopped on another, or outlives this one, crashes the process."""

    def __init__(self, at_end: Action) -> None:
        """Begin with this thread. A later one runs `at_end` just before it ends."""
        self.ident: int | None = threading.get_ident()  # None once it has ended, since idents are reused
        self.postponed: list[Action] = []
        self._thread = threading.current_thread()
        self._at_end = at_end

    @property
    def is_current(self) -> bool:
        return threading.get_ident() == self.ident

    @property
    def is_alive(self) -> bool:
        return self.ident is not None and self._thread.is_alive()

    def move_here(self) -> None:
        thread: Any = threading.current_thread()
        self._thread = thread
        self.ident = threading.get_ident()
        delete = thread._delete

        def end_and_delete() -> None:
            del thread._delete
            try:
                if self.is_current:
                    self._at_end()
                    self.ident = None
                    self.run_postponed()
            finally:
                delete()

        thread._delete = end_and_delete  # Python has no hook for a thread's end

    def run_postponed(self) -> None:
        while self.postponed:
            self.postponed.pop(0)()

    def run_there(self, action: Action) -> bool:
        """Have the training thread run an action at its next hook, and return whether it did.

        It does not if it is the current thread, has ended, or reaches no hook in time.
        """
        if self.is_current or not self.is_alive:
            return False
        done = threading.Event()

        def act() -> None:
            try:
                action()
            finally:
                done.set()

        self.postponed.append(act)
        if done.wait(RUN_THERE_TIMEOUT_S):
            return True
        try:
            self.postponed.remove(act)
        except ValueError:  # it is under way
            return done.wait()
        return False


def halt_other_threads(may_halt: Callable[[], bool]) -> None:
    """Block other threads for good at their next module call or step, where they hold no lock that the report needs.

    Python stops daemon threads at the script's end. During our report they would train on, and the process aborts if
    one is inside torch when the interpreter then finalizes.
    """
    this_thread = threading.get_ident()
    never = threading.Event()

    @never_compiled
    def halt(*_: object) -> None:
        if not is_dynamo_compiling() and threading.get_ident() != this_thread and may_halt():
            never.wait()

    # Compiled code would be compiled again for the new hooks, and would still not call them.
    set_stance("force_eager")
    warnings.filterwarnings("ignore", r"Using `torch\.compile\(module\)` when there are global hooks")
    register_module_forward_pre_hook(halt)
    register_optimizer_step_pre_hook(halt)
