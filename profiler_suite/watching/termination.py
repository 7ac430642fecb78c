"""Keeping the record when the process is told to end, or ends itself with no clean-up.

The script must not see our handler: one that calls whichever it replaced, as Lightning's does, would be killed by it.
"""

import contextlib
import functools
import os
import signal
import threading
from collections.abc import Callable, Iterator
from types import FrameType
from typing import Any, NoReturn

from profiler_suite.watching.patches import Patches

Action = Callable[[], None]


class Termination:
    def __init__(
        self, when_safe: Callable[[Action], None], save: Callable[[str], None], end: Callable[[str | None], None]
    ):
        """`save` stores what there is so far, and `end` the final record. Both are told how the script ended."""
        self._when_safe, self._save, self._end = when_safe, save, end
        self._signal, self._getsignal, self._exit = signal.signal, signal.getsignal, os._exit
        self._handler: Any = signal.getsignal(signal.SIGTERM)
        self._patches, self._is_held, self._is_waiting = Patches(), False, False

    def install(self) -> None:
        self._patches.set(os, "_exit", self._end_and_exit)
        if threading.current_thread() is threading.main_thread() and self._handler is not None:
            self._patches.set(signal, "signal", self._set_handler)
            self._patches.set(signal, "getsignal", self._get_handler)
            self._set_handler(signal.SIGTERM, self._handler)

    def remove(self) -> None:
        self._patches.close()
        if (
            self._getsignal(signal.SIGTERM) == self._on_sigterm
            and threading.current_thread() is threading.main_thread()
        ):
            self._signal(signal.SIGTERM, self._handler)
        self._when_safe, self._save, self._end = (lambda action: action()), (lambda _: None), (lambda _: None)

    def _get_handler(self, signalnum: int) -> Any:
        handler = self._getsignal(signalnum)
        return self._handler if handler == self._on_sigterm else handler

    def _set_handler(self, signalnum: int, handler: Any) -> Any:
        earlier = self._get_handler(signalnum)
        is_followed = signalnum == signal.SIGTERM and signal.signal == self._set_handler
        is_wrapped = is_followed and (callable(handler) or handler == signal.SIG_DFL)
        self._signal(signalnum, self._on_sigterm if is_wrapped else handler)
        if is_wrapped:
            self._handler = handler if callable(handler) else signal.SIG_DFL
        return earlier

    @contextlib.contextmanager
    def held_back(self) -> Iterator[None]:
        was_held, self._is_held = self._is_held, True
        try:
            yield
        finally:
            self._is_held = was_held
            if self._is_waiting and not was_held:
                self._is_waiting = False
                os.kill(os.getpid(), signal.SIGTERM)

    def _on_sigterm(self, number: int, frame: FrameType | None) -> None:
        if self._is_held:
            self._is_waiting = True
        elif callable(self._handler):
            self._handler(number, frame)  # first, since its checkpoint matters more than our record
            self._when_safe(functools.partial(self._save, "got SIGTERM"))
        else:
            self._signal(signal.SIGTERM, signal.SIG_DFL)  # so a second one ends the process at once
            self._when_safe(self._end_and_die)

    def _end_and_die(self) -> None:
        try:
            self._end("got SIGTERM")
        finally:
            os.kill(os.getpid(), signal.SIGTERM)

    def _end_and_exit(self, status: int) -> NoReturn:
        try:
            self._end(f"exited with code {status}" if status else None)
        finally:
            self._exit(status)
