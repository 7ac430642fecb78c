"""Deferring the script's signal handlers during our work, and saving the record on SIGTERM and `os._exit`.

The script must not see our handler: one that calls whichever it replaced, as Lightning's does, would be killed by it.
"""

import contextlib
import functools
import os
import signal
import sys
import threading
from collections.abc import Callable, Iterator
from types import FrameType
from typing import Any, NamedTuple, NoReturn

from profiler_suite.commands.run.patches import Patches


def _nothing(*_: object) -> None:
    pass


class Callbacks(NamedTuple):
    """What a session does on a signal. `save` stores what there is so far, and `end` the final record."""

    when_safe: Callable[[Callable[[], None]], None] = lambda action: action()
    save: Callable[[str], None] = _nothing
    end: Callable[[str | None], None] = _nothing
    on_raise: Callable[[BaseException, FrameType | None], None] = _nothing  # by a handler, into that frame


def _is_main_thread() -> bool:
    return threading.current_thread() is threading.main_thread()


class Signals:
    """Puts our handler in front of each of the script's, and hides it from `signal.signal` and `signal.getsignal`."""

    def __init__(self, callbacks: Callbacks) -> None:
        self._callbacks = callbacks
        self._patches = Patches()
        self._signal = signal.signal
        self._getsignal = signal.getsignal
        self._exit = os._exit
        self._handlers: dict[int, Any] = {}
        self._deferring: list[threading.Thread] = []
        self._pending: list[int] = []

    def install(self) -> None:
        self._patches.set(os, "_exit", self._end_and_exit)
        if _is_main_thread():
            self._patches.set(signal, "signal", self._set_handler)
            self._patches.set(signal, "getsignal", self._get_handler)
            for number in signal.valid_signals():
                if self._is_wrapped(number, handler := self._getsignal(number)):
                    self._set_handler(number, handler)

    def remove(self) -> None:
        self._patches.close()
        for number in list(self._handlers) if _is_main_thread() else ():
            if self._getsignal(number) == self._on_signal:
                self._signal(number, self._handlers[number])
            del self._handlers[number]  # it holds the script's globals, whose files must close at exit
        self._callbacks = Callbacks()

    def _is_wrapped(self, number: int, handler: Any) -> bool:
        is_followed = callable(handler) or (number, handler) == (signal.SIGTERM, signal.SIG_DFL)
        return is_followed and signal.signal == self._set_handler

    def _get_handler(self, signalnum: int) -> Any:
        handler = self._getsignal(signalnum)
        return self._handlers[signalnum] if handler == self._on_signal else handler

    def _set_handler(self, signalnum: int, handler: Any) -> Any:
        earlier = self._get_handler(signalnum)
        is_wrapped = self._is_wrapped(signalnum, handler)
        if is_wrapped and _is_main_thread() and handler != self._on_signal:
            self._handlers[signalnum] = handler if callable(handler) else signal.SIG_DFL
        self._signal(signalnum, self._on_signal if is_wrapped else handler)
        return earlier

    @contextlib.contextmanager
    def deferred(self) -> Iterator[None]:
        """Delay the script's handlers until the block ends."""
        self._deferring.append(thread := threading.current_thread())
        try:
            yield
        finally:
            self._deferring.remove(thread)
            with contextlib.ExitStack() as deliveries:  # even if one raises
                while self._pending and thread not in self._deferring:
                    deliveries.callback(self._deliver, self._pending.pop())

    def _deliver(self, number: int) -> None:
        if _is_main_thread():
            self._on_signal(number, sys._getframe())  # if it were sent again, an event loop would see it twice
        else:
            os.kill(os.getpid(), number)

    def _is_deferred(self, number: int) -> bool:
        if number == signal.SIGINT and number in self._pending:
            self._pending.remove(number)
            return False  # whoever presses Ctrl-C twice will not wait
        return threading.main_thread() in self._deferring or (number == signal.SIGTERM and bool(self._deferring))

    def _on_signal(self, number: int, frame: FrameType | None) -> None:
        if self._is_deferred(number):
            if number not in self._pending:
                self._pending.append(number)
            return
        handler = self._handlers.get(number, self._getsignal(number))  # a signal may have waited past `remove`
        if callable(handler):
            try:
                handler(number, frame)  # first, since its checkpoint matters more than our record
            except BaseException as error:
                self._callbacks.on_raise(error, frame)
                raise
            if number == signal.SIGTERM:
                self._callbacks.when_safe(functools.partial(self._callbacks.save, "got SIGTERM"))
        else:
            self._signal(signal.SIGTERM, signal.SIG_DFL)  # so a second one ends the process at once
            self._callbacks.when_safe(self._end_and_die)

    def _end_and_die(self) -> None:
        try:
            self._callbacks.end("got SIGTERM")
        finally:
            os.kill(os.getpid(), signal.SIGTERM)

    def _end_and_exit(self, status: int) -> NoReturn:
        try:
            self._callbacks.end(f"exited with code {status}" if status else None)
        finally:
            self._exit(status)
