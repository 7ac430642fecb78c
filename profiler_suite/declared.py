"""Reading values as people type them into types that msgspec declares.

The declarations hold every type and range. This adds what msgspec lacks: any letter case, "did you mean", and the
dotted key of each problem. A constraint's `description` is how its error words it.
"""

import contextlib
import functools
import math
import re
from collections.abc import Iterable, Mapping
from types import NoneType, UnionType
from typing import Annotated, Any, Literal, TypeVar, Union, get_args, get_origin

import msgspec
from msgspec import Meta, Struct

from profiler_suite.errors import InputError, OptionError
from profiler_suite.live_objects import Live
from profiler_suite.text import encodable, shorten, suggestion

S = TypeVar("S", bound=Struct)

LARGEST_INT = 2**63 - 1
LARGEST_FLOAT = 1e300
TAKES_LIVE = Meta(extra={"takes_live": True})  # a Python object may stand in for the text
Text = Annotated[str, Meta(min_length=1, description="text")]
Flag = Annotated[bool, Meta(description="true or false")]
Count = Annotated[int, Meta(ge=1, le=LARGEST_INT, description="a whole number from 1 up")]
Positive = Annotated[float, Meta(gt=0, lt=LARGEST_FLOAT, description="a finite number above 0")]
Keywords = Annotated[dict[str, Any], Meta(description="a mapping of option names to values")]

FLAG_WORDS = {"true": True, "yes": True, "on": True, "false": False, "no": False, "off": False}


def choose(key: str, value: object, choices: tuple[str, ...]) -> str:
    """Return the choice that `value` names, in any letter case and with hyphens for underscores."""
    name = str(value).strip().lower().replace("-", "_")
    if name not in choices:
        raise OptionError(key, f"unknown name {value!r}; {suggestion(value, choices)}")
    return name


def known_keys(key: str, value: Any, known: Iterable[str], keep_empty: Iterable[str] = ()) -> dict[str, Any]:
    """Return a mapping with its keys in lower case, and refuse unknown ones. A key left empty counts as absent."""
    if value is None:
        return {}
    if not isinstance(value, Mapping):
        raise OptionError(key or "config", f"must be a mapping of keys to values, not {type(value).__name__}")
    items: dict[str, Any] = {}
    for spelling, item in value.items():
        name = str(spelling).strip().lower()
        if name not in known:
            raise OptionError(_join(key, name), f"unknown key; {suggestion(name, known)}")
        if name in items:
            raise OptionError(_join(key, name), "duplicate key in another letter case; keep one")
        items[name] = item
    return {name: item for name, item in items.items() if item is not None or name in keep_empty}


def read(kind: type[S], value: Any, key: str = "") -> S:
    """Build a struct from a mapping as people type it. `key` is its dotted place, for errors."""
    fields = _fields(kind)
    given = known_keys(key, value, fields)
    for name, field in fields.items():
        if field.required and name not in given:
            raise OptionError(_join(key, name), f"is missing; it must be {_rule(field.type)}")
    return kind(**{name: _read_value(fields[name].type, item, _join(key, name)) for name, item in given.items()})


@functools.cache
def _fields(kind: type[Struct]) -> dict[str, msgspec.structs.FieldInfo]:
    return {field.name: field for field in msgspec.structs.fields(kind)}


def _read_value(declared: Any, value: Any, key: str) -> Any:
    if get_origin(declared) in (Union, UnionType):
        (declared,) = (member for member in get_args(declared) if member is not NoneType)
    kind = get_args(declared)[0] if get_origin(declared) is Annotated else declared
    if kind is Any or (isinstance(value, Live) and TAKES_LIVE in getattr(declared, "__metadata__", ())):
        return value
    if isinstance(kind, type) and issubclass(kind, Struct):
        return read(kind, value, key)
    if get_origin(kind) is Literal:
        return choose(key, value, get_args(kind))
    try:
        return msgspec.convert(_as_meant(plain_numbers(value), kind), declared, strict=False)
    except msgspec.ValidationError:
        raise OptionError(key, f"must be {_rule(declared)}, not {shorten(repr(value))}") from None


def plain_numbers(value: Any) -> Any:
    """Convert tensors and arrays, alone or in a list or tuple, to Python's own numbers."""
    if type(value) in (list, tuple):
        return type(value)(map(plain_numbers, value))
    if not hasattr(value, "tolist"):
        return value
    return value.item() if math.prod(getattr(value, "shape", (0,))) == 1 else value.tolist()


def _as_meant(value: Any, kind: Any) -> Any:
    """Convert the spellings that msgspec would refuse, such as `yes` for true or 1e3 for a whole number."""
    if kind is bool:
        return FLAG_WORDS.get(str(value).lower())
    if kind is str and not isinstance(value, dict | list):
        return encodable(str(value).strip())
    if get_origin(kind) is dict and value == []:
        return {}
    if get_origin(kind) is tuple and isinstance(value, list | tuple):
        return [_as_meant(item, float) for item in value]
    if kind in (int, float) and isinstance(value, str):  # YAML 1.1 tools write 1e-8 back as text
        for number in (int, float):
            with contextlib.suppress(ValueError):
                return _as_meant(number(value), kind)
    return int(value) if kind is int and isinstance(value, float) and value.is_integer() else value


def _rule(declared: Any) -> str:
    if get_origin(declared) is Literal:
        return f"one of: {', '.join(get_args(declared))}"
    return str(declared.__metadata__[-1].description)


def _join(key: str, name: str) -> str:
    return f"{key}.{name}" if key else name


def byte_count(size: float | str) -> int:
    match = re.fullmatch(r"(\d{1,18}\.?\d*|\.\d+)\s*(?:([kmgt])(i?))?b?", str(size).strip().lower())
    if match is None:
        raise InputError(f"{size!r} is not a size; write it like 500MB or 2GiB")
    number, prefix, is_binary = match.groups()
    power = (None, "k", "m", "g", "t").index(prefix)
    return int(float(number) * (1024 if is_binary else 1000) ** power)
