"""Turning the calls of the hooks into activities and steps. An error here is a warning, and training goes on."""

import contextlib
import functools
import types
import weakref
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from pathlib import Path
from threading import get_ident, local
from typing import Any, Concatenate, ParamSpec, TypeVar

import torch

from profiler_suite import text
from profiler_suite.analysis.timing.iterations import Activity
from profiler_suite.commands.run.activities import ModuleCalls, is_in_backward
from profiler_suite.commands.run.loop_threads import Action, TrainingThread
from profiler_suite.commands.run.optimizer_wrappers import calling_wrapper
from profiler_suite.commands.run.recorder import OWN_PROFILER, Recorder
from profiler_suite.preconditioners.scope import Scope
from profiler_suite.trace.scopes import EMPTY_STEP, scope_of
from profiler_suite.worker.instruments.compiler import never_compiled
from profiler_suite.worker.instruments.line_probe import LineProbe
from profiler_suite.worker.instruments.optimizer_code import code_of
from profiler_suite.worker.instruments.torch_internals import Internal, find

P = ParamSpec("P")
T = TypeVar("T")
INLINED = "the step is compiled into a function of the script's, so its time holds all that this does after backward"

GRAPHED = "the step was captured in a CUDA graph, whose replays cannot be followed"


def _is_capturing() -> bool:
    return torch.cuda.is_initialized() and torch.cuda.is_current_stream_capturing()


def _guarded(method: "Callable[Concatenate[Listener, P], T]") -> "Callable[Concatenate[Listener, P], T | None]":
    """Make an error in a method stop the recording instead of the script. The method then returns None."""

    @functools.wraps(method)
    @never_compiled
    def guarded(self: "Listener", /, *args: P.args, **kwargs: P.kwargs) -> T | None:
        calls = self._calls
        calls.depth += 1
        try:
            return method(self, *args, **kwargs) if self.is_active else None
        except Exception as error:
            if error is self._scripts_error:
                raise
            self._stop_recording(text.one_line(error))
            return None
        finally:
            calls.depth -= 1
            if self.loop.postponed and self.loop.is_current and self._may_stop():
                self.loop.run_postponed()

    return guarded


class _Calls(local):
    """The state of the guarded calls on one thread."""

    depth = 0  # of guarded calls; above 1, our own work has reached a hook


class InlinedStep:
    """Holds the optimizer whose step has just run inside compiled code.

    torch.compile repeats an assignment after each run of the code that it traced, with no break and no guard.
    """

    optimizer: Any = None

    def take(self) -> Any:
        optimizer = self.optimizer
        self.optimizer = None
        return optimizer


@dataclass
class _CompiledCall:
    """What the compiled function that is running has done so far."""

    backwards: int = 0
    forwards_before: int = 0
    stepped: list[Any] = field(default_factory=list)


@dataclass
class _Step:
    """The outermost optimizer step that is under way, or an optimizer's other work, which may turn out to step."""

    optimizer: Any
    is_compiled_call: bool = False
    inner_stepped: bool = False


