"""Finding a foreign optimizer's step counters and moving them ahead, to see late steps without waiting for them."""

import inspect
import sys
import types
from collections.abc import Iterable, Iterator
from typing import Any

from torch import Tensor

MAX_STEP = 10**7
ROUND_STEPS = (*(digit * 10**power for power in (2, 3, 4, 5) for digit in (1, 2, 5)), 10**6)
MAX_NAMED_STEPS = 100

Place = tuple[int, Any]  # a mapping's identity, and a key in it


def _mappings(optimizer: Any) -> Iterator[dict[Any, Any]]:
    """Where it, and any optimizer inside it, keeps its settings and state."""
    pending = [optimizer]
    seen = set[int]()
    while pending:
        if id(item := pending.pop()) in seen:
            continue
        seen.add(id(item))
        if isinstance(item, dict):
            yield item
            pending += item.values()
        elif isinstance(item, list | tuple):
            pending += item
        elif hasattr(item, "__dict__") and not isinstance(item, Tensor | types.ModuleType | type | types.FunctionType):
            pending += [vars(item)] * (item is optimizer or not hasattr(item, "forward"))


def _number(value: Any) -> float | None:
    if type(value) is Tensor and value.numel() == 1 and not value.is_meta and not value.is_complex():
        return float(value.item())
    return value if type(value) in (int, float) else None


def read_numbers(optimizers: Iterable[Any]) -> dict[Place, float]:
    slots = (
        ((id(mapping), key), value)
        for one in optimizers
        for mapping in _mappings(one)
        for key, value in mapping.items()
    )
    return {place: number for place, value in slots if (number := _number(value)) is not None}


def advance(optimizers: Iterable[Any], earlier: dict[Place, float], steps: int) -> None:
    """Move on by `steps` every number that has risen or fallen by one since `earlier`, which was read a step ago."""
    for mapping in {id(mapping): mapping for one in optimizers for mapping in _mappings(one)}.values():
        for key, value in list(mapping.items()):
            if (before := earlier.get((id(mapping), key))) is not None:
                for direction in (direction for direction in (1, -1) if _number(value) == before + direction):
                    mapping[key] += direction * steps


def telling_steps(optimizers: Iterable[Any], after: int) -> list[int]:
    """The steps at which something new may begin: round numbers, and those in the optimizers' settings and code."""
    values: list[Any] = []
    for optimizer in optimizers:
        numbers = set(read_numbers([optimizer]).values())
        counts, shares = ([n for n in numbers if low < n < high] for low, high in ((after, MAX_STEP), (0, 1)))
        # A count may have been falling since the start, and a share may say when in it something begins.
        values += [
            *numbers,
            *(count + after for count in counts),
            *(int(n * share) for n in counts for share in shares),
        ]
        for kind in (kind for kind in type(optimizer).__mro__ if kind.__module__.partition(".")[0] != "torch"):
            members = [*vars(kind).values(), *getattr(sys.modules.get(kind.__module__), "__dict__", {}).values()]
            functions = [inspect.unwrap(member) for member in members if inspect.isfunction(member)]
            values += [
                *members,
                *(value for one in functions if inspect.isfunction(one) for value in one.__code__.co_consts),
            ]
    named = {
        int(value) for value in values if type(value) in (int, float) and after < value <= MAX_STEP and value % 1 == 0
    }
    return sorted({*sorted(named)[:MAX_NAMED_STEPS], *(step for step in ROUND_STEPS if step > after)})
