"""The hooks in torch that tell a listener what a training loop does.

None is stored on a model, which would be saved with it. torch.compile sees through each, and never compiles one.
"""

import functools
import gc
import inspect
import types
import weakref
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch.compiler import is_dynamo_compiling

from profiler_suite.analysis.timing.iterations import Activity
from profiler_suite.commands.run.activities import is_in_backward
from profiler_suite.commands.run.listener import InlinedStep, Listener
from profiler_suite.commands.run.optimizer_wrappers import inner_optimizers
from profiler_suite.commands.run.own_work import OwnHooks, methods_of, own_classes
from profiler_suite.commands.run.patches import Patches
from profiler_suite.commands.run.recorder import Recorder
from profiler_suite.worker.instruments.compiler import compiled_graphs, is_inlined, never_compiled, skip_frame
from profiler_suite.worker.instruments.profiler import is_compiled
from profiler_suite.worker.instruments.torch_internals import Internal, find, missing

Function = Callable[..., Any]
_CLIPPING = ("clip_grad_norm_", "clip_grad_value_", "get_total_norm", "clip_grads_with_norm_")
_TIMED_METHODS = {
    "torch.optim.Optimizer.zero_grad": Activity.ZERO_GRAD,
    "torch.nn.Module.zero_grad": Activity.ZERO_GRAD,
    "torch.utils.data.DataLoader.__iter__": Activity.DATA,
    Internal.NEXT_BATCH: Activity.DATA,
}
# Every kind of torch's profilers passes one of these before it records.
_PROFILER_STARTS = ("torch.profiler.profile.start", Internal.PREPARE_TRACE, Internal.ON_PROFILER_START)
NO_COMPILED_HOOKS = "this release of torch lacks enter_exit_hooks, so compiled passes and steps may count as the rest"
_OPTIMIZER = Activity.OPTIMIZER
_LEFT_IN_PLACE: list["Hooks"] = []


def hooks_for(recorder: Recorder, watched: Sequence[Any] | None) -> "Hooks":
    """Place the hooks. With no `watched`, they follow every optimizer whose step is given to `around_step`."""
    hooks = _LEFT_IN_PLACE.pop() if _LEFT_IN_PLACE else Hooks()
    try:
        hooks.report_to(recorder, watched)
    except BaseException:
        hooks.remove()
        raise
    return hooks


def _has_own_step(optimizer: Any) -> bool:
    return "step" in getattr(optimizer, "__dict__", {})


def _has_scope(optimizer: Any) -> bool:
    """Return whether torch opens a profiler scope in the optimizer's step."""
    return hasattr(getattr(type(optimizer), "step", None), "hooked") and not is_compiled(optimizer.step)


