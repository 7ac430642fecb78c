"""Naming the call that makes an optimizer's first step slow.

A profile there would slow all later work on a GPU, and might record a whole compilation.
"""

import sys
import time
import traceback
from collections.abc import Callable
from pathlib import Path
from types import FrameType
from typing import Any

from profiler_suite.results.training import SlowCall
from profiler_suite.worker.instruments.compiler import never_compiled
from profiler_suite.worker.instruments.optimizer_code import location_in

MAX_EVENTS = 10_000  # they add a few milliseconds
MIN_CALL_S = 0.0005
MAX_FRAMES = 8


class NativeCalls:
    """Times the long calls of built-in functions, such as torch's ops, with `sys.setprofile`."""

    def __init__(self) -> None:
        self._events_left = MAX_EVENTS
        self._began_s = 0.0
        self._seconds: dict[tuple[str, tuple[tuple[str, int], ...]], float] = {}  # by name and callers

    def start(self) -> None:
        if self._events_left and sys.getprofile() is None:
            sys.setprofile(self._on_event)

    def stop(self) -> None:
        if sys.getprofile() == self._on_event:
            sys.setprofile(None)

    @never_compiled
    def _on_event(self, frame: FrameType, event: str, function: Any) -> None:
        now_s = time.perf_counter()
        if event == "c_return" and self._began_s and now_s - self._began_s > MIN_CALL_S:
            callers = zip(traceback.walk_stack(frame), range(MAX_FRAMES), strict=False)
            key = function.__name__, tuple((caller.f_code.co_filename, line) for (caller, line), _ in callers)
            self._seconds[key] = self._seconds.get(key, 0.0) + now_s - self._began_s
        self._began_s = now_s if event == "c_call" else 0.0
        self._events_left -= 1
        if not self._events_left:
            sys.setprofile(None)

    def slowest(self, is_own: Callable[[str], bool], folder: Path) -> SlowCall | None:
        """Return the function that took longest at one line of the optimizer's own code."""
        ms: dict[tuple[str, str], float] = {}
        for (name, callers), seconds in self._seconds.items():
            if place := next((location_in(folder, file, line) for file, line in callers if is_own(file)), None):
                ms[name, place] = ms.get((name, place), 0.0) + seconds * 1000
        calls = (SlowCall(name=name, location=place, ms=call_ms) for (name, place), call_ms in ms.items())
        return max(calls, key=lambda call: call.ms, default=None)
