"""Which of a sweep's points take turns together, where they cannot all be alive at once."""

from collections import defaultdict
from collections.abc import Callable, Sequence
from typing import Any, TypeVar

from profiler_suite.commands.sweep.trends import MIN_SIZES, magnitude

T = TypeVar("T")


def keys_to_split_by(vary: dict[str, list[Any]]) -> list[str]:
    """Return the varied keys, with the one whose points most need to stay together last: the longest trend's."""
    return sorted(
        vary, key=lambda key: (len(set(filter(None, map(magnitude, vary[key])))) >= MIN_SIZES, len(vary[key]))
    )


def split_to_fit(
    items: list[T], keys: Sequence[str], value: Callable[[T, str], object], fits: Callable[[list[T]], bool]
) -> list[list[T]]:
    """Split the items into groups that fit, by the first key before any later one, and at last one from another."""
    if len(items) < 2 or fits(items):
        return [items] if items else []
    alike: dict[object, list[T]] = defaultdict(list)
    for index, item in enumerate(items):
        alike[repr(value(item, keys[0])) if keys else index].append(item)
    groups: list[list[T]] = []
    for part in (part for same in alike.values() for part in split_to_fit(same, keys[1:], value, fits)):
        if groups and fits(groups[-1] + part):
            groups[-1] += part
        else:
            groups.append(part)
    return groups
