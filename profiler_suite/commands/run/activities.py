"""What a training loop is doing just now. Every moment belongs to the innermost activity, and to no other."""

from typing import NamedTuple

import torch

from profiler_suite.analysis.timing.iterations import Activity
from profiler_suite.commands.run.stopwatch import Stopwatch
from profiler_suite.preconditioners.scope import Scope
from profiler_suite.trace.scopes import activity_scope
from profiler_suite.worker.instruments.compiler import skip_frame
from profiler_suite.worker.instruments.torch_internals import Internal, find

STEADY_STREAK = 2  # a module that ran without gradients in so many iterations just before is a teacher, or the like
MAX_MODULES = 1000  # that are remembered; a loop may make a new one in every iteration

# Any other activity that begins inside one of these is part of it, as a forward pass that backward repeats is.
_IN_A_PASS = frozenset((Activity.BACKWARD, Activity.CLIPPING, Activity.ZERO_GRAD, Activity.DATA))
_MAY_BEGIN_IN: dict[Activity, frozenset[Activity]] = {
    Activity.REST: frozenset(Activity),
    Activity.CLOSURE: frozenset(Activity),
    Activity.FORWARD: _IN_A_PASS,  # under DDP, Lightning's whole training step runs inside a module call
    Activity.COMPILED: _IN_A_PASS,
    Activity.BACKWARD: frozenset((Activity.CLIPPING, Activity.ZERO_GRAD)),
    Activity.OPTIMIZER: frozenset((Activity.CLOSURE, Activity.FORWARD, Activity.BACKWARD)),
}


class _Frame(NamedTuple):
    """An activity that is under way: the label of its time, and the activities that may begin in it."""

    activity: Activity
    label: str
    allows: frozenset[Activity]


# A closure only lifts its time out of the step.
_FRAMES = {
    kind: _Frame(kind, Activity.REST if kind is Activity.CLOSURE else kind, _MAY_BEGIN_IN.get(kind, frozenset()))
    for kind in Activity
}
_IN_A_COARSE_ITERATION = frozenset((Activity.FORWARD, Activity.EVALUATION, Activity.COMPILED))
# Looking a member up is slow.
_COMPILED = Activity.COMPILED
_FORWARD = Activity.FORWARD
_REST = Activity.REST
_backward_task_id = find(Internal.BACKWARD_TASK_ID, lambda: -1)
_autograd_nodes = find(Internal.AUTOGRAD_NODE_COUNT, lambda: 0)


@skip_frame
def is_in_backward() -> bool:
    return bool(_backward_task_id() != -1)


class Activities:
    """The stack of activities under way. Each change is a lap of the stopwatch, and in a profile also a scope."""

    def __init__(self, stopwatch: Stopwatch) -> None:
        self.stopwatch = stopwatch
        self.has_scopes = False
        self.is_coarse = False  # then only steps and evaluation are timed
        self.compiled_forwards = 0
        self._stack = [_FRAMES[Activity.REST]]
        self._scopes: dict[int, Scope] = {}  # by depth
        self._nodes_before = 0
        self.update_current()

    @property
    def is_idle(self) -> bool:
        return len(self._stack) == 1

    def is_in(self, activity: Activity) -> bool:
        return _FRAMES[activity] in self._stack

    def begin(self, activity: Activity) -> None:
        self._push(_FRAMES[activity], activity_scope(activity) if self.has_scopes else None)

    def begin_step(self, scope: str, needs_scope: bool) -> None:
        """Begin an optimizer's step or its other work. torch opens the profiler scope, unless `needs_scope`."""
        activity, _, allows = _FRAMES[Activity.OPTIMIZER]
        self._push(_Frame(activity, scope, allows), scope if needs_scope and self.has_scopes else None)

    def _push(self, frame: _Frame, scope: str | None) -> None:
        self.lap()
        self._stack.append(frame)
        self.update_current()
        if scope:
            self._scopes.setdefault(len(self._stack), Scope(scope)).__enter__()

    def end(self, label: str | None = None) -> None:
        """End the innermost activity. Its last lap goes to `label`, if that is given."""
        self.lap(label)
        if self._scopes and (scope := self._scopes.pop(len(self._stack), None)):
            scope.__exit__()
        self._stack.pop()
        self.update_current()

    def lap(self, label: str | None = None) -> None:
        """Give the time since the last lap to `label`, or to the current activity."""
        # Compiled code hides its modules. It ran a forward pass if it left something to differentiate.
        if self.current is _COMPILED and label is None and _autograd_nodes() != self._nodes_before:
            label = _FORWARD
            self.compiled_forwards += 1
        self.stopwatch.lap(label or self._label)

    def ignore_all(self) -> None:
        self._stack = [_Frame(_REST, Activity.OURS, frozenset())]
        self.update_current()

    def close_scopes(self) -> None:
        """End our open scopes, which must not outlive the profile that they began in."""
        self.has_scopes = False
        while self._scopes:
            self._scopes.popitem()[1].__exit__()

    def update_current(self) -> None:
        """Cache what the hooks read about the innermost activity."""
        self.current, self._label, self.allows = self._stack[-1]
        self.is_coarse_here = self.is_coarse and self._label is _REST
        if self.is_coarse_here:
            self.allows = _IN_A_COARSE_ITERATION
        self.ignores_modules = _FORWARD not in self.allows  # read at every module call
        if self.current is _COMPILED:
            self._nodes_before = _autograd_nodes()


def _is_parameterless_with_grad(model: object) -> bool:
    return isinstance(model, torch.nn.Module) and torch.is_grad_enabled() and next(model.parameters(), None) is None


class ModuleCalls:
    """Tells a call that belongs to training from one that evaluates."""

    def __init__(self) -> None:
        self._trains_in_train_mode: dict[int, bool] = {}
        self._awaiting_backward: dict[int, bool] = {}
        self._streaks: dict[int, tuple[int, int]] = {}  # without gradients: the last iteration, and how many before
        self._evaluating_in: int | None = None  # the iteration, if the last call evaluated

    def is_evaluation(self, model: object, iteration: int) -> bool:
        """Note a call of a module or a compiled function, and return whether it is part of an evaluation."""
        # A loss or a metric may be outside the `no_grad` block of the evaluation that it belongs to.
        is_under_way = self._evaluating_in == iteration
        is_evaluation = self._evaluates(model, iteration) or (is_under_way and _is_parameterless_with_grad(model))
        self._evaluating_in = iteration if is_evaluation else None
        return is_evaluation

    def _evaluates(self, model: object, iteration: int) -> bool:
        key = id(model)
        is_training = getattr(model, "training", True)
        if len(self._streaks) + len(self._awaiting_backward) + len(self._trains_in_train_mode) > MAX_MODULES:
            self._streaks = {}
            self._awaiting_backward = {}
            self._trains_in_train_mode = {}
        is_switched_off = not is_training and self._trains_in_train_mode.get(key, False)
        if torch.is_grad_enabled():
            self._awaiting_backward[key] = is_training
            return is_switched_off
        last, streak = self._streaks.get(key, (iteration, 0))
        if last != iteration:
            streak = streak + 1 if last == iteration - 1 else 0
        self._streaks[key] = iteration, streak
        return is_switched_off or streak < min(STEADY_STREAK, iteration)

    def note_backward(self) -> None:
        self._trains_in_train_mode |= self._awaiting_backward
        self._awaiting_backward.clear()
        self._evaluating_in = None
