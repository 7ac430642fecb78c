"""Finding an optimizer's work outside `step`: its other methods, and its hooks on parameters and modules."""

import contextlib
import copy
import functools
import inspect
import types
import weakref
from collections.abc import Callable, Iterable, Iterator
from typing import Any

import torch

from profiler_suite.commands.run.optimizer_wrappers import held_by, parameters_of
from profiler_suite.worker.gradient_hooks import TENSOR_HOOKS
from profiler_suite.worker.instruments.compiler import skip_frame
from profiler_suite.worker.instruments.optimizer_code import code_of

Function = Callable[..., Any]
HookTable = dict[int, Any]

_MODULE_HOOKS = ("_forward_pre_hooks", "_forward_hooks", "_backward_pre_hooks", "_backward_hooks")


def own_classes(optimizer: Any) -> list[type]:
    libraries = ("torch", "abc", "typing", "builtins")
    return [cls for cls in type(optimizer).__mro__ if cls.__module__.partition(".")[0] not in libraries]


def methods_of(cls: type) -> dict[str, Function]:
    """Return the methods that a class adds to those of every optimizer, which only save, load and clear."""
    return {
        name: method
        for name, method in vars(cls).items()
        if inspect.isfunction(method) and not name.startswith("__") and not hasattr(torch.optim.Optimizer, name)
    }


class TimedHook:
    """Stands in for a hook. A model is saved and copied with its hooks, and then gets the original."""

    def __init__(self, hook: Function, timed: Function) -> None:
        functools.update_wrapper(self, hook)
        self.hook = hook
        self._timed = timed

    @skip_frame
    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        return self._timed(*args, **kwargs)

    def __reduce_ex__(self, protocol: Any) -> Any:
        return copy.copy, (self.hook,)

    def __deepcopy__(self, memo: dict[int, Any]) -> Any:
        return copy.deepcopy(self.hook, memo)


class OwnHooks:
    """Replaces the optimizers' hooks where they are registered, and keeps neither them nor their models alive."""

    def __init__(self, time: Callable[[Function, str, Any], Function]) -> None:
        """`time` wraps a hook, given its name and its optimizer."""
        self._time = time
        self._tables = weakref.WeakValueDictionary[int, Any]()
        self._closures = weakref.WeakSet[Function]()

    def replace(self, optimizers: list[Any], models: Iterable[torch.nn.Module]) -> None:
        modules = [module for model in models for module in model.modules()]
        if not (tables := [*_tables(parameters_of(optimizers), TENSOR_HOOKS), *_tables(modules, _MODULE_HOOKS)]):
            return
        owners = _Owners(optimizers)
        for table in tables:
            for key, hook in list(table.items()):
                own = hook.hook if type(hook) is TimedHook else hook  # an earlier recording may have left it timed
                if (optimizer := owners.of(own)) is None:
                    continue
                self._closures.update([own] if isinstance(own, types.FunctionType | functools.partial) else ())
                if own is hook:
                    name = code.co_name if (code := code_of(hook)) else type(hook).__name__
                    self._tables[id(table)] = table
                    table[key] = TimedHook(hook, self._time(hook, name, optimizer))

    def closures(self) -> list[Function]:
        """Return the hooks that may have captured state."""
        return list(self._closures)

    def forget_closures(self) -> None:
        self._closures.clear()

    def restore(self) -> None:
        for table in list(self._tables.values()):
            table.update({key: hook.hook for key, hook in table.items() if type(hook) is TimedHook})
        self._tables.clear()


def _tables(holders: Iterable[Any], names: tuple[str, ...]) -> Iterator[HookTable]:
    return (table for holder in holders for name in names if (table := getattr(holder, name, None)))


class _Owners:
    """Tells whose a hook is."""

    def __init__(self, optimizers: list[Any]) -> None:
        self._optimizers = {id(optimizer): optimizer for optimizer in optimizers}
        self._classes = {cls.__qualname__: optimizer for optimizer in optimizers for cls in own_classes(optimizer)}
        self._helpers = {
            id(helper): optimizer
            for optimizer in optimizers
            for helper in held_by(optimizer)
            if not isinstance(helper, torch.nn.Module)
        }

    def of(self, hook: Any) -> Any:
        """Return the optimizer that a hook is bound to, that holds its object, or whose class defines it."""
        bound = list(_bound_to(hook))
        code = code_of(hook)
        defining = self._classes.get(code.co_qualname.partition(".<locals>")[0].rpartition(".")[0]) if code else None
        if defining is None and code and "step" in code.co_names:
            return None  # the script's way to step in the backward pass
        target = hook.func if isinstance(hook, functools.partial) else hook
        candidates = [self._optimizers.get(id(value)) for value in bound]
        candidates += [self._helpers.get(id(getattr(target, "__self__", target))), defining]
        return next((optimizer for optimizer in candidates if optimizer is not None), None)


def _bound_to(hook: Any, depth: int = 2) -> Iterator[Any]:
    """Yield a method's object, a partial's arguments, and the values that a function has captured or names.

    A function may only pass the call on to one that it has captured, as torch's multi-gradient hook does.
    """
    if isinstance(hook, functools.partial):
        yield from (*_bound_to(hook.func, depth), *hook.args, *hook.keywords.values())
    elif isinstance(hook, types.MethodType):
        yield hook.__self__
    elif inspect.isfunction(hook) and depth:
        yield from hook.__defaults__ or ()
        yield from map(hook.__globals__.get, hook.__code__.co_names)
        for cell in hook.__closure__ or ():
            with contextlib.suppress(ValueError):  # it is empty
                yield from (cell.cell_contents, *_bound_to(cell.cell_contents, depth - 1))
