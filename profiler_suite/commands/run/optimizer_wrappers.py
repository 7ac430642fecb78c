"""The optimizers of a training loop: wrappers and what they hold, empty steps, and which step ends an iteration."""

import sys
import weakref
from collections import Counter
from collections.abc import Callable, Iterable
from types import FrameType
from typing import Any

import torch

from profiler_suite.worker.instruments.state_counter import StateCounter, fingerprint

# Their wrappers only decide when the optimizer inside steps, and lead to the model and the data.
_FRAMEWORKS = frozenset(("accelerate", "lightning", "lightning_fabric", "pytorch_lightning"))
CHECKED_CALLS = 20  # of a wrapper, for whether it changes the parameters when nothing inside it steps


def parameters_of(optimizers: Iterable[Any]) -> list[torch.Tensor]:
    groups = (group for optimizer in optimizers for group in getattr(optimizer, "param_groups", ()))
    return [param for group in groups for param in group["params"]]


def _is_optimizer(candidate: Any) -> bool:
    is_alike = callable(getattr(type(candidate), "step", None)) and hasattr(candidate, "param_groups")
    return is_alike and not isinstance(candidate, torch.nn.Module)


def _is_framework_wrapper(wrapper: Any) -> bool:
    return any(cls.__module__.partition(".")[0] in _FRAMEWORKS for cls in type(wrapper).__mro__)


def held_by(optimizer: Any) -> list[Any]:
    """Return the objects that an optimizer holds in its attributes, or in lists and dicts there."""
    values = getattr(optimizer, "__dict__", {}).values()
    members = (value.values() if type(value) is dict else value if type(value) is list else [value] for value in values)
    return [member for group in members for member in group if member is not optimizer]


def inner_optimizers(wrapper: Any) -> list[Any]:
    return list(filter(_is_optimizer, held_by(wrapper)))


def unwrap_framework(optimizer: Any) -> Any:
    """Return the optimizer inside Accelerate's or Lightning's wrapper, and any other as it is."""
    inner = inner_optimizers(optimizer) if _is_framework_wrapper(optimizer) else []
    return unwrap_framework(inner[0]) if inner else optimizer


def _subclass_names(cls: type) -> set[str]:
    return {cls.__qualname__}.union(*map(_subclass_names, cls.__subclasses__()))


def calling_wrapper(optimizer: Any, from_any_method: bool) -> Any:
    """Return the outermost wrapper whose `step`, or another method if allowed, is calling this optimizer's; or None.

    It searches the stack, since torch knows nothing of a wrapper that skips its constructor.
    """
    frame: FrameType | None = sys._getframe()
    outermost = None
    classes = _subclass_names(torch.optim.Optimizer) if from_any_method else set()
    while frame:
        cls, _, name = frame.f_code.co_qualname.rpartition(".")
        # Reading a frame's variables keeps them alive, so the script's own are left alone.
        is_method = frame.f_code.co_argcount and (name == "step" or cls in classes)
        caller = frame.f_locals.get(frame.f_code.co_varnames[0]) if is_method else None
        if caller is not optimizer and _is_optimizer(caller) and not _is_framework_wrapper(caller):
            outermost = caller
        frame = frame.f_back
    return outermost


class Accumulation:
    """Tells the empty steps of a wrapper that accumulates gradients, whose inner optimizer steps only now and then."""

    def __init__(self) -> None:
        self._calls = 0
        self._has_empty_steps = False
        self._checked: list[torch.Tensor] = []
        self._before: list[float] = []

    def before_step(self, wrapper: Any) -> None:
        self._calls += 1
        if self._calls <= CHECKED_CALLS:
            self._checked = [param for param in parameters_of([wrapper]) if param.grad is not None][-1:]
            self._before = fingerprint(self._checked)

    def was_empty(self, inner_stepped: bool) -> bool:
        if self._checked and not inner_stepped:
            self._has_empty_steps = fingerprint(self._checked) == self._before
        self._checked = []
        return self._has_empty_steps and not inner_stepped


class Optimizers:
    """A loop's optimizers. They are held weakly, or one that the script drops would keep its memory."""

    def __init__(self) -> None:
        self._alive = weakref.WeakValueDictionary[int, Any]()
        self.accumulations: dict[int, Accumulation] = {}
        self.hooks: Callable[[], list[Any]] = list  # their own, which may keep state too
        self._leader = 0
        self._steps_since_leader = Counter[int]()

    def __contains__(self, optimizer: Any) -> bool:
        return id(optimizer) in self._alive

    def add(self, optimizer: Any) -> None:
        self._alive[id(optimizer)] = optimizer
        self.accumulations = {
            key: accumulation for key, accumulation in self.accumulations.items() if key in self._alive
        }
        self.accumulations.pop(id(optimizer), None)
        if inner_optimizers(optimizer):
            self.accumulations[id(optimizer)] = Accumulation()

    def single_optimizer(self) -> Any:
        """Return the loop's optimizer, or None if there are several or it is a wrapper."""
        return self._alive.get(self._leader) if len(self._alive) == 1 and not self.accumulations else None

    def alive(self) -> list[Any]:
        return list(self._alive.values())

    def parameters(self) -> list[torch.Tensor]:
        return parameters_of(self._alive.values())

    def state_bytes(self) -> int | None:
        alive = self.alive()
        counter = StateCounter(parameters_of(alive))
        return sum(counter.by_optimizer(alive)) + counter.of_hooks(self.hooks()) if alive else None

    def note_step(self, optimizer: Any) -> int:
        """Return how many iterations a step ends. The first optimizer leads, until another steps twice without it."""
        if (key := id(optimizer)) == self._leader and not self._steps_since_leader:
            return 1
        self._steps_since_leader[key] += 1
        if key != self._leader and self._leader in self._alive and self._steps_since_leader[key] == 1:
            return 0
        ended = self._steps_since_leader[key]
        self._leader = key
        self._steps_since_leader.clear()
        return ended
