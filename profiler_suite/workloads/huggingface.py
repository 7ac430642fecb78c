"""A Hugging Face architecture on the meta device. Only its config is fetched."""

import copy
import itertools
import re
from typing import Any

import torch

from profiler_suite.errors import ConfigError
from profiler_suite.text import code, one_line, suggestion
from profiler_suite.workloads.description import Description
from profiler_suite.workloads.modules import describe_module

MAX_LAYERS = 10_000
_PER_LAYER = re.compile(r"layers?_\w*types?$|_per_layer$|^no_rope_layers$")

Followed = dict[str, tuple[Any, Any]]  # derived values that changed with the options, before and after


def describe_architecture(name: str, options: dict[str, Any], dtype: str) -> Description:
    model, config, followed = build_on_meta(name, options)
    found = Description(describe_module(model), "modules")
    if followed:
        changes = [code(key if isinstance(new, list | dict) else f"{key}: {new}") for key, (_, new) in followed.items()]
        found.notes.append(f"Derived again from `workload.options`: {', '.join(changes)}. To keep one, set it too.")
    own = getattr(config, "dtype", None) or getattr(config.get_text_config(), "dtype", None)
    found.use_dtype(dtype, [str(own).removeprefix("torch.")] if own else [])
    if getattr(config, "quantization_config", None):
        found.notes.append("The model is published quantized; the figures are for its weights unpacked.")
    return found


def build_on_meta(name: str, options: dict[str, Any]) -> tuple[torch.nn.Module, Any, Followed]:
    try:
        import transformers
    except ImportError:
        raise ConfigError("workload.huggingface needs the transformers package; pip install transformers") from None
    transformers.logging.set_verbosity(transformers.logging.CRITICAL)  # its errors come back as ours
    followed = Followed()
    problem = f"workload.huggingface: cannot load {name!r} ({{}}); check the name, or give the path of its config.json"
    try:
        config = transformers.AutoConfig.from_pretrained(name, trust_remote_code=False)
        if options:
            problem = "workload.options: the model cannot be built with them ({}); set the values that go with them too"
            config = _with_options(config, options, "", followed)
        architecture = getattr(transformers, next(iter(config.architectures or ()), ""), None)
        with torch.device("meta"):
            model = architecture(config) if architecture else transformers.AutoModel.from_config(config)
        model.tie_weights()
        published = transformers.PretrainedConfig.get_config_dict(name)[0]
        if (published | options).get("tie_word_embeddings") is False and not _sub_configs(config):
            _untie_head(model)
    except ConfigError:
        raise
    except ImportError as error:
        raise ConfigError(
            f"workload.huggingface: {name!r} needs another package ({one_line(error)}); install it"
        ) from None
    except Exception as error:
        raise ConfigError(problem.replace("({})", f"({one_line(error)})")) from None
    return model, config, followed


def _untie_head(model: Any) -> None:
    """transformers ties the head of every T5, and unties it only once it has loaded weights that differ."""
    if isinstance(head := model.get_output_embeddings(), torch.nn.Linear):
        head.weight = torch.nn.Parameter(torch.empty_like(head.weight))


def _with_options(config: Any, options: dict[str, Any], prefix: str, followed: Followed) -> Any:
    """A new config, constructed with the options, so that whatever it derives from them follows."""
    own, nested = _route(config, options, prefix)
    stored, subs = config.to_dict(), _sub_configs(config)
    changed = {key: _with_options(subs[key], values, f"{prefix}{key}.", followed) for key, values in nested.items()}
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
    if type(own.get(key)) is not int or not 0 < own[key] <= MAX_LAYERS:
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


def _sub_configs(config: Any) -> dict[str, Any]:
    return {
        key: value
        for key, value in vars(config).items()
        if hasattr(value, "to_dict") and hasattr(value, "attribute_map")
    }


def _route(config: Any, options: dict[str, Any], prefix: str) -> tuple[dict[str, Any], dict[str, dict[str, Any]]]:
    """The options of the config itself, under the names that it stores, and those of each sub-config."""
    subs, own, nested = _sub_configs(config), dict[str, Any](), dict[str, dict[str, Any]]()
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
    values, expected = dict(stored), _construct(kind, stored).to_dict()
    for key in (key for key in reversed(stored) if key not in keep):  # derived values tend to come last
        others = {name: value for name, value in values.items() if name != key}
        try:
            values = others if _construct(kind, others).to_dict() == expected else values
        except Exception:  # it is needed, whatever the constructor raises without it
            continue
    return values
