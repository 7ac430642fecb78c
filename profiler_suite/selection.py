"""Which parameters an entry's `parameters` picks."""

from collections.abc import Sequence
from fnmatch import fnmatchcase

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
