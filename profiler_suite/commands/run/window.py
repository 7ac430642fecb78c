"""The profiled iterations of a training loop. A long window is recorded in pieces, which bounds its memory."""

import contextlib
import ctypes
import functools
import gc
import os
import time
from collections.abc import Iterator
from pathlib import Path

import psutil
import torch
from torch.profiler import profile, record_function

from profiler_suite import text
from profiler_suite.analysis.timing.iterations import Activity
from profiler_suite.commands.run.trace_joining import JoinedTrace
from profiler_suite.preconditioners.scope import Scope
from profiler_suite.processes import QUIET_PROFILER
from profiler_suite.trace.categories import STEP_MARKER
from profiler_suite.trace.metadata import Recorded
from profiler_suite.worker.instruments.profiler import start_profile, stop_to_bytes

FIRST_PIECE_STEPS = 20  # it tells how many fit into the later ones
PIECE_BYTES = 12_000_000  # stopping a profile takes about ten times its file's size
PIECE_RESIDENT_BYTES = 200_000_000  # on the CPU, temporaries are not reused while their shapes are recorded
MAX_TRACE_BYTES = 500_000_000
MAX_PROFILED_EVALUATIONS = 20  # module calls in one iteration
USUAL_CALLS = 20  # of any kind in one iteration; beyond them, it is checked for what it adds to memory
_LOG_ONLY_ERRORS = 2


def _resident_bytes() -> int:
    return psutil.Process().memory_info().rss


class ProfilePauser:
    """Decides where the profile pauses in one iteration, whose other work, such as an evaluation, may be endless."""

    def __init__(self) -> None:
        self._calls = self._evaluations = self._resident_before = 0
        self._has_paused = self.waits_for_step = False

    def pause_before(self, activity: Activity) -> bool:
        self._calls += 1
        self._evaluations += activity is Activity.EVALUATION
        if activity is Activity.EVALUATION and self._evaluations > MAX_PROFILED_EVALUATIONS:
            self.waits_for_step = self._has_paused
            self._has_paused = True  # or it might pause at every batch
            return True
        if self._calls == USUAL_CALLS:
            self._resident_before = _resident_bytes()
        elif self._calls > USUAL_CALLS and activity is not Activity.OPTIMIZER:
            self.waits_for_step = _resident_bytes() - self._resident_before > PIECE_RESIDENT_BYTES
        return self.waits_for_step and activity is not Activity.OPTIMIZER

    def resume_before(self, activity: Activity) -> bool:
        if self.waits_for_step:
            return activity is Activity.OPTIMIZER
        return activity is not Activity.EVALUATION and not (self._has_paused and activity is Activity.DATA)