class Listener:
    """Receives the calls of the hooks. Each `begin` method returns whether its `end` must be called."""

    def __init__(self, recorder: Recorder, hook_wrapper: Callable[[Any], bool], inlined: list[InlinedStep]) -> None:
        """`hook_wrapper` hooks a newly found wrapper, and returns whether it is followed from now on."""
        self.recorder = recorder
        self.activities = recorder.activities
        self._hook_wrapper = hook_wrapper
        self.is_active = True
        self._calls = _Calls()
        self.loop = TrainingThread(self.close_window)
        self._inlined = inlined
        self._modules = ModuleCalls()
        self._scripts_error: BaseException | None = None
        self._step: _Step | None = None
        self._has_captured_step = False
        self._works: list[_Step] = []  # one may run a pass, and that another
        self.models = weakref.WeakValueDictionary[int, torch.nn.Module]()  # the modules that the loop calls
        self._compiled: _CompiledCall | None = None
        # Compiled functions that are an optimizer's step: whose, and after how many of their backward passes.
        self._compiled_steps = weakref.WeakKeyDictionary[Any, tuple[weakref.ref[Any], int]]()
        self._expected: tuple[weakref.ref[Any], int] | None = None

    def _may_stop(self) -> bool:
        is_busy = self._step or self._works or self.activities.is_in(Activity.BACKWARD)
        is_inside = is_in_backward() or (self.is_active and is_busy)
        return not self._calls.depth and not (self.recorder.is_profiling and is_inside)

    def when_safe(self, action: Action) -> None:
        """Run an action on the training thread, as soon as the profile can be stopped and the record read."""
        if self.loop.is_current and not self._may_stop():
            self.loop.postponed.append(action)
        elif not self.loop.run_there(action):
            action()

    def interrupted(self, error: BaseException, frame: types.FrameType | None) -> None:
        """Stop recording if a signal handler of the script's has raised inside our work, and left it half done."""
        is_in_a_hook = frame is not None and Path(frame.f_code.co_filename).parent == Path(__file__).parent
        if self.is_active and (self._calls.depth or is_in_a_hook):
            self._scripts_error = error
            self._stop_recording(text.one_line(error))

    def leave_to_parent(self) -> None:
        self.deactivate()
        self.loop.ident = None
        self.loop.postponed = []
        if self.recorder.is_profiling and (enable_scopes := find(Internal.ENABLE_SCOPES)):
            enable_scopes(False)  # its events would pile up unread

    def deactivate(self) -> None:
        self.is_active = False
        self.recorder.fast_path = None

    def _stop_recording(self, reason: str) -> None:
        self.deactivate()
        self.recorder.warn(f"recording stopped after {text.plural(self.recorder.steps, 'step')}: {reason}")
        self.loop.postponed.append(self.close_window)

    def close_window(self) -> None:
        if self.loop.is_current and not is_in_backward():
            with contextlib.suppress(Exception):  # the result then says that steps are missing
                self.recorder.abandon_profiles()

    @contextlib.contextmanager
    def paused(self) -> Iterator[None]:
        """Pause the window and the hooks, so that the record can be read while the loop is under way."""
        self._calls.depth += 1
        try:
            self.activities.lap()
            if self.recorder.window.is_recording and self.loop.is_current:
                self.recorder.pause_window()
            yield
            self.activities.lap(Activity.OURS)
        finally:
            self._calls.depth -= 1

    def _is_training_call(self) -> bool:
        """Return whether this call is the loop's work: not another thread's, ours, or a CUDA graph's capture."""
        # On a device, the hooks of a backward pass run on another thread.
        if get_ident() != self.loop.ident:
            may_be_ours = self.activities.is_in(Activity.BACKWARD) or (
                self.activities.is_coarse and self.recorder.on_cuda
            )
            if not (may_be_ours and is_in_backward()):
                return False
        return self._calls.depth == 1 and not _is_capturing()

    def _begin(self, activity: Activity) -> bool:
        if activity not in self.activities.allows:
            return False
        if self.recorder.may_change_profile:
            self.recorder.before_activity(activity)
        self.activities.begin(activity)
        return True

    @_guarded
    def begin(self, activity: Activity) -> bool:
        return self._is_training_call() and self._begin(activity)

    @_guarded
    def end(self) -> None:
        self.activities.end()

    @_guarded
    def begin_module(self, module: torch.nn.Module) -> bool:
        if not self._is_training_call():
            return False
        self.models[id(module)] = module
        is_stepping = self._step or self._works
        if is_stepping and not torch.is_grad_enabled():
            # A learned optimizer's own network; or, in a closure, the passes of one that needs no gradients.
            return self.activities.current is Activity.CLOSURE and self._begin(Activity.FORWARD)
        is_evaluation = self._modules.is_evaluation(module, self.recorder.steps) and not is_stepping
        return self._begin(Activity.EVALUATION if is_evaluation else Activity.FORWARD)

    @_guarded
    def begin_backward(self, accumulates: bool) -> bool:
        # Inside a step or a forward pass, `autograd.grad` is part of that.
        is_nested = self.activities.current in (Activity.OPTIMIZER, Activity.FORWARD)
        if not self._is_training_call() or (is_nested and not accumulates):
            return False
        self._modules.note_backward()
        return self._begin(Activity.BACKWARD)

    @_guarded
    def end_backward(self) -> None:
        self.activities.end()
        self.recorder.end_iteration_if_due()
        if self._compiled:
            self._compiled.backwards += 1
            self._begin_compiled_step()

    @_guarded
    def begin_step(self, optimizer: Any, has_scope: bool) -> bool:
        if not self._is_training_call() and not (self._moves_to_this_thread() and self._is_training_call()):
            self._has_captured_step |= _is_capturing()
            return False
        if self._compiled:
            self._compiled.stepped.append(optimizer)
        if self._works and self.activities.current is Activity.OPTIMIZER:
            work = self._works[-1]
            # A hook may step an inner optimizer for each parameter, which are not so many steps of the wrapper.
            work.inner_stepped |= not self._step and (optimizer is work.optimizer or not is_in_backward())
            if not self._step:
                return False
        if self._step:
            self._step.inner_stepped |= self._step.is_compiled_call or optimizer is not self._step.optimizer
            return False
        step = _Step(optimizer)
        if optimizer not in self.recorder.optimizers:
            if (wrapper := calling_wrapper(optimizer, from_any_method=not is_in_backward())) is not None:
                if wrapper in self.recorder.optimizers:
                    return False  # its first call, in which another optimizer of its own has been counted
                if self._hook_wrapper(wrapper):
                    step = _Step(wrapper, inner_stepped=True)
                    has_scope = False
            self.recorder.add_optimizer(step.optimizer)
        self._begin_step(step, needs_scope=not has_scope or self._compiled is not None)
        return True

    @_guarded
    def begin_work(self, optimizer: Any, function: str) -> bool:
        """Begin a call of an optimizer's hook, or of another method than `step`."""
        is_evaluating = self.activities.current is Activity.EVALUATION
        if is_evaluating or optimizer not in self.recorder.optimizers or not self._is_training_call():
            return False
        if not self._compiled:
            self._take_inlined()
        self.recorder.begin_work(optimizer, function)
        self._works.append(_Step(optimizer))
        return True

    @_guarded
    def end_work(self) -> None:
        work = self._works.pop()
        has_stepped = work.inner_stepped or (not self._compiled and bool(self._take_inlined()))
        if has_stepped:
            with Scope(scope_of(work.optimizer)):  # it tells the trace's reader
                pass
        self.recorder.end_work(work.optimizer, has_stepped)

    def _take_inlined(self) -> list[Any]:
        """Return the optimizers that have stepped inside compiled code since the last call."""
        return [optimizer for note in self._inlined if (optimizer := note.take()) is not None]

    def _moves_to_this_thread(self) -> bool:
        """Make this thread, which is stepping, the training thread. Return False if another still is."""
        if self.loop.is_current or self.activities.is_in(Activity.BACKWARD):
            return False
        if (self.recorder.steps and self.loop.is_alive) or self.recorder.is_profiling:
            self.recorder.warn("optimizers also step on another thread, which is not followed")
            return False
        self.loop.move_here()
        return True

    def _begin_step(self, step: _Step, needs_scope: bool) -> None:
        if accumulation := self.recorder.optimizers.accumulations.get(id(step.optimizer)):
            accumulation.before_step(step.optimizer)
        self.recorder.begin_step(step.optimizer, needs_scope, is_compiled=self._compiled is not None)
        self._step = step

    @_guarded
    def traced(self, call: Callable[[], Any], closure: Any = None) -> Callable[[], Any] | None:
        """Return the step or other work that has just begun, under the line tracer; or None if it is not traced."""
        if not isinstance(probe := self.recorder.probe, LineProbe) or (steps := self.recorder.steps_at_work) is None:
            return None
        left_out = None if closure is None else code_of(closure) or code_of(type(closure).__call__)
        return functools.partial(probe.trace, steps.own_code, call, left_out) if steps.probe is probe else None

    def times_closure(self, closure: Any) -> bool:
        """Return whether to wrap a closure. Other callables than functions may have attributes that the step uses."""
        return self._compiled is None and isinstance(closure, types.FunctionType | types.MethodType | functools.partial)

    @_guarded
    def end_step(self) -> None:
        self._end_step()

    def _end_step(self) -> None:
        step = self._step
        self._step = None
        assert step is not None
        is_empty = step.is_compiled_call and not step.inner_stepped
        if not is_empty and (accumulation := self.recorder.optimizers.accumulations.get(id(step.optimizer))):
            is_empty = accumulation.was_empty(step.inner_stepped)
        if is_empty:
            with Scope(EMPTY_STEP):
                pass
        self.recorder.end_step(step.optimizer, is_empty)

    @_guarded
    def begin_compiled(self, function: Any) -> bool:
        if self._compiled or not self._is_training_call() or Activity.COMPILED not in self.activities.allows:
            return False
        self._take_inlined()  # from a call inside a step or a pass
        self._expected = self._compiled_steps.get(function)
        is_evaluation = not self._expected and not self._step and not torch.is_grad_enabled()
        is_evaluation = is_evaluation and self._modules.is_evaluation(function, self.recorder.steps)
        self._begin(Activity.EVALUATION if is_evaluation else Activity.COMPILED)
        self._compiled = _CompiledCall(forwards_before=self.activities.compiled_forwards)
        self._begin_compiled_step()
        return True

    def _begin_compiled_step(self) -> None:
        if self._compiled and self._expected and not self._step:
            optimizer = self._expected[0]()
            after_backwards = self._expected[1]
            if optimizer is not None and self._compiled.backwards == after_backwards:
                self.recorder.add_optimizer(optimizer)
                self._begin_step(_Step(optimizer, is_compiled_call=True), needs_scope=True)

    @_guarded
    def end_compiled(self, function: Any, is_followed: Callable[[Any], bool]) -> None:
        """End a compiled call, and learn from it where its step will begin the next time."""
        call = self._compiled
        inlined = list(filter(is_followed, self._take_inlined()))
        assert call is not None
        for optimizer in inlined:
            self.recorder.add_optimizer(optimizer)
        if self._step and self._step.is_compiled_call:
            self._step.inner_stepped |= bool(inlined)
            self._end_step()
        elif inlined and not self._step:
            self.recorder.count_step(inlined[0])
        self.activities.end()
        self._compiled = None
        self.recorder.end_iteration_if_due()
        only_steps = not call.backwards and self.activities.compiled_forwards == call.forwards_before
        if inlined or (only_steps and len(call.stepped) == 1):
            self._compiled_steps[function] = weakref.ref([*inlined, *call.stepped][0]), call.backwards
        if inlined and not only_steps:
            self.recorder.warn(INLINED)

    @_guarded
    def after_capture(self) -> None:
        """Stop recording if the graph holds a step. No iteration would end any more, and so no window."""
        if self._has_captured_step:
            self.recorder.stop_profiling(GRAPHED)
            self._stop_recording(GRAPHED)

    @_guarded
    def before_other_profiler(self) -> None:
        """Stop profiling, since our profiler and the script's at once would crash the process."""
        if self._calls.depth > 1:  # it is our own
            return
        if self.loop.is_current or not self.recorder.is_profiling:
            self.recorder.stop_profiling(OWN_PROFILER)
        else:
            self.loop.run_there(self.before_other_profiler)
