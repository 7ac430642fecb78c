"""Following a training loop by its optimizer steps: time some, and profile a window.

An iteration runs from the end of one step of the first optimizer to the end of its next.
"""

import contextlib
import math
import os
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import torch
from torch.profiler import profile, record_function

from profiler_suite import store
from profiler_suite.errors import InputError
from profiler_suite.instruments.profiler import is_compiled, is_profiling, new_profile, stop_and_export, unrecorded
from profiler_suite.instruments.state import fingerprint
from profiler_suite.report.publish import Output
from profiler_suite.results.inspection import ScriptRun
from profiler_suite.trace.scopes import scope_of
from profiler_suite.watching.clock import PassClock
from profiler_suite.watching.summary import Iteration, Observed, parameters_of, summarize_script

LEAD_PATIENCE_STEPS = 20  # after this many steps of others, the first optimizer is taken to be retired
MAX_TIMED_STEPS = 300  # after these the script runs with no hooks in its passes and no synchronizing


def launcher_rank() -> int | None:
    rank, world = os.environ.get("RANK", ""), os.environ.get("WORLD_SIZE", "")
    return int(rank) if rank.isdecimal() and world.isdecimal() else None


class Recorder:
    def __init__(self, name: str, skip: int, steps: int, top_k: int, out: str | os.PathLike[str] | None, force: bool):
        if skip < 0 or steps < 1:
            raise InputError("skip must be 0 or more, and steps 1 or more")
        self.rank = launcher_rank()
        if self.rank is not None:
            if out is None:
                raise InputError("the ranks of a distributed job need one folder to share; pass --out DIR")
            out = Path(out, f"rank{self.rank}")
        self._claim = store.RunFolder(out, name, force)
        self.folder = self._claim.path.resolve()  # the script may change directory
        self._claim.path = self.folder
        self._output = Output(self._claim)
        self.result: ScriptRun | None = None
        self.problem: str | None = None
        trace = Path(store.CHROME, "steps.trace.json" if self.rank is None else f"rank{self.rank}.trace.json")
        self._seen = Observed(trace, self.rank, top_k, skip, steps)
        self._clock, self._hooks = PassClock(), contextlib.ExitStack()
        self._profiler: profile | None = None
        self._marker: Any = None
        self._steps_since_lead = 0
        self._in_step = self._finished = self._is_traced = False
        self._refreshes: list[tuple[str, int]] = []  # in this iteration
        self._optimizer_ms, self._iteration_began_ms, self._before_window = 0.0, 0.0, list[float]()
        self._pid = os.getpid()

    def start(self) -> None:
        self._hooks.enter_context(self._clock.installed())
        if self._seen.skip == 0:
            self._open_window(torch.cuda.is_available())

    def step(self, optimizer: Any, take_step: Callable[..., Any], args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
        if self._in_step or self._finished or os.getpid() != self._pid or torch.compiler.is_compiling():
            return take_step(*args, **kwargs)
        clock = self._clock
        self._steps_since_lead += 1
        if self._seen.optimizer is None or self._steps_since_lead > LEAD_PATIENCE_STEPS:
            self._seen.optimizer, self._optimizer_ms, clock.running = optimizer, 0.0, False
            self._seen.device = next((param.device for param in parameters_of(optimizer)), torch.device("cpu"))
            clock.devices = {param.device for param in parameters_of(optimizer)}
        if self._profiler is not None and not self._before_window:
            self._before_window = self._fingerprint(optimizer)
        steps = self._seen.optimizers[scope_of(optimizer)]
        steps.note_call(optimizer, args, kwargs, self._seen.started_in)
        probe = steps.next_probe(self._seen.device.type == "cuda") if clock.running else None
        self._in_step, passes_ms = True, sum(clock.totals_ms.values())
        began_ms = clock.now_ms()
        try:
            if probe:
                result = steps.trace(probe, take_step, args, kwargs)
            elif self._profiler is not None and is_compiled(take_step):
                with record_function(scope_of(optimizer)):
                    result = take_step(*args, **kwargs)
            else:
                result = take_step(*args, **kwargs)
        finally:
            self._in_step = False
        ended_ms = clock.now_ms()
        # A closure runs its passes inside the step.
        own_ms = ended_ms - began_ms - (sum(clock.totals_ms.values()) - passes_ms)
        self._optimizer_ms += own_ms
        self._is_traced |= probe is not None
        if self._profiler is not None:
            steps.note_profiled()
        elif clock.running:
            self._refreshes += [(scope_of(optimizer), index) for index in steps.kind_of(steps.calls)]
            if probe is None:
                steps.note_timed(own_ms)
        if optimizer is self._seen.optimizer:
            self._steps_since_lead = 0
            self._end_iteration(ended_ms)
        return result

    def _end_iteration(self, ended_ms: float) -> None:
        seen, clock = self._seen, self._clock
        seen.steps += 1
        if self._is_traced:
            seen.traced[tuple(self._refreshes)] += 1
        elif clock.running:
            iteration_ms, (forward_ms, backward_ms) = ended_ms - self._iteration_began_ms, clock.totals_ms.values()
            refreshes = tuple(self._refreshes)
            seen.add(Iteration(seen.steps, iteration_ms, self._optimizer_ms, forward_ms, backward_ms, refreshes))
        self._is_traced, self._refreshes = False, []
        if self._profiler is not None:
            seen.profiled += 1
            self._marker.__exit__(None, None, None)
            if seen.profiled == seen.wanted:
                self._close_window()
            else:
                self._open_marker()
        elif seen.steps == seen.skip:
            self._open_window(seen.device.type == "cuda")
        is_early = seen.steps < seen.skip  # half are kept for the steps after the window, which are like those in it
        clock.running = self._profiler is None and len(seen.iterations) < MAX_TIMED_STEPS / (1 + is_early)
        if not clock.running and self._profiler is None and not is_early:
            self._hooks.close()
        clock.totals_ms, self._optimizer_ms = dict.fromkeys(clock.totals_ms, 0.0), 0.0
        self._iteration_began_ms = clock.now_ms()

    def _fingerprint(self, optimizer: Any) -> list[float]:
        """Empty if the parameters cannot be read. Reading them must not show in the trace."""
        on_cuda = self._seen.device.type == "cuda"
        try:
            with unrecorded(self._profiler, on_cuda) if self._profiler else contextlib.nullcontext():
                return fingerprint(parameters_of(optimizer))
        except (RuntimeError, TypeError):  # our trouble must not stop the training
            return []

    def _open_marker(self) -> None:
        self._marker = record_function(f"ProfilerStep#{self._seen.steps + 1}")
        self._marker.__enter__()

    def _open_window(self, on_cuda: bool) -> None:
        if is_profiling():
            self._seen.warnings.append("the script runs a profiler of its own, so no window was recorded")
            return
        with new_profile(on_cuda, shapes=False), record_function("warm-up"):
            pass  # the first scope imports a module inside its own range
        if self._seen.optimizer is not None:
            self._before_window = self._fingerprint(self._seen.optimizer)
        self._profiler = new_profile(on_cuda)
        self._profiler.start()
        self._open_marker()

    def _close_window(self) -> None:
        profiler, self._profiler, seen = self._profiler, None, self._seen
        assert profiler is not None
        if not seen.profiled:
            profiler.stop()
            return
        try:
            self._output.clear()
            self._clock.wait()  # the profiler waits for the current device only
            stop_and_export(profiler, self.folder / seen.trace)
            seen.read_window(self.folder)
        except (InputError, OSError, RuntimeError) as error:  # our trouble must not stop the training
            seen.warnings.append(f"the trace was lost: {error}")
        after = self._fingerprint(seen.optimizer)
        if after and self._before_window:
            seen.moved, seen.finite = after != self._before_window, all(map(math.isfinite, after))
        else:
            seen.warnings.append("the parameters could not be read, so it is unknown whether the steps changed them")

    def finish(self, ending: str | None) -> None:
        """`ending` says how the script ended, if not normally."""
        self._finished = True
        self._hooks.close()
        if self._profiler is not None:
            self._marker.__exit__(None, None, None)
            self._close_window()
        with self._claim:
            if self._seen.steps == 0:
                self.problem = (
                    f"the script {ending or 'ended'} before any optimizer step, so nothing was recorded; "
                    "it must call step() on a torch.optim.Optimizer, in this process and outside compiled code"
                )
                return
            self.result, timelines = summarize_script(self._seen, ending)
            try:
                self._output.publish(self.result, timelines)
            except InputError as error:  # the caller may go on training
                self.problem = str(error)
