"""Which parameters an entry's `parameters` picks."""

import re
from collections.abc import Sequence
from fnmatch import fnmatchcase

import msgspec

from profiler_suite.config.schema import HIDDEN
from profiler_suite.results.analysis import Parameter


def matches(pattern: str, parameter: Parameter) -> bool:
    """A tied weight goes by any of its names."""
    if pattern == HIDDEN:
        return parameter.role == "hidden"
    return any(name == pattern or fnmatchcase(name, pattern) for name in (parameter.name, *parameter.tied_names))


def is_picked(patterns: Sequence[str], parameter: Parameter) -> bool:
    """By any plain pattern, or by default if there is none; and by no pattern that starts with "!"."""
    wanted = [pattern for pattern in patterns if not pattern.startswith("!")] or ["*"]
    unwanted = [pattern[1:] for pattern in patterns if pattern.startswith("!")]
    return any(matches(one, parameter) for one in wanted) and not any(matches(one, parameter) for one in unwanted)


def first_tensors(parameters: list[Parameter], count: int, skipped: int = 0) -> list[Parameter]:
    """Each under its own name, after the first `skipped`."""
    found: list[Parameter] = []
    for one in parameters:
        wanted = range(min(skipped, one.count), min(one.count, skipped + count - len(found)))
        names = [f"{one.name}.{index}" if one.count > 1 else one.name for index in wanted]
        found += [msgspec.structs.replace(one, name=name, count=1) for name in names]
        skipped = max(0, skipped - one.count)
    return found


def by_kind(parameters: list[Parameter], by_name: bool) -> list[list[Parameter]]:
    """Those that an optimizer would treat alike. One that is given their names may go by those, if hardly by layer."""
    kinds: dict[object, list[Parameter]] = {}
    for one in parameters:
        name = re.sub(r"(?<=\.)\d+(?=\.)", "", one.name) if by_name else None
        kinds.setdefault((one.shape, one.dtype, one.is_stack, name), []).append(one)
    return list(kinds.values())


def count_tensors(parameters: list[Parameter]) -> int:
    return sum(one.count for one in parameters)