class Window:
    """The profile of `wanted` iterations. It is open from its first piece to its last, and recording during each."""

    def __init__(self, path: Path, wanted: int) -> None:
        self.steps_wanted = wanted
        self.profiled = 0
        self.is_open = self.is_over = False
        self.is_reopened = False  # for a kind of step that it lacks
        self._steps_left = wanted
        self.trace = JoinedTrace(path)
        self.why_short: str | None = None
        self.subclass: str | None = None  # of the parameters
        self._profiler: profile | None = None
        self._marker: Scope | None = None
        self._marked = ""
        self._piece_steps = 0
        self._resident_before = 0
        self._steps_that_fit = FIRST_PIECE_STEPS
        self._longest_piece = wanted
        self._paused_ns = self._started_ns = self._stopped_ns = 0
        self._before_last = 0, 0
        self._quiet = contextlib.ExitStack()

    @property
    def is_recording(self) -> bool:
        return self._profiler is not None

    def record(self, step: int, on_cuda: bool) -> None:
        """Start a piece of the profile, as part of iteration number `step`."""
        _prepare_process(on_cuda)
        self.is_open = True
        self._profiler = start_profile(on_cuda)
        self._started_ns = time.perf_counter_ns()
        self._quiet.enter_context(without_native_warnings())
        self._mark(step)

    def reopen(self, steps: int) -> None:
        """Allow one more piece, of at most so many iterations. They do not count as profiled."""
        self.is_open = self.is_reopened = True
        self.is_over = False
        self._steps_left = steps

    def _mark(self, step: int) -> None:
        self._marked = f"{STEP_MARKER}{step}"
        self._marker = Scope(self._marked)
        self._marker.__enter__()

    def _end_marker(self) -> None:
        if self._marker:
            self._marker.__exit__()
        self._marker = None

    def end_iteration(self, next_step: int) -> bool:
        """Count a profiled iteration, and return whether the profile must now be paused."""
        self._end_marker()
        self.profiled += not self.is_reopened
        self._steps_left -= 1
        if not self._steps_left:
            self.end()
        self._piece_steps += 1
        if self.is_open and not self._is_piece_full():
            self._mark(next_step)
        return self._marker is None

    def _is_piece_full(self) -> bool:
        resident = _resident_bytes()
        if self._piece_steps == 1:  # which may be the one that makes the optimizer's state
            self._resident_before = resident
        if resident - self._resident_before > PIECE_RESIDENT_BYTES:
            self._longest_piece = self._piece_steps
        return self._piece_steps >= min(self._longest_piece, self._steps_that_fit)

    def end(self, why_short: str | None = None) -> None:
        """Mark the window as over. A piece that is being recorded still needs `pause`."""
        self.is_open = False
        self.is_over = True
        self.why_short = None if self.is_reopened else why_short or self.why_short

    def pause(self, keep: bool = True) -> None:
        """Stop the profile, and add its piece to the trace if `keep`. An iteration that is under way is not counted."""
        profiler = self._profiler
        self._profiler = None
        if profiler is None:
            return
        cut_short = self._marked if self._marker else None
        self._end_marker()
        end_open_scopes()
        self._quiet.close()
        self._piece_steps = 0
        if not keep:
            profiler.stop()
            profiler.profiler = None  # or its events would wait for the garbage collector
            return
        self._before_last = self._paused_ns, self._stopped_ns
        self._paused_ns += self._started_ns - self._stopped_ns if self._stopped_ns else 0
        self._stopped_ns = time.perf_counter_ns()
        note = Recorded(marks_iterations=True, paused_ns=self._paused_ns, subclass=self.subclass)
        self.trace.append(stop_to_bytes(profiler), note, cut_short)
        if self.profiled:
            self._steps_that_fit = PIECE_BYTES * self.profiled // self.trace.size
        if self.is_open and self.trace.size > MAX_TRACE_BYTES:
            self.end(f"the trace has reached its limit of {text.size(MAX_TRACE_BYTES)}")

    def remove_last_piece(self) -> None:
        """Take a piece that was recorded after reopening out of the trace again."""
        self._paused_ns, self._stopped_ns = self._before_last
        self.trace.remove_last()


def end_open_scopes() -> None:
    """End the script's open scopes. One that ended in a later profile would write to this one's freed memory."""
    for scope in gc.get_objects():
        if (
            type(scope) is record_function
            and getattr(scope, "record", None) is not None
            and getattr(scope, "run_callbacks_on_exit", True)
        ):
            scope.__exit__(None, None, None)


@functools.cache
def _prepare_process(on_cuda: bool) -> None:
    """Warm the profiler up, once, and keep it from logging and from hanging a forked child.

    The first scope imports a module inside its own range, and the first profile reads how much to log.
    """
    is_ours = "KINETO_LOG_LEVEL" not in os.environ
    os.environ.setdefault("KINETO_LOG_LEVEL", QUIET_PROFILER["KINETO_LOG_LEVEL"])
    try:
        profiler = start_profile(on_cuda, shapes=False)  # with its spare kernels: on ROCm an empty one ends capture
        with record_function("warm-up"):
            pass
        profiler.stop()
    finally:
        if is_ours:
            del os.environ["KINETO_LOG_LEVEL"]
    with contextlib.suppress(AttributeError, TypeError):  # only glibc has `on_exit`
        libc = ctypes.CDLL(None)
        # A forked child would end by waiting for the profiler's thread, which it does not have.
        os.register_at_fork(after_in_child=functools.partial(libc.on_exit, libc._exit, None))


@contextlib.contextmanager
def without_native_warnings() -> Iterator[None]:
    """Silence torch's warning of each tensor that is older than the profile. It has no switch for that in Python."""
    level = ctypes.c_int()
    with contextlib.suppress(AttributeError, ValueError):
        level = ctypes.c_int.in_dll(ctypes.CDLL(torch._C.__file__), "FLAGS_caffe2_log_level")
    earlier = level.value
    level.value = max(level.value, _LOG_ONLY_ERRORS)
    try:
        yield
    finally:
        level.value = earlier
