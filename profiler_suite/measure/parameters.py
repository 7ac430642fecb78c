"""A workload's tensors by their descriptions: their sizes, their layers, and picking or grouping them."""

import math
import re
from collections.abc import Sequence
from dataclasses import dataclass
from fnmatch import fnmatchcase

import msgspec

from profiler_suite.config.schema import HIDDEN, ITEM_BYTES
from profiler_suite.results.analysis import Parameter

ROOT = ""  # stands for the layer of whatever lies outside all layers, such as the embeddings and the head
LAYER_NUMBER = re.compile(r"(?<=\.)\d+(?=\.)")
_NUMBERED_MODULE = re.compile(r"((?:[^.]+\.)*?\d+)\.")


@dataclass(frozen=True)
class FrozenTensor:
    """A parameter without a gradient, or a buffer."""

    name: str
    shape: tuple[int, ...]
    n_bytes: int
    is_buffer: bool = False  # FSDP leaves it whole on every rank


def count_tensors(parameters: list[Parameter]) -> int:
    return sum(parameter.count for parameter in parameters)


def count_elements(parameters: list[Parameter]) -> int:
    return sum(parameter.elements for parameter in parameters)


def tensor_bytes(parameter: Parameter) -> int:
    """Return the bytes of one of a parameter's `count` tensors."""
    return math.prod(parameter.shape) * ITEM_BYTES[parameter.dtype]


def weight_bytes(parameters: list[Parameter]) -> int:
    return sum(parameter.count * tensor_bytes(parameter) for parameter in parameters)


def layer_of(name: str) -> str:
    """Return the outermost numbered module that holds a tensor, such as `model.layers.3`. FSDP wraps these."""
    return match[1] if (match := _NUMBERED_MODULE.match(name)) else ROOT


def matches(pattern: str, parameter: Parameter) -> bool:
    """Return whether one pattern of an entry's `parameters` matches. A tied weight goes by any of its names."""
    if pattern == HIDDEN:
        return parameter.role == "hidden"
    return any(name == pattern or fnmatchcase(name, pattern) for name in (parameter.name, *parameter.tied_names))


def is_picked(patterns: Sequence[str], parameter: Parameter) -> bool:
    """Return whether a plain pattern matches, or there is none, and no pattern that starts with "!" does."""
    wanted = [pattern for pattern in patterns if not pattern.startswith("!")] or ["*"]
    is_excluded = any(matches(pattern[1:], parameter) for pattern in patterns if pattern.startswith("!"))
    return not is_excluded and any(matches(pattern, parameter) for pattern in wanted)


def first_tensors(parameters: list[Parameter], count: int, skipped: int = 0) -> list[Parameter]:
    """Return up to `count` single tensors, each under its own name, after the first `skipped`."""
    tensors: list[Parameter] = []
    for parameter in parameters:
        for index in range(skipped, min(parameter.count, skipped + count - len(tensors))):
            name = f"{parameter.name}.{index}" if parameter.count > 1 else parameter.name
            tensors.append(msgspec.structs.replace(parameter, name=name, count=1))
        skipped = max(0, skipped - parameter.count)
    return tensors


def single_tensors(parameters: list[Parameter]) -> list[Parameter]:
    return first_tensors(parameters, count_tensors(parameters))


def by_kind(parameters: list[Parameter], by_name: bool) -> list[list[Parameter]]:
    """Group the parameters that an optimizer would treat alike. `by_name` compares names too, but not layers."""
    kinds: dict[object, list[Parameter]] = {}
    for parameter in parameters:
        name = LAYER_NUMBER.sub("", parameter.name) if by_name else None
        kinds.setdefault((parameter.shape, parameter.dtype, parameter.is_stack, name), []).append(parameter)
    return list(kinds.values())
