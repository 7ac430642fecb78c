"""Dotted keys, as `--set` and `--vary` take them."""

import itertools
import math
from collections.abc import Sequence
from typing import Any

from profiler_suite.config.yaml_text import parse_yaml
from profiler_suite.errors import ConfigError
from profiler_suite.preconditioners.options import PRECONDITIONERS
from profiler_suite.text import suggestion

MAX_POINTS = 1000


def parse_assignment(text: str, flag: str, many: bool = False) -> tuple[str, Any]:
    key, equals, value = text.partition("=")
    if not equals or not all(key.strip().split(".")) or not value.strip():
        example = "defaults.precondition_frequency=" + ("1,10,100" if many else "20")
        raise ConfigError(f"{flag} {text!r} is not KEY=VALUE; write it like {flag} {example}")
    return key.strip(), parse_yaml((f"[{value}]" if many else value).encode(errors="replace"), f"{flag} {key}")[0]


def parse_vary(texts: Sequence[str]) -> dict[str, list[Any]]:
    varied = dict(parse_assignment(text, "--vary", many=True) for text in texts)
    if len(varied) < len(texts) or not all(varied.values()):
        raise ConfigError("--vary names a key twice, or with no value; give each key once, with all its values")
    return varied


def combinations(vary: dict[str, list[Any]]) -> list[dict[str, Any]]:
    if math.prod(map(len, vary.values())) > MAX_POINTS:
        raise ConfigError(f"--vary gives more than {MAX_POINTS:,} points; vary fewer values")
    return [dict(zip(vary, values, strict=True)) for values in itertools.product(*vary.values())]


def assign(document: dict[str, Any], key: str, value: Any) -> None:
    """Set one value in an unchecked config. A list item goes by its number, an optimizer by its name too."""
    parts = key.split(".")
    if parts[0].lower() == "optimizers" and len(parts) > 1 and not document.get(_spelling(document, "optimizers")):
        document[_spelling(document, "optimizers")] = list(PRECONDITIONERS)
    holder: Any = document
    for depth, part in enumerate(parts):
        slot: Any = _index(holder, part, key) if isinstance(holder, list) else _spelling(holder, part)
        if depth == len(parts) - 1:
            holder[slot] = value
            return
        child = holder[slot] if isinstance(holder, list) else holder.get(slot)
        parent, following = parts[depth - 1].lower(), parts[depth + 1].lower()
        if child is None:
            child = {}
        elif depth == 1 and parent == "optimizers" and isinstance(child, str):
            child = {"name": child, "preconditioner": child}
        elif depth == 2 and parent == "shapes" and isinstance(child, list) and not following.isdecimal():
            child = {"shape": child}
        elif not isinstance(child, dict | list):
            raise ConfigError(f"{key}: {'.'.join(parts[: depth + 1])} is a single value; set it as a whole")
        holder[slot] = holder = child
        if depth == 2 and parent == "shapes" and following == "size" and isinstance(child.get("shape"), list):
            child["shape"] = [value] * len(child["shape"])
            return


def _spelling(mapping: dict[str, Any], key: str) -> str:
    return key if key in mapping else next((known for known in mapping if known.lower() == key.lower()), key)


def _index(items: list[Any], part: str, key: str) -> int:
    if part.isdecimal() and int(part) < len(items):
        return int(part)
    names = [_name_of(item) for item in items]
    if part.lower() in names:
        return names.index(part.lower())
    known = [name for name in names if name]
    remedy = suggestion(part, known) if known else f"use a number from 0 to {len(items) - 1}"
    raise ConfigError(f"{key}: the list has no item {part!r}; {remedy}")


def _name_of(item: Any) -> str:
    if isinstance(item, dict):
        item = item.get("name") or item.get("preconditioner") or str(item.get("target", "")).rpartition(".")[2]
    return item.lower() if isinstance(item, str) else ""
