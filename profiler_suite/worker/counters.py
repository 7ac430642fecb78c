"""Finding a foreign optimizer's step counters and moving them ahead, to see late steps without waiting for them."""

import inspect
import sys
import types
from collections.abc import Iterator
from typing import Any

from torch import Tensor

MAX_STEP = 10**7
ROUND_STEPS = (*(digit * 10**power for power in (2, 3, 4, 5) for digit in (1, 2, 5)), 10**6)
MAX_NAMED_STEPS = 100
_LEAVES = (Tensor, types.ModuleType, type, types.FunctionType)

Place = tuple[int, Any]  # a mapping's identity, and a key in it


def _mappings(optimizers: list[Any]) -> Iterator[dict[Any, Any]]:
    """Yield the dicts in which the optimizers, and any inside them, keep their settings and state."""
    # Modules are not searched, unless the optimizer is one itself.
    pending = [vars(optimizer) if hasattr(optimizer, "forward") else optimizer for optimizer in optimizers]
    visited = set[int]()
    while pending:
        if id(item := pending.pop()) in visited:
            continue
        visited.add(id(item))
        if isinstance(item, dict):
            yield item
            pending += item.values()
        elif isinstance(item, list | tuple):
            pending += item
        elif hasattr(item, "__dict__") and not isinstance(item, _LEAVES) and not hasattr(item, "forward"):
            pending.append(vars(item))


def _number(value: Any) -> float | None:
    if type(value) is Tensor and value.numel() == 1 and not value.is_meta and not value.is_complex():
        return float(value.item())
    return value if type(value) in (int, float) else None


def read_numbers(optimizers: list[Any]) -> dict[Place, float]:
    """Return every number that the optimizers keep, any of which may be a counter."""
    return {
        (id(mapping), key): number
        for mapping in _mappings(optimizers)
        for key, value in mapping.items()
        if (number := _number(value)) is not None
    }


def advance(optimizers: list[Any], earlier: dict[Place, float], steps: int) -> None:
    """Move on by `steps` every number that has risen or fallen by one since `earlier`, which was read a step ago."""
    for mapping in list(_mappings(optimizers)):
        for key, value in list(mapping.items()):
            before = earlier.get((id(mapping), key))
            for direction in (1, -1):
                if before is not None and _number(value) == before + direction:
                    mapping[key] += direction * steps
                    break


def candidate_steps(optimizers: list[Any], after: int) -> list[int]:
    """Return the steps at which new state may appear: round numbers, and those in the optimizers' settings and code."""
    values: list[Any] = []
    for optimizer in optimizers:
        numbers = set(read_numbers([optimizer]).values())
        counts = [number for number in numbers if after < number < MAX_STEP]
        fractions = [number for number in numbers if 0 < number < 1]
        values += [*numbers, *_constants(type(optimizer))]
        values += [count + after for count in counts]  # it may have been falling since the start
        values += [int(count * fraction) for count in counts for fraction in fractions]  # as a warm-up is often given
    named = {
        int(value) for value in values if type(value) in (int, float) and after < value <= MAX_STEP and value % 1 == 0
    }
    return sorted({*sorted(named)[:MAX_NAMED_STEPS], *(step for step in ROUND_STEPS if step > after)})


def _constants(optimizer_class: type) -> Iterator[Any]:
    """Yield the values in a class, its bases outside torch, their modules, and the code of their functions."""
    for cls in optimizer_class.__mro__:
        if cls.__module__.partition(".")[0] != "torch":
            for member in [*vars(cls).values(), *getattr(sys.modules.get(cls.__module__), "__dict__", {}).values()]:
                yield member
                if inspect.isfunction(member) and inspect.isfunction(function := inspect.unwrap(member)):
                    yield from function.__code__.co_consts
