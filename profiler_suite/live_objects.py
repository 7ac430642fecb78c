"""Python objects inside a config that was given as a mapping: classes, functions, modules and the like."""

import functools
import json
import sys
from collections.abc import Mapping
from typing import Any

import msgspec

from profiler_suite.text import encodable


class Live(str):
    """A Python object in a config. It reads, and is stored, as its name; workers get a copy of the object."""

    value: Any

    @classmethod
    def of(cls, value: Any) -> "Live":
        live = cls(_name_of(value))
        live.value = value
        return live

    def __eq__(self, other: object) -> bool:
        if not isinstance(other, Live):
            return str(self) == other
        if type(self.value) is type(other.value) is tuple:  # a module with its loss function is paired anew each time
            return list(map(id, self.value)) == list(map(id, other.value))
        return self.value is other.value

    def __ne__(self, other: object) -> bool:
        return not self == other

    __hash__ = str.__hash__


def _name_of(value: Any) -> str:
    if isinstance(value, functools.partial):  # it must not pass for what it wraps
        return f"partial:{_name_of(value.func)}"
    if isinstance(value, tuple | list) and value:  # a module, with its loss function
        return _name_of(value[0])
    name = getattr(value, "__name__", None)
    if isinstance(name, str) and getattr(sys.modules.get("torch.optim"), name, None) is value:
        return f"torch.optim.{name}"  # as a config file would name it
    if hasattr(value, "__qualname__"):
        return f"{getattr(value, '__module__', None) or 'builtins'}.{value.__qualname__}"
    if callable(value):
        return _name_of(type(value))
    # A text that holds an address would differ from run to run, and one of several lines is a dump, not a name.
    shown = str(value)
    return _name_of(type(value)) if " at 0x" in shown or "\n" in shown else shown


def wrapped(value: Any) -> Any:
    """Copy nested plain values, and wrap everything else in a `Live` without copying it."""
    if value is None or type(value) in (bool, int, float, str, Live):
        return value
    if isinstance(value, Mapping):
        return {key: wrapped(item) for key, item in value.items()}
    if isinstance(value, list):
        return list(map(wrapped, value))
    if isinstance(value, tuple):  # such as a torch.Size; a named tuple keeps its fields
        return getattr(value, "_make", tuple)(map(wrapped, value))
    if type(value).__module__ == "numpy" and getattr(value, "shape", None) == ():
        return value.item()
    return Live.of(value)


def unwrapped(value: Any) -> Any:
    """Return the object of a `Live`, also inside tuples, and any other value as it is."""
    if isinstance(value, tuple):
        return getattr(value, "_make", tuple)(map(unwrapped, value))
    return value.value if isinstance(value, Live) else value


def holds_live(value: Any) -> bool:
    items = value.values() if isinstance(value, dict) else value if isinstance(value, list | tuple) else ()
    return isinstance(value, Live) or any(map(holds_live, items))


def _stored(value: Any) -> float | str:
    return float(value) if isinstance(value, float) else str(value)  # numpy's floats are a subclass


def stored_json(value: Any) -> bytes:
    """Encode as JSON, with each live object as its name."""
    try:
        return msgspec.json.encode(value, enc_hook=_stored)
    except UnicodeEncodeError:  # a path or a message holds bytes that the locale could not read
        return encodable(json.dumps(msgspec.to_builtins(value, enc_hook=_stored), ensure_ascii=False)).encode()
