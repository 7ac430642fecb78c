"""A Hugging Face config with `workload.options` applied, so that the values that derive from them follow."""

import copy
import itertools
import re
from typing import Any

from profiler_suite.errors import ConfigError
from profiler_suite.text import suggestion

MAX_LAYERS = 10_000
_PER_LAYER = re.compile(r"layers?_\w*types?$|_per_layer$|^no_rope_layers$")
_LAYER_COUNT = re.compile(r"(n|num(_hidden|_decoder)?|encoder|decoder)_layers?")

Followed = dict[str, tuple[Any, Any]]  # derived values that changed with the options, before and after


def check_layers(config: Any) -> None:
    """Refuse a number of layers that transformers would take for none, or would never finish building."""
    for key, value in vars(config).items():
        _check_layer_count(f"workload.huggingface: its {key}", key, value)
    for sub in sub_configs(config).values():
        check_layers(sub)


def _check_layer_count(place: str, key: str, value: Any) -> None:
    if _LAYER_COUNT.fullmatch(key) and type(value) is int and not 1 <= value <= MAX_LAYERS:
        raise ConfigError(f"{place} must be a whole number from 1 to {MAX_LAYERS:,}, not {value}")


def _check_option(place: str, key: str, value: Any, stored: Any) -> None:
    _check_layer_count(f"{place}:", key, value)
    if type(stored) is bool and isinstance(value, str):
        raise ConfigError(f"{place}: must be true or false, not {value!r}")
    if type(stored) is int and stored > 0 and type(value) is int and value < 0 and not key.endswith(("_id", "_index")):
        raise ConfigError(f"{place}: must not be negative; the model has {stored}")


def with_options(config: Any, options: dict[str, Any], prefix: str, followed: Followed) -> Any:
    """A new config, constructed with the options, so that whatever it derives from them follows."""
    own, nested = _route(config, options, prefix)
    stored = config.to_dict()
    subs = sub_configs(config)
    for key, value in own.items():
        _check_option(f"workload.options.{prefix}{key}", key, value, stored.get(key))
    changed = {key: with_options(subs[key], values, f"{prefix}{key}.", followed) for key, values in nested.items()}
    underived = _without_derived(type(config), stored, keep={*own, *subs})
    if "num_labels" in own:  # it is stored as the labels themselves
        underived = {key: value for key, value in underived.items() if key not in ("id2label", "label2id")}
    underived |= _resized_layer_lists(config, underived, own)
    rebuilt = _construct(type(config), underived | own | {key: sub.to_dict() for key, sub in changed.items()})
    for key, value in own.items():
        if key in stored and _is_number(value) and getattr(rebuilt, key) != value:
            raise ConfigError(
                f"workload.options.{prefix}{key}: this model works it out from other keys, as {getattr(rebuilt, key)}; "
                "set those instead"
            )
    after = rebuilt.to_dict()
    for key in sorted(stored.keys() - own.keys() - subs.keys() - {"id2label", "label2id"}):
        if after.get(key) != stored[key]:
            followed[prefix + key] = stored[key], after.get(key)
    return rebuilt


def _resized_layer_lists(config: Any, stored: dict[str, Any], own: dict[str, Any]) -> dict[str, list[Any]]:
    """Lists with an item for each layer, such as `layer_types`, cut or repeated to fit a new number of layers."""
    key = config.attribute_map.get("num_hidden_layers", "num_hidden_layers")
    if type(own.get(key)) is not int:
        return {}
    return {
        name: list(itertools.islice(itertools.cycle(items), own[key]))
        for name, items in stored.items()
        if isinstance(items, list) and len(items) == stored.get(key) and _PER_LAYER.search(name)
    }


def _is_number(value: Any) -> bool:
    return type(value) in (int, float)


def _construct(kind: Any, values: dict[str, Any]) -> Any:
    return kind(**copy.deepcopy(values))  # constructors edit the mappings that they are given


def sub_configs(config: Any) -> dict[str, Any]:
    return {
        key: value
        for key, value in vars(config).items()
        if hasattr(value, "to_dict") and hasattr(value, "attribute_map")
    }


def _route(config: Any, options: dict[str, Any], prefix: str) -> tuple[dict[str, Any], dict[str, dict[str, Any]]]:
    """The options of the config itself, under the names that it stores, and those of each sub-config."""
    subs = sub_configs(config)
    own = dict[str, Any]()
    nested = dict[str, dict[str, Any]]()
    for key, value in options.items():
        first, _, rest = key.partition(".")
        stored_name = config.attribute_map.get(key, key)
        holders = [name for name, sub in subs.items() if hasattr(sub, key)]
        if first in subs and (rest or isinstance(value, dict)):
            nested.setdefault(first, {}).update({rest: value} if rest else value)
        elif stored_name in vars(config) or (hasattr(config, key) and not holders):
            own[stored_name] = value
        elif len(holders) == 1:
            nested.setdefault(holders[0], {})[key] = value
        elif holders:
            raise ConfigError(
                f"workload.options.{prefix}{key}: {' and '.join(holders)} each have one; "
                f"say which, as in {holders[0]}: {{{key}: {value}}}"
            )
        else:
            known = [*config.to_dict(), *config.attribute_map]
            raise ConfigError(f"workload.options.{prefix}{key}: the model has no such key; {suggestion(key, known)}")
    return own, nested


def _without_derived(kind: Any, stored: dict[str, Any], keep: set[str]) -> dict[str, Any]:
    """A saved config holds derived values too. One is derived if leaving it out gives the same config."""
    values = dict(stored)
    expected = _construct(kind, stored).to_dict()
    for key in (key for key in reversed(stored) if key not in keep):  # derived values tend to come last
        others = {name: value for name, value in values.items() if name != key}
        try:
            values = others if _construct(kind, others).to_dict() == expected else values
        except Exception:  # it is needed, whatever the constructor raises without it
            continue
    return values
