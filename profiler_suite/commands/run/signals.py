"""The script's signal handlers, which must not cut into our profiles, and the ends of a process that skip clean-up.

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


class Reactions(NamedTuple):
    """`save` stores what there is so far, and `end` the final record. Both are told how the script ended."""

    when_safe: Callable[[Callable[[], None]], None] = lambda action: action()
    save: Callable[[str], None] = _nothing
    end: Callable[[str | None], None] = _nothing
    on_raise: Callable[[BaseException, FrameType | None], None] = _nothing  # by a handler, into that frame


def _is_main_thread() -> bool:
    return threading.current_thread() is threading.main_thread()


class Signals:
    def __init__(self, reactions: Reactions) -> None:
        self._react = reactions
        self._patches = Patches()
        self._signal = signal.signal
        self._getsignal = signal.getsignal
        self._exit = os._exit
        self._handlers: dict[int, Any] = {}
        self._holders: list[threading.Thread] = []
        self._waiting: list[int] = []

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
        self._react = Reactions()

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
    def held_back(self) -> Iterator[None]:
        self._holders.append(thread := threading.current_thread())
        try:
            yield
        finally:
            self._holders.remove(thread)
            with contextlib.ExitStack() as each:  # even if one raises
                while self._waiting and thread not in self._holders:
                    each.callback(self._deliver, self._waiting.pop())

    def _deliver(self, number: int) -> None:
        if _is_main_thread():
            self._on_signal(number, sys._getframe())  # if it were sent again, an event loop would see it twice
        else:
            os.kill(os.getpid(), number)

    def _is_held(self, number: int) -> bool:
        if number == signal.SIGINT and number in self._waiting:
            self._waiting.remove(number)
            return False  # whoever presses Ctrl-C twice will not wait
        return threading.main_thread() in self._holders or (number == signal.SIGTERM and bool(self._holders))

    def _on_signal(self, number: int, frame: FrameType | None) -> None:
        if self._is_held(number):
            self._waiting += [number] * (number not in self._waiting)
        elif callable(
            handler := self._handlers.get(number, self._getsignal(number))
        ):  # one may have waited past `remove`
            try:
                handler(number, frame)  # first, since its checkpoint matters more than our record
            except BaseException as error:
                self._react.on_raise(error, frame)
                raise
            if number == signal.SIGTERM:
                self._react.when_safe(functools.partial(self._react.save, "got SIGTERM"))
        else:
            self._signal(signal.SIGTERM, signal.SIG_DFL)  # so a second one ends the process at once
            self._react.when_safe(self._end_and_die)

    def _end_and_die(self) -> None:
        try:
            self._react.end("got SIGTERM")
        finally:
            os.kill(os.getpid(), signal.SIGTERM)

    def _end_and_exit(self, status: int) -> NoReturn:
        try:
            self._react.end(f"exited with code {status}" if status else None)
        finally:
            self._exit(status)