class Hooks:
    """Wrappers around torch's module calls, backward pass, clipping, data loading, compiled calls and steps."""

    def __init__(self) -> None:
        self._inlined: list[InlinedStep] = []
        self._watched: weakref.WeakValueDictionary[int, Any] | None = None
        self._patches = Patches()
        self._instance_patches = Patches()
        self._scaled_hooks: dict[int, Any] = {}  # by the id of the `step` that each calls
        self._graphs = compiled_graphs()
        self._hooked_classes: set[type] = set()
        self._classes_with_timed_methods = weakref.WeakSet[type]()
        self._own_hooks = OwnHooks(self._around_own_work)
        self._is_placed = self._must_stay = False

    def report_to(self, recorder: Recorder, watched: Sequence[Any] | None) -> None:
        self.listener = Listener(recorder, self._hook_wrapper, self._inlined)
        self._activities = recorder.activities
        self._watched = None if watched is None else weakref.WeakValueDictionary()
        recorder.find_own_work = self._find_own_work
        self._own_hooks.forget_closures()
        recorder.optimizers.hooks = self._own_hooks.closures
        if not self._is_placed:
            self._patches.callback(self._own_hooks.restore)
            self._hook_modules()
            self._hook_clipping()
            self._hook_compiled_functions()
            self._wrap(Internal.RUN_BACKWARD, self._around_backward)
            for path, activity in _TIMED_METHODS.items():
                self._wrap(path, functools.partial(self._around, activity=activity))
            for path in _PROFILER_STARTS:
                self._wrap(path, self._around_profiler_start)
            self._wrap("torch.cuda.CUDAGraph.capture_end", self._around_capture_end)
            self._wrap("torch.amp.GradScaler.step", self._around_scaler_step)
            self._is_placed = True
        for optimizer in watched or ():
            self._watch(optimizer)

    def _wrap(self, path: str, wrap: Callable[[Function], Function]) -> None:
        owner, _, name = path.rpartition(".")
        if function := find(path):
            self._patches.set(find(owner), name, wrap(function))

    def remove(self) -> None:
        """Remove the hooks. If code was compiled with them they stay, idle, or it would be compiled again."""
        self.listener.deactivate()
        self._watched = weakref.WeakValueDictionary()
        self._activities.ignore_all()
        self._instance_patches.close()
        self._scaled_hooks.clear()
        self._forget_inlined()
        self._must_stay |= compiled_graphs() != self._graphs
        if self._must_stay:
            _LEFT_IN_PLACE.append(self)
        else:
            self._patches.close()

    def around_step(self, step: Function, has_scope: bool = True) -> Function:
        """Wrap a `step` that takes the optimizer first. `has_scope` says that torch opens a profiler scope in it."""
        self._inlined.append(inlined := InlinedStep())

        @functools.wraps(step)
        @skip_frame
        def recorded_step(optimizer: Any, /, *args: Any, **kwargs: Any) -> Any:
            if is_dynamo_compiling():
                inlined.optimizer = optimizer
                return step(optimizer, *args, **kwargs)
            listener = self.listener
            if fast_path := listener.recorder.fast_path:
                if fast_path.is_stepping:
                    return step(optimizer, *args, **kwargs)
                if fast_path.begin_step(optimizer, args[0] if args else kwargs.get("closure")):
                    try:
                        return step(optimizer, *args, **kwargs)
                    finally:
                        listener.recorder.end_fast_step(fast_path)
            if not self._follows(optimizer) or not listener.begin_step(optimizer, has_scope):
                return step(optimizer, *args, **kwargs)
            try:
                return self._call_of(step, optimizer, args, kwargs)()
            finally:
                listener.end_step()

        return recorded_step

    @never_compiled
    def _follows(self, optimizer: Any) -> bool:
        return self._watched is None or id(optimizer) in self._watched

    @never_compiled
    def _call_of(self, step: Function, optimizer: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Function:
        """Return the step as a call without arguments, with its closure timed, and its lines traced if that is due."""
        given = kwargs.get("closure", args[0] if args else None)
        closure = given if callable(given) and not isinstance(given, torch.nn.Module) else None
        if closure is not None and self.listener.times_closure(closure):
            timed = self._around(closure, Activity.CLOSURE)
            args, kwargs = (args, kwargs | {"closure": timed}) if "closure" in kwargs else ((timed, *args[1:]), kwargs)
        call = functools.partial(step, optimizer, *args, **kwargs)
        return (self.listener.recorder.probe and self.listener.traced(call, closure)) or call

    def _watch(self, optimizer: Any) -> None:
        if self._watched is not None and id(optimizer) not in self._watched:
            self._watched[id(optimizer)] = optimizer
            self._hook_step_of(optimizer)
            for inner in inner_optimizers(optimizer):
                self._watch(inner)

    def _hook_wrapper(self, wrapper: Any) -> bool:
        if self._watched is None:
            self._hook_step_of(wrapper)
        return self._follows(wrapper)

    def _find_own_work(self, with_hooks: bool) -> None:
        """Wrap the optimizers' methods, and their hooks if asked. What compiled code holds is left alone."""
        optimizers = self.listener.recorder.optimizers.alive()
        classes = {cls for optimizer in optimizers for cls in own_classes(optimizer)}
        for cls in classes.difference(self._classes_with_timed_methods):
            self._classes_with_timed_methods.add(cls)
            for name, method in methods_of(cls).items():
                if not is_inlined(method):
                    self._patches.set(cls, name, self._around_own_work(method, name))
        if with_hooks:
            self._own_hooks.replace(optimizers, [] if compiled_graphs() else list(self.listener.models.values()))

    def _around_own_work(self, function: Function, name: str, optimizer: Any = None) -> Function:
        """Wrap an optimizer's hook; or with no optimizer, a method. A private method counts only in backward."""
        owner = None if optimizer is None else weakref.ref(optimizer)
        is_private = owner is None and name.startswith("_")

        @functools.wraps(function)
        @skip_frame
        def own_work(*args: Any, **kwargs: Any) -> Any:
            if is_dynamo_compiling() or self._activities.current is _OPTIMIZER or (is_private and not is_in_backward()):
                return function(*args, **kwargs)
            listener = self.listener
            if not listener.begin_work(owner() if owner else args[0] if args else None, name):
                return function(*args, **kwargs)
            try:
                if listener.recorder.probe and (
                    traced := listener.traced(functools.partial(function, *args, **kwargs))
                ):
                    return traced()
                return function(*args, **kwargs)
            finally:
                listener.end_work()

        return own_work

    def _hook_step_of(self, optimizer: Any) -> None:
        """Hook `step` on the class where that will do, since an optimizer may be saved with all its attributes."""
        cls: Any = type(optimizer)
        if _has_own_step(optimizer) or not inspect.isfunction(getattr(cls, "step", None)):
            self._instance_patches.set(optimizer, "step", self._instance_hook(optimizer))
        elif cls not in self._hooked_classes:
            self._hooked_classes.add(cls)
            self._patches.set(cls, "step", self.around_step(cls.step, _has_scope(optimizer)))

    def _instance_hook(self, optimizer: Any) -> Any:
        instance_step = optimizer.step

        @functools.wraps(instance_step)
        @skip_frame
        def step(_: Any, /, *args: Any, **kwargs: Any) -> Any:
            return instance_step(*args, **kwargs)

        # A bound method, since a learning-rate scheduler that is made later looks for its __func__.
        return types.MethodType(self.around_step(step, _has_scope(optimizer)), optimizer)

    def _around_scaler_step(self, scaler_step: Function) -> Function:
        """Hook a watched optimizer again while a scaler steps it. Accelerate puts back a `step` that it had kept."""

        @functools.wraps(scaler_step)
        @skip_frame
        def hooked_step(scaler: Any, optimizer: Any, *args: Any, **kwargs: Any) -> Any:
            if is_dynamo_compiling() or id(optimizer) not in (self._watched or ()) or not _has_own_step(optimizer):
                return scaler_step(scaler, optimizer, *args, **kwargs)
            kept = optimizer.step
            if id(kept) not in self._scaled_hooks:
                self._scaled_hooks[id(kept)] = self._instance_hook(optimizer)
            with Patches() as patches:
                patches.set(optimizer, "step", self._scaled_hooks[id(kept)])
                return scaler_step(scaler, optimizer, *args, **kwargs)

        return hooked_step

    def _around(self, function: Function, activity: Activity) -> Function:
        @functools.wraps(function)
        @skip_frame
        def timed(*args: Any, **kwargs: Any) -> Any:
            if is_dynamo_compiling() or activity not in self._activities.allows or not self.listener.begin(activity):
                return function(*args, **kwargs)
            try:
                return function(*args, **kwargs)
            finally:
                self.listener.end()

        return timed

    def _hook_modules(self) -> None:
        """Wrap `Module.__call__`. torch's global module hooks cost far more, and make torch.compile start again."""
        call = torch.nn.Module.__call__
        may_bypass = call is find(Internal.MODULE_CALL)
        may_bypass &= not missing([Internal.EAGER_MODULE_CALL, Internal.COMPILED_MODULE_CALL])

        hooks = self

        # A profiler that records stacks takes this function's `self` for the module.
        @functools.wraps(call)
        @skip_frame
        def timed_call(self: Any, /, *args: Any, **kwargs: Any) -> Any:
            if is_dynamo_compiling():
                return call(self, *args, **kwargs)
            # In the place of torch's own frame, so that an inner module's call costs no more than it did.
            run = (self._compiled_call_impl or self._call_impl) if may_bypass else types.MethodType(call, self)
            if (activities := hooks._activities).ignores_modules:
                return run(*args, **kwargs)
            if activities.is_coarse_here and torch.is_grad_enabled() and self.training:
                activities.ignores_modules = True
                try:
                    return run(*args, **kwargs)
                finally:
                    activities.update_current()
            if not hooks.listener.begin_module(self):
                return run(*args, **kwargs)
            try:
                return run(*args, **kwargs)
            finally:
                hooks.listener.end()

        self._patches.set(torch.nn.Module, "__call__", timed_call)
        if find(Internal.TRACED_MODULE_CALL) is call:
            self._wrap(Internal.TRACED_MODULE_CALL, lambda _: timed_call)  # the compiler then skips to `forward`

    def _around_backward(self, run_backward: Function) -> Function:
        @functools.wraps(run_backward)
        @skip_frame
        def timed_backward(*args: Any, **kwargs: Any) -> Any:
            is_untimed = is_dynamo_compiling() or self._activities.is_coarse_here
            if is_untimed or not self.listener.begin_backward(kwargs.get("accumulate_grad", True)):
                return run_backward(*args, **kwargs)
            try:
                return run_backward(*args, **kwargs)
            finally:
                self.listener.end_backward()

        return timed_backward

    def _hook_clipping(self) -> None:
        """Wrap the clipping functions inside their decorator, since scripts have imported them by name."""
        for cell in (cell for name in _CLIPPING for cell in getattr(torch.nn.utils, name).__closure__ or ()):
            if inspect.isfunction(cell.cell_contents) and not is_inlined(cell.cell_contents):
                self._patches.callback(setattr, cell, "cell_contents", cell.cell_contents)
                cell.cell_contents = self._around(cell.cell_contents, Activity.CLIPPING)

    def _hook_compiled_functions(self) -> None:
        """Hook the context of each compiled function. Its hooks run around every call, outside the compiled code."""
        if (context_type := find(Internal.COMPILE_CONTEXT)) is None:
            return
        contexts = weakref.WeakKeyDictionary[Any, Function]()
        wrap = context_type.__call__

        def hook(context: Any) -> None:
            function = weakref.ref(context)

            def enter() -> Function:
                if self.listener.begin_compiled(function()):
                    return functools.partial(self.listener.end_compiled, function(), self._follows)
                return (lambda: None) if self.listener.is_active else self._forget_inlined

            if not hasattr(context, "enter_exit_hooks"):
                self.listener.recorder.warn(NO_COMPILED_HOOKS)
            elif context not in contexts:
                contexts[context] = enter
                context.enter_exit_hooks.append(enter)

        def unhook() -> None:
            for context, enter in contexts.items():
                context.enter_exit_hooks.remove(enter)

        @functools.wraps(wrap)
        def wrap_and_hook(context: Any, function: Any) -> Any:
            hook(context)
            return wrap(context, function)

        self._patches.callback(unhook)
        self._patches.set(context_type, "__call__", wrap_and_hook)
        for earlier in gc.get_objects():
            if type(earlier) is context_type:
                hook(earlier)

    @never_compiled
    def _forget_inlined(self) -> None:
        """Drop the optimizers that compiled steps have noted, or idle hooks would keep them alive."""
        for inlined in self._inlined:
            inlined.take()

    def _around_capture_end(self, capture_end: Function) -> Function:
        @functools.wraps(capture_end)
        def end_and_announce(*args: Any, **kwargs: Any) -> None:
            capture_end(*args, **kwargs)
            self.listener.after_capture()

        return end_and_announce

    def _around_profiler_start(self, start: Function) -> Function:
        @functools.wraps(start)
        def announce_and_start(*args: Any, **kwargs: Any) -> Any:
            self.listener.before_other_profiler()
            return start(*args, **kwargs)

        return announce_and_start
