"""A Hugging Face config with `workload.options` applied, so that the values that derive from them follow."""

import contextlib
import copy
import itertools
import re
from typing import Any

from profiler_suite.errors import ConfigError
from profiler_suite.text import suggestion

MAX_LAYERS = 10_000
_LABELS = {"id2label", "label2id"}  # `num_labels` is stored as these
_PER_LAYER = re.compile(r"layers?_\w*types?$|_per_layer$|^no_rope_layers$")
_LAYER_COUNT = re.compile(r"(n|num(_hidden|_decoder)?|encoder|decoder)_layers?")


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


def with_options(config: Any, options: dict[str, Any], prefix: str, derived: dict[str, Any]) -> Any:
    """Construct the config again with the options, and add to `derived` the values that changed along with them."""
    direct, nested = _route(config, options, prefix)
    stored = config.to_dict()
    subs = sub_configs(config)
    for key, value in direct.items():
        _check_option(f"workload.options.{prefix}{key}", key, value, stored.get(key))
    changed = {key: with_options(subs[key], values, f"{prefix}{key}.", derived) for key, values in nested.items()}
    underived = _without_derived(type(config), stored, keep={*direct, *subs})
    if "num_labels" in direct:
        underived = {key: value for key, value in underived.items() if key not in _LABELS}
    underived |= _resized_layer_lists(config, underived, direct)
    rebuilt = _construct(type(config), underived | direct | {key: sub.to_dict() for key, sub in changed.items()})
    for key, value in direct.items():
        if key in stored and type(value) in (int, float) and getattr(rebuilt, key) != value:
            raise ConfigError(
                f"workload.options.{prefix}{key}: this model works it out from other keys, as {getattr(rebuilt, key)}; "
                "set those instead"
            )
    after = rebuilt.to_dict()
    for key in sorted(stored.keys() - direct.keys() - subs.keys() - _LABELS):
        if after.get(key) != stored[key]:
            derived[prefix + key] = after.get(key)
    return rebuilt


def _resized_layer_lists(config: Any, stored: dict[str, Any], direct: dict[str, Any]) -> dict[str, list[Any]]:
    """Cut or repeat the lists with an item for each layer, such as `layer_types`, to fit a new number of layers."""
    key = config.attribute_map.get("num_hidden_layers", "num_hidden_layers")
    if type(direct.get(key)) is not int:
        return {}
    return {
        name: list(itertools.islice(itertools.cycle(items), direct[key]))
        for name, items in stored.items()
        if isinstance(items, list) and len(items) == stored.get(key) and _PER_LAYER.search(name)
    }


def _construct(config_class: Any, values: dict[str, Any]) -> Any:
    return config_class(**copy.deepcopy(values))  # constructors edit the mappings that they are given


def sub_configs(config: Any) -> dict[str, Any]:
    """Return the configs inside a config, such as `text_config`, by their keys."""
    return {
        key: value
        for key, value in vars(config).items()
        if hasattr(value, "to_dict") and hasattr(value, "attribute_map")
    }


def _route(config: Any, options: dict[str, Any], prefix: str) -> tuple[dict[str, Any], dict[str, dict[str, Any]]]:
    """Divide the options into those of the config itself, under the names that it stores, and of each sub-config."""
    subs = sub_configs(config)
    direct = dict[str, Any]()
    nested = dict[str, dict[str, Any]]()
    for key, value in options.items():
        first, _, rest = key.partition(".")
        stored_name = config.attribute_map.get(key, key)
        holders = [name for name, sub in subs.items() if hasattr(sub, key)]
        if first in subs and (rest or isinstance(value, dict)):
            nested.setdefault(first, {}).update({rest: value} if rest else value)
        elif stored_name in vars(config) or (hasattr(config, key) and not holders):
            direct[stored_name] = value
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
    return direct, nested


def _without_derived(config_class: Any, stored: dict[str, Any], keep: set[str]) -> dict[str, Any]:
    """Drop the derived values of a saved config: those without which the same config is constructed."""
    values = dict(stored)
    expected = _construct(config_class, stored).to_dict()
    for key in (key for key in reversed(stored) if key not in keep):  # derived values tend to come last
        others = {name: value for name, value in values.items() if name != key}
        with contextlib.suppress(Exception):  # it is needed, whatever the constructor raises without it
            if _construct(config_class, others).to_dict() == expected:
                values = others
    return values
